"""PyTorch's models under `torch.compile(backend="neonish")`, against themselves in float64.

For the outputs, the gradients and the running statistics of one training step, the table gives
the relative error of neonish and then that of PyTorch's float32. Dropout draws the same masks in
all three. A model is `strict` if nothing of it ran in PyTorch.
"""

import argparse
import copy
import warnings

import torch

from benchmarks import harness, torch_models
from neonish import SlowPathWarning
from neonish.backends import create_backend
from neonish.pytorch import compile_graph
from neonish.pytorch.comparison import OurNoise

#: A result counts as right if its error is within this factor of PyTorch's, or below the floor.
FACTOR, FLOOR = 10, 1e-5
#: On which side of a ReLU's kink a rounded value falls is luck, so PyTorch gets further tries.
NUDGES = 4


def step(problem, function):
    torch.manual_seed(1)
    loss, logits = problem.forward(function)
    loss.backward()
    module = problem.module
    return (
        [logits.detach()],
        [torch.zeros_like(p) if p.grad is None else p.grad for p in module.parameters()],
        [x for x in module.buffers() if x.is_floating_point() and x.isfinite().all()],
    )


def error(found, exact):
    differences = sum(((a - b) ** 2).sum().item() for a, b in zip(found, exact, strict=True))
    return (differences / (sum((b**2).sum().item() for b in exact) or 1)) ** 0.5


def is_right(errors):
    return all(ours <= max(FACTOR * theirs, FLOOR) for ours, theirs in errors)


def eager(problem, backend, dtype, nudge=None):
    """A step of a copy. With a seed to `nudge` by, its images move by about one rounding error."""
    twin = copy.deepcopy(problem)
    twin.module.to(dtype)
    for key, x in twin.inputs.items():
        if x.is_floating_point():
            noise = 0 if nudge is None else torch.randn(x.shape, generator=torch.manual_seed(nudge))
            twin.inputs[key] = (x * (1 + 1e-7 * noise)).to(dtype)
    torch.set_default_dtype(dtype)
    try:
        with OurNoise(backend):
            return step(twin, twin.module)
    finally:
        torch.set_default_dtype(torch.float32)


def check(name, backend):
    """Pairs of errors, and what ran in PyTorch."""
    problem = torch_models.build(name, small=True)
    exact, twin = eager(problem, backend, torch.float64), copy.deepcopy(problem)
    torch.compiler.reset()
    compiled = torch.compile(twin.module, backend=compile_graph, options={"backend": backend})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", SlowPathWarning)
        ours = list(map(error, step(twin, compiled), exact))
    theirs = [0.0] * len(ours)
    for nudge in (None, *range(NUDGES)):
        found = map(error, eager(problem, backend, torch.float32, nudge), exact)
        theirs = list(map(max, theirs, found))
        if is_right(errors := list(zip(ours, theirs, strict=True))):
            break
    return errors, [str(one.message) for one in caught if "runs in PyTorch" in str(one.message)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="of the zoo (by default all), or LIBRARY/NAME")
    parser.add_argument("--draw", type=int, metavar="N", help="so many others, drawn at random")
    parser.add_argument("--skip", type=int, default=0, metavar="N", help="leave out the first N")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", default="mkl")
    args = parser.parse_args()
    names = torch_models.drawn(args.draw, args.seed) if args.draw else args.models
    names = (names or torch_models.ZOO)[args.skip :]
    backend, right, strict = create_backend(args.backend), 0, 0
    harness.print_row("model", "outputs", "gradients", "statistics", "right", "strict")
    harness.print_row(*["---"] * 6)
    for name in names:
        try:
            errors, lacking = check(name, backend)
        except Exception as failure:
            harness.print_row(name, f"failed: {failure!r}"[:600])
            continue
        right, strict = right + is_right(errors), strict + (not lacking)
        cells = (f"{ours:.1e} / {theirs:.1e}" for ours, theirs in errors)
        harness.print_row(name, *cells, is_right(errors), "; ".join(lacking) or True)
    print(f"\nOf {len(names)} models, {right} are right and {strict} strict.")
    raise SystemExit(right < len(names))


if __name__ == "__main__":
    main()

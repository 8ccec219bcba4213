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

#: Right is within this factor of PyTorch's error, or below the floor.
FACTOR, FLOOR = 10, 1e-5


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


def check(name, backend):
    """Pairs of errors, and what ran in PyTorch."""
    problem = torch_models.build(name, small=True)
    single, double = copy.deepcopy(problem), copy.deepcopy(problem)
    double.module.double()
    double.inputs.update({k: x.double() for k, x in double.inputs.items() if x.is_floating_point()})
    with OurNoise(backend):
        exact, theirs = (step(one, one.module) for one in (double, single))
    torch.compiler.reset()
    compiled = torch.compile(problem.module, backend=compile_graph, options={"backend": backend})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", SlowPathWarning)
        ours = step(problem, compiled)
    lacking = [str(one.message) for one in caught if "runs in PyTorch" in str(one.message)]
    return [
        (error(a, c), error(b, c)) for a, b, c in zip(ours, theirs, exact, strict=True)
    ], lacking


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
        is_right = all(ours <= max(FACTOR * theirs, FLOOR) for ours, theirs in errors)
        right, strict = right + is_right, strict + (not lacking)
        cells = (f"{ours:.1e} / {theirs:.1e}" for ours, theirs in errors)
        harness.print_row(name, *cells, is_right, "; ".join(lacking) or True)
    print(f"\nOf {len(names)} models, {right} are right and {strict} strict.")
    raise SystemExit(right < len(names))


if __name__ == "__main__":
    main()

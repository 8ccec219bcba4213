"""PyTorch's own samples for its ops, through the translations, forward and backward.

`python -m tests.pytorch.opinfo [MOST] [NAME ...]` runs up to MOST samples of each type (by default
all) of each OpInfo that has any that translate, and lists the entries of the table that none met.
"""

import random
import sys
import warnings
from collections import Counter

import torch
from torch.testing._internal import common_methods_invocations as invocations

from neonish import unchecked
from neonish.backends import create_backend
from neonish.pytorch.capture import Recorder
from neonish.pytorch.comparison import OurNoise
from neonish.pytorch.execution import Executable
from neonish.pytorch.graph import Ref, each, mapped
from neonish.pytorch.segment import Plans
from neonish.pytorch.table import DECOMPOSED, TABLE

# It sets the seed around each random op, and `outcome` does that once for all.
invocations.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)

DTYPES = torch.float32, torch.int64, torch.bool
#: Their results are arbitrary.
UNINITIALISED = "empty", "new_empty", "resize"


def outcome(function, tensors, backend):
    """The results, and the gradients for fixed weights on them."""
    torch.manual_seed(0)
    leaves = [x.detach().requires_grad_(x.requires_grad) for x in tensors]
    with OurNoise(backend):
        results = list(each(torch.Tensor, function(leaves)))
    live, wanted = ([x for x in part if x.requires_grad] for part in (results, leaves))
    heads = [torch.arange(y.numel()).cos().view(y.shape).to(y.dtype) for y in live]
    found = torch.autograd.grad(live, wanted, heads, allow_unused=True) if live else ()
    return results, [
        torch.zeros_like(x) if g is None else g for x, g in zip(wanted, found, strict=False)
    ]


def _downcast(y):
    return y.float() if y.is_floating_point() else y


def require_close(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        finite = (y.detach().nan_to_num(0, 0, 0) for y in theirs if y.is_floating_point())
        scale = max([1, *(y.abs().max().item() for y in finite if y.numel())])
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5 * scale, equal_nan=True)


def check(info, sample, backend, met):
    """Raises if the translation is wrong. Returns whether there is one."""
    given = sample.input, sample.args, sample.kwargs
    tensors = list(each(torch.Tensor, given))

    def function(inputs):
        remaining = iter(inputs)
        first, args, kwargs = mapped(torch.Tensor, lambda _: next(remaining), given)
        return info.op(first, *args, **kwargs)

    try:
        refs = [Ref(tuple(x.shape), x.dtype, x.stride(), 0, x.requires_grad) for x in tensors]
        graph = Recorder(backend).capture(lambda *fakes: function(fakes), refs)
    except Exception:  # as in `torch.compile`, PyTorch then runs all of it
        return False
    if graph.writes or any(step.lacking for step in graph.steps):
        return False
    expected = outcome(function, tensors, backend)
    with unchecked():
        found = outcome(Executable(graph, Plans(backend, info.name), ()), tensors, backend)
    try:
        require_close(found, expected)
    except AssertionError:  # it may be PyTorch's rounding that is off
        wide = [x.double() if x.is_floating_point() else x for x in tensors]
        exact = outcome(function, wide, backend)
        require_close(found, mapped(torch.Tensor, _downcast, exact))
    met.update(step.op for step in graph.steps)
    return True


def run(info, backend, most, met):
    """Counts of the samples that have passed and that are left to PyTorch, and the failures."""
    counts, failures = Counter(), []
    for dtype in DTYPES:
        if dtype not in info.supported_dtypes("cpu") or info.name.startswith(UNINITIALISED):
            continue
        torch.manual_seed(0)
        tracks = dtype.is_floating_point and info.supports_autograd
        samples = list(info.sample_inputs("cpu", dtype, requires_grad=tracks))
        for sample in random.Random(0).sample(samples, min(most, len(samples))):
            try:
                counts["passed" if check(info, sample, backend, met) else "in PyTorch"] += 1
            except Exception as error:
                failures.append(f"{info.full_name}, {dtype}, {sample.summary()}: {error!r}")
            if not counts["passed"] and not failures and counts["in PyTorch"] >= 12:
                return Counter(), []
    return counts if counts["passed"] else Counter(), failures


def main(most=10**6, *names):
    warnings.simplefilter("ignore")
    backend, met, totals = create_backend("cpu"), set(), Counter()
    for info in invocations.op_db:
        if info.full_name in names or not names:
            counts, failures = run(info, backend, int(most), met)
            totals += counts + Counter(failed=len(failures), OpInfos=bool(counts))
            if counts or failures:
                print(info.full_name, dict(counts), f"{len(failures)} failed", flush=True)
            for failure in failures[:2]:
                print("  FAILED", failure, flush=True)
    print(dict(totals), f"of {len(TABLE)} translations and {len(DECOMPOSED)} decompositions")
    print("never met:", *sorted(map(str, TABLE.keys() - met)))
    return bool(totals["failed"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

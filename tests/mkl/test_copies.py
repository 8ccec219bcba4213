"""Slices, transposes and joins that move whole rows of one tensor are one gather."""

import numpy as np
import pytest

from neonish import ops
from neonish.checking.audit import Audit, run_audited
from neonish.checking.inspection import Snapshot
from neonish.compiler.function import CompiledFunction


def shifted_windows(m, x):
    shifted = m.roll(x, (-1, -2), (1, 2))
    return shifted.reshape(2, 2, 2, 2, 3, -1).transpose(0, 1, 3, 2, 4, 5)


def halves_swapped(m, x):
    return m.concatenate([x[..., 32:], x[..., :32]], -1)[:, ::-2].transpose(1, 0, 2, 3)


def read_twice(m, x):
    part = x[:, 1:]
    return part.transpose(1, 0, 2, 3).reshape(part.shape) + part


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
@pytest.mark.parametrize(
    ("function", "kernels"),
    [
        (shifted_windows, ["gather_rows"]),
        (halves_swapped, ["gather_rows"]),
        (lambda m, x: m.concatenate([x[1:], x, x[:1]]), ["gather_rows"]),
        (lambda m, x: m.roll(x, 5, -1), ["strided_copy"] * 3),
        (lambda m, x: x[:, 1:].transpose(0, 1, 3, 2), ["strided_copy"] * 2),
        (read_twice, ["strided_copy", "strided_copy", "generated"]),
    ],
)
def test_rows_are_copied_once(mkl, function, kernels, dtype):
    x = np.arange(2 * 4 * 6 * 96, dtype=dtype).reshape(2, 4, 6, 96)
    program, arrays = CompiledFunction(lambda x: function(ops, x), mkl).prepare(x)
    run_audited(program, arrays)
    np.testing.assert_array_equal(program.results[0].get(), function(np, x))
    assert [one.kernel.name for one in program.plan.launchers] == kernels


@pytest.mark.parametrize(
    "function",
    [lambda x: ops.roll(x, (3, 3), (1, 2)), lambda x: ops.concatenate([x[:, ::-1], x], 2)],
)
def test_a_sample_that_needs_nothing_of_one_slice_is_audited(mkl, function):
    x = np.arange(2 * 40 * 60 * 96, dtype=np.float32).reshape(2, 40, 60, 96)
    program, arrays = CompiledFunction(function, mkl).prepare(x)
    program.feed(arrays)
    assert Audit(quick=True).run(program.plan, 0, Snapshot()) is None

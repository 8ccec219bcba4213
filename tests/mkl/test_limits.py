"""Tensors past 2^31 elements, and the end of a buffer."""

import numpy as np
import pytest

from neonish import ops
from neonish.backends.host import view
from neonish.core.layout import CONTIGUOUS
from neonish.core.trace import trace

BEYOND = 2**31 + 1024


def zeros(*shape):
    return np.broadcast_to(np.float32(0), shape)


@pytest.mark.parametrize(
    ("op", "arrays", "kernel"),
    [
        ("matmul", (zeros(2, 2, BEYOND), zeros(2, BEYOND, 2)), "blocked_gemm"),
        ("conv1d", (zeros(1, 2, BEYOND), zeros(2, 2, 3)), "reference"),
        ("cross_entropy", (zeros(1, BEYOND), np.zeros(1, np.int64)), "reference"),
    ],
)
def test_no_kernel_that_counts_in_32_bits_takes_more(mkl, op, arrays, kernel):
    graph = trace(mkl, getattr(ops, op), *arrays).graph
    (node,) = (node for node in graph.nodes if node.op == op)
    assert next(mkl.candidates(node, (CONTIGUOUS, CONTIGUOUS))).name == kernel


def test_our_kernels_reach_elements_past_2_to_the_31(mkl):
    try:
        x = mkl.empty((BEYOND // 1024, 1024), np.uint8)  # only the pages that are touched count
    except MemoryError:
        pytest.skip("there is no room for 2 GiB")
    row = np.arange(1024).astype(np.uint8)
    view(x.buffer, x.value)[-1] = row
    np.testing.assert_array_equal(x[-1].get(), row)
    np.testing.assert_array_equal(ops.take(x, mkl.array(np.array([len(x) - 1])), 0).get(), [row])


def test_a_wide_number_for_each_channel_is_not_read_past_the_slack(mkl):
    x = mkl.convert(mkl.array(np.ones((2, 17, 3, 3))), mkl.blocked).astype(np.int64)
    y = x + mkl.array(np.arange(17).reshape(17, 1, 1))
    assert (x.layout, y.layout) == (mkl.blocked, CONTIGUOUS)
    np.testing.assert_array_equal(y.get()[0, :, 0, 0], np.arange(1, 18))

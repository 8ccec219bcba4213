"""Slices and picks of an image stay in the blocked layout, where its blocks stay whole."""

import numpy as np
import pytest

from neonish.backends.reference import interpret
from neonish.core.dispatch import apply
from neonish.core.layout import CONTIGUOUS
from neonish.core.trace import trace
from tests.mkl.support import run_kernel, start

IDS = np.array([3, 0, 0, 2, 1], np.int32)


def unsliced(first, channels):
    attrs = {"start": (0, first, 1, 0), "step": (1, 1, 1, 2), "shape": (2, channels, 7, 8)}
    return lambda x, ids: apply("unslice", x, **attrs)


@pytest.mark.parametrize(
    ("function", "stays"),
    [
        (lambda x, ids: x[:, 16:32], True),
        (lambda x, ids: x[1:, 16:, ::-2, 1:3], True),
        (lambda x, ids: x[:, :17], False),
        (lambda x, ids: x[:, 1:], False),
        (lambda x, ids: x[:, :32:2], False),
        (unsliced(16, 51), True),
        (unsliced(16, 52), False),
        (lambda x, ids: apply("take", x, ids, axis=2), True),
        (lambda x, ids: apply("take", x, ids, axis=3), True),
        (lambda x, ids: apply("take", x, ids, axis=1), False),
        (lambda x, ids: apply("take_grad", x, ids, axis=2, shape=(2, 35, 4, 4), skip=None), True),
    ],
)
def test_movement_of_a_blocked_image(function, stays):
    backend, x = start(), np.random.default_rng(0).normal(size=(2, 35, 5, 4)).astype(np.float32)
    graph = trace(backend, function, x, IDS).graph
    (node,), given = graph.nodes, dict(zip(graph.inputs, (x, IDS), strict=True))
    offered = (backend.blocked, CONTIGUOUS)[: len(node.inputs)]
    kernel = backend.kernel_for(node, offered)
    assert (kernel.output_layouts[0] == backend.blocked) == stays
    (found,) = run_kernel(backend, node, kernel, [given[value] for value in node.inputs])
    np.testing.assert_allclose(found, interpret([node], given)[node.output], rtol=1e-6)

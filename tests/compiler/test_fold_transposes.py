"""Transposes go into the GEMMs and the attention beside them, forward and backward."""

import numpy as np
import pytest

from neonish import autograd, ops
from neonish.backends.cpu import CpuBackend
from neonish.backends.reference import interpret
from neonish.compiler.fold_transposes import fold_transposes
from neonish.core.trace import trace

HEADS = (0, 2, 1, 3)


def attention(*qkv):
    heads = (x.transpose(HEADS) for x in qkv)
    return ops.scaled_dot_product_attention(*heads, is_causal=True).transpose(HEADS)


def packed_attention(qkv):
    """As in timm's vision transformers."""
    q, k, v = qkv.transpose(2, 0, 3, 1, 4)
    return ops.scaled_dot_product_attention(q, k, v).transpose(HEADS)


def joined(a, b):
    return ops.concatenate([a.transpose(1, 0, 2), b.transpose(1, 0, 2)]).transpose(1, 0, 2)


@pytest.mark.parametrize(
    ("function", "shapes", "left"),
    [
        (lambda x: x.transpose(1, 2, 0).transpose(2, 0, 1), [(2, 3, 4)], 0),
        (lambda x: x.transpose(1, 2, 0).transpose(1, 2, 0), [(2, 3, 4)], 2),
        (lambda a, b: a.transpose() @ b.transpose(), [(3, 2), (4, 3)], 0),
        (lambda a, b: (a @ b.transpose(0, 2, 1)).transpose(0, 2, 1), [(2, 3, 4), (2, 5, 4)], 0),
        (lambda a, b: a.transpose(1, 0, 2) @ b, [(3, 2, 4), (2, 4, 5)], 2),
        (attention, [(2, 5, 3, 4)] * 3, 0),
        (packed_attention, [(2, 5, 3, 2, 4)], 1),
        (joined, [(2, 3, 4), (2, 5, 4)], 0),
        (lambda x: x.transpose(2, 0, 1, 3)[3:0:-2, 1:].transpose(1, 2, 0, 3), [(3, 2, 5, 4)], 2),
        (lambda x: x.transpose(1, 0, 2)[1], [(2, 3, 4)], 1),
    ],
)
def test_transposes_are_folded(function, shapes, left):
    def with_gradients(*inputs):
        for x in inputs:
            x.grad_mode = "write"
        with autograd.record():
            y = function(*inputs)
            loss = ops.sin(y).sum()
        return y, autograd.gradients(loss, list(inputs))

    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape).astype(np.float32) for shape in shapes]
    before = trace(CpuBackend(), with_gradients, *arrays).graph
    after = fold_transposes(before, lambda node: True)
    assert sum(node.op == "transpose" for node in after.nodes) == left
    expected, found = (
        interpret(graph.nodes, dict(zip(graph.inputs, arrays, strict=True)))
        for graph in (before, after)
    )
    for old, new in zip(before.outputs, after.outputs, strict=True):
        np.testing.assert_allclose(found[new], expected[old], rtol=1e-5, atol=1e-6)

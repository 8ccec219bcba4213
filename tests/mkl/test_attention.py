"""The blocked attention kernel, where it skips keys that no query of a block can see."""

import numpy as np
import pytest

from neonish.backends import reference
from neonish.core.graph import Node, Value
from neonish.core.layout import CONTIGUOUS
from neonish.ops.attention import ATTENTION, ATTENTION_GRAD
from tests.mkl.support import assert_close, run_kernel

N, H, T, S, D = 4, 2, 53, 70, 12
LENGTHS = np.array([0, 5, 19, S]).reshape(N, 1, 1, 1)
VISIBLE = {
    "padding": np.arange(S) < LENGTHS,
    "a window": (np.tri(T, S, 2) > np.tri(T, S, -9)).reshape(1, 1, T, S),
    "whole queries": np.arange(T).reshape(T, 1) < LENGTHS,
}


def compare(backend, op, arrays, is_causal):
    inputs = tuple(Value(x.shape, x.dtype) for x in arrays)
    results = inputs[:1] if op == ATTENTION else inputs[1:4]
    attrs = {"scale": 0.3, "is_causal": is_causal, "keep": 1.0, "heads_first": True}
    node = Node(op, inputs, tuple(Value(x.shape, x.dtype) for x in results), attrs)
    wide = {x: array.astype(np.float64) for x, array in zip(inputs, arrays, strict=True)}
    expected = reference.interpret([node], wide)
    kernel = backend.kernel_for(node, (CONTIGUOUS,) * len(inputs))
    for y, got in zip(node.outputs, run_kernel(backend, node, kernel, arrays), strict=True):
        np.testing.assert_array_equal(np.isnan(got), np.isnan(expected[y]))
        assert_close(np.nan_to_num(got), np.nan_to_num(expected[y]), op, 1e-6)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("mask", VISIBLE)
@pytest.mark.parametrize("last_value", [1, np.nan])
def test_hidden_keys_count_as_in_the_reference(mkl, mask, is_causal, last_value):
    rng = np.random.default_rng(0)
    dy, q, k, v = (rng.standard_normal((N, H, n, D), np.float32) for n in (T, T, S, S))
    v[1, 0, -1, 0] = last_value
    additive = np.where(VISIBLE[mask], 0, -np.inf).astype(np.float32)
    compare(mkl, ATTENTION, [q, k, v, additive], is_causal)
    compare(mkl, ATTENTION_GRAD, [dy, q, k, v, additive], is_causal)

"""mkl's matrix-vector kernel, in the forms that only generation reaches."""

import numpy as np
import pytest

from neonish import NumericalError, ops
from neonish.checking.checked import CheckedFunction
from neonish.ops.cached_attention import cached_attention
from neonish.ops.quantized import dequantize, dequantized, quantized
from tests.conftest import start_default


def decoding_step(backend, *layers):
    """Each layer is a function of x. Any attention to a cache makes this a step of generation."""
    cache, q = backend.ones((1, 1, 1, 1)), backend.ones((1, 1, 1, 1, 1))
    position = backend.array([[0]])

    def step(x):
        return [layer(x) for layer in layers], cached_attention(q, cache, cache, position)

    function = CheckedFunction(step, backend, "generate")

    def run(x):
        program = function.run(x)
        assert str(program.plan).count("[gemv]") == 1
        return program.result(lambda y: y.get())[0]

    return run


def int8_layer(backend, codes, scales, bias=None):
    codes, scales = backend.array(codes), backend.array(scales, "bfloat16")
    return lambda x: ops.linear(x, dequantize(codes, scales), bias)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(("rows", "depth"), [(1, 576), (7, 141), (2, 4200), (12, 3)])
def test_int8_is_within_half_a_step_of_each_activation(threads, rows, depth):
    backend, rng = start_default("mkl", threads=threads), np.random.default_rng(0)
    x = rng.normal(size=(rows, depth)).astype(np.float32)
    x[0, 1], x[-1, 64:128] = 3000, 0
    stored = [quantized(rng.normal(size=(columns, depth))) for columns in (237, 1, 10)]
    layers = [int8_layer(backend, *pair, backend.ones(len(pair[0]))) for pair in stored]
    largest = np.maximum.reduceat(np.abs(x), range(0, depth, 64), 1).repeat(64, 1)[:, :depth]
    for y, pair in zip(decoding_step(backend, *layers)(x), stored, strict=True):
        weights = dequantized(*pair).astype(np.float64)
        assert (np.abs(y - x @ weights.T - 1) <= 0.52 * largest / 32767 @ np.abs(weights).T).all()


@pytest.mark.parametrize("code", [127, -128])
def test_the_largest_products_do_not_saturate(mkl, code):
    layer = int8_layer(mkl, np.full((1, 128), code, np.int8), np.ones((1, 2)))
    (y,) = decoding_step(mkl, layer)(np.full((1, 128), 255, np.float32))
    np.testing.assert_allclose(y, [[128 * 255 * code]], 1e-6)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_integer_arithmetic_hides_no_nan(mkl, bad):
    layer = int8_layer(mkl, np.ones((1, 3), np.int8), np.ones((1, 1)))
    with pytest.raises(NumericalError) as caught:
        decoding_step(mkl, layer)(np.array([[1, bad, 2]], np.float32))
    assert caught.value.blame == "data"


@pytest.mark.parametrize(("rows", "depth"), [(1, 768), (5, 141)])
def test_float32_weights_are_read_in_place(mkl, rows, depth):
    rng = np.random.default_rng(0)
    x, *weights = (rng.normal(size=(n, depth)).astype(np.float32) for n in (rows, 67, 5))
    layers = [lambda x, w=w: ops.linear(x, w) for w in map(mkl.array, weights)]
    for y, w in zip(decoding_step(mkl, *layers)(x), weights, strict=True):
        np.testing.assert_allclose(y, x.astype(np.float64) @ w.T, atol=1e-4)

"""Long sums stay accurate, even of equal terms, whose roundings all go the same way."""

import numpy as np
import pytest

from neonish import autograd, ops
from neonish.backends import reference
from neonish.compiler.function import CompiledFunction
from neonish.core.dispatch import apply
from neonish.core.layout import CONTIGUOUS, Layout
from neonish.core.trace import trace
from tests.mkl.support import assert_close, run_kernel, start

BOUND = 5e-6  # half of the checker's
TERM = np.float32(0.7)


def weight_gradient(x, w, pooled=False, **options):
    w.attach_grad()
    with autograd.record():
        y = getattr(ops, f"conv{x.ndim - 2}d")(x, w, **options)
        y = ops.max_pool2d(y, 2) if pooled else y
    return autograd.gradients(y, [w], ops.full(y.shape, 1.0, y.dtype))[0]


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "options"),
    [
        ((64, 3, 98, 98), (8, 3, 3, 3), {}),
        ((64, 16, 98, 98), (16, 16, 3, 3), {}),
        ((64, 9, 96, 96), (8, 9, 1, 1), {}),
        ((1, 1, 1, 600_000), (2, 1, 1, 3), {}),
        ((8192, 1, 10, 10), (8, 1, 3, 3), {"pooled": True}),
        ((8192, 9, 6, 6), (8, 9, 3, 3), {"pooled": True}),
        ((8192, 8, 6, 6), (8, 1, 3, 3), {"groups": 8}),
        ((1, 8, 600_000), (8, 1, 3), {"groups": 8}),
        ((128, 16, 30, 30), (32, 8, 3, 3), {"groups": 2}),
        ((1, 2, 82, 82, 82), (8, 2, 3, 3, 3), {}),
        ((4, 4, 100_000), (8, 4, 5), {}),
    ],
    ids=str,
)
def test_a_filters_gradient(x_shape, w_shape, options):
    x, w = np.full(x_shape, TERM), np.ones(w_shape, np.float32)
    pixels = np.prod(np.subtract(x_shape[2:], w_shape[2:]) + 1) // (4 if "pooled" in options else 1)
    function = CompiledFunction(lambda x, w: weight_gradient(x, w, **options), start(threads=1))
    got = function.run(x, w).results[0].get()
    np.testing.assert_allclose(got, float(TERM) * x_shape[0] * pixels, rtol=BOUND)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "options"),
    [
        ((2, 3, 5, 6, 7), (5, 3, 2, 3, 3), {"padding": (1, 0, 2), "stride": (1, 2, 1)}),
        ((3, 32, 4, 5, 6), (48, 16, 3, 1, 2), {"groups": 2, "padding": 1, "dilation": (1, 1, 2)}),
        ((2, 6, 4, 5, 6), (12, 1, 3, 3, 3), {"groups": 6, "padding": 1}),
        ((2, 36, 13, 11), (15, 12, 3, 3), {"groups": 3, "padding": 2, "stride": 2}),
        ((2, 70, 150), (75, 70, 7), {"padding": 9, "dilation": 3}),
        ((1, 2, 1, 1), (1, 2, 13, 13), {"padding": 6}),
    ],
    ids=str,
)
def test_the_general_weight_gradient_in_each_layout(x_shape, w_shape, options, threads):
    backend, rng = start(threads=threads), np.random.default_rng(0)
    x, w = rng.standard_normal(x_shape, "f4"), rng.standard_normal(w_shape, "f4")
    graph = trace(backend, lambda x, w: weight_gradient(x, w, **options), x, w).graph
    (node,) = (node for node in graph.nodes if node.op == "conv_weight_grad")
    inputs = [x, rng.standard_normal(node.inputs[1].shape, "f4")]
    (expected,) = reference.evaluate(node, inputs, widen=True)
    for layout in (CONTIGUOUS, backend.blocked, Layout("channels_last")):
        kernel = next(k for k in backend.candidates(node, (layout,) * 2) if k.name == "im2col")
        assert_close(*run_kernel(backend, node, kernel, inputs), expected, str(layout))


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("stack", "M", "K", "N"),
    [((), 9, 1_000_000, 3), ((), 2, 3_000_000, 1), ((2,), 4, 400_000, 9), ((5,), 1, 20_000, 1)],
)
def test_a_gemm(stack, M, K, N, threads):
    backend, scales = start(threads=threads), 2.0 ** np.arange(np.prod(stack) * N)
    scales = scales.reshape(*stack, 1, N)
    a = backend.array(np.full((*stack, M, K), TERM))
    b = backend.array(np.repeat(scales.astype("f4"), K, axis=-2))
    np.testing.assert_allclose((a @ b).get() / scales, float(TERM) * K, rtol=BOUND)


@pytest.mark.parametrize(("M", "N"), [(9, 3), (3, 17), (17, 10)])
def test_a_deep_dense_layer_gets_its_bias_and_relu_once(M, N):
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-1, 2, (rows, 300_000)).astype("f4") for rows in (M, N))
    bias = np.arange(N, dtype="f4")
    layer = CompiledFunction(lambda *operands: ops.relu(ops.linear(*operands)), start(threads=2))
    np.testing.assert_array_equal(layer.run(x, w, bias).results[0].get(), (x @ w.T + bias).clip(0))


def test_an_average_over_a_large_window(mkl):
    mean = ops.avg_pool3d(mkl.array(np.full((1, 1, 64, 64, 64), TERM)), 64)
    np.testing.assert_allclose(mean.get(), TERM, rtol=BOUND)


def test_the_variance_of_a_long_row(mkl):
    signs = np.resize(np.float32([1, -1]), (1, 1_000_000))
    normed = ops.layer_norm(mkl.array(signs * TERM), signs.shape[1:], eps=0)
    np.testing.assert_allclose(normed.get(), signs, rtol=BOUND)


@pytest.mark.emulated
@pytest.mark.parametrize("deterministic", [False, True])
def test_the_gradient_of_rows_that_are_picked_often(backend, deterministic, monkeypatch):
    monkeypatch.setattr(backend, "deterministic", deterministic, raising=False)
    counts = np.array([3, 0, 20_000, 64, 65, 700, 100])
    ids = np.random.default_rng(0).permutation(np.repeat(np.arange(7), counts))
    terms = TERM * np.float32([[1, 2], [4, 8]])[:, None]
    dy = backend.array(np.repeat(terms, len(ids), axis=1))
    got = apply("take_grad", dy, backend.array(ids), axis=1, shape=(2, 7, 2), skip=6).get()
    np.testing.assert_allclose(got, terms.astype("f8") * [[n] for n in (*counts[:6], 0)], rtol=2e-6)

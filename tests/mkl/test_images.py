"""Fused image kernels: by themselves, and as the prologues and epilogues of convolutions."""

import numpy as np
import pytest

from neonish import autograd, ops
from neonish.backends import gen_backend
from neonish.backends.host import view
from neonish.checking.audit import run_audited
from neonish.compiler.function import CompiledFunction
from tests.mkl.support import assert_close, start

CHANNELS = 11


def normed(x, scale):
    return ops.batch_norm(x, None, None, scale, scale * 0.5, training=True)


def depthwise(x, w):
    return ops.conv2d(x, w[:, :1], padding=1, groups=CHANNELS)


def excited(x, w, scale):
    y = ops.silu(normed(depthwise(x, w), scale))
    gate = ops.conv2d(y.mean((2, 3), keepdims=True), w[:, :, :1, :1], scale)
    return ops.conv2d(y * ops.sigmoid(gate), w, padding=1)


def scaled_residual(x, w, scale):
    x = depthwise(x, w)
    wide = ops.gelu(ops.conv2d(x, w[:, :, :1, :1], scale))
    return x + ops.conv2d(wide, w[:, :, 1:2, 1:2], scale) * scale[:, None, None]


def two_branches(x, w, scale):
    """Each sum reads both convolutions, so giving one to each would make a cycle."""
    a, b = ops.conv2d(x, w, padding=1), depthwise(x, w)
    return ops.conv2d(ops.tanh(a + b), w) + depthwise(normed(a - b, scale), w)[:, :, 1:-1, 1:-1]


def frozen_norm_then_pool(x, w, scale):
    y = ops.batch_norm(ops.conv2d(x, w, scale), scale * 0, ops.exp(scale), scale, scale)
    return ops.max_pool2d(ops.detach(y), 2) * scale[:, None, None] + x.sum() + w.sum()


def channel_norm(x, w, scale):
    last = (depthwise(x, w) + 30).transpose(0, 2, 3, 1)
    return depthwise(ops.layer_norm(last, CHANNELS, scale, scale * 2).transpose(0, 3, 1, 2), w)


BLOCKS = {
    "channel-norm": channel_norm,
    "hardswish": lambda x, w, s: depthwise(ops.hardswish(normed(ops.conv2d(x, w), s)), w),
    "stored-mask": lambda x, w, s: ops.conv2d(ops.leaky_relu(ops.conv2d(x, w, s)), w, stride=2),
    "by-sample": lambda x, w, s: normed(depthwise(x, w) * x[:, :1, :1, :1] * s.sum(), s),
    "excited": excited,
    "global-mean": lambda x, w, s: ops.avg_pool2d(ops.tanh(normed(x, s) * w.sum()), x.shape[2:]),
    "scaled-residual": scaled_residual,
    "two-branches": two_branches,
    "frozen-norm-then-pool": frozen_norm_then_pool,
}


def operands(image_shape):
    rng = np.random.default_rng(0)
    x, scale = rng.standard_normal(image_shape, "f4"), rng.standard_normal(CHANNELS, "f4")
    return [x, rng.standard_normal((CHANNELS, CHANNELS, 3, 3), "f4") / 10, scale]


def run(backend, block, image_shape):
    def step(*inputs):
        for tensor in inputs:
            tensor.attach_grad()
        with autograd.record():
            y = BLOCKS[block](*inputs)
        return [y, *autograd.gradients(y, inputs, ops.cos(y))]

    with backend:
        inputs = (array.astype(backend.dtype) for array in operands(image_shape))
        return CompiledFunction(step, backend).run(*inputs)


def assert_as_in_float64(backend, block, image_shape):
    ours = run(backend, block, image_shape)
    exact = run(gen_backend("cpu", datatype=np.float64), block, image_shape)
    for i, (got, expected) in enumerate(zip(ours.results, exact.results, strict=True)):
        assert_close(got.get(), expected.get(), f"result {i}", bound=3e-5)


@pytest.mark.parametrize(("samples", "height", "width"), [(7, 5, 6), (1, 9, 7), (2, 41, 23)])
@pytest.mark.parametrize("block", BLOCKS)
def test_a_block_and_its_gradients(block, samples, height, width):
    assert_as_in_float64(start(threads=3), block, (samples, CHANNELS, height, width))


@pytest.mark.parametrize("block", ["channel-norm", "excited", "scaled-residual"])
def test_the_checker_follows_the_fused_nodes(mkl, block):
    shape = (3, CHANNELS, 5, 6)
    run_audited(run(mkl, block, shape), operands(shape), 0)


def test_narrower_vectors(monkeypatch):
    assert_as_in_float64(start("baseline", monkeypatch), "stored-mask", (3, CHANNELS, 7, 6))


def test_the_backward_pass_computes_an_activation_again(mkl):
    shape = (7, CHANNELS, 5, 6)
    nodes = run(mkl, "hardswish", shape).plan.graph.nodes
    stored = [
        y for n in nodes if n.origin.phase == "fprop" for y in n.outputs if y.shape[2:] == (3, 4)
    ]
    assert {y.dtype.name for y in stored} == {"float32"}
    chains = [[member.op for member in node.members] for node in nodes]
    assert ["batch_norm"] not in chains and ["batch_norm_param_grads"] not in chains
    assert any({"conv_input_grad", "batch_norm", "batch_norm_param_grads"} <= {*c} for c in chains)


def test_squeeze_and_excite_stays_blocked(mkl):
    plan = run(mkl, "excited", (7, CHANNELS, 5, 6)).plan
    sums = [one for one in plan.launchers if any(m.op == "sum" for m in one.node.members)]
    assert [one.kernel.name for one in sums if one.node.outputs[-1].shape[0] == 7] == ["image"] * 2


def test_the_padding_of_the_channels_is_zero(mkl):
    x = ops.conv2d(mkl.ones((2, 3, 4, 4)), mkl.ones((CHANNELS, 3, 1, 1)), mkl.ones(CHANNELS))
    y = ops.batch_norm(x, mkl.zeros(CHANNELS), mkl.ones(CHANNELS), bias=mkl.ones(CHANNELS), eps=0)
    assert np.count_nonzero(view(y.buffer, y.value, y.layout)) == y.size


def test_a_layer_norm_over_the_channels_needs_no_transposition(mkl):
    plan = run(mkl, "channel-norm", (7, CHANNELS, 5, 6)).plan
    assert [one.kernel.name for one in plan.launchers].count("channel_norm") == 2
    assert all(node.op != "transpose" for node in plan.graph.nodes)

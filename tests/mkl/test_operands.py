"""No kernel runs without the memory that it reads or writes, whichever parameters train."""

import itertools

import numpy as np
import pytest

from neonish import ops
from neonish.backends import gen_backend
from neonish.backends.mkl.calls import MissingOperand
from neonish.backends.mkl.dnnl import Arg
from neonish.compiler.function import CompiledFunction
from neonish.core.buffer import Buffer
from neonish.core.layout import CONTIGUOUS
from neonish.layers import Activation, Affine, BatchNorm, Conv, GeneralizedCost, Pooling
from neonish.models import Model
from neonish.optimizers import GradientDescentMomentum
from neonish.transforms import Rectlin, SumSquared


def conv(**options):
    return Conv((3, 3, 8), padding=1, **options)


STACKS = {
    "norm-conv": lambda: [BatchNorm(), conv()],
    "norm-relu-conv": lambda: [BatchNorm(), Activation(Rectlin()), conv()],
    "norm-conv-pool": lambda: [BatchNorm(), conv(), Pooling(2)],
    "bias-conv": lambda: [conv(bias=True), conv()],
    "bias-relu-depthwise": lambda: [conv(bias=True, activation=Rectlin()), conv(groups=8)],
}


def after_one_step(backend_name, stack, frozen):
    rng = np.random.default_rng(0)
    x, target = rng.standard_normal((4, 3, 6, 6), "f4"), rng.standard_normal((4, 2), "f4")
    with gen_backend(backend_name, rng_seed=0):
        model = Model([*STACKS[stack](), Affine(2)], x.shape[1:])
        for parameter, is_frozen in zip(model.parameters(), frozen, strict=False):
            parameter.frozen = is_frozen
        model.fit([(x, target)], GeneralizedCost(SumSquared()), GradientDescentMomentum(0.1, 0), 1)
        return [parameter.get() for parameter in model.parameters()]


@pytest.mark.parametrize("stack", STACKS)
def test_every_pattern_of_frozen_parameters_trains_as_on_cpu(mkl, stack):
    for frozen in itertools.product((False, True), repeat=3):
        results = (after_one_step(name, stack, frozen) for name in ("mkl", "cpu"))
        for got, expected in zip(*results, strict=True):
            np.testing.assert_allclose(got, expected, atol=2e-5, err_msg=f"frozen: {frozen}")


def mean_of_a_convolution(x):
    running = x.backend.zeros(4), x.backend.ones(4)
    ops.batch_norm(ops.conv2d(x, x[:, :, :3, :3]), *running, training=True)
    return running[0] * 1


def filters_made_from_the_image(x):
    image = ops.batch_norm(x, None, None, training=True)
    return ops.conv2d(image, image[:, :, :3, :3] * 2)


@pytest.mark.parametrize("function", [mean_of_a_convolution, filters_made_from_the_image])
def test_a_fused_convolution_gives_what_its_members_give(mkl, function):
    x = np.random.default_rng(0).standard_normal((4, 3, 6, 6), "f4")
    fused = CompiledFunction(function, mkl).run(x).results[0].get()
    np.testing.assert_allclose(fused, function(mkl.array(x)).get(), atol=1e-4)


@pytest.mark.parametrize("y", [{}, {"y": None}, {"y": 0}, {"y": Buffer(0, 16, None)}])
def test_a_call_without_a_required_pointer_is_refused(mkl, y):
    with pytest.raises(MissingOperand, match=r"softmax of softmax\.c .* 'y' is missing"):
        mkl.call(mkl.source("softmax.c"), "softmax", x=mkl.ones(4).buffer, **y)


def test_a_pointer_is_optional_only_for_the_entry_point_that_says_so(mkl):
    source, buffer = mkl.source("cross_entropy.c", INDEX="int"), mkl.ones(4).buffer
    operands = dict.fromkeys(("x", "labels", "y"), buffer)
    mkl.call(source, "cross_entropy", **operands)
    with pytest.raises(MissingOperand, match="'dy' is missing"):
        mkl.call(source, "cross_entropy_grad", **operands)


def test_a_onednn_primitive_without_an_operand_is_refused(mkl):
    if "oneDNN" in mkl.missing:
        pytest.skip("oneDNN is missing")
    library, buffer = mkl.need_dnnl(), mkl.ones(4).buffer
    copy = library.reorder(*[library.describe((4,), CONTIGUOUS)] * 2)
    with pytest.raises(MissingOperand, match="'DST' is missing"):
        copy.bind({Arg.SRC: buffer, Arg.DST: Buffer(0, 16, None)}, buffer)
    with pytest.raises(RuntimeError, match="failed with status"):
        copy.bind({Arg.SRC: buffer}, buffer)()

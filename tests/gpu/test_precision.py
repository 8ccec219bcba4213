"""The audit of the lower precisions: it passes what cuDNN rightly does, and no more."""

import numpy as np
import pytest

from neonish import NumericalError, check
from neonish.checking.audit import run_audited
from neonish.compiler.function import CompiledFunction
from neonish.core.dispatch import apply
from neonish.layers import GPT, Activation
from neonish.models import Model
from neonish.transforms import Softmax
from tests.gpu import models, survey
from tests.gpu.emulator import libraries
from tests.gpu.emulator.device import HostDevice

WINDOW = {"stride": (1, 1), "padding": (0, 0), "dilation": (1, 1), "groups": 1}


def audited_filter_gradient(backend, size=1.0, samples=300):
    """Its terms are all positive, so the sum is far larger than the error of its operands."""
    rng = np.random.default_rng(0)
    x = rng.uniform(0.5, 1, (samples, 3, 8, 8)).astype(np.float32)
    dy = size * rng.uniform(0.5, 1, (samples, 10, 6, 6)).astype(np.float32)

    def gradient(x, dy):
        return apply("conv_weight_grad", x, dy, shape=(10, 3, 3, 3), **WINDOW)

    program, arrays = CompiledFunction(gradient, backend).prepare(x, dy)
    run_audited(program, arrays)
    return program.results[0].get()


@pytest.mark.parametrize("precision", ["tf32", "bf16", "fp16"])
def test_a_filter_gradient_that_cudnn_rounds_is_no_fault(make_gpu, precision):
    found = audited_filter_gradient(make_gpu(precision=precision))
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, 300 * 36 * 0.75**2, rtol=0.015)


def test_an_overflow_in_fp16_is_no_fault(make_gpu):
    assert np.isposinf(audited_filter_gradient(make_gpu(precision="fp16"), size=100)).all()


def test_a_filter_gradient_that_is_two_percent_off_is_one(make_emulated, monkeypatch):
    right = libraries.blend
    monkeypatch.setattr(libraries, "blend", lambda c, alpha, *rest: right(c, 1.02 * alpha, *rest))
    with pytest.raises(NumericalError, match="cudnn:BackwardFilter"):
        audited_filter_gradient(make_emulated(device=HostDevice(), precision="bf16"))


def test_a_float32_residual_is_not_rounded(make_gpu):
    backend, x = make_gpu(precision="bf16"), np.full((2, 8), 1 + 2.0**-12, np.float32)
    w = backend.zeros((8, 8))
    np.testing.assert_array_equal(CompiledFunction(lambda x: x + x @ w, backend)(x).get(), x)


def test_the_checker_passes_a_transformer_whose_norms_and_attention_write_bf16(make_gpu):
    backend, ids = make_gpu(precision="bf16"), np.arange(8, dtype=np.int32).reshape(2, 4) % 5
    model = Model([GPT(5, width=8, heads=2, depth=1, max_length=4), Activation(Softmax())])
    launched, build = [], backend.build
    backend.build = lambda kernels: (launched.extend(kernels), build(kernels))
    report = check(model, [(ids, ids[::-1])], backends=[backend], steps=1, **models.training())
    assert report.ok, str(report)
    in_bf16 = {s.name for s in survey.sources_of(launched) if "typedef BFloat" in s.text}
    assert {"layer_norm", "attention"} <= in_bf16

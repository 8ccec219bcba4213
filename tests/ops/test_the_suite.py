"""The suite fails when a kernel is made wrong, in each of the ways in which real ones have been."""

from dataclasses import replace

import numpy as np
import pytest

from neonish import unchecked
from neonish.backends import reference
from neonish.core.op import OPS
from tests.consistency.planting import to_tf32
from tests.ops.case import op
from tests.ops.cases import CASES
from tests.ops.harness import check, run_as_plan, run_eagerly
from tests.ops.test_reference import assert_finite_differences_agree

RIGHT = dict(reference.functions())


def in_tf32(x, w, *bias, **attrs):
    return RIGHT["conv2d"](to_tf32(x), to_tf32(w), *bias, **attrs)


def one_element_off(x, dy, **attrs):
    dw = RIGHT["conv_weight_grad"](x, dy, **attrs)
    dw.flat[-1] += 0.01
    return dw


def wrong_at_24_channels(dy, w, **attrs):
    return RIGHT["conv_input_grad"](dy, w[..., ::-1] if w.shape[1] == 24 else w, **attrs)


def last_maximum(x, **attrs):
    return RIGHT["max_pool_index"](x + 1e-6 * np.indices(x.shape)[-1], **attrs)


def unbiased(x):
    return x.mean(axes := (0, *range(2, x.ndim))), x.var(axes, ddof=1)


def last_repeat_wins(dy, indices, shape, **attrs):
    dx = np.zeros(shape)
    dx[indices] = dy
    return dx


FAULTS = [  # the op, its wrong kernel, and the cases that must notice
    ("conv2d", in_tf32, "conv2d"),
    ("conv_weight_grad", one_element_off, "conv2d"),
    ("conv_input_grad", wrong_at_24_channels, "conv2d"),
    ("relu", lambda x: np.fmax(x, 0), "relu"),
    ("max_pool_index", last_maximum, "max_pool2d"),
    ("batch_moments", unbiased, "batch_norm"),
    ("take_grad", last_repeat_wins, "embedding"),
    ("softmax", lambda x, axis: np.exp(x) / np.exp(x).sum(axis, keepdims=True), "softmax"),
]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("run", [run_eagerly, run_as_plan])
@pytest.mark.parametrize(("name", "kernel", "prefix"), FAULTS, ids=[f[0] for f in FAULTS])
def test_a_wrong_kernel_fails(backend, name, kernel, prefix, run):
    def check_all():
        for case in CASES:
            if case.name.startswith(prefix):
                check(backend, case, run)

    backend.override(name, kernel)
    with pytest.raises(AssertionError, match=rf"{prefix}.*: (output|gradient) \d"), unchecked():
        check_all()  # without the audit, which would speak first


@pytest.mark.parametrize(
    ("shift", "message"), [(4, "missed its buffer"), (-4, "missed its buffer"), (None, "output 0")]
)
def test_a_stray_or_a_missing_write_fails(cpu, monkeypatch, shift, message):
    def launch(calls):
        write = cpu.write

        def misplaced(buffer, *arguments):
            if shift:
                write(type(buffer)(buffer.address + shift, buffer.nbytes, buffer.owner), *arguments)
                write(buffer, *arguments)

        with monkeypatch.context() as patch:
            patch.setattr(cpu, "write", misplaced)
            cpu.sequence(calls)()

    monkeypatch.setattr(cpu, "launch", launch)
    with pytest.raises(AssertionError, match=message):
        check(cpu, op("negative", (5,)))


def assert_pytorch_agrees(case):
    pytest.importorskip("tests.ops.test_against_pytorch").assert_pytorch_agrees(case)


@pytest.mark.parametrize("judge", [assert_finite_differences_agree, assert_pytorch_agrees])
def test_a_wrong_gradient_rule_fails(monkeypatch, judge):
    """All backends share the rules, so only the outside oracles can see this."""
    wrong = replace(OPS["tanh"], gradient=lambda saved, dy: [dy * (1.001 - saved.output**2)])
    monkeypatch.setitem(OPS, "tanh", wrong)
    with pytest.raises(AssertionError, match="gradient 0"):
        judge(op("tanh", (3, 4)))

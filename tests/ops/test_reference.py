"""Backends that agree may all be wrong. Here the reference meets finite differences."""

import numpy as np
import pytest
from hypothesis import given

from neonish import autograd, ops
from neonish.core.op import OPS
from neonish.core.trace import trace
from tests.ops.cases import CASES, DRAWN
from tests.ops.harness import (
    differentiated,
    float64_reference,
    forward,
    forward_and_backward,
    is_float,
    sample,
)


def assert_finite_differences_agree(case):
    """Along a random direction for each input, so that two runs test a whole gradient."""
    inputs, heads, expected = sample(case)
    rng, step = np.random.default_rng(0), 1e-8 if case.kinks else 1e-6

    def objective(position, shift):
        with float64_reference() as backend, autograd.train_mode():
            moved = [x + shift if i == position else x for i, x in enumerate(inputs)]
            outputs = forward(case, [backend.array(x) for x in moved])
        pairs = zip(outputs, heads, strict=True)
        return sum(np.sum(y.get() * head) for y, head in pairs if is_float(y))

    for i in differentiated(case, inputs):
        direction = rng.normal(size=inputs[i].shape)
        measured = (objective(i, step * direction) - objective(i, -step * direction)) / (2 * step)
        terms = expected.get(f"gradient {i}", 0) * direction
        allowed = 1e-6 * max(np.abs(terms).sum(), 1)
        assert np.sum(terms) == pytest.approx(measured, abs=allowed), f"{case}: gradient {i}"


@pytest.mark.parametrize("case", [case for case in CASES if not case.not_smooth], ids=repr)
def test_finite_differences_agree(case):
    assert_finite_differences_agree(case)


@pytest.mark.parametrize("family", DRAWN)
def test_finite_differences_agree_on_drawn_shapes(family):
    @given(DRAWN[family])
    def agree(case):
        if not case.not_smooth:
            assert_finite_differences_agree(case)

    agree()


def test_every_op_of_the_table_has_cases():
    covered = set()
    for case in CASES:
        inputs, heads, _ = sample(case)
        traced = trace(
            float64_reference(), lambda x, dy, c=case: forward_and_backward(c, x, dy), inputs, heads
        )
        covered.update(node.op for node in traced.graph.nodes)
    # Conversions are tested with the layouts, and exchanges with several processes.
    elsewhere = {"convert", "copy", *(name for name, op in OPS.items() if op.communicates)}
    assert set(OPS) - covered - elsewhere == set()


def test_every_public_op_is_called_by_a_case(monkeypatch):
    called = set()

    def spy(name, function):
        return lambda *args, **kwargs: called.add(name) or function(*args, **kwargs)

    for name in ops.__all__:
        monkeypatch.setattr(ops, name, spy(name, getattr(ops, name)))
    for case in CASES:
        trace(float64_reference(), lambda x, c=case: forward(c, x), sample(case).inputs)
    assert set(ops.__all__) - called == set()

"""A tensor remembers its logits or its labels only for as long as they agree with it."""

import numpy as np
import pytest

from neonish import ops
from neonish.compiler.function import CompiledFunction
from neonish.transforms import CrossEntropyBinary, CrossEntropyMulti

LOGITS, LABELS = np.log([[1.0, 3]]), np.array([1])  # the label's probability is 3/4 by either
COST = -np.log(0.75)


@pytest.fixture(params=["eager", "plan"])
def run(request, cpu):
    def run(function, *arrays):
        function = CompiledFunction(function, cpu) if request.param == "plan" else function
        return function(*map(cpu.array, arrays)).item()

    return run


@pytest.mark.parametrize(
    ("squash", "cost", "expected"),
    [
        (ops.softmax, CrossEntropyMulti(), COST),
        (ops.sigmoid, CrossEntropyBinary(), COST + np.log(2)),
    ],
)
def test_overwritten_logits_are_forgotten(run, squash, cost, expected):
    def function(logits, labels):
        y = squash(logits)
        logits.set(0)
        return cost(y, labels)

    assert run(function, LOGITS, LABELS) == pytest.approx(expected)


def test_overwritten_labels_are_forgotten(run):
    def function(logits, labels):
        t = ops.one_hot(labels, 2)
        labels[0] = 0
        return CrossEntropyMulti()(ops.softmax(logits), t)

    assert run(function, LOGITS, LABELS) == pytest.approx(COST)


def test_logits_that_are_left_alone_give_a_cost_beyond_the_range_of_a_probability(run):
    cost = run(lambda x, t: CrossEntropyMulti()(ops.softmax(x), t), [[1000.0, 0]], LABELS)
    assert cost == 1000


def test_logits_that_another_library_may_write_are_forgotten(cpu):
    logits = cpu.array(LOGITS)
    y = ops.softmax(logits)
    np.from_dlpack(logits)
    assert y.logits is None


def test_a_plan_reads_the_captured_targets_as_they_are_now(cpu):
    t = ops.one_hot(np.array([0]), 2)
    cost = CompiledFunction(lambda x: CrossEntropyMulti()(ops.softmax(x), t), cpu)
    assert cost(LOGITS).item() == pytest.approx(np.log(4))
    t.set([[0, 1]])
    assert cost(LOGITS).item() == pytest.approx(COST)

"""A replayed function does what the eager one would."""

import numpy as np
import pytest

from neonish import SlowPathWarning, autograd, ops
from neonish.compiler.function import CompiledFunction
from neonish.core.configurable import Configurable
from neonish.core.context import attributed_to, context
from neonish.core.trace import trace


class Counted:
    """A compiled function that counts its traces."""

    def __init__(self, backend, function):
        self.traces, self._function = 0, function
        self._compiled = CompiledFunction(self._traced, backend)

    def _traced(self, *args):
        self.traces += 1
        return self._function(*args)

    def __call__(self, *args):
        return self._compiled(*args)


def test_it_is_traced_once_for_each_signature(cpu):
    scaled = Counted(cpu, lambda x, factor: x * factor)
    for _ in range(2):
        assert scaled(np.ones(2), 2).get().tolist() == [2, 2]
        assert scaled(np.ones(3), 2).get().tolist() == [2, 2, 2]
        assert scaled(np.ones(2), 3).get().tolist() == [3, 3]
        assert scaled(np.ones(2, int), 2).dtype.kind == "i"
        assert scaled(np.ones(2, int), 2.0).dtype.kind == "f"
        with autograd.train_mode():
            scaled(np.ones(2), 2)
    assert scaled.traces == 6


def test_the_least_recently_used_plan_is_dropped_when_the_cache_is_full(cpu, monkeypatch):
    negated = Counted(cpu, ops.negative)
    one_plan = negated._compiled.prepare(np.ones(1))[0].nbytes
    monkeypatch.setattr("neonish.compiler.function.CACHE_BYTES", one_plan)  # beside the largest
    for size in (1, 2, 1, 3, 1):
        negated(np.ones(size))
    assert negated.traces == 3
    with pytest.warns(SlowPathWarning, match="again and again"):
        negated(np.ones(2))
    assert negated.traces == 4


def test_captured_tensors_stay_live_and_results_are_copies(backend):
    weight = backend.array([1.0, 2])
    scaled = Counted(backend, lambda x: {"y": [x * (weight + 1)], "x": x, "weight": weight, "n": 3})
    first = scaled(np.ones(2))
    weight.set([5, 6])
    second = scaled(np.full(2, 2.0))
    assert [first["y"][0].get().tolist(), second["y"][0].get().tolist()] == [[2, 3], [12, 14]]
    assert first["x"].get().tolist() == [1, 1] and first["weight"].get().tolist() == [1, 2]
    assert (scaled.traces, second["n"]) == (1, 3)


def test_a_changed_attribute_is_traced_anew(cpu):
    class Scale(Configurable):
        def __call__(self, x):
            self.watch()
            return x * self.factor

    used, unused = Scale(), Scale()
    used.factor = 2
    scaled = Counted(cpu, used)
    scaled(np.ones(1))
    used.factor = unused.factor = 2
    assert (scaled(np.ones(1)).item(), scaled.traces) == (2, 1)
    used.factor = 3
    assert (scaled(np.ones(1)).item(), scaled.traces) == (3, 2)


def test_an_override_reaches_plans_that_exist(backend):
    rectified = CompiledFunction(lambda x: ops.relu(x - 3) + 1, backend)
    assert rectified(np.ones(1)).item() == 1
    backend.override("relu", np.abs)
    assert rectified(np.ones(1)).item() == 3
    backend.override("relu", None)
    assert rectified(np.ones(1)).item() == 1


def test_tracing_changes_nothing(cpu):
    count = cpu.array(0)
    traced = trace(cpu, lambda: count.set(count + 1))
    assert count.item() == 0 and len(traced.graph.updates) == 1


def test_reading_a_value_points_at_the_line(cpu):
    def choose(x):
        return x if x.sum() > 0 else -x

    with pytest.raises(RuntimeError, match=r"test_tracing\.py:\d+: `return x if x\.sum\(\) > 0"):
        trace(cpu, choose, np.ones(2))
    assert context.trace is None and not context.backends


def test_a_tensor_that_leaks_from_a_trace_says_so(cpu):
    leaked = []
    trace(cpu, lambda x: leaked.append(x + 1), np.ones(2))
    with pytest.raises(RuntimeError, match="used after the trace"):
        leaked[0] * 2
    with pytest.raises(RuntimeError, match="from an earlier trace"):
        trace(cpu, lambda: leaked[0] * 2)


def test_a_bad_index_commits_nothing(backend):
    table, total = backend.array([[1.0], [2]]), backend.array(0.0)

    def add_up(ids):
        with attributed_to("words"):
            total.set(total + ops.embedding(ids, table).sum())

    compiled = CompiledFunction(add_up, backend)
    with pytest.raises(ValueError, match="embedding in layer 'words': id 2 in row 1"):
        compiled(np.array([1, 2]))
    compiled(np.array([1, 1]))
    assert total.item() == 4


def test_backward_and_random_numbers_work_inside(make_backend):
    def gradients(wrap):
        backend = make_backend()
        weight = backend.ones(64)
        weight.attach_grad("add")

        def step():
            with autograd.record():
                y = ops.dropout(weight)
            y.backward()

        step = wrap(step, backend)
        return [step() or weight.grad.get() for _ in range(3)]

    first, *later = replayed = gradients(CompiledFunction)
    np.testing.assert_array_equal(replayed, gradients(lambda step, backend: step))
    assert (later[0] != 2 * first).any()


def test_nodes_know_their_layer_and_phase(cpu):
    def gradient(x):
        x.attach_grad()
        with autograd.record(), attributed_to("c1"):
            y = ops.relu(x)
        return autograd.gradients(y, [x])

    graph = trace(cpu, gradient, np.ones(2)).graph
    assert "= relu(%0)  # fprop c1" in str(graph)
    assert graph.nodes[-1].op == "relu_grad" and graph.nodes[-1].origin == (
        ("c1",),
        "bprop",
        "relu",
    )

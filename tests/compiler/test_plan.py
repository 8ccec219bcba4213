"""Updates in place, work that is kept between runs, and whole random programs."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from neonish import ops
from neonish.backends import create_backend
from neonish.compiler.function import CompiledFunction
from tests.ops.harness import guarded_memory

START = np.random.default_rng(0).normal(size=(3, 5, 5))


def assert_replay_equals_eager(backend, function):
    """`function(x, a, b, c)` may assign to the last three. Between two runs, `c` is replaced."""

    def history(backend, wrap):
        state, seen = [backend.array(values) for values in START], []
        call = wrap(lambda x: function(x, *state), backend)
        for run in range(4):
            results = call(backend.array(START[0].T + run)) or ()
            seen.append([tensor.get() for tensor in (*results, *state)])
            if run == 1:
                state[2].set(START[1].T)
        return seen

    expected = history(create_backend("cpu"), lambda call, _: call)
    with guarded_memory(backend):
        replayed = history(backend, CompiledFunction)
    np.testing.assert_allclose(replayed, expected, rtol=1e-4, atol=1e-4)


def rotate(x, a, b, c):
    old = a.detach()
    a.set(b), b.set(c), c.set(old)


def return_the_old_value(x, a, b, c):
    old = a.reshape(25).reshape(5, 5)
    a.set(a + x)
    return old, a


def read_the_old_value_later(x, a, b, c):
    old = a.detach()
    a.set(a + 1)
    b.set(old.T @ a)


def one_value_for_two_targets(x, a, b, c):
    shared = a + b
    a.set(shared), b.set(shared)
    return [shared]


def assign_twice(x, a, b, c):
    a.set(x), a.set(a * 2), b.set(b)


def transpose_in_place(x, a, b, c):
    a.set(a.T), b.set(b @ b / 5)


def broadcast_from_itself(x, a, b, c):
    a.set(a - a[0]), b.set(b + b.sum(0) / 5)


def assign_what_never_changes(x, a, b, c):
    a.set(ops.tanh(c)), b.set(2)


def assign_to_a_part(x, a, b, c):
    a[1:, ::2] = a[:-1, ::2] + x[0, 0]


def cross_in_one_fusion(x, a, b, c):
    total = a + b
    difference = total - 2 * b
    a.set(total * 0.5), b.set(difference * a * 0.1)


def assign_to_a_temporary(x, a, b, c):
    doubled = x * 2
    before = doubled + 1
    doubled.set(c)
    return doubled, before


PROGRAMS = [
    rotate,
    return_the_old_value,
    read_the_old_value_later,
    one_value_for_two_targets,
    assign_twice,
    transpose_in_place,
    broadcast_from_itself,
    assign_what_never_changes,
    assign_to_a_part,
    cross_in_one_fusion,
    assign_to_a_temporary,
]


@pytest.mark.parametrize("function", PROGRAMS)
def test_updates_mean_what_they_do_eagerly(backend, function):
    assert_replay_equals_eager(backend, function)


STEPS = {
    "add": lambda a, b: (a + b) * 0.5,
    "tanh": lambda a, b: ops.tanh(a * b),
    "product": lambda a, b: ops.tanh(a @ b / 5),
    "transpose": lambda a, b: a.T,
    "view": lambda a, b: a.reshape(25).reshape(5, 5),
    "centre": lambda a, b: a - b.mean(0),
    "assign": None,
}
PICK = st.integers(0, 99)


def test_random_programs(backend):
    @settings(max_examples=settings().max_examples * (1 if backend.kernels else 5))
    @given(st.lists(st.tuples(st.sampled_from([*STEPS, "assign"]), PICK, PICK), max_size=10))
    def agree(steps):
        def function(*inputs):
            values = list(inputs)
            for name, first, second in steps:
                source = values[second % len(values)]
                if name == "assign":
                    inputs[1 + first % 3].set(source)
                else:
                    values.append(STEPS[name](values[first % len(values)], source))
            return values[-2:]

        assert_replay_equals_eager(backend, function)

    agree()


def test_an_update_needs_no_copy_when_nobody_reads_the_old_value(cpu):
    target = cpu.zeros(3)
    plan = CompiledFunction(lambda x: target.set(-x), cpu).run(np.ones(3)).plan
    assert [one.node.op for one in plan.launchers] == ["negative"]
    assert plan.launchers[0].operands.outputs[0].address == target.buffer.address


def test_what_follows_from_weights_alone_is_redone_only_when_they_change(backend):
    weight, calls = backend.ones(3), []
    backend.override("exp", lambda x: calls.append(1) or np.exp(x))
    infer = CompiledFunction(lambda x: x * ops.exp(weight), backend)
    train = CompiledFunction(lambda: weight.set(weight + 1), backend)

    def outputs():
        return [np.log(infer(np.ones(3)).get()[0]) for _ in range(2)]

    assert outputs() == pytest.approx([1, 1])
    train()
    assert outputs() == pytest.approx([2, 2])
    weight[0] = 3
    assert outputs() == pytest.approx([3, 3])
    assert len(calls) == 3


@pytest.mark.parametrize(
    ("function", "x", "w"),
    [
        (ops.conv2d, (2, 33, 9, 9), (33, 33, 3, 3)),
        (ops.conv2d, (2, 3, 9, 9), (17, 3, 5, 5)),
        (ops.conv2d, (2, 33, 4, 4), (17, 33, 1, 1)),
        (ops.linear, (2, 33), (17, 33)),
    ],
)
def test_packed_weights_follow_the_weights(backend, function, x, w):
    weight = backend.ones(w)
    compiled = CompiledFunction(lambda x: function(x, weight), backend)
    before = compiled(np.ones(x)).get()
    weight.set(-2)
    np.testing.assert_allclose(compiled(np.ones(x)).get(), -2 * before, rtol=1e-5)

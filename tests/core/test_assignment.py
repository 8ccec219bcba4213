"""No gradient and no update is lost: assignment, `+=`, NumPy's functions, gradient penalties."""

import copy
import pickle

import numpy as np
import pytest

from neonish import autograd, hybridize, ops
from neonish.compiler.function import CompiledFunction
from neonish.core.trace import trace
from neonish.layers import Affine, Layer, Linear
from neonish.models import Model
from neonish.ops.recurrent import recurrent
from neonish.transforms import Tanh


def leaf(backend, values):
    tensor = backend.array(np.array(values, float))
    tensor.attach_grad()
    return tensor


@pytest.fixture(params=["eager", "whole step", "forward only"])
def gradient_of(request, backend):
    """(function, values) -> the gradient of the function's sum, in two steps."""

    def gradient_of(function, values):
        w = leaf(backend, values)
        forward = hybridize(function) if request.param == "forward only" else function

        def step():
            with autograd.record():
                loss = forward(w).sum()
            loss.backward()

        run = hybridize(step) if request.param == "whole step" else step
        run()
        run()
        return w.grad.tolist()

    return gradient_of


def filled(w):
    out = w.backend.zeros(2)
    out[:] = w
    return out * 2


def recurrence(w):
    out = w.backend.ones(3)
    for i in (1, 2):
        out[i] = out[i - 1] * w[i - 1]
    return out


def accumulated(w):
    out = w.backend.zeros(2)
    out[0] += w[1] * 3
    out[:] *= w
    out += w
    return out


def masked(w):
    y = ops.exp(w * 0) * w
    y[0] = 0
    return y


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (filled, [2, 2]),
        (recurrence, [6, 2]),  # 1 + a + ab
        (accumulated, [16, 7]),  # 3ab + a + b
        (masked, [0, 1]),
        (lambda w: np.einsum("i,i->", w, w), [4, 10]),
        (lambda w: np.cumsum(np.sort(-w)), [-1, -2]),
        (lambda w: np.where(w > 3, w, 0) + np.mean(w), [1, 2]),
    ],
)
def test_the_gradient_arrives(gradient_of, function, expected):
    assert gradient_of(function, [2, 5]) == expected


@pytest.mark.parametrize("function", [np.asarray, np.linalg.norm, lambda w: w.backend.array(w)])
def test_numpy_refuses_to_drop_a_gradient(cpu, function):
    w = leaf(cpu, [3, 4])
    with autograd.record(), pytest.raises(RuntimeError, match="would drop its gradient"):
        function(w)
    function(w)


def test_numpy_gives_its_own_results_where_no_gradient_is_at_stake(cpu):
    x = cpu.array([[4, 5, 9]])
    assert (np.mean(x), np.sum(x, dtype=np.int8), np.median(x), np.shape(x)) == (6, 18, 5, (1, 3))
    assert np.concatenate([x, x]).tolist() == [[4, 5, 9]] * 2


@pytest.mark.parametrize("compiled", [False, True])
def test_state_that_is_assigned_to_is_truncated_at_each_backward(backend, compiled):
    w, state = leaf(backend, [2]), backend.ones(1)

    def step():
        with autograd.record():
            h = state * w
            state[:] = h * 1
        h.backward()

    run = hybridize(step) if compiled else step
    for expected in (1, 2, 4):
        run()
        assert w.grad.item() == expected
    assert not state.requires_grad


def test_set_stores_values_alone_and_never_erases_a_history(cpu):
    w, state = leaf(cpu, [2]), cpu.zeros(1)
    with autograd.record():
        y = w * 3
        assert not state.set(y).requires_grad
        with pytest.raises(RuntimeError, match=r"x\[\.\.\.\] = values"):
            y.set(0)
        with pytest.raises(RuntimeError, match="a parameter cannot take on a history"):
            w[0] = y[0]


@pytest.mark.parametrize("compiled", [False, True])
def test_augmented_assignment_updates_parameters_and_gradients(backend, compiled):
    model = Model([Linear(2)], (3,))
    before = model.state_dict()["Linear_0.W"]

    def step():
        with autograd.record():
            loss = model(np.ones((1, 3))).sum()
        loss.backward()
        for w in model.parameters():
            w.grad *= 0.5
            w -= w.grad

    (hybridize(step) if compiled else step)()
    np.testing.assert_allclose(model.state_dict()["Linear_0.W"], before - 0.5, 1e-6)


@pytest.mark.parametrize("wrap", [lambda step: step, hybridize], ids=["eager", "hybridized"])
def test_a_loop_updates_the_buffers_of_an_optimizer_written_by_hand(cpu, wrap):
    velocities = [cpu.ones(1), cpu.zeros(1)]

    @wrap
    def step():
        for velocity in velocities:
            velocity *= 0.5
            velocity += 1

    step(), step()
    assert [velocity.item() for velocity in velocities] == [1.75, 1.5]


def test_augmented_assignment_changes_nothing_else(cpu):
    class Doubled(Layer):
        def forward(self, x):
            x += x
            return x

    x = y = cpu.ones(1)
    with autograd.record():
        y += 1
    w = leaf(cpu, [[1]])
    assert (x.item(), y.item(), Doubled()(w).item(), w.item()) == (1, 2, 2, 1)
    with autograd.record(), pytest.raises(RuntimeError, match="move an update out of the block"):
        w -= 1


def test_gradients_that_are_equal_can_be_scaled_one_by_one(cpu):
    a, b, head = leaf(cpu, [1]), leaf(cpu, [2]), cpu.ones(1)
    with autograd.record():
        y = a + b
    found = autograd.gradients(y, [a, b], head)
    for gradient in found:
        gradient *= 3
    assert [x.item() for x in (*found, head)] == [3, 3, 1]


def test_a_plan_writes_a_slice_in_place_at_a_run_time_offset(backend):
    cache = backend.zeros((2, 3, 500, 8))

    def write(k, position):
        cache[:, :, position] = k
        return cache[0, 0, :3, 0]

    compiled = CompiledFunction(write, backend)
    for position in (2, 0):
        program = compiled.run(np.full((2, 3, 8), position + 1.0), np.array(position))
    assert program.results[0].tolist() == [1, 0, 3]
    large = [one.node.op for one in program.plan.launchers if one.node.output.size >= cache.size]
    assert large == ["put_rows"] and program.plan.arena_bytes < cache.value.nbytes() / 2
    with pytest.raises(ValueError, match="index 500"):
        compiled.run(np.full((2, 3, 8), 9.0), np.array(500))
    assert cache.get().sum() == 4 * 2 * 3 * 8


def test_backward_through_many_slices_makes_few_whole_tensors(cpu):
    def function(x):
        x.attach_grad()
        with autograd.record():
            y = ops.stack([x[:, i] for i in range(100)])
        return autograd.gradients(y, [x])

    nodes = trace(cpu, function, np.ones((2, 100, 3))).graph.nodes
    assert sum(node.output.size for node in nodes) < 20 * 600


def critic_and_input(backend):
    return Model([Affine(4, activation=Tanh()), Affine(1)], (3,)), leaf(backend, np.eye(3))


@pytest.mark.parametrize("stored", [False, True])
def test_a_gradient_penalty_without_create_graph_is_an_error(cpu, stored):
    critic, x = critic_and_input(cpu)
    with autograd.record():
        out = critic(x).sum()
        out.backward(retain_graph=True)
        g = x.grad if stored else autograd.gradients(out, [x], retain_graph=True)[0]
        constant, penalised = out + (g.detach() ** 2).sum(), out + (g**2).sum()
    with pytest.raises(RuntimeError, match="create_graph=True"):
        penalised.backward(retain_graph=True)
    constant.backward()


def test_higher_derivatives_for_a_tensor_in_the_middle(gradient_of):
    def third(w):
        with autograd.record():
            x = w * 1
            (slope,) = autograd.gradients(x**4, [x], create_graph=True)
            return autograd.gradients(slope, [x], create_graph=True)[0]

    assert gradient_of(third, [2, -1]) == [48, -24]


def test_a_missing_second_derivative_is_named(cpu):
    critic, x = critic_and_input(cpu)

    def rnn(x):
        return recurrent(x[None], np.eye(3), np.zeros((1, 3)), cell="rnn")[0]

    for function, name in ((rnn, "recurrent_grad"), (critic.hybridize(), "a hybridized call")):
        with autograd.record():
            (g,) = autograd.gradients(function(x).sum(), [x], create_graph=True)
            penalty = (g * g).sum()
        with pytest.raises(NotImplementedError, match=f"no second derivative through {name}"):
            penalty.backward()


@pytest.mark.parametrize("twin_of", [copy.copy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_tensor_can_be_copied_and_pickled(backend, twin_of):
    w, ids = leaf(backend, [1, 2]), backend.array([2**40])
    w.frozen = True
    twin = twin_of(w)
    w.set(0)
    assert (twin.tolist(), twin.grad_mode, twin.frozen) == ([1, 2], "write", True)
    assert twin_of(ids).tolist() == [2**40]


def test_methods_follow_numpy(cpu):
    array = np.array([4, -5, 6])
    x = cpu.array(array)
    for function in (
        lambda x: x.copy().transpose(0),
        lambda x: (x & 1) + (3 | x) + (x ^ 9) + ~x + (x << 2) + (x >> 1),
        lambda x: x // 4 + x % 4 + 17 // x + 17 % x,
        lambda x: x.clip(0, 5).cumsum().repeat(2).ravel().argsort(),
        lambda x: x.reshape(1, 3).swapaxes(0, 1).squeeze().std().round(2),
    ):
        np.testing.assert_allclose(function(x).get(), function(array), 1e-6)
    assert x.copy([1, 2, 3]) is x and x.tolist() == [1, 2, 3]  # as in neon

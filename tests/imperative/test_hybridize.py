"""A hybridized function or layer does what the eager one does."""

import copy

import numpy as np
import pytest

from neonish import Trainer, autograd, hybridize, ops
from neonish.core.sequences import Sequences
from neonish.layers import GRU, Affine, GeneralizedCost, Linear, LookupTable, Sequential
from neonish.optimizers import GradientDescentMomentum
from neonish.transforms import CrossEntropyMulti, Softmax, Tanh


def leaf(backend, values):
    tensor = backend.array(np.asarray(values, float))
    tensor.attach_grad()
    return tensor


def test_one_trace_for_each_signature(cpu):
    w = cpu.array(1.0)
    f = hybridize(lambda x, power=1: {"y": [x**power * w], "power": power})
    first = f(np.full(2, 3.0))
    w.set(2)
    assert f(np.full(2, 4.0))["y"][0].get().tolist() == [8, 8]
    assert first["y"][0].get().tolist() == [3, 3] and f.trace_count == 1
    assert f(np.ones(3))["power"] == 1 and float(f(np.array(3.0), power=2)["y"][0]) == 18
    assert f.trace_count == 3


def test_a_method_and_a_nested_call(cpu):
    class Scaler:
        factor = 3

        @hybridize
        def scale(self, x):
            return hybridize(ops.negative)(x) * self.factor

    assert float(Scaler().scale(cpu.array(2.0))) == -6


def test_setting_an_argument_reaches_the_caller(cpu):
    total = cpu.zeros(2)
    add = hybridize(lambda total, x: (total.set(total + x), x * 2)[1])
    assert [float(add(total, np.array(x))) for x in (1.0, 2.0)] == [2, 4]
    assert total.get().tolist() == [3, 3]


def test_backward_from_outside_through_calls_that_overlap(backend):
    def gradients(wrap):
        w, x = leaf(backend, [0.5, -1.0]), leaf(backend, [1.0, 2.0])
        cell = wrap(lambda h: (ops.tanh(h * w), h * 5))
        for _ in range(2):
            with autograd.record():
                h = x
                for _ in range(3):
                    h, _unused = cell(h)
            h.backward(np.array([1.0, 3.0]), retain_graph=True)
            h.backward(np.array([2.0, 1.0]))
        return np.stack([w.grad.get(), x.grad.get()]), cell

    found, cell = gradients(hybridize)
    np.testing.assert_allclose(found, gradients(lambda f: f)[0], rtol=1e-5)
    assert cell.trace_count == 1


def test_record_inside_and_backward_outside(cpu):
    w = leaf(cpu, 3)

    @hybridize
    def loss(x):
        with autograd.record():
            return w * w * x

    loss(np.array(2.0)).backward()
    assert float(w.grad) == 12


def test_logits_survive_the_way_out_of_a_plan(cpu):
    net = Sequential(Affine(2, init=np.array([[200.0], [0.0]]), activation=Softmax())).hybridize()
    with autograd.record():
        loss = GeneralizedCost(CrossEntropyMulti())(net(np.ones((1, 1))), np.array([1]))
    loss.backward()
    assert float(loss) == 200
    assert net.parameters()[0].grad.get().tolist() == [[1], [-1]]


def test_carried_state_lengths_and_sparse_gradients_through_a_hybridized_net(cpu):
    eager = Sequential([LookupTable(9, 3, sparse_grad=True), GRU(4), Affine(1, activation=Tanh())])
    ids = np.random.RandomState(0).randint(9, size=(3, 2, 4))
    batches = [Sequences(batch, np.array([4, 2], np.int32)) for batch in ids]
    eager(batches[0])
    nets = eager, copy.deepcopy(copy.deepcopy(eager).hybridize())
    for net in nets:
        trainer = Trainer(net, GradientDescentMomentum(0.5, 0.9))
        for x in batches:
            with autograd.record():
                y = net(x)
            assert y.lengths.get().tolist() == [4, 2]
            y.backward()
            trainer.step()
    for ours, theirs in zip(*(net.parameters() for net in nets), strict=True):
        np.testing.assert_allclose(ours.get(), theirs.get(), atol=1e-6)


def test_mistakes_are_named(cpu):
    w = leaf(cpu, 1)
    with pytest.raises(RuntimeError, match=r"test_hybridize.py:\d+: `.*float\(x\)"):
        hybridize(lambda x: float(x))(w)
    with pytest.raises(TypeError, match="hashable constants"):
        hybridize(lambda x: x)({1, 2})
    with autograd.record():
        hidden = w * 2
        with pytest.raises(ValueError, match="pass that as an argument"):
            hybridize(lambda: hidden * 3)()
        with pytest.raises(ValueError, match="id 9 in row 0"):
            LookupTable(9, 2).hybridize()(np.array([[9]]))
        layer = Linear(1).hybridize()
        y = layer(np.ones((1, 2)))
    layer.W.set(0)
    with pytest.raises(RuntimeError, match="overwritten between forward and backward"):
        y.backward()


@pytest.mark.parametrize(
    "wrap", [lambda function: function, hybridize], ids=["eager", "hybridized"]
)
def test_a_tensor_under_two_names_is_one_tensor(cpu, wrap):
    @wrap
    def double_and_add(a, b):
        a.set(a * 2)
        return a + b

    x, y = cpu.array(1.0), cpu.array(1.0)
    assert [float(double_and_add(x, x)), float(double_and_add(x, y))] == [4, 5]

    @wrap
    def add_to_both(a):
        a.set(a + 10)
        y.set(y + 100)
        return a + 0

    assert [float(add_to_both(a)) for a in (y, x, y)] == [111, 14, 321]


def test_a_constant_that_changes_before_backward_is_refused_if_backward_reads_it(cpu):
    x, factor, shift = leaf(cpu, [1, 1]), cpu.ones((2, 2)), cpu.ones(2)
    function = hybridize(lambda x: (x @ (factor * 2) + shift).sum())
    with autograd.record():
        first, second = function(x), function(x)
    shift.set(5)
    first.backward()
    assert x.grad.get().tolist() == [4, 4]
    factor.set(7)
    with pytest.raises(RuntimeError, match="overwritten between forward and backward"):
        second.backward()

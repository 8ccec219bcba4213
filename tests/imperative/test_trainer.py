"""Hand-written loops: against `fit`, against worked values, and with every kind of parameter."""

import numpy as np
import pytest

import neonish
from neonish import Trainer, autograd, ops
from neonish.data import ArrayIterator
from neonish.initializers import Constant
from neonish.layers import Affine, Conv, Dropout, GeneralizedCost, Linear, Pooling
from neonish.models import Model
from neonish.optimizers import Adam, GradientDescentMomentum, Schedule
from neonish.transforms import CrossEntropyMulti, Rectlin, Softmax

RNG = np.random.RandomState(0)
X, Y = RNG.randn(20, 1, 6, 6).astype(np.float32), RNG.randint(3, size=20)


def convnet():
    return Model(
        [
            Conv((3, 3, 4), batch_norm=True, activation=Rectlin()),
            Pooling(2),
            Dropout(0.75),
            Affine(3, bias=Constant(0), activation=Softmax()),
        ]
    )


def sgd(rate=1.0, momentum=0.0, **options):
    return GradientDescentMomentum(rate, momentum, **options)


def scalar(backend, value, mode="write"):
    tensor = backend.array(float(value))
    tensor.attach_grad(mode)
    return tensor


def backward(function):
    with autograd.record():
        loss = function()
    loss.backward()
    return loss


@pytest.fixture(params=["eager", "hybridized"])
def maybe_hybridize(request):
    return neonish.hybridize if request.param == "hybridized" else lambda function: function


def test_every_way_of_training_gives_the_costs_and_weights_of_fit(make_backend):
    def train(way):
        make_backend(batch_size=10)
        model, cost = convnet(), GeneralizedCost(CrossEntropyMulti())
        data, optimizer = ArrayIterator(X, Y, nclass=3), sgd(0.1, 0.9, schedule=Schedule([1], 0.5))
        if way == "fit":
            return model.fit(data, cost=cost, optimizer=optimizer, num_epochs=2).costs, model
        trainer = Trainer(model.parameters(), optimizer)

        def step(x, t):
            loss = backward(lambda: cost(model(x), t))
            trainer.step()
            return loss

        step = neonish.hybridize(step) if way == "function" else step
        model.hybridize(way == "net")
        costs = []
        for trainer.epoch in range(2):
            costs += [float(step(x, t)) for x, t in data]
        return costs, model

    wanted, fitted = train("fit")
    for way in ("eager", "function", "net"):
        costs, model = train(way)
        np.testing.assert_allclose(costs, wanted, rtol=1e-5, err_msg=way)
        for name, values in fitted.state_dict().items():
            np.testing.assert_allclose(model.state_dict()[name], values, atol=1e-5, err_msg=name)


def test_step_divides_by_n(cpu, maybe_hybridize):
    w = scalar(cpu, 1)
    trainer = Trainer([w], sgd())
    step = maybe_hybridize(lambda w, n: (backward(lambda: 6 * w), trainer.step(n)))
    step(w, 3), step(w, 2), step(w, cpu.array(6))
    assert float(w) == 1 - 2 - 3 - 1
    assert float(w.grad) == 6 and trainer.step_count == 3


def test_accumulated_gradients_start_again_after_a_step(cpu, maybe_hybridize):
    w = scalar(cpu, 0, "add")
    trainer = Trainer(w, sgd())
    accumulate = maybe_hybridize(lambda x: backward(lambda: x * w))
    step = maybe_hybridize(trainer.step)
    for _ in range(3):
        accumulate(np.array(1.0)), accumulate(np.array(3.0))
        step(2)
    assert float(w) == -6
    accumulate(np.array(100.0))
    trainer.zero_grad()
    with pytest.raises(RuntimeError, match="no parameter has a new gradient"):
        step(2)


def test_a_parameter_that_a_branch_skipped_is_left_alone(cpu, maybe_hybridize):
    a, b = scalar(cpu, 0), scalar(cpu, 0)
    trainer = Trainer([a, b], sgd(1, 0.5))
    step = maybe_hybridize(
        lambda first: (backward(lambda: 1 * (a if first else b)), trainer.step())
    )
    for first in (True, False, False, True, True):
        step(first)
    assert (float(a), float(b)) == (-1 - 1.5 - 1.75, -1 - 1.5)


def test_two_steps_in_one_function(cpu, maybe_hybridize):
    a, b = scalar(cpu, 0), scalar(cpu, 0)
    trainer = Trainer([a, b], sgd())

    @maybe_hybridize
    def both():
        for param in (a, b):
            backward(lambda param=param: 1 * param)
            trainer.step()

    both(), both(), both()
    assert (float(a), float(b), trainer.step_count) == (-3, -3, 6)


def test_freezing_takes_effect_at_once(cpu, maybe_hybridize):
    a, b = scalar(cpu, 0), scalar(cpu, 0)
    trainer = Trainer([a, b], sgd())
    step = maybe_hybridize(lambda: (backward(lambda: a + b), trainer.step()))
    for a.frozen in (False, True, True, False):
        step()
    assert (float(a), float(b)) == (-2, -4)


def test_groups_have_their_own_settings(cpu):
    a, b, c = (scalar(cpu, 1) for _ in range(3))
    groups = [
        {"params": [a], "learning_rate": 0.25, "wdecay": 0},
        {"params": b, "optimizer": Adam(learning_rate=0.125)},
        [a, b, c],
    ]
    trainer = Trainer(groups, sgd(0.5, wdecay=1))
    backward(lambda: 2 * (a + b + c))
    trainer.step()
    np.testing.assert_allclose([float(a), float(b), float(c)], [0.5, 0.875, -0.5], rtol=1e-6)


def test_the_rate_can_change_without_a_new_trace(cpu):
    w = scalar(cpu, 0)
    trainer = Trainer(w, sgd())
    step = neonish.hybridize(lambda: (backward(lambda: 1 * w), trainer.step()))
    step()
    trainer.set_learning_rate(10)
    step()
    assert (float(w), trainer.learning_rate, step.trace_count) == (-11, 10, 1)


def test_a_layer_that_is_built_later_is_trained_too(cpu):
    early, late = Linear(1, Constant(0)), Linear(1, Constant(0))
    trainer, x = Trainer([early, late.parameters()], sgd()), np.ones((1, 1))
    for layer in (early, late):
        backward(lambda layer=layer: ops.sum(layer(x)))
        trainer.step()
    assert early.W.item() == late.W.item() == -1


def test_a_gradient_that_was_set_by_hand_is_used(cpu):
    w = scalar(cpu, 0)
    w.grad.set(2)
    Trainer(w, sgd()).step()
    assert float(w) == -2


def test_mistakes_are_named(cpu):
    w = scalar(cpu, 0)
    with pytest.raises(RuntimeError, match="first see data"):
        Trainer(convnet().parameters(), sgd()).step()
    with pytest.raises(ValueError, match="cannot be 0"):
        Trainer(w, sgd()).step(0)
    for params, optimizer, error, message in [
        ([], sgd(), ValueError, "no parameters"),
        ([cpu.zeros(2)], sgd(), ValueError, "attach_grad"),
        ([np.zeros(2)], sgd(), TypeError, "not a ndarray"),
        (w, Adam, TypeError, "an object such as Adam"),
        ([{"params": w, "lr": 1}], sgd(), ValueError, "no setting 'lr'; it has learning_rate"),
    ]:
        with pytest.raises(error, match=message):
            Trainer(params, optimizer)

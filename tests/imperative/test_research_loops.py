"""Hand-written loops off the beaten path give what eager mode gives, and raise no false alarm."""

import numpy as np
import pytest

from neonish import NumericalError, Sequences, Trainer, autograd, hybridize, ops
from neonish.data import ArrayIterator
from neonish.initializers import Constant
from neonish.layers import Affine, GeneralizedCost, GeneralizedCostMask, Layer, Linear
from neonish.models import Model
from neonish.optimizers import Adam, CosineSchedule, GradientDescentMomentum
from neonish.transforms import CrossEntropyMulti, Misclassification, Softmax

X = np.random.RandomState(0).randn(4, 3).astype(np.float32)
both_modes = pytest.mark.parametrize("compiled", [hybridize, lambda f: f], ids=["hybrid", "eager"])


def line(optimizer=None):
    model = Model([Linear(1, Constant(1))], (3,))
    return model, Trainer(model.parameters(), optimizer or GradientDescentMomentum(0.1, 0))


def weights(model):
    return model.parameters()[0].get()


@both_modes
@pytest.mark.parametrize("trainers", [1, 2])
def test_each_of_several_steps_in_one_call_has_its_own_rate(backend, compiled, trainers):
    w, schedule = backend.zeros(1), CosineSchedule(8)
    w.attach_grad()
    optimizer = GradientDescentMomentum(1.0, 0, schedule=schedule)
    in_turn = [Trainer([w], optimizer) for _ in range(trainers)] * (2 // trainers)

    @compiled
    def two_steps():
        for trainer in in_turn:
            with autograd.record():
                loss = w.sum()
            loss.backward()
            trainer.step()

    for _ in range(3):
        two_steps()
    rates = (1 + np.cos(np.pi * np.arange(6) / 8)) / 2
    assert w.item() == pytest.approx(-rates.sum()) and optimizer.steps == 6


@both_modes
def test_a_count_of_zero_in_a_tensor_reaches_no_weight(backend, compiled):
    model, trainer = line()

    @compiled
    def step(mask):
        with autograd.record():
            loss = (model(X)[:, 0] * mask).sum()
        loss.backward()
        trainer.step(mask.sum())

    with pytest.raises(ValueError, match="by n, which cannot be 0"):
        step(backend.zeros(4))
    assert weights(model).tolist() == [[1, 1, 1]] and trainer.step_count == 0
    step(backend.ones(4))
    np.testing.assert_allclose(weights(model)[0], 1 - 0.1 * X.mean(0), atol=1e-6)


@both_modes
def test_a_resumed_loop_goes_on_with_its_noise(make_backend, compiled, tmp_path):
    def train(model, steps):
        trainer = Trainer(model.parameters(), Adam(learning_rate=0.1))

        @compiled
        def step():
            with autograd.record():
                loss = ((model(X) - ops.randn((4, 1))) ** 2).mean()
            loss.backward()
            trainer.step()

        for _ in range(steps):
            step()
        model.save_params(tmp_path / "run.h5")
        return weights(model)

    make_backend(rng_seed=1)
    unbroken = train(line()[0], 6)
    make_backend(rng_seed=1)
    train(line()[0], 2)
    for seed in (2, 3):
        make_backend(rng_seed=seed)
        resumed = train(Model(tmp_path / "run.h5"), 2)
    np.testing.assert_array_equal(resumed, unbroken)


@pytest.mark.parametrize("unseen", [np.inf, np.nan])
def test_a_table_of_losses_may_have_entries_that_are_not_finite(backend, unseen):
    (model, trainer), table = line(), backend.array([unseen] * 3)

    @hybridize
    def step(x, row, scale):
        with autograd.record():
            loss = model(x).sum()
        table.set(ops.where(row == np.arange(3), ops.detach(loss) * scale, table))
        loss.backward()
        trainer.step()

    step(X, np.array(1), np.array(1.0))
    for x, scale in (X * np.nan, 1.0), (X, np.nan):
        with pytest.raises(NumericalError, match="changed no weight"):
            step(x, np.array(1), np.array(scale))
    np.testing.assert_allclose(table.get(), [unseen, X.sum(), unseen], rtol=1e-5)


def test_a_mask_of_infinities_may_be_built_by_assignment(backend):
    model, trainer = line()

    @hybridize
    def step(x):
        mask = backend.zeros(4)
        mask[2:] = -np.inf
        with autograd.record():
            loss = ops.logsumexp(model(x)[:, 0] + mask)
        loss.backward()
        trainer.step()
        return loss

    assert step(X).item() == pytest.approx(np.logaddexp(*X[:2].sum(1)), rel=1e-5)


class UnitLength(Layer):
    def forward(self, x):
        return x / ops.sqrt((x * x).sum(-1, keepdims=True))


def test_a_nan_in_the_padding_of_the_outputs_is_no_alarm(backend):
    x, lengths, labels = X.reshape(2, 2, 3), np.array([2, 1]), np.array([[0, 1], [1, 0]])
    model = Model([UnitLength(), Affine(2, activation=Softmax())])
    data = ArrayIterator(x, labels, nclass=2, lengths=lengths, batch_size=2)
    real = model(x).get().reshape(4, 2)[:3]
    wrong = np.mean(real.argmax(1) != [0, 1, 1])
    assert float(model.eval(data, Misclassification())) == pytest.approx(wrong)
    cost = -np.log(real[range(3), [0, 1, 1]]).mean()
    assert float(model.eval(data, GeneralizedCost(CrossEntropyMulti()))) == pytest.approx(cost)
    np.testing.assert_allclose(model.get_outputs(data).reshape(4, 2)[:3], real, rtol=1e-5)
    model.hybridize()
    outputs = model(Sequences(x, lengths)).get()
    np.testing.assert_allclose(outputs.reshape(4, 2)[:3], real, rtol=1e-5)
    with pytest.raises(NumericalError, match="unchecked"):
        model(Sequences(x * 0, lengths))


@pytest.mark.parametrize("measure", [Misclassification(), GeneralizedCostMask(CrossEntropyMulti())])
def test_a_nan_in_a_masked_row_is_no_alarm(backend, measure):
    model, targets = Model([Affine(2, activation=Softmax())]), np.array([0, 1, 1, 0])
    spoilt, mask = X * np.float32([[1], [np.nan], [1], [1]]), np.float32([1, 0, 1, 1])
    clean = model.eval([(X, (targets, mask))], measure)
    assert model.eval([(spoilt, (targets, mask))], measure) == clean
    with pytest.raises(NumericalError, match="row 1"):
        model.eval([(spoilt, (targets, 1 - mask))], measure)

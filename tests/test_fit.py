import numpy as np
import pytest

import neonish
from neonish import autograd
from neonish.backends import gen_backend
from neonish.data import ArrayIterator
from neonish.layers import GeneralizedCost
from neonish.models.workloads import WORKLOADS
from neonish.optimizers import Adam, GradientDescentMomentum
from neonish.transforms import CrossEntropyMulti, Misclassification


def setup(name, samples):
    gen_backend("cpu", batch_size=4, rng_seed=0)
    workload = WORKLOADS[name]
    X, y = workload.random_data(samples)
    return workload.model(), X, y, GeneralizedCost(CrossEntropyMulti())


def momentum():
    return GradientDescentMomentum(0.01, 0.9)


@pytest.mark.parametrize(
    ("name", "optimizer"), [("mlp", Adam), ("gtsrb", momentum), ("resnet20", momentum)]
)
def test_a_replayed_step_equals_the_eager_one(name, optimizer):
    model, X, y, cost = setup(name, 4)
    data = ArrayIterator(X, y, nclass=WORKLOADS[name].classes)
    history = model.fit(data, cost, optimizer(), 3, audit=False)

    model, X, y, cost = setup(name, 4)
    rule, costs = optimizer(), []
    for _ in range(3):
        with autograd.record():
            loss = cost(model(X), y)
        loss.backward()
        params = list(model.parameters())
        rule.update(params, [param.grad for param in params])
        costs.append(float(loss))
    np.testing.assert_allclose(history.costs, costs, rtol=1e-6)


def test_the_short_last_batch_is_trained_on_and_counted():
    model, X, y, cost = setup("mlp", 10)
    data = ArrayIterator(X, y, nclass=10)
    history = model.fit(data, cost, GradientDescentMomentum(0.001, 0.9), 1)
    assert model.total_cost == pytest.approx(np.average(history.costs, weights=[4, 4, 2]))
    wrong = model.get_outputs(X).argmax(1) != y
    assert float(model.eval(data, Misclassification())) == pytest.approx(wrong.mean())


def test_a_nan_never_reaches_the_weights():
    model, X, y, cost = setup("mlp", 8)
    X[5, 3] = np.nan
    with pytest.raises(neonish.NumericalError) as caught:
        model.fit(ArrayIterator(X, y, nclass=10), cost, Adam(), 1)
    assert caught.value.step == 1
    assert all(np.isfinite(param.get()).all() for param in model.parameters())


def test_a_model_of_images_takes_the_flat_rows_that_its_iterator_took(backend):
    X, _ = WORKLOADS["digits-cnn"].random_data(3)
    model, rows = WORKLOADS["digits-cnn"].model(), X.reshape(3, 64)
    wanted = model.get_outputs(ArrayIterator(rows, lshape=(1, 8, 8)))
    np.testing.assert_array_equal(model.get_outputs(rows), wanted)
    with pytest.raises(ValueError, match=r"layer 'c1'.*\(3, 63\)"):
        model.get_outputs(rows[:, 1:])

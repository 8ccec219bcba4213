"""A small problem to check and to train on: a model, its data, a cost and an optimizer."""

import numpy as np
import pytest

from neonish import NumericalError
from neonish.data import ArrayIterator
from neonish.initializers import Constant
from neonish.layers import Affine, Conv, Dropout, GeneralizedCost, Pooling
from neonish.models import Model
from neonish.optimizers import GradientDescentMomentum
from neonish.transforms import CrossEntropyMulti, Rectlin, Softmax


def small_problem(samples=12):
    rng = np.random.RandomState(0)
    layers = [
        Conv((3, 3, 4), batch_norm=True, activation=Rectlin(), name="c1"),
        Pooling(2, name="p1"),
        Dropout(0.8, name="drop"),
        Affine(3, bias=Constant(0), activation=Softmax(), name="out"),
    ]
    x, labels = rng.standard_normal((samples, 2, 6, 6)), rng.randint(3, size=samples)
    data = ArrayIterator(x.astype(np.float32), labels, nclass=3, batch_size=4)
    return (
        Model(layers),
        data,
        GeneralizedCost(CrossEntropyMulti()),
        GradientDescentMomentum(0.01, 0.9),
    )


def fit(problem, epochs=1, **options):
    model, data, cost, optimizer = problem
    return model.fit(data, cost, optimizer, epochs, **options).costs


def failure(problem, epochs=1, **options):
    """The error that training must raise, and its step, layer, phase and blame."""
    with pytest.raises(NumericalError) as caught:
        fit(problem, epochs, **options)
    error = caught.value
    return error, (error.step, error.layer, error.phase, error.blame)


def with_batches(problem, change):
    """The problem with its data as a list of batches, which `change` has edited in place."""
    model, data, cost, optimizer = problem
    batches = [(np.array(x), np.array(t)) for x, t in data.batches()]
    change(batches)
    return model, batches, cost, optimizer

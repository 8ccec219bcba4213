"""Small networks that have every kind of node that the workloads have, and a way to train them."""

import numpy as np

from neonish.data import ArrayIterator
from neonish.initializers import Constant
from neonish.layers import (
    Activation,
    Affine,
    Conv,
    Dropout,
    GeneralizedCost,
    MergeSum,
    Pooling,
    SkipNode,
)
from neonish.models import Model
from neonish.optimizers import GradientDescentMomentum
from neonish.transforms import CrossEntropyMulti, Rectlin, Softmax

CLASSES = 3


def classifier():
    return Affine(CLASSES, bias=Constant(0), activation=Softmax(), name="out")


def mlp():
    return Model([Affine(9, bias=Constant(0), activation=Rectlin(), name="fc"), classifier()])


def convnet():
    body = [Conv((3, 3, 10), padding=1, batch_norm=True, name="c2")]
    return Model(
        [
            Conv((3, 3, 10), bias=Constant(0), activation=Rectlin(), name="c1"),
            MergeSum([body, SkipNode()]),
            Activation(Rectlin()),
            Pooling(2),
            Dropout(0.75),
            Pooling("all", op="avg"),
            classifier(),
        ]
    )


def images(samples=20, batch_size=8, **options):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((samples, 3, 8, 8), np.float32)
    labels = rng.integers(CLASSES, size=samples)
    return ArrayIterator(X, labels, nclass=CLASSES, batch_size=batch_size, **options)


def training():
    return {
        "cost": GeneralizedCost(CrossEntropyMulti()),
        "optimizer": GradientDescentMomentum(0.02, 0.9),
    }


def fit(model, data, epochs=1):
    """The costs of all steps. No audit reads the card in between."""
    return model.fit(data, num_epochs=epochs, audit=False, **training()).costs

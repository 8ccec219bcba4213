"""A run of a few milliseconds that has every kind of state a checkpoint must carry."""

import numpy as np

from neonish.core.optimizer_state import state_of
from neonish.data import ArrayIterator
from neonish.initializers import Constant
from neonish.layers import Affine, Dropout, GeneralizedCost
from neonish.models import Model
from neonish.optimizers import Adam, CosineSchedule
from neonish.transforms import CrossEntropyMulti, Rectlin, Softmax

SAMPLES, BATCH, STEPS = 27, 8, 4  # the last batch is short


def arrays(seed=0):
    rng = np.random.RandomState(seed)
    return rng.randn(SAMPLES, 6).astype(np.float32), rng.randint(3, size=SAMPLES)


def data(seed=0, batch_size=BATCH):
    return ArrayIterator(*arrays(seed), nclass=3, shuffle=True, batch_size=batch_size)


def model(hidden=5):
    return Model(
        [
            Affine(hidden, batch_norm=True, activation=Rectlin(), name="fc"),
            Dropout(0.8, name="drop"),
            Affine(3, bias=Constant(0), activation=Softmax(), name="out"),
        ]
    )


def linear():
    """For tests to which the network is nothing: it compiles in a fraction of the time."""
    return Model([Affine(3, activation=Softmax())])


def recipe():
    optimizer = Adam(learning_rate=0.02, schedule=CosineSchedule(60, warmup_steps=3))
    return GeneralizedCost(CrossEntropyMulti()), optimizer


def fit(net, epochs, callbacks=None, train=None):
    cost, optimizer = (net.cost, net.optimizer) if net.optimizer else recipe()
    return net.fit(train or data(), cost, optimizer, epochs, callbacks, audit=False)


def everything(net):
    """All tensors and optimizer state, as bytes."""
    found = {}
    for name, tensor in net.named_tensors().items():
        found[name] = tensor.get().tobytes()
        for key, state in state_of(tensor).items():
            found[f"{name}/{key}"] = state.get().tobytes()
    return found

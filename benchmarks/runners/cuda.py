"""neonish on `gpu`. Each turn ends when the card has finished it."""

import itertools

import numpy as np

from benchmarks import networks
from benchmarks.runners.ours import build
from neonish.backends import gen_backend
from neonish.data import DataIterator
from neonish.layers import GeneralizedCost
from neonish.optimizers.schedules import Progress
from neonish.training.step import TrainingStep
from neonish.transforms import CrossEntropyMulti


def _batches(network):
    """Images are bytes, as a data set has them. They are 0 or 1, since nothing scales them."""
    for x, labels in zip(*network.random_batches(), strict=True):
        yield x if network.vocabulary else (x > 0).astype(np.uint8), labels.astype(np.int32)


def train_resident(turns, threads, name, precision, **resized):
    """The step alone, on a batch that is already on the card."""
    network = networks.find(name, **resized)
    backend = gen_backend("gpu", rng_seed=0, precision=precision, tune=True)
    model, optimizer = build(name)
    step = TrainingStep(model, GeneralizedCost(CrossEntropyMulti()), optimizer, backend)
    program, arrays = step.prepare(next(_batches(network)), Progress())
    program.feed(arrays)
    for steps in turns:
        for _ in range(steps):
            program.plan.run()
        backend.synchronize()


class _FromHost(DataIterator):
    """One endless epoch of batches that lie ready in host memory. It pauses between turns."""

    def __init__(self, backend, network, turns, pinned, reading):
        super().__init__(batch_size=network.batch_size)
        self.ndata, self.shape, self.nclass = network.batch_size, network.in_shape, network.classes
        self._card, self._turns, self._reading = backend, turns, reading

        def stored(array):
            copy = backend.empty_batch(array.shape, array.dtype, None if pinned else -1)
            copy[...] = array
            return copy

        self._ready = [tuple(map(stored, batch)) for batch in _batches(network)]

    def batches(self, epoch=None, start=0):
        endless, probe = itertools.cycle(self._ready), self._card.zeros(())
        for steps in self._turns:
            for batch in itertools.islice(endless, steps):
                yield batch
                if self._reading:
                    probe.get()  # as a loop does that looks at every batch's cost
            self._card.synchronize()


def train_fed(turns, threads, name, precision, pinned, reading, **resized):
    """`Model.fit`, with its guard and audit, on batches that come from the host."""
    network = networks.find(name, **resized)
    backend = gen_backend("gpu", rng_seed=0, precision=precision, tune=True)
    model, optimizer = build(name)
    data = _FromHost(backend, network, turns, pinned, reading)
    model.fit(data, GeneralizedCost(CrossEntropyMulti()), optimizer, num_epochs=1)

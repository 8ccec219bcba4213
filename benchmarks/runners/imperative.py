"""The loops of `examples/imperative.py`."""

import itertools

import numpy as np

from benchmarks import networks
from examples.imperative import WAYS
from neonish.backends import gen_backend
from neonish.models.workloads import WORKLOADS


def train(turns, threads, way, backend="mkl", name="cifar-cnn"):
    network = networks.find(name)
    device = gen_backend(backend, rng_seed=0, batch_size=network.batch_size, threads=threads)
    inputs, labels = network.random_batches()
    endless = itertools.cycle(zip(inputs, labels.astype(np.int32), strict=True))

    def batches():
        for steps in turns:
            yield from itertools.islice(endless, steps)
            device.synchronize()

    WAYS[way](WORKLOADS[name].model(), WORKLOADS[name].optimizer(), batches())

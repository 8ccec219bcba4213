"""neonish on `mkl`, through its public calls and with its defaults."""

import itertools

import numpy as np

from benchmarks import networks
from benchmarks.runners.our_layers import sequential
from neonish import autograd, ops
from neonish.backends import gen_backend
from neonish.compiler.function import CompiledFunction
from neonish.compiler.simplify import drop_dead_nodes
from neonish.core.op import count_flops
from neonish.core.trace import trace
from neonish.data import ArrayIterator, DataIterator
from neonish.layers import Activation, GeneralizedCost
from neonish.models import Model
from neonish.models.workloads import WORKLOADS
from neonish.optimizers import GradientDescentMomentum
from neonish.transforms import CrossEntropyMulti, Misclassification, Softmax


def build(name):
    """The model and its optimizer."""
    if name in networks.WORKLOADS:
        return WORKLOADS[name].model(), WORKLOADS[name].optimizer()
    layers = sequential(networks.NETWORKS[name].layers)
    return Model([layers, Activation(Softmax())]), GradientDescentMomentum(0.01, 0.9)


def count_step_flops(model, inputs):
    """The FLOPs of the GEMMs and convolutions of one step, by the direct algorithm."""

    def gradients(x):
        with autograd.record():
            y = model(x)
        return autograd.gradients(y, model.parameters())

    return sum(map(count_flops, drop_dead_nodes(trace(model.be, gradients, inputs).graph).nodes))


class InTurns(DataIterator):
    """One endless epoch, which pauses between turns, so that all are within one call of `fit`."""

    def __init__(self, data, turns):
        super().__init__(batch_size=data.batch_size)
        self.ndata, self.shape, self.nclass = data.ndata, data.shape, data.nclass
        self._data, self._turns = data, turns

    def batches(self, epoch=None, start=0):
        endless = itertools.chain.from_iterable(map(self._data.batches, itertools.count()))
        for steps in self._turns:
            yield from itertools.islice(endless, steps)


def train(turns, threads, name, precision="fp32", **resized):
    network = networks.find(name, **resized)
    options = {"batch_size": network.batch_size, "threads": threads, "precision": precision}
    gen_backend("mkl", rng_seed=0, **options)
    inputs, labels = (np.concatenate(batches) for batches in network.random_batches())
    data = InTurns(ArrayIterator(inputs, labels, nclass=network.classes), turns)
    model, optimizer = build(name)
    model.fit(data, GeneralizedCost(CrossEntropyMulti()), optimizer, num_epochs=1)


def step_gflop(name, **resized):
    network = networks.find(name, **resized)
    with gen_backend("cpu", rng_seed=0):
        return count_step_flops(build(name)[0], network.random_batches()[0][0]) / 1e9


def infer(turns, threads, name, batch_size):
    gen_backend("mkl", rng_seed=0, batch_size=batch_size, threads=threads)
    model, inputs = build(name)[0], networks.find(name, batch_size).random_batches()[0][0]
    for steps in turns:
        for _ in range(steps):
            model.get_outputs(inputs)


def infer_on_new_shapes(turns, threads):
    """Each step has an image size that no earlier one had, and large and small ones are mixed."""
    gen_backend("mkl", rng_seed=0, threads=threads)
    model, rng = build("narrow-3x3")[0], np.random.default_rng(0)
    sizes = itertools.cycle(rng.permutation(list(itertools.product(range(8, 72), repeat=2))))
    for steps in turns:
        for size in itertools.islice(sizes, steps):
            model.get_outputs(np.ones((2, 3, *size), np.float32))


def multiply(turns, threads, size):
    backend = gen_backend("mkl", threads=threads)
    program = CompiledFunction(ops.matmul, backend).run(*np.ones((2, size, size), np.float32))
    for steps in turns:
        for _ in range(steps):
            program.plan.run()


def train_epochs(turns, threads, path, seed):
    """Each turn is an epoch of `cifar-cnn`, or with 0 steps a test."""
    gen_backend("mkl", rng_seed=seed, batch_size=64, threads=threads)
    arrays = np.load(path)
    data = ArrayIterator(arrays["train_x"], arrays["train_y"], nclass=10, shuffle=True)
    test = ArrayIterator(arrays["test_x"], arrays["test_y"], nclass=10)
    (model, optimizer), cost = build("cifar-cnn"), GeneralizedCost(CrossEntropyMulti())
    for epochs in turns:
        if epochs:
            model.fit(data, cost, optimizer, num_epochs=model.epoch_index + epochs)
        else:
            turns.notes["accuracy"] = 1 - float(model.eval(test, Misclassification()))

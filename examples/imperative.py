"""Train `cifar-cnn` in four ways, and show that all have the same costs.

    python examples/imperative.py [-b mkl] [--steps 5]

The images are random, since the point is the loop. `python -m benchmarks.imperative` times these
same functions.
"""

import argparse

import numpy as np

import neonish
from neonish import autograd
from neonish.backends import gen_backend
from neonish.layers import GeneralizedCost
from neonish.models.workloads import WORKLOADS
from neonish.transforms import CrossEntropyMulti

cost = GeneralizedCost(CrossEntropyMulti())


def make_step(model, optimizer):
    trainer = neonish.Trainer(model.parameters(), optimizer)

    def step(x, labels):
        with autograd.record():
            loss = cost(model(x), labels)
        loss.backward()
        trainer.step()
        return loss

    return step


def eager(model, optimizer, batches):
    """Each op runs when Python reaches it, so the step can branch, print and be debugged."""
    step = make_step(model, optimizer)
    return [float(step(x, labels)) for x, labels in batches]


def hybridized(model, optimizer, batches):
    """The step is traced once, and then replayed as one fused plan."""
    step = neonish.hybridize(make_step(model, optimizer))
    return [float(step(x, labels)) for x, labels in batches]


def loss_on_device(model, optimizer, batches):
    """`float` waits for the device. Put it off, and a GPU runs while Python feeds the next step."""
    step = neonish.hybridize(make_step(model, optimizer))
    losses = [step(x, labels) for x, labels in batches]
    return [float(loss) for loss in losses]


def fit(model, optimizer, batches):
    """The same plan, with a guard against bad steps around it."""
    return model.fit(batches, cost=cost, optimizer=optimizer, num_epochs=1).costs


WAYS = {way.__name__: way for way in (eager, hybridized, loss_on_device, fit)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-b", "--backend", default="mkl")
    parser.add_argument("-z", "--batch-size", type=int, default=64)
    parser.add_argument("--steps", type=int, default=5)
    args = parser.parse_args()

    workload = WORKLOADS["cifar-cnn"]
    batches = [workload.random_data(args.batch_size, seed) for seed in range(args.steps)]
    costs = {}
    for name, way in WAYS.items():
        gen_backend(args.backend, rng_seed=0, batch_size=args.batch_size)
        costs[name] = np.array(way(workload.model(), workload.optimizer(), batches))
        print(f"{name:15}", *(f"{value:.6f}" for value in costs[name]))
    spread = max(np.abs(found / costs["fit"] - 1).max() for found in costs.values())
    print(f"the largest relative difference from fit is {spread:.1e}")


if __name__ == "__main__":
    main()

"""Every workload, with a small batch and from one seed, on each backend beside `cpu`.

Correct backends drift apart within a few steps, because rounding alone reroutes gradients at ReLUs
and maxima. So the weights and the optimizer's state are copied over before each step.
"""

import math
from dataclasses import replace

import numpy as np
import pytest

from neonish.backends import create_backend
from neonish.core.optimizer_state import state_of
from neonish.data import ArrayIterator
from neonish.layers import GeneralizedCost
from neonish.models.workloads import WORKLOADS
from neonish.transforms import CrossEntropyMulti

BATCH_SIZE, STEPS, SEED = 4, 5, 0
SMALLER_INPUTS = {
    "resnet18": (3, 64, 64),
    "resnet50": (3, 64, 64),
    "gpt-mini": (16,),
    "unet": (3, 24, 20),
}
#: How far a few rerouted elements move a whole gradient, relative to its norm. That of `resnet50`
#: on `cpu` is itself 2% from the one in float64. `tests/ops` has the tight bounds.
REROUTED = {None: 2e-2, "resnet50": 0.15}
NOT_REROUTED = 1e-3


class Run:
    """One backend's model, trained on one batch a step at a time."""

    def __init__(self, name, backend):
        workload = WORKLOADS[name]
        workload = replace(workload, in_shape=SMALLER_INPUTS.get(name, workload.in_shape))
        inputs, labels = workload.random_data(BATCH_SIZE)
        inputs = inputs if workload.vocabulary else inputs / 4  # the spread of pixels in [0, 1]
        # Two samples contradict each other, so that the cost cannot sink into its own rounding.
        inputs[-1], labels[-1] = inputs[0], (labels[0] + 1) % workload.classes
        with backend:
            self.data = ArrayIterator(inputs, labels, nclass=workload.classes)
            self.model = workload.model()
            self.model.initialize(self.data)
        self.recipe = GeneralizedCost(CrossEntropyMulti()), workload.optimizer()
        self.costs = []

    def step(self):
        self.costs += self.model.fit(
            self.data, *self.recipe, len(self.costs) + 1, audit=False
        ).costs

    def tensors(self):
        named = self.model.named_tensors()
        states = {f"{n}/{key}": s for n, t in named.items() for key, s in state_of(t).items()}
        return named | states

    def values(self):
        return {name: tensor.get() for name, tensor in self.tensors().items()}


def assert_near(got, wanted, start, allowed, what):
    """Relative to how far the reference has moved the tensors of `start`, all taken together."""

    def norm(others):
        return math.hypot(*(np.linalg.norm(others[name] - wanted[name]) for name in start))

    assert norm(got) < allowed * norm(start), f"{what}: {norm(got) / norm(start):.2g} apart"


beside_cpu = pytest.mark.backends("mkl", "gpu", "gpu-emulated")


@pytest.fixture
def other_backend(make_backend):
    return make_backend(rng_seed=SEED)


@pytest.mark.parametrize("name", WORKLOADS)
@beside_cpu
def test_costs_gradients_and_updates_match_in_lock_step(other_backend, name):
    run, cpu = Run(name, other_backend), Run(name, create_backend("cpu", rng_seed=SEED))
    before = cpu.values()
    np.testing.assert_equal(run.values(), before)
    weights = list(before)
    for step in range(STEPS):
        cpu.step()
        run.step()
        after, got = cpu.values(), run.values()
        # The velocity, or the moments, have changed by what the gradient says.
        gradients = [key for key in after if "/" in key and after[key].ndim]
        for what, keys, allowed in (
            ("the update", weights, REROUTED.get(name, REROUTED[None])),
            ("the gradient", gradients, REROUTED.get(name, REROUTED[None])),
            ("the last layer's gradient", gradients[-1:], NOT_REROUTED),
        ):
            start = {key: before.get(key, 0) for key in keys}
            assert_near(got, after, start, allowed, f"step {step}: {what}")
        for key, tensor in run.tensors().items():
            tensor.set(after[key])
        before = after
    np.testing.assert_allclose(run.costs, cpu.costs, rtol=1e-4)
    assert np.isfinite(run.costs).all() and run.costs[-1] < run.costs[0]


@beside_cpu
def test_the_mlp_matches_running_freely(other_backend):
    runs = Run("mlp", other_backend), Run("mlp", create_backend("cpu", rng_seed=SEED))
    for run in runs * STEPS:
        run.step()
    np.testing.assert_allclose(runs[0].costs, runs[1].costs, rtol=1e-4)

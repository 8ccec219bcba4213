"""`fit(accumulate=n)` takes the steps of batches that are n times as large."""

from unittest import mock

import numpy as np
import pytest

from neonish import NumericalError
from neonish.backends import gen_backend
from neonish.data import ArrayIterator
from neonish.distributed import alone, world
from neonish.initializers import Constant
from neonish.layers import Affine, GeneralizedCost, Layer, Linear, LookupTable, RecurrentSum
from neonish.models import Model
from neonish.optimizers import Adam, CosineSchedule, GradientDescentMomentum
from neonish.training.loss_scale import LossScale
from neonish.transforms import CrossEntropyMulti, Softmax, SumSquared, Tanh
from tests.distributed.jobs import run_ranks

RNG = np.random.RandomState(0)
ROWS, LABELS = RNG.randn(29, 5).astype(np.float32), RNG.randint(3, size=29)
IDS = RNG.randint(40, size=(29, 2))


def dense():
    return [Affine(4, activation=Tanh())], ROWS, Adam(schedule=CosineSchedule(6))


def sparse():
    """With momentum, a row that is wrongly taken for touched would coast."""
    table = LookupTable(40, 4, sparse_grad=True)
    return [table, RecurrentSum()], IDS, GradientDescentMomentum(0.3, 0.9, gradient_clip_norm=0.5)


def train(problem, batch_size, accumulate, x=None):
    layers, inputs, optimizer = problem()
    model = Model([*layers, Affine(3, activation=Softmax())])
    data = ArrayIterator(inputs if x is None else x, LABELS, nclass=3, batch_size=batch_size)
    cost = GeneralizedCost(CrossEntropyMulti())
    history = model.fit(data, cost, optimizer, 2, accumulate=accumulate)
    assert (model.step_index, optimizer.steps, model.nbatches) == (6, 6, 3)
    return np.concatenate([history.costs, *(w.ravel() for w in model.state_dict().values())])


@pytest.mark.parametrize("problem", [dense, sparse])
def test_it_gives_the_costs_and_weights_of_the_large_batch(make_backend, problem):
    runs = []
    for batch_size, accumulate in ((12, 1), (4, 3), (6, 2)):  # the last groups are 4 + 1, and 5
        make_backend()
        runs.append(train(problem, batch_size, accumulate))
    np.testing.assert_allclose(runs[1:], [runs[0]] * 2, atol=2e-6)


def test_a_bad_sample_in_a_later_batch_of_a_group_is_named(cpu):
    x = ROWS.copy()
    x[21, 2] = np.nan
    with pytest.raises(NumericalError, match="row 21 of the data") as caught:
        train(dense, 4, 3, x)
    assert caught.value.step == 1


class Detour(Layer):
    """Adds a linear map to batches of at least `least` rows."""

    def __init__(self):
        super().__init__()
        self.map, self.least = Linear(5), 0

    def forward(self, x):
        return x + self.map(x) if len(x) >= self.least else x


@pytest.mark.parametrize(("least", "moves"), [(3, True), (4, False)])
def test_only_parameters_that_a_group_has_used_are_updated(cpu, least, moves):
    detour, optimizer = Detour(), GradientDescentMomentum(0.01, 0.9)
    model, cost = Model([detour, Linear(5)]), GeneralizedCost(SumSquared())
    batches = [(ROWS[:3], ROWS[:3]), (ROWS[3:5], ROWS[3:5])]
    model.fit(batches, cost, optimizer, 1, accumulate=2)
    before, detour.least = detour.map.W.get(), least
    model.fit(batches, cost, optimizer, 2, accumulate=2)
    assert (detour.map.W.get() != before).any() == moves


def test_a_batch_that_overflows_in_fp16_adds_nothing_to_its_group(cpu):
    """y = w x with w = 1, and the target 0: a batch's gradient is x * x over the group's size."""
    layer, cost = Linear(1, Constant(1)), GeneralizedCost(SumSquared())
    model, optimizer = Model([layer], (1,)), GradientDescentMomentum(0.125, 0)
    model.training_step(cost, optimizer).loss_scale = LossScale(cpu)
    batches = [(np.full((1, 1), x, np.float32), np.zeros((1, 1))) for x in (2, 2, 1e18, 2)]
    with mock.patch("neonish.training.guard.SPIKE_FACTOR", 1e300):
        model.fit(batches, cost, optimizer, 1, accumulate=2)
    assert layer.W.item() == (1 - 0.125 * 4) * (1 - 0.125 * 2)


def test_several_workers_accumulate_like_one():
    ended = run_ranks(2, "-m", "tests.runs.test_accumulation")
    assert ended.returncode == 0 and "compared" in ended.stdout, ended.stderr[-3000:]


if __name__ == "__main__":
    assert world().size == 2
    gen_backend("cpu", rng_seed=0)
    together = train(sparse, 4, 3)
    with alone():
        gen_backend("cpu", rng_seed=0)
        np.testing.assert_allclose(together, train(sparse, 12, 1), atol=2e-6)
    print("compared")

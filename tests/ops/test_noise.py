"""Noise has its distribution, is new at each replay, and follows from the random state alone."""

import math

import numpy as np
import pytest

from neonish import ops
from neonish.compiler.function import CompiledFunction
from neonish.layers import Bias, GeneralizedCost, Layer
from neonish.models import Model
from neonish.optimizers import GradientDescentMomentum
from neonish.transforms import SumSquared
from tests.conftest import start_default

COUNT = 40_000
DRAWS = {
    "rand": lambda shape: ops.rand(shape),
    "randn": lambda shape: ops.randn(shape),
    "randint": lambda shape: ops.randint(-2, 1000, shape),
    "bernoulli": lambda shape: ops.bernoulli(0.5, shape),
}


@pytest.mark.parametrize(
    ("name", "cdf"),
    [("rand", lambda x: x), ("randn", np.vectorize(lambda x: math.erfc(-x / math.sqrt(2)) / 2))],
)
def test_kolmogorov_smirnov(cpu, name, cdf):
    drawn = DRAWS[name](COUNT).get()
    distance = np.abs(cdf(np.sort(drawn)) - np.arange(COUNT) / COUNT).max()
    assert distance < 1.63 / math.sqrt(COUNT)  # the 1% level
    assert abs(np.corrcoef(drawn[1:], drawn[:-1])[0, 1]) < 3 / math.sqrt(COUNT)


def test_integers_and_coins_come_equally_often(cpu):
    values, counts = np.unique(ops.randint(-2, 3, COUNT).get(), return_counts=True)
    assert values.tolist() == [-2, -1, 0, 1, 2]
    np.testing.assert_allclose(counts / COUNT, 0.2, atol=0.008)
    shares = ops.bernoulli([0, 0.3, 1], (COUNT, 3)).get().mean(0)
    assert shares.tolist() == [0, pytest.approx(0.3, abs=0.008), 1]


@pytest.mark.parametrize("name", DRAWS)
def test_replays_draw_what_eager_calls_on_cpu_draw(make_backend, name):
    start_default("cpu")
    expected = [DRAWS[name]((5, 9)).get() for _ in range(3)]
    compiled = CompiledFunction(lambda: DRAWS[name]((5, 9)), make_backend())
    np.testing.assert_allclose([compiled().get() for _ in range(3)], expected, atol=1e-5)
    assert len({draw.tobytes() for draw in expected}) == 3


@pytest.mark.parametrize("name", DRAWS)
def test_a_worker_draws_its_rows_of_the_global_batch(backend, name):
    state = backend.random_state.get()
    whole = DRAWS[name]((7, 3)).get()
    backend.random_state.set(state)
    backend.first_row.set(3)
    np.testing.assert_allclose(DRAWS[name]((4, 3)).get(), whole[3:], atol=1e-6)


class Noisy(Layer):
    def forward(self, x):
        return x + ops.randn(x.shape)


def test_a_resumed_fit_draws_what_an_unbroken_one_does(make_backend, tmp_path):
    def fit(epochs, seed=0, resumes=None):
        make_backend(rng_seed=seed)
        model = Model([Bias(), Noisy()], (4,))
        if resumes:
            model.load_params(resumes)
        cost, optimizer = GeneralizedCost(SumSquared()), GradientDescentMomentum(0, 0)
        costs = model.fit([(np.zeros((8, 4)), np.zeros((8, 4)))], cost, optimizer, epochs).costs
        model.save_params(tmp_path / f"{epochs}.h5")
        return list(costs)

    unbroken, _ = fit(4), fit(2)
    assert len(set(unbroken)) == 4
    assert fit(4, seed=1, resumes=tmp_path / "2.h5")[-2:] == unbroken[2:]

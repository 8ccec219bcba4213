"""Two optimizers of one class on one parameter."""

import numpy as np
import pytest

from neonish import Trainer, autograd
from neonish.models import Model
from neonish.optimizers import Adam
from tests.runs import small

pytestmark = pytest.mark.usefixtures("cpu")


def steps(model, trainers, count):
    cost, _ = small.recipe()
    for _ in range(count):
        for seed, trainer in trainers.items():
            x, t = small.arrays(seed)
            with autograd.record():
                loss = cost(model(x), t)
            loss.backward()
            trainer.step()


def trainers(model, *seeds):
    return {seed: Trainer(model.parameters(), Adam(learning_rate=0.1)) for seed in seeds}


def assert_same_weights(model, other):
    for name, weights in model.state_dict().items():
        np.testing.assert_array_equal(other.state_dict()[name], weights)


@pytest.mark.parametrize("seeds", [(0, 1), (0, 1, 2)])
def test_each_gets_its_own_state_back(tmp_path, seeds):
    model = resumed = small.linear()
    both = trainers(model, *seeds)
    steps(model, both, 2)
    for _ in range(2):
        resumed.save_params(tmp_path / "run.h5")
        resumed = Model(tmp_path / "run.h5")
        steps(model, both, 1)
        steps(resumed, trainers(resumed, *seeds), 1)
        assert_same_weights(model, resumed)


def test_one_that_was_replaced_is_not_saved(tmp_path):
    model = small.linear()
    first, second = trainers(model, 0), trainers(model, 1)
    steps(model, first, 2)
    steps(model, second, 2)
    model.save_params(tmp_path / "run.h5")
    resumed = Model(tmp_path / "run.h5")
    steps(model, second, 1)
    steps(resumed, trainers(resumed, 1), 1)
    assert_same_weights(model, resumed)


def take_turns(model, optimizers, totals):
    cost, _ = small.recipe()
    for total in totals:
        model.fit(small.arrays(0), cost, optimizers[total % 2], num_epochs=total)


def two_optimizers():
    return Adam(learning_rate=0.1), Adam(learning_rate=0.03, beta_1=0.5)


@pytest.mark.filterwarnings("ignore:fit has nothing to do")
@pytest.mark.parametrize("done", [3, 4])
@pytest.mark.parametrize("reruns_all", [False, True])
def test_calls_of_fit_get_their_own_states_back(tmp_path, done, reruns_all):
    model, both = small.linear(), two_optimizers()
    take_turns(model, both, range(1, done + 1))
    resumed = model
    for total in range(done + 1, done + 4):
        resumed.save_params(tmp_path / "run.h5")
        resumed = Model(tmp_path / "run.h5")
        take_turns(model, both, [total])
        take_turns(resumed, two_optimizers(), range(1 if reruns_all else total, total + 1))
        assert_same_weights(model, resumed)


def test_the_files_own_optimizer_gets_the_last_state(tmp_path):
    model = small.linear()
    take_turns(model, two_optimizers(), range(1, 5))
    model.save_params(tmp_path / "run.h5")
    resumed = Model(tmp_path / "run.h5")
    for one in (model, resumed):
        one.fit(small.arrays(0), num_epochs=5)
    assert_same_weights(model, resumed)

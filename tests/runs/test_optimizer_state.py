"""Whose optimizer state is, and what a schedule counts. With y = w x, the gradient is w itself."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest

from neonish import Trainer, autograd
from neonish.callbacks import Callback, Callbacks
from neonish.core.optimizer_state import state_of
from neonish.initializers import Constant
from neonish.layers import Bias, GeneralizedCost, Linear
from neonish.models import Model
from neonish.optimizers import (
    Adam,
    CosineSchedule,
    MultiOptimizer,
    RMSProp,
    Schedule,
)
from neonish.optimizers import GradientDescentMomentum as SGD
from neonish.transforms import SumSquared

pytestmark = pytest.mark.usefixtures("cpu")
DATA = np.ones((4, 1), np.float32), np.zeros((4, 1), np.float32)


def one_weight():
    return Model([Linear(1, Constant(1))], (1,))


def weight(model):
    return float(model.parameters()[0])


def steps(model, optimizer, count, callbacks=None):
    cost = GeneralizedCost(SumSquared())
    model.fit(DATA, cost, optimizer, model.epoch_index + count, callbacks, audit=False)
    return weight(model)


def step_by_hand(model, trainer):
    with autograd.record():
        loss = (model(DATA[0]) ** 2).mean() / 2
    loss.backward()
    trainer.step()


def cosine(total, first=0, stop=None):
    """What SGD at the rate 0.1 leaves of a weight over these steps of the schedule."""
    return np.prod(1 - 0.05 * (1 + np.cos(np.pi * np.arange(first, stop or total) / total)))


class AfterEpoch(Callback):
    def __init__(self, action):
        super().__init__()
        self.action = action

    def on_epoch_end(self, callback_data, model, epoch):
        self.action(model, epoch)


def halve(model, epoch):
    model.optimizer.learning_rate /= 2


def test_a_new_optimizer_starts_afresh_and_the_old_one_keeps_its_state():
    model, first = one_weight(), SGD(0.1, 0.5)
    assert steps(model, first, 1) == pytest.approx(0.9)
    assert steps(model, SGD(0, 0.5), 3) == pytest.approx(0.9)
    assert steps(model, first, 1) == pytest.approx(0.9 - 0.05 - 0.09)


def test_one_optimizer_keeps_a_state_for_each_model_and_keeps_none_alive():
    optimizer, models = SGD(0.1, 0.5), [one_weight(), one_weight()]
    assert [steps(model, optimizer, 2) for model in models] == pytest.approx([0.76, 0.76])
    velocity = weakref.ref(state_of(models.pop(0).parameters()[0])["velocity"])
    gc.collect(), gc.collect()
    assert velocity() is None


@pytest.mark.parametrize("how", ["same model", "weights only", "counted afresh"])
def test_a_new_schedule_starts_at_its_beginning(tmp_path, how):
    steps(model := one_weight(), SGD(0, 0), 4)
    model.save_params(tmp_path / "m.h5")
    if how != "same model":
        model = Model(tmp_path / "m.h5", weights_only=how == "weights only")
    if how == "counted afresh":
        model.epoch_index = 0
    assert steps(model, SGD(0.1, 0, schedule=CosineSchedule(4)), 4) == pytest.approx(cosine(4))


@pytest.mark.parametrize("wrap", [lambda one: one, lambda one: MultiOptimizer({"default": one})])
def test_a_schedule_goes_on_from_a_file_at_the_steps_of_its_optimizer(tmp_path, wrap):
    def scheduled():
        return wrap(SGD(0.1, 0, schedule=CosineSchedule(6)))

    steps(model := one_weight(), RMSProp(learning_rate=0), 3)
    steps(model, scheduled(), 2)
    model.save_params(tmp_path / "m.h5")
    for optimizer in (None, scheduled()):
        assert steps(Model(tmp_path / "m.h5"), optimizer, 4) == pytest.approx(cosine(6))


def test_each_optimizer_within_a_multioptimizer_counts_its_own_steps():
    steps(model := one_weight(), old := SGD(0, 0), 3)
    new = SGD(0.1, 0, schedule=CosineSchedule(4))
    found = steps(model, MultiOptimizer({"default": old, "Linear": new}), 4)
    assert (found, new.steps) == (pytest.approx(cosine(4)), 4)


def test_loaded_state_goes_to_the_first_optimizer_of_its_kind_alone(tmp_path):
    steps(model := one_weight(), SGD(0.1, 0.5), 1)
    model.save_params(tmp_path / "m.h5")
    model = Model(tmp_path / "m.h5")
    model.benchmark(DATA, optimizer=SGD(0.1, 0.5), niterations=1, nskip=0)
    assert steps(model, Adam(learning_rate=0), 1) == pytest.approx(0.9)
    assert steps(model, SGD(0, 0.5), 1) == pytest.approx(0.85)
    assert steps(model, SGD(0, 0.5), 1) == pytest.approx(0.85)


@pytest.mark.parametrize(("given", "used"), [(0.4, 0.1), (0.3, 0.3)])
def test_a_lowered_rate_survives_unless_the_script_asks_for_another(tmp_path, given, used):
    path = tmp_path / "m.h5"
    steps(model := one_weight(), SGD(0.4, 0), 2, [AfterEpoch(halve)])
    model.save_params(path)
    Model(path).save_params(path)
    model = one_weight()
    callbacks = Callbacks(model, model_file=path, progress_bar=False)
    assert steps(model, SGD(given, 0), 3, callbacks) == pytest.approx(0.6 * 0.8 * (1 - used))


def test_a_rate_that_is_set_after_loading_stays(tmp_path):
    steps(model := one_weight(), SGD(0.4, 0), 1, [AfterEpoch(halve)])
    model.save_params(tmp_path / "m.h5")
    model = Model(tmp_path / "m.h5")
    model.optimizer.learning_rate = 0.4
    assert steps(model, None, 1) == pytest.approx(0.6 * 0.6)


def test_a_callback_that_takes_back_weights_leaves_the_schedule_alone(tmp_path):
    def roll_back(model, epoch):
        {0: model.save_params, 2: model.load_params}.get(epoch, str)(tmp_path / "m.h5")

    optimizer = SGD(0.1, 0, schedule=CosineSchedule(5))
    found = steps(one_weight(), optimizer, 5, [AfterEpoch(roll_back)])
    assert (found, optimizer.steps) == (pytest.approx(0.9 * cosine(5, 3)), 5)


def test_a_trainer_resumes_with_its_moments_and_its_place_in_the_schedule(tmp_path):
    def run(model, count):
        optimizer = Adam(learning_rate=0.1, schedule=CosineSchedule(5))
        trainer = Trainer([{"params": model, "epsilon": 1e-6}], optimizer)
        for _ in range(count):
            step_by_hand(model, trainer)
        return model

    run(one_weight(), 2).save_params(tmp_path / "m.h5")
    assert weight(run(Model(tmp_path / "m.h5"), 3)) == weight(run(one_weight(), 5))


def test_a_group_follows_the_settings_that_it_does_not_override():
    model = Model([main := Linear(1, Constant(1)), bias := Bias(0.0)], (1,))
    optimizer = SGD(0.1, 0, wdecay=0.5)
    trainer = Trainer([{"params": bias, "wdecay": 0}, model], optimizer)
    trainer.set_learning_rate(0.01)
    optimizer.wdecay = 1.0
    step_by_hand(model, trainer)
    assert [float(main.W), float(bias.W)] == pytest.approx([0.98, -0.01])

    own = trainer.groups[0].optimizer
    own.learning_rate, optimizer.learning_rate, optimizer.schedule = 0.2, 0.3, Schedule(1, 0.5)
    assert (own.learning_rate, own.wdecay, own.schedule) == (0.2, 0, optimizer.schedule)


def test_an_optimize_that_is_patched_onto_an_optimizer_is_not_skipped():
    optimizer = SGD(0.1, 0)
    optimizer.optimize = lambda layers, epoch: None
    with pytest.raises(NotImplementedError, match="never calls"):
        steps(one_weight(), optimizer, 1)


def test_an_optimizer_that_wraps_another_saves_the_state_of_both(tmp_path):
    class Averaged(RMSProp):
        def __init__(self):
            super().__init__()
            self.inner = SGD(0.1, 0.5)

        def update(self, params, gradients):
            self.inner.update(params, gradients)
            for param in params:
                total = self.state(param, "total")
                total.set(total + param)

    steps(model := one_weight(), Averaged(), 1)
    model.save_params(tmp_path / "m.h5")
    steps(model := Model(tmp_path / "m.h5"), Averaged(), 1)
    assert float(state_of(model.parameters()[0])["total"]) == pytest.approx(0.9 + 0.76)


@pytest.mark.parametrize("is_loaded", [False, True])
@pytest.mark.parametrize("twin_of", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_or_a_pickle_trains_on_apart_from_its_original(tmp_path, twin_of, is_loaded):
    steps(model := Model([Linear(1, Constant(1))], DATA), SGD(0.1, 0.5), 1)
    if is_loaded:
        model.save_params(tmp_path / "m.h5")
        model = Model(tmp_path / "m.h5")
    twin = twin_of(model)
    assert (steps(twin, None, 1), weight(model)) == pytest.approx((0.76, 0.9))
    assert steps(model, None, 1) == pytest.approx(0.76)

"""Which calls of `fit` go on with a run, which start a new one, and what a signal leaves."""

import signal

import numpy as np
import pytest

from neonish.callbacks import Callback, Callbacks
from neonish.data import ArrayIterator
from neonish.models import Model
from neonish.optimizers import Adam, CosineSchedule
from neonish.training import loop
from tests.runs import small

pytestmark = pytest.mark.usefixtures("cpu")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.h5"


def trained(path, epochs=3):
    small.fit(model := small.linear(), epochs)
    model.save_params(path)
    return model


def test_other_data_of_the_same_size_is_trained_on_from_the_schedules_start(path):
    trained(path)
    model = Model(path)
    assert len(small.fit(model, 2, train=small.data(seed=1)).epochs) == 2
    assert (model.epoch_index, model.optimizer.steps) == (2, 2 * small.STEPS)


def test_one_corrected_label_makes_other_data(path):
    x, y = np.ones((9000, 2), np.float32), np.arange(9000) % 3
    small.fit(model := small.linear(), 1, train=ArrayIterator(x, y, 3, batch_size=9000))
    y[1] = 0
    assert len(small.fit(model, 1, train=ArrayIterator(x, y, 3, batch_size=9000)).epochs) == 1


def test_a_second_stage_trains_although_its_total_is_reached(path):
    model = trained(path)
    assert len(model.fit(small.data(), optimizer=Adam(), num_epochs=3).epochs) == 3
    assert len(small.fit(Model(path, weights_only=True), 2).epochs) == 2
    assert len(small.fit(model, 1, train=list(small.data().batches())).epochs) == 1


def test_a_stream_is_other_data_than_the_arrays_of_a_checkpoint(path):
    trained(path)
    assert len(small.fit(Model(path), 1, train=small.data(seed=1).batches).epochs) == 1


def test_an_iterable_is_recognised_by_its_first_batch_or_else_refused(path):
    first, second = (list(small.data(seed).batches()) for seed in range(2))
    small.fit(model := small.linear(), 2, train=first)
    model.save_params(path)
    with pytest.warns(UserWarning, match="nothing to do"):
        small.fit(Model(path), 2, train=first)
    with pytest.raises(ValueError, match=r"cannot be told.*model\.epoch_index = 0"):
        small.fit(model := Model(path), 2, train=second)
    model.epoch_index = 0
    assert len(small.fit(model, 2, train=second).epochs) == 2
    assert len(small.fit(Model(path), 3, train=first[::-1]).epochs) == 1


@pytest.mark.parametrize("total", [2, 3])
def test_a_total_that_is_reached_is_refused_where_the_earlier_data_is_unknown(path, total):
    model = Model(trained(path).serialize())
    with pytest.raises(ValueError, match=r"has had 3\. .*model\.epoch_index = 0"):
        small.fit(model, total)


def test_a_higher_total_goes_on_counting_with_any_data(path):
    history = small.fit(trained(path), 4, train=small.data(seed=1))
    assert [epoch.index for epoch in history.epochs] == [3]


@pytest.mark.parametrize("totals", [(2, 4), (3, 2)])
def test_a_finished_script_with_two_stages_can_be_run_again(path, totals):
    def script():
        model, histories = Model(path) if path.exists() else small.linear(), []
        for seed, total in enumerate(totals):
            data = small.data(seed, batch_size=5 if path.exists() else 8)
            histories.append(model.fit(data, *small.recipe(), total, audit=False))
        model.save_params(path)
        return small.everything(model), [len(history.epochs) for history in histories]

    first, epochs = script()
    assert epochs == [totals[0], 2]
    with pytest.warns(UserWarning, match="nothing to do"):
        assert script() == (first, [0, 0])


def test_a_schedule_that_has_run_out_is_an_error_unless_the_run_was_planned_so(path):
    class Save(Callback):
        def on_epoch_end(self, callback_data, model, epoch):
            if epoch == 1:
                model.save_params(path)

    model, (cost, _) = small.linear(), small.recipe()
    model.fit(small.data(), cost, Adam(schedule=CosineSchedule(small.STEPS)), 3, [Save()])
    assert len(small.fit(Model(path), 3).epochs) == 1
    for _ in range(2):
        with pytest.raises(ValueError, match="rate 0: the schedule has run out, after 12 steps"):
            small.fit(model, 4)


def test_a_run_that_was_stopped_early_goes_on_when_more_is_asked_for(path):
    model = trained(path, 1)
    model.finished = True
    assert len(small.fit(model, 3).epochs) == 2


class Terminated(BaseException):
    pass


@pytest.fixture(params=["SIGTERM", "SIGHUP"])
def terminate(request):
    def die(number, frame):
        raise Terminated

    number = getattr(signal, request.param)
    before = signal.signal(number, die)
    yield lambda: signal.raise_signal(number)
    signal.signal(number, before)


def validated(model, path, held_out):
    return Callbacks(model, save_path=path, eval_set=held_out, eval_freq=1, progress_bar=False)


def held_out_data(in_second_pass):
    class HeldOut(ArrayIterator):
        passes = 0

        def batches(self, epoch=None, start=0):
            self.passes += 1
            if self.passes == 2:
                in_second_pass()
            return super().batches(epoch, start)

    return HeldOut(*small.arrays(1), nclass=3, batch_size=8)


@pytest.mark.parametrize(
    "hook", ["on_train_begin", "on_epoch_begin", "on_epoch_end", "on_train_end"]
)
def test_a_signal_in_any_hook_leaves_all_steps_saved(path, terminate, hook):
    model, callback = small.linear(), Callback()
    setattr(callback, hook, lambda *args: terminate())
    callbacks = Callbacks(model, save_path=path, serialize=5, progress_bar=False)
    callbacks.add_callback(callback)
    with pytest.raises(Terminated):
        small.fit(model, 2, callbacks)
    assert Model(path).step_index == model.step_index > 0
    assert small.everything(Model(path)) == small.everything(model)


def test_a_signal_that_also_ends_the_source_of_the_validation_data_saves(path, terminate):
    def lose_a_worker():
        terminate()
        raise ValueError("a worker has gone")

    model = small.linear()
    with pytest.raises(Terminated):
        small.fit(model, 3, validated(model, path, held_out_data(lose_a_worker)))
    assert Model(path).epoch_index == 2


def test_a_long_validation_is_left_to_the_resumed_run(path, terminate, monkeypatch):
    monkeypatch.setattr(loop, "EVALUATION_GRACE_SECONDS", 0.0)
    model = small.linear()
    with pytest.raises(Terminated):
        small.fit(model, 3, validated(model, path, held_out_data(terminate)))
    model = Model(path)
    assert model.step_index == 2 * small.STEPS and not model.journal.current.scores
    history = small.fit(model, 2, validated(model, path, small.data(1)))
    assert history.costs == [] and "loss" in history.epochs[0].scores

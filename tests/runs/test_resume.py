import json
import math
import os
import signal
import subprocess
import sys

import pytest

from neonish.callbacks import Callback, Callbacks
from neonish.models import Model
from neonish.training import signals
from tests.conftest import ROOT
from tests.runs import killed, small


class Interrupt(Callback):
    def __init__(self, step):
        super().__init__()
        self.step = step

    def on_minibatch_end(self, callback_data, model, epoch, minibatch):
        if model.step_index == self.step:
            signal.raise_signal(signal.SIGINT)


@pytest.fixture(autouse=True)
def interruptible():
    """A test run in the background has SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def interrupted(model, step, path):
    callbacks = Callbacks(model, save_path=path)
    callbacks.add_callback(Interrupt(step))
    with pytest.raises(KeyboardInterrupt):
        small.fit(model, 3, callbacks)
    return model


def test_twenty_kills_leave_the_weights_of_an_unbroken_run(cpu, tmp_path):
    command = [sys.executable, "-m", "tests.runs.killed", str(tmp_path)]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert output.returncode == 0, output.stderr
    report = json.loads(output.stdout)
    assert report["finished"] == [0, 0], output.stderr

    step = 0
    for end in report["ends"]:
        assert end["status"] == (130 if end["signal"] == signal.SIGINT else -end["signal"])
        assert end["step"] >= step + (end["signal"] != signal.SIGKILL)  # the others save first
        step = end["step"]
    assert len(report["ends"]) == 20 and step < killed.EPOCHS * small.STEPS
    assert {end["step"] % small.STEPS for end in report["ends"]} == set(range(small.STEPS))

    broken, unbroken = Model(tmp_path / "broken.h5"), Model(tmp_path / "unbroken.h5")
    assert small.everything(broken) == small.everything(unbroken)
    assert [e.cost for e in broken.journal.epochs] == [e.cost for e in unbroken.journal.epochs]
    assert sorted(os.listdir(tmp_path)) == ["broken.h5", "unbroken.h5"]


def test_ctrl_c_saves_and_both_the_file_and_the_model_go_on_exactly(make_backend, tmp_path):
    step = 6
    make_backend(deterministic=True)
    unbroken = small.model()
    costs = small.fit(unbroken, 3).costs

    make_backend(deterministic=True)
    model = interrupted(small.model(), step, tmp_path / "m.h5")
    assert small.fit(model, 3).costs == costs[step:]

    make_backend(deterministic=True, rng_seed=7)
    loaded = Model(tmp_path / "m.h5")
    assert small.fit(loaded, 3).costs == costs[step:]
    assert small.everything(loaded) == small.everything(model) == small.everything(unbroken)


def test_another_batch_size_starts_the_epoch_again_and_says_so(cpu, tmp_path):
    interrupted(small.linear(), 6, tmp_path / "m.h5")
    with pytest.warns(UserWarning, match="epoch 1 starts again"):
        history = small.fit(Model(tmp_path / "m.h5"), 2, train=small.data(batch_size=9))
    assert history.epochs[0].samples == small.SAMPLES


def test_a_second_ctrl_c_does_not_wait(monkeypatch):
    reached = []
    monkeypatch.setattr(signals, "REPEAT_SECONDS", math.inf)
    with pytest.raises(KeyboardInterrupt), signals.DeferredSignals([signal.SIGINT]):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)  # an echo of the first
        reached.append("after the echo")
        monkeypatch.setattr(signals, "REPEAT_SECONDS", -1)
        signal.raise_signal(signal.SIGINT)
        reached.append("after the second")
    assert reached == ["after the echo"]


def test_an_error_in_the_data_leaves_the_position_at_that_batch(cpu):
    def failing():
        yield from list(small.data().batches())[:2]
        raise OSError("the disk has gone")

    model = small.linear()
    with pytest.raises(OSError, match="the disk has gone"):
        small.fit(model, 1, train=failing)
    assert (model.step_index, len(model.journal.current.costs)) == (2, 2)


def test_setting_the_epoch_back_trains_again(cpu):
    model = small.linear()
    small.fit(model, 2)
    with pytest.warns(UserWarning, match="nothing to do"):
        assert small.fit(model, 2).costs == []
    model.epoch_index = 0
    assert len(small.fit(model, 1).costs) == small.STEPS
    assert [epoch.index for epoch in model.journal.epochs] == [0]

import csv
import io
import re
import sys

import h5py
import numpy as np
import pytest

from neonish.backends import create_backend
from neonish.callbacks import (
    BatchNormTuneCallback,
    Callback,
    Callbacks,
    CSVLogCallback,
    LossCallback,
    PatienceCallback,
    SaveBestStateCallback,
    SpeedometerCallback,
    TensorBoardCallback,
)
from neonish.layers import Affine, BranchNode, GeneralizedCost, Multicost, Tree
from neonish.models import Model
from neonish.optimizers import GradientDescentMomentum
from neonish.training.guard import Guard
from neonish.transforms import CrossEntropyMulti, Misclassification, Softmax
from neonish.visualizations.data import h5_cost_data, read_curves
from tests.runs import small

pytestmark = pytest.mark.usefixtures("cpu")


def validated(model, **options):
    return Callbacks(model, eval_set=small.data(seed=1), **{"eval_freq": 1} | options)


def test_hooks_come_in_order_and_at_their_frequencies():
    calls = []

    class Spy(Callback):
        def on_train_begin(self, callback_data, model, epochs):
            calls.append(f"begin {epochs}")

        def on_epoch_begin(self, callback_data, model, epoch):
            calls.append(f"({epoch}")

        def on_minibatch_begin(self, callback_data, model, epoch, minibatch):
            calls.append(f"[{epoch}.{minibatch}")

        def on_minibatch_end(self, callback_data, model, epoch, minibatch):
            calls.append(f"{epoch}.{minibatch}]")

        def on_epoch_end(self, callback_data, model, epoch):
            calls.append(f"{epoch})")

        def on_train_end(self, callback_data, model):
            calls.append("end")

    small.fit(small.linear(), 2, [Spy(epoch_freq=2, minibatch_freq=[1])])
    assert " ".join(calls) == "begin 2 [0.1 0.1] (1 [1.1 1.1] 1) end"


def test_a_callback_written_for_neon_sees_each_cost():
    class Watcher(Callback):
        def on_train_begin(self, callback_data, model, epochs):
            callback_data.create_dataset(
                "mine/raw", (callback_data["config"].attrs["total_minibatches"],)
            )
            self.smoothed = []

        def on_minibatch_end(self, callback_data, model, epoch, minibatch):
            before = callback_data["time_markers/minibatch"][epoch - 1] if epoch else 0
            callback_data["mine"]["raw"][before + minibatch] = model.cost.cost
            self.smoothed.append(callback_data["cost/train"][before + minibatch])

    model, watcher = small.linear(), Watcher()
    callbacks = Callbacks(model)
    callbacks.add_callback(watcher)
    costs = small.fit(model, 4, callbacks).costs
    np.testing.assert_array_equal(callbacks.callback_data["mine/raw"], costs)
    means = [np.mean(costs[max(step - 9, 0) : step + 1]) for step in range(len(costs))]
    np.testing.assert_allclose(watcher.smoothed, means, rtol=1e-6)


def test_the_usual_callbacks_wait_for_the_steps_once_an_epoch(monkeypatch, tmp_path):
    waits, drain = [], Guard.drain
    monkeypatch.setattr(Guard, "drain", lambda self: waits.append(1) or drain(self))
    model = small.linear()
    callbacks = validated(model, save_path=tmp_path / "m.h5", output_file=tmp_path / "d.h5")
    small.fit(model, 3, callbacks)
    assert len(waits) == 3


def test_a_loss_callback_added_by_hand_is_shown(capsys):
    model, held_out = small.linear(), small.data(seed=1)
    callbacks = Callbacks(model)
    callbacks.add_callback(LossCallback(held_out))
    small.fit(model, 1, callbacks)
    assert (
        f"[CrossEntropyMulti Loss {model.eval(held_out, model.cost):.2f}, "
        in capsys.readouterr().out
    )


def test_a_small_loss_does_not_look_like_zero(capsys):
    model = small.linear()
    cost = GeneralizedCost(lambda y, t: (y * 0).sum(-1) + 0.000123)
    model.fit(small.data(), cost, GradientDescentMomentum(0.1, 0), 1, validated(model))
    assert "Loss 0.00012, " in capsys.readouterr().out


def test_on_a_narrow_terminal_the_line_is_redrawn_and_fits(monkeypatch):
    class Terminal(io.StringIO):
        encoding = "ascii"

        def isatty(self):
            return True

    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(sys, "stdout", screen := Terminal())
    model = small.linear()
    small.fit(model, 1, Callbacks(model))
    *drawn, last = [part for part in screen.getvalue().split("\r") if part.strip()]
    assert re.fullmatch(r"Epoch 0   \[Train \|#+ +\|    1/4    batches, .* samples/s\]", drawn[0])
    assert max(map(len, drawn)) < 80
    assert last.startswith(f"Epoch 0   [Train |{'#' * 20}|    4/4 ") and last.endswith("]\n")


def test_a_stream_of_unknown_length_is_recorded(capsys):
    model = small.linear()
    callbacks = Callbacks(model)
    small.fit(model, 2, callbacks, lambda: small.data().batches())
    assert callbacks.callback_data["cost/train"].shape == (8,)
    assert capsys.readouterr().out.count("4/4    batches") == 2


def test_history_keeps_that_many_checkpoints(tmp_path):
    model = small.linear()
    small.fit(model, 5, Callbacks(model, save_path=tmp_path / "m.prm", serialize=2, history=2))
    epochs = {path.name: Model(path).epoch_index for path in tmp_path.iterdir()}
    assert epochs == {"m_3.prm": 4, "m_4.prm": 5, "m.prm": 5}


def test_a_path_that_cannot_be_written_is_refused_before_training(tmp_path):
    model = small.linear()
    with pytest.raises(IsADirectoryError):
        small.fit(model, 1, Callbacks(model, save_path=tmp_path))
    assert model.step_index == 0


def test_patience_and_the_best_model_carry_over_a_resume(tmp_path):
    def run(name, *totals):
        for epochs in totals:
            last = tmp_path / f"{name}.last"
            with create_backend("cpu", rng_seed=0):
                model = small.model()
                callbacks = validated(
                    model, save_path=last, model_file=last if last.exists() else None
                )
                callbacks.add_callback(PatienceCallback(3))
                callbacks.add_callback(SaveBestStateCallback(tmp_path / name))
                small.fit(model, epochs, callbacks)
        return model, Model(tmp_path / name)

    model, best = run("unbroken", 15)
    losses = [epoch.scores["loss"] for epoch in model.journal.epochs]
    assert model.finished and model.epoch_index == np.argmin(losses) + 1 + 3
    assert best.epoch_index == np.argmin(losses) + 1
    assert float(best.eval(small.data(seed=1), best.cost)) == min(losses)

    again, best_again = run("broken", model.epoch_index - 2, 15)
    assert small.everything(again) == small.everything(model)
    assert small.everything(best_again) == small.everything(best)


@pytest.mark.parametrize("is_its_own", [True, False])
def test_a_further_fit_must_beat_the_best_checkpoint_if_that_is_its_own(tmp_path, is_its_own):
    def fit(model, epochs, name):
        callbacks = validated(model)
        callbacks.add_callback(SaveBestStateCallback(tmp_path / name, overwrite=True))
        small.fit(model, epochs, callbacks)
        return model

    first, other = fit(small.linear(), 1, "best.h5"), fit(small.linear(), 1, "other.h5")
    model = first if is_its_own else other
    for weights in model.parameters():
        weights.set(weights * 100)
    fit(model, 2, "best.h5")
    assert Model(tmp_path / "best.h5").epoch_index == (1 if is_its_own else 2)


def test_early_stopping_threads_its_state_and_a_later_fit_says_so():
    model = small.linear()
    callbacks = validated(model)
    callbacks.add_early_stop_callback(lambda count, loss: ((count or 0) + 1, count == 1))
    assert len(small.fit(model, 9, callbacks).epochs) == 2
    with pytest.warns(UserWarning, match="nothing to do.*stopped early"):
        small.fit(model, 9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eval_set": None, "eval_freq": None}, "give Callbacks an eval_set"),
        ({"eval_freq": 0}, "no eval_freq of 0"),
        ({"eval_freq": 5}, "ends before the first evaluation"),
    ],
)
def test_a_best_model_without_a_validation_loss_is_refused_at_once(tmp_path, options, message):
    model = small.linear()
    callbacks = Callbacks(model, **{"eval_set": small.data()} | options)
    callbacks.add_save_best_state_callback(tmp_path / "best.h5")
    with pytest.raises(ValueError, match=message):
        small.fit(model, 2, callbacks)
    assert model.step_index == 0


@pytest.mark.parametrize(
    ("options", "keeps_best", "is_evaluated"),
    [({}, False, True), ({"eval_freq": None}, True, True), ({"eval_freq": None}, False, False)],
)
def test_an_eval_set_needs_no_eval_freq(tmp_path, options, keeps_best, is_evaluated):
    model = small.linear()
    callbacks = Callbacks(model, eval_set=small.data(), metric=Misclassification(), **options)
    if keeps_best:
        callbacks.add_save_best_state_callback(tmp_path / "best.h5")
    (epoch,) = small.fit(model, 1, callbacks).epochs
    assert set(epoch.scores) == ({"loss", "Top1Misclass"} if is_evaluated else set())
    assert (tmp_path / "best.h5").exists() == keeps_best


def test_a_callback_can_take_back_earlier_weights_while_training_goes_on(tmp_path):
    class Back(Callback):
        def on_epoch_end(self, callback_data, model, epoch):
            (model.load_params if epoch else model.save_params)(tmp_path / "m.h5")

    model = small.linear()
    history = small.fit(model, 3, [Back()])
    assert (model.epoch_index, len(history.costs)) == (3, 12)
    assert small.everything(model) == small.everything(Model(tmp_path / "m.h5"))


def test_batch_norm_tuning_takes_plain_means():
    model, tune = small.model(), small.data(seed=1, batch_size=9)
    small.fit(model, 1, [BatchNormTuneCallback(tune)])
    state = model.state_dict()
    inputs = (small.arrays(1)[0] @ state["fc.W"].T).reshape(3, 9, -1)
    np.testing.assert_allclose(state["fc_bnorm.gmean"], inputs.mean((0, 1)), atol=1e-5)
    np.testing.assert_allclose(state["fc_bnorm.gvar"], inputs.var(1).mean(0) * 3 / 2, rtol=1e-5)


def test_batch_norm_tuning_weighs_a_short_batch_by_its_samples():
    model = small.model()
    small.fit(model, 1, [BatchNormTuneCallback(small.data(seed=1, batch_size=25))])
    state = model.state_dict()
    inputs = small.arrays(1)[0] @ state["fc.W"].T
    np.testing.assert_allclose(state["fc_bnorm.gmean"], inputs.mean(0), atol=1e-5)


def test_each_part_of_a_multicost_is_recorded_and_shown(capsys):
    node, head = BranchNode("fork"), lambda: Affine(3, activation=Softmax())
    model = Model(Tree([[Affine(4), node, head()], [node, head()]]))
    cost = Multicost([GeneralizedCost(CrossEntropyMulti()) for _ in "ab"], [1, 0.5])
    callbacks = Callbacks(model, multicost=True)
    model.fit(small.data(), cost, GradientDescentMomentum(0.1, 0.9), 4, callbacks)
    data = callbacks.callback_data
    np.testing.assert_allclose(data["multicost/train"][()] @ [1, 0.5], data["cost/train"], 1e-5)
    assert re.search(r"batches, \(\d\.\d\d, \d\.\d\d\) costs, ", capsys.readouterr().out)


def test_a_subclass_can_run_its_own_epoch(capsys):
    class ByHand(Model):
        def _epoch_fit(self, dataset, callbacks):
            for number, (x, t) in enumerate(dataset):
                callbacks.on_minibatch_begin(self.epoch_index, number)
                y = self.fprop(x)
                self.cost.get_cost(y, t)
                self.bprop(self.cost.get_errors(y, t))
                self.optimizer.optimize(self.layers_to_optimize, epoch=self.epoch_index)
                callbacks.on_minibatch_end(self.epoch_index, number)

    def costs(kind):
        with create_backend("cpu", rng_seed=0) as backend:
            backend.bsz = 9
            model = kind([Affine(3, activation=Softmax())])
            rule = GradientDescentMomentum(0.1, 0.9)
            cost = GeneralizedCost(CrossEntropyMulti())
            return model.fit(small.data(batch_size=9), cost, rule, 2, Callbacks(model)).costs

    np.testing.assert_allclose(costs(ByHand), costs(Model), rtol=1e-5)
    assert capsys.readouterr().out.count("3/3    batches") == 4


def test_every_log_holds_the_whole_run_after_a_resume(tmp_path):
    files = {name: tmp_path / name for name in ("run.h5", "data.h5", "log.csv")}
    costs = []
    for epochs, source in ((2, None), (4, files["run.h5"])):
        model = small.linear()
        callbacks = validated(
            model,
            eval_freq=2,
            metric=Misclassification(),
            save_path=files["run.h5"],
            output_file=files["data.h5"],
            model_file=source,
        )
        callbacks.add_callback(CSVLogCallback(files["log.csv"]))
        costs += small.fit(model, epochs, callbacks).costs

    losses = [model.journal.epochs[epoch].scores["loss"] for epoch in (1, 3)]
    for path in files.values():
        curves = {name: (x, y) for name, x, y in read_curves(path)}
        assert set(curves) == {"train", "loss", "Top1Misclass"}
        np.testing.assert_allclose(curves["loss"], [[2, 4], losses])
        assert curves["train"][0][-1] == 4
    (_, steps, _), (_, x, y) = h5_cost_data(files["data.h5"], epoch_axis=False)
    assert (steps.tolist(), x.tolist(), y[0]) == ([8, 16], list(range(1, 17)), costs[0])
    with open(files["log.csv"]) as file:
        assert [row["epoch"] for row in csv.DictReader(file)] == ["0", "1", "2", "3"]
    with h5py.File(files["data.h5"]) as file:
        assert file["time_markers/minibatch"][()].tolist() == [4, 8, 12, 16]


def test_the_speedometer_prints_the_mean_cost_of_its_steps(capsys):
    costs = small.fit(small.linear(), 1, [SpeedometerCallback(2)]).costs
    form = r"Epoch\[0\] Batch \[(\d)\]\tSpeed: [\d.]+ samples/sec\tcost=([\d.]+)"
    found = np.array(re.findall(form, capsys.readouterr().out), float)
    np.testing.assert_allclose(found, [[2, np.mean(costs[:2])], [4, np.mean(costs[2:])]], atol=1e-6)


def test_fits_within_one_second_keep_their_tensorboard_files(tmp_path):
    pytest.importorskip("tensorboardX")
    model = small.linear()
    for epochs in range(1, 5):
        small.fit(model, epochs, [TensorBoardCallback(tmp_path)])
    assert len(list(tmp_path.iterdir())) == 4
    with pytest.raises(FileExistsError, match="TensorBoard"):
        small.fit(small.linear(), 1, [TensorBoardCallback(tmp_path)])


def test_tensorboard_gets_costs_and_scores(tmp_path):
    events = pytest.importorskip("tensorboardX.proto.event_pb2")
    model = small.linear()
    callbacks = validated(model)
    callbacks.add_callback(TensorBoardCallback(tmp_path, steps=3))
    history = small.fit(model, 2, callbacks)

    (log,) = tmp_path.iterdir()
    data, scalars = log.read_bytes(), {}
    while data:  # each record is a length and its checksum, then an event and its checksum
        length = int.from_bytes(data[:8], "little")
        event, data = events.Event.FromString(data[12 : 12 + length]), data[16 + length :]
        scalars |= {(value.tag, event.step): value.simple_value for value in event.summary.value}
    assert scalars["cost/train", 6] == pytest.approx(np.mean(history.costs[3:6]))
    assert scalars["validation/loss", 8] == pytest.approx(history.epochs[1].scores["loss"])


@pytest.mark.parametrize("name", ["loss", "cost"])
def test_a_metric_does_not_replace_the_figure_of_the_same_name(name, tmp_path):
    def metric(y, t):
        return y.sum(-1) * 0 + 7

    metric.__name__ = name
    model = small.linear()
    callbacks = validated(model, metric=metric, progress_bar=False)
    callbacks.add_callback(best := SaveBestStateCallback(tmp_path / "best.h5"))
    (epoch,) = small.fit(model, 1, callbacks).epochs
    figures = epoch.figures()
    assert figures["cost"] == epoch.cost
    assert figures["loss"] == best.best_cost == float(model.eval(small.data(seed=1), model.cost))
    assert figures[f"metrics/{name}"] == 7


def test_a_metrics_name_stays_text_in_the_csv_log(tmp_path):
    model, metric = small.linear(), Misclassification()
    metric.metric_names = ["+/-1"]
    callbacks = validated(model, metric=metric, progress_bar=False)
    callbacks.add_callback(CSVLogCallback(tmp_path / "log.csv"))
    small.fit(model, 1, callbacks)
    assert (tmp_path / "log.csv").read_text().splitlines()[0].endswith(",loss,'+/-1")


def test_serialize_without_a_path_is_refused():
    with pytest.raises(ValueError, match="need a save_path"):
        Callbacks(small.linear(), serialize=2)

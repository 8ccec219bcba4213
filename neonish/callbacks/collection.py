"""The list of callbacks that `fit` takes."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from time import perf_counter
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from neonish.callbacks import files
from neonish.callbacks.base import Callback, Frequency
from neonish.callbacks.data import CallbackData
from neonish.callbacks.evaluation import (
    BatchNormTuneCallback,
    EarlyStopCallback,
    LossCallback,
    LossWatcher,
    MetricCallback,
)
from neonish.callbacks.logs import TrainLoggerCallback
from neonish.callbacks.progress import ProgressBarCallback
from neonish.callbacks.recording import (
    COST_WINDOW,
    HistCallback,
    RunTimerCallback,
    TrainCostCallback,
    TrainMulticostCallback,
    steps_done,
)
from neonish.callbacks.saving import SaveBestStateCallback, SerializeModelCallback
from neonish.distributed.shards import any_sharded
from neonish.outputs import Input, claim_together, real
from neonish.training.history import Epoch
from neonish.training.loop import PROGRESS_SECONDS, Hooks
from neonish.workers import world

if TYPE_CHECKING:
    from neonish.models.model import Model

Path = str | os.PathLike[str]
_STEP_HOOKS = ("on_minibatch_begin", "on_minibatch_end")


class Callbacks(Hooks):
    """The usual callbacks, set up from their options, and any that are added.

    Args:
        train_set: ignored, as in neon.
        output_file: an HDF5 file for the costs and metrics. By default they stay in memory.
        eval_freq: how often, in epochs, to compute the loss and `metric` on `eval_set`. By default
            that is every epoch. None, which neon's scripts pass without -eval, means only if a
            callback needs the loss, and 0 never.
        save_path: a checkpoint, written every `serialize` epochs, at the end, and on a signal.
        history: how many checkpoints to keep.
        model_file: a checkpoint to load when training begins, in order to go on from it.
        log_token: accepted for neon's scripts.
        multicost: record and show each part of a `Multicost`.
        overwrite: let all the callbacks replace files that another run has written.
    """

    def __init__(
        self,
        model: Model,
        train_set: Any = None,
        output_file: Path | None = None,
        eval_freq: Frequency | Literal["auto"] = "auto",
        progress_bar: bool = True,
        save_path: Path | None = None,
        serialize: Frequency = 0,
        history: int = 1,
        model_file: Path | None = None,
        eval_set: Any = None,
        metric: Any = None,
        log_token: str | None = None,
        multicost: bool = False,
        *,
        overwrite: bool = False,
    ) -> None:
        if eval_freq == "auto":
            eval_freq = None if eval_set is None else 1
        if eval_freq and eval_set is None:
            raise ValueError("Callbacks: eval_freq needs an eval_set to evaluate on")
        if (serialize or history > 1) and not save_path:
            raise ValueError("Callbacks: serialize and history need a save_path to save to")
        self.model, self.output_file, self.model_file = model, output_file, model_file
        self.save_path, self.overwrite = save_path, overwrite
        self.callback_data = CallbackData()
        self._inputs: list[Input] = []
        self._unfinished: Epoch | None = None
        self._locks = ExitStack()
        self._evaluation = (eval_set, metric) if eval_freq is None else (None, None)
        self.callbacks: list[Callback] = []
        self._active: list[Callback] = []
        self._step_watchers: dict[str, list[Callback]] = {}
        self._is_new, self._has_begun = True, False
        self._next_report = 0.0
        if eval_freq:
            self.add_callback(LossCallback(eval_set, eval_freq))
        self.add_callback(TrainMulticostCallback() if multicost else TrainCostCallback())
        if progress_bar:
            self.add_callback(ProgressBarCallback())
        if eval_freq and metric is not None:
            self.add_callback(MetricCallback(eval_set, metric, eval_freq))
        if save_path:
            self.add_callback(SerializeModelCallback(save_path, serialize or 1, history))
        self.add_callback(TrainLoggerCallback())
        self.add_callback(RunTimerCallback())

    def add_callback(self, callback: Callback, insert_pos: int | None = None) -> None:
        """Add a callback at a position, or else at the end.

        A stock callback that computes what another shows or saves is inserted before that one.
        """
        if not isinstance(callback, Callback):
            raise TypeError(f"a callback is an object of a subclass of Callback, not {callback!r}")
        if insert_pos is None:
            stages = [_stage(other) for other in self.callbacks]
            own = _stage(callback)
            later = (i for i, stage in enumerate(stages) if stage and own and stage > own)
            insert_pos = next(later, len(stages))
        self.callbacks.insert(insert_pos, callback)

    def add_early_stop_callback(self, stop_func: Callable[[Any, float], tuple[Any, bool]]) -> None:
        """Add an `EarlyStopCallback`."""
        self.add_callback(EarlyStopCallback(stop_func))

    def add_save_best_state_callback(self, path: Path, *, overwrite: bool = False) -> None:
        """Add a `SaveBestStateCallback`."""
        self.add_callback(SaveBestStateCallback(path, overwrite=overwrite))

    def add_hist_callback(
        self, plot_per_mini: bool = False, filter_key: Sequence[str] = ("W",)
    ) -> None:
        """Add a `HistCallback`."""
        self.add_callback(HistCallback(plot_per_mini, filter_key))

    def add_deconv_callback(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(
            "neon's DeconvCallback is not supported; model.get_outputs(data, layer=name) gives "
            "a layer's feature maps"
        )

    def add_watch_ticker_callback(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(
            "neon's WatchTickerCallback is not supported; print model.get_outputs(data) from a "
            "Callback of your own"
        )

    # What the loop calls

    def prepare(self, model: Model, data: Any = None) -> None:
        self.model = model
        if self.model_file and self._is_new:
            model.load_params(self.model_file)
            files.adopt(self.model_file, model)
        self._unfinished = model.journal.unfinished
        for one in (data, *(getattr(callback, "eval_set", None) for callback in self.callbacks)):
            self._inputs += [("the data", path) for path in getattr(one, "_sources", ())]
            self._inputs += [("a file of the data", path) for path in getattr(one, "_files", ())]
        eval_set, metric = self._evaluation
        if eval_set is not None and self._first(LossWatcher) and not self._first(LossCallback):
            self.add_callback(LossCallback(eval_set))
            if metric is not None and not self._first(MetricCallback):
                self.add_callback(MetricCallback(eval_set, metric))
        self._add_monitored_metrics()
        rank = world().rank
        self._active = [c for c in self.callbacks if rank == 0 or not c.first_rank_only]
        self._step_watchers = {
            hook: [c for c in self._active if c.minibatch_freq and _overrides(c, hook)]
            for hook in _STEP_HOOKS
        }
        self.watches_steps = any(self._step_watchers.values())
        self.saves = any(_overrides(c, "on_interrupt") for c in self.callbacks)

    def on_train_begin(self, epochs: int) -> None:
        model = self.model
        self._claim_files(range(model.epoch_index, epochs))
        self._open()
        left = max(epochs - model.epoch_index, 0) * model.nbatches
        done = sum(len(epoch.costs) for epoch in model.journal.epochs if epoch.is_complete)
        epochs = max(epochs, model.epoch_index)
        self.callback_data.require_group("config").attrs.update(
            total_epochs=epochs, total_minibatches=done + left
        )
        self._epoch_ends = self.callback_data.create_dataset("time_markers/minibatch", (epochs,))
        counts = np.zeros(model.epoch_index)
        for epoch in model.journal.epochs:
            if epoch.is_complete:
                counts[epoch.index] = len(epoch.costs)
        self._epoch_ends[: len(counts)] = np.cumsum(counts)
        self._markers = self.callback_data["time_markers"].attrs
        self._markers.update(epochs_complete=model.epoch_index, minibatches_complete=0)
        self._caught_up_to = 0
        self._call("on_train_begin", self._active, epochs)
        self._require_validation()
        self._has_begun = True

    def on_epoch_begin(self, epoch: int) -> None:
        self._call("on_epoch_begin", self._due(epoch), epoch)

    def wants_step(self, hook: str, minibatch: int) -> bool:
        return any(c.should_fire(minibatch, c.minibatch_freq) for c in self._step_watchers[hook])

    def on_minibatch_begin(self, epoch: int, minibatch: int) -> None:
        self._call_step_hook("on_minibatch_begin", epoch, minibatch)

    def on_minibatch_end(self, epoch: int, minibatch: int) -> None:
        model, now = self.model, self.model.journal.current
        if len(now.costs) <= minibatch:  # the step of a subclass with its own `_epoch_fit`
            cost = np.asarray(getattr(model.cost, "cost", np.nan)).item()
            now.add(cost, model.journal.batch_size)
            model.step_index += 1
            if perf_counter() >= self._next_report:
                self._next_report = perf_counter() + PROGRESS_SECONDS
                self.on_progress()
        self._call_step_hook("on_minibatch_end", epoch, minibatch)

    def on_progress(self) -> None:
        epoch = self.model.journal.current.index
        self._call("on_progress", self._due(epoch), epoch)

    def on_epoch_end(self, epoch: int) -> None:
        self._catch_up()
        with self._saving_on_failure():
            self._call("on_epoch_end", self._due(epoch), epoch)
        self._epoch_ends[epoch] = steps_done(self.model)
        self._markers.modify("epochs_complete", epoch + 1)
        with self._saving_on_failure():
            self._write_output_file()
        windows = (getattr(callback, "wsz", 0) for callback in self._active)
        del self.model.journal.parts[: -max(COST_WINDOW, *windows)]

    def on_interrupt(self) -> None:
        savers_first = sorted(self._active, key=lambda c: not isinstance(c, SerializeModelCallback))
        self._call("on_interrupt", savers_first)

    def on_train_end(self) -> None:
        self._call("on_train_end", self._active[::-1])

    def close(self) -> None:
        with self._locks, ExitStack() as closing:
            for callback in reversed(self._active):
                closing.callback(callback.close)
            has_begun, self._has_begun = self._has_begun, False
            if has_begun:
                self._catch_up()
                self._write_output_file()

    def _claim_files(self, epochs: range) -> None:
        model, done = self.model, list(self.model.journal.epochs)
        if (part := self._unfinished) and part.index == epochs.start and part not in done:
            done.append(part)  # the epoch restarts, but the run's files still record it

        def claim() -> ExitStack:
            own = [real(self.output_file)] if self.output_file else []
            logs = [files.RunFile("the output file", path, files.CALLBACK_FILE) for path in own]
            named = [
                file for callback in self.callbacks for file in callback._files_to_claim(range(0))
            ]
            wanted = [
                f for c in self.callbacks for f in c._files_to_claim(epochs, named + logs)
            ] + logs
            wanted = [file._replace(overwrite=file.overwrite or self.overwrite) for file in wanted]
            source = ("the model file", files.unless_saved_over(self.model_file, wanted))
            locks, written = files.claim_run_files(wanted, model, done, [source, *self._inputs])
            for callback in self.callbacks:
                callback._run_files = written
            return locks

        if self._first((SerializeModelCallback, SaveBestStateCallback)):  # these run on all ranks
            self._locks = claim_together(claim)
        elif world().rank == 0:
            self._locks = claim()

    def _add_monitored_metrics(self) -> None:
        """Compute each metric that a callback monitors whenever the validation loss is computed."""
        monitored = [c.monitor for c in self.callbacks if isinstance(c, LossWatcher) and c.monitor]
        for metric in monitored if (loss := self._first(LossCallback)) else ():
            computed = (c.metric_names for c in self.callbacks if isinstance(c, MetricCallback))
            if not any(metric.metric_names[0] in names for names in computed):
                self.add_callback(MetricCallback(loss.eval_set, metric, loss.epoch_freq))

    def _require_validation(self) -> None:
        watcher, losses = self._first(LossWatcher), self.callback_data.get("cost/loss")
        if watcher and losses is None:
            raise ValueError(
                f"{type(watcher).__name__} goes by the validation loss: give Callbacks an "
                "eval_set, and no eval_freq of 0"
            )
        epochs = self.callback_data["config"].attrs["total_epochs"]
        if self._first(SaveBestStateCallback) and epochs and not len(losses):
            raise ValueError(
                "there would be no best checkpoint, since training ends before the first "
                "evaluation: lower eval_freq (-eval)"
            )

    def _open(self) -> None:
        """The first `fit` keeps what a script has put into `callback_data` so far."""
        if not self._is_new:
            self.callback_data = CallbackData()
        self._is_new = False

    def _write_output_file(self) -> None:
        if self.output_file and world().rank == 0:
            self.callback_data.save(self.output_file)

    @contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """If a log cannot be written, save a checkpoint before the error ends training."""
        try:
            yield
        except OSError:
            saver = self._first(SerializeModelCallback)
            # Saving sharded tensors needs all ranks.
            if saver and not any_sharded(self.model.named_tensors().values()):
                with suppress(OSError):
                    saver.on_interrupt(self.callback_data, self.model)
            raise

    def _first(self, kind: Any) -> Any:
        return next((callback for callback in self.callbacks if isinstance(callback, kind)), None)

    def _due(self, epoch: int) -> list[Callback]:
        return [c for c in self._active if c.should_fire(epoch, c.epoch_freq)]

    def _call(self, hook: str, callbacks: Sequence[Callback], *args: int) -> None:
        for callback in callbacks:
            getattr(callback, hook)(self.callback_data, self.model, *args)

    def _call_step_hook(self, hook: str, epoch: int, minibatch: int) -> None:
        watchers = self._step_watchers[hook]
        if due := [c for c in watchers if c.should_fire(minibatch, c.minibatch_freq)]:
            self._catch_up()
            self._call(hook, due, epoch, minibatch)

    def _catch_up(self) -> None:
        if (done := steps_done(self.model)) != self._caught_up_to:
            self._caught_up_to = done
            latest = np.array([self.model.journal.recent_costs(1)], self.model.be.dtype)
            vars(self.model.cost)["cost"] = latest  # `setattr` would invalidate the trace
            self._markers.modify("minibatches_complete", done)
            self._call("catch_up", self._active)


def _overrides(callback: Callback, hook: str) -> bool:
    return getattr(getattr(callback, hook), "__func__", None) is not getattr(Callback, hook)


def _stage(callback: Callback) -> int | None:
    """The order in which the stock callbacks depend on each other.

    The best model is saved before the latest, so that a kill between the two loses neither.
    """
    kinds: tuple[Any, ...] = (
        BatchNormTuneCallback,
        (LossCallback, MetricCallback),
        ProgressBarCallback,
        LossWatcher,
        SerializeModelCallback,
    )
    return next((n for n, kind in enumerate(kinds, 1) if isinstance(callback, kind)), None)

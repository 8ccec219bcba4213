"""The list of callbacks that `fit` takes."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any

import h5py
import numpy as np

from neonish.callbacks.base import Callback, Frequency
from neonish.callbacks.data import open_callback_data
from neonish.callbacks.evaluation import (
    BatchNormTuneCallback,
    EarlyStopCallback,
    LossCallback,
    LossWatcher,
    MetricCallback,
)
from neonish.callbacks.logs import TrainLoggerCallback
from neonish.callbacks.progress import COST_WINDOW, ProgressBarCallback
from neonish.callbacks.recording import (
    HistCallback,
    RunTimerCallback,
    TrainCostCallback,
    TrainMulticostCallback,
    steps_done,
)
from neonish.callbacks.saving import SaveBestStateCallback, SerializeModelCallback
from neonish.core.workers import world
from neonish.training.loop import PROGRESS_SECONDS, Hooks

if TYPE_CHECKING:
    from neonish.models.model import Model

Path = str | os.PathLike[str]
_STEP_HOOKS = ("on_minibatch_begin", "on_minibatch_end")


class Callbacks(Hooks):
    """The usual callbacks, set up from their options, and any that are added.

    Args:
        train_set: ignored, as in neon.
        output_file: an HDF5 file for the costs and metrics. By default they stay in memory.
        eval_freq: every so many epochs, compute the loss and `metric` on `eval_set`. Without it,
            those two are not used.
        save_path: a checkpoint, written every `serialize` epochs, at the end, and on a signal.
        history: how many checkpoints to keep.
        model_file: a checkpoint to load when training begins, in order to go on from it.
        log_token: accepted for neon's scripts.
        multicost: record and show each part of a `Multicost`.
    """

    def __init__(
        self,
        model: Model,
        train_set: Any = None,
        output_file: Path | None = None,
        eval_freq: Frequency = None,
        progress_bar: bool = True,
        save_path: Path | None = None,
        serialize: Frequency = 0,
        history: int = 1,
        model_file: Path | None = None,
        eval_set: Any = None,
        metric: Any = None,
        log_token: str | None = None,
        multicost: bool = False,
    ) -> None:
        if eval_freq and eval_set is None:
            raise ValueError("Callbacks: eval_freq needs an eval_set to evaluate on")
        if serialize and not save_path:
            warnings.warn(f"serialize={serialize} saves nothing without a save_path", stacklevel=2)
        checkpoints = [_real(path) for path in (save_path, model_file) if path]
        if output_file and _real(output_file) in checkpoints:
            raise ValueError(f"the output file {output_file} would overwrite the checkpoint")
        self.model, self.output_file, self.model_file = model, output_file, model_file
        self.save_path = save_path
        self.callback_data: h5py.File = open_callback_data(None)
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

        One that computes what another shows or saves goes ahead of that one instead.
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

    def add_save_best_state_callback(self, path: Path) -> None:
        """Add a `SaveBestStateCallback`."""
        self.add_callback(SaveBestStateCallback(path))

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

    def prepare(self, model: Model) -> None:
        if model is not self.model:
            warnings.warn("these Callbacks were made for another model", stacklevel=3)
            self.model = model
        if self.model_file and self._is_new:
            model.load_params(self.model_file)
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
        self._open()
        left = max(epochs - model.epoch_index, 0) * model.nbatches
        done = sum(len(epoch.costs) for epoch in model.journal.epochs if epoch.is_complete)
        epochs = max(epochs, model.epoch_index)
        self.callback_data.require_group("config").attrs.update(
            total_epochs=epochs, total_minibatches=done + left
        )
        markers = self.callback_data.create_dataset("time_markers/minibatch", (epochs,))
        counts = np.zeros(model.epoch_index)
        for epoch in model.journal.epochs:
            if epoch.is_complete:
                counts[epoch.index] = len(epoch.costs)
        markers[: len(counts)] = np.cumsum(counts)
        self._markers = self.callback_data["time_markers"].attrs
        self._markers.update(epochs_complete=model.epoch_index, minibatches_complete=0)
        self._caught_up_to = 0
        self._call("on_train_begin", self._active, epochs)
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
        self._call("on_epoch_end", self._due(epoch), epoch)
        self.callback_data["time_markers/minibatch"][epoch] = steps_done(self.model)
        self._markers.modify("epochs_complete", epoch + 1)
        self.callback_data.flush()
        windows = (getattr(callback, "wsz", 0) for callback in self._active)
        del self.model.journal.parts[: -max(COST_WINDOW, *windows)]

    def on_interrupt(self) -> None:
        savers_first = sorted(self._active, key=lambda c: not isinstance(c, SerializeModelCallback))
        self._call("on_interrupt", savers_first)

    def on_train_end(self) -> None:
        self._call("on_train_end", self._active[::-1])

    def close(self) -> None:
        try:
            if self._has_begun:
                self._catch_up()
        finally:
            self._has_begun = False
            for callback in self._active:
                callback.close()
            if self.output_file:
                self.callback_data.close()

    def _open(self) -> None:
        """The output file is replaced only now. It takes over what a script has put in so far."""
        before = self.callback_data
        self.callback_data = open_callback_data(None if world().rank else self.output_file or None)
        if self._is_new:
            self.callback_data.attrs.update(before.attrs)
            for name in before:
                before.copy(name, self.callback_data)
        self._is_new = False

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
            vars(self.model.cost)["cost"] = latest  # not by setattr, which would outdate the trace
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


def _real(path: Path) -> str:
    return os.path.realpath(os.path.expanduser(path))

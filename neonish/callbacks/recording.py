"""Callbacks that record training in `callback_data`."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import h5py
import numpy as np

from neonish.callbacks.base import Callback
from neonish.callbacks.data import create_step_series, write_steps
from neonish.training.history import all_costs, running_mean

if TYPE_CHECKING:
    from neonish.models.model import Model

COST_WINDOW = 10  # steps, over which the cost is averaged for display


def steps_done(model: Model) -> int:
    """The number of steps in the model's journal, which is the next index in a series."""
    return sum(len(epoch.costs) for epoch in model.journal.epochs)


class TrainCostCallback(Callback):
    """Writes `cost/train`: for each step, the mean cost of the last `wsz` steps."""

    def __init__(self, wsz: int = COST_WINDOW) -> None:
        if wsz < 1:
            raise ValueError(f"wsz is a number of steps, at least 1, not {wsz}")
        super().__init__()
        self.wsz = wsz

    def on_train_begin(self, callback_data: h5py.File, model: Model, epochs: int) -> None:
        self._series = create_step_series(callback_data, "cost/train")
        costs = all_costs(model.journal.epochs)
        write_steps(self._series, 0, running_mean(costs, self.wsz))
        self._written = len(costs)

    def catch_up(self, callback_data: h5py.File, model: Model) -> None:
        if (new := steps_done(model) - self._written) > 0:
            costs = model.journal.recent_costs(new + self.wsz - 1)
            write_steps(self._series, self._written, running_mean(costs, self.wsz)[-new:])
            self._written += new


class TrainMulticostCallback(TrainCostCallback):
    """Also writes `multicost/train`, with a column for each part of a `Multicost`."""

    def on_train_begin(self, callback_data: h5py.File, model: Model, epochs: int) -> None:
        parts = getattr(model.cost, "costs", None)
        if not parts:
            raise ValueError("multicost=True needs a Multicost as the cost")
        super().on_train_begin(callback_data, model, epochs)
        self._parts = create_step_series(callback_data, "multicost/train", len(parts))
        # A checkpoint stores only each step's total cost, so earlier parts are NaN.
        write_steps(self._parts, 0, np.full((self._written, len(parts)), np.nan))

    def catch_up(self, callback_data: h5py.File, model: Model) -> None:
        if (new := steps_done(model) - self._written) > 0 and model.journal.parts:
            rows = model.journal.parts[1 - new - self.wsz :]
            write_steps(self._parts, self._written, running_mean(rows, self.wsz)[-new:])
        super().catch_up(callback_data, model)


class RunTimerCallback(Callback):
    """Writes `time/train/start_time` and `end_time`, in Unix time."""

    def __init__(self) -> None:
        super().__init__()

    def on_train_begin(self, callback_data: h5py.File, model: Model, epochs: int) -> None:
        for name, now in (("start_time", time.time()), ("end_time", 0.0)):
            stamp = callback_data.create_dataset(f"time/train/{name}", data=[now])
            stamp.attrs["units"] = "seconds"

    def on_train_end(self, callback_data: h5py.File, model: Model) -> None:
        callback_data["time/train/end_time"][0] = time.time()


class HistCallback(Callback):
    """Writes `hist/<layer>_<index>_<key>`: counts of round(log2 |w|), for each epoch or step.

    `filter_key` names the layers' tensors. Row 0 counts 2^-48 and less, and row 63 2^15 and more.
    """

    first_rank_only = True
    BINS, OFFSET = 64, -48

    def __init__(self, plot_per_mini: bool = False, filter_key: Sequence[str] = ("W",)) -> None:
        super().__init__(minibatch_freq=1 if plot_per_mini else None)
        self.plot_per_mini, self.filter_key = plot_per_mini, filter_key

    def on_train_begin(self, callback_data: h5py.File, model: Model, epochs: int) -> None:
        steps = callback_data["config"].attrs["total_minibatches"] if self.plot_per_mini else epochs
        marker = "minibatch" if self.plot_per_mini else "epoch"
        group = callback_data.create_group("hist")
        group.attrs.update(
            bins=self.BINS, offset=self.OFFSET, time_markers=marker, time_steps=steps
        )
        leaves = [layer for layer in model.walk() if layer.tensors() or not layer.sublayers()]
        self._series: list[tuple[Any, h5py.Dataset]] = []
        for index, layer in enumerate(leaves):
            for key, tensor in layer.tensors().items():
                if key in self.filter_key:
                    name = f"{layer.label}_{index}_{key}".replace("/", "_")
                    series = group.create_dataset(
                        name, (self.BINS, steps), "int32", maxshape=(self.BINS, None)
                    )
                    self._series.append((tensor, series))

    def on_minibatch_end(
        self, callback_data: h5py.File, model: Model, epoch: int, minibatch: int
    ) -> None:
        self._write(steps_done(model) - 1)

    def on_epoch_end(self, callback_data: h5py.File, model: Model, epoch: int) -> None:
        if not self.plot_per_mini:
            self._write(epoch)

    def _write(self, column: int) -> None:
        for tensor, series in self._series:
            magnitudes = np.clip(np.abs(tensor.get()), 2.0**self.OFFSET, None)
            rows = np.fmin(np.rint(np.log2(magnitudes)) - self.OFFSET, self.BINS - 1)
            if column >= series.shape[1]:
                series.resize(column + 1, axis=1)
            series[:, column] = np.bincount(rows.astype(int).ravel(), minlength=self.BINS)

"""The curves of a run, from its checkpoint, its callback file or its CSV log."""

from __future__ import annotations

import csv
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import h5py
import numpy as np

from neonish.formats import checksummed
from neonish.formats.checkpoint import Checkpoint
from neonish.training.history import all_costs, running_mean

__all__ = ["Curve", "h5_cost_data", "h5_hist_data", "read_curves"]

Path = str | os.PathLike[str]
_NOT_SCORES = ("epoch", "steps", "cost", "seconds", "data_seconds", "samples_per_second")


class Curve(NamedTuple):
    """The name is "train" for the training cost, "loss" for the validation cost, or a metric's."""

    name: str
    x: np.ndarray
    y: np.ndarray


def read_curves(path: Path, epoch_axis: bool = True) -> list[Curve]:
    """All costs and metrics in a file, over the number of epochs or of steps done."""
    if checksummed.has_header(path):
        epochs = Checkpoint.read(path).journal().epochs
        axis = _Axis({epoch.index: len(epoch.costs) for epoch in epochs}, epoch_axis)
        if len(epochs) > 1 and not epochs[-1].is_complete:
            axis = _Axis(axis.counts | {epochs[-1].index: len(epochs[-2].costs)}, epoch_axis)
        costs = running_mean(all_costs(epochs), 10)
        scores = _score_curves([epoch.figures() for epoch in epochs], axis)
        return [Curve("train", axis.steps(len(costs)), costs), *scores]
    if h5py.is_hdf5(path):
        return _h5_curves(path, ("cost", "metrics"), epoch_axis)
    try:
        with open(path, encoding="utf-8-sig", newline="") as file:
            rows = [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)]
        axis = _Axis({int(row["epoch"]): int(row["steps"]) for row in rows}, epoch_axis)
        train = Curve("train", axis.epochs(axis.counts), np.array([row["cost"] for row in rows]))
    except (ValueError, TypeError, KeyError, OverflowError, csv.Error):
        raise ValueError(f"{path} is not a checkpoint, a callback file or a CSV log") from None
    return [train, *_score_curves(rows, axis)]


def h5_cost_data(filename: Path, epoch_axis: bool = True) -> list[Curve]:
    """(name, x, y) for each dataset under `cost/` in a callback file, as far as it is filled."""
    return _h5_curves(filename, ("cost",), epoch_axis)


def h5_hist_data(filename: Path, epoch_axis: bool = True) -> list[tuple[Any, ...]]:
    """(name, counts, width, height, bins, offset) for each histogram in a callback file."""
    with h5py.File(filename, "r", locking=False) as file:
        if "hist" not in file:
            return []
        attrs, config = file["hist"].attrs, file["config"].attrs
        width = config["total_epochs" if epoch_axis else "total_minibatches"]
        sizes = int(width), int(attrs["bins"]), int(attrs["bins"]), int(attrs["offset"])
        return [(name, counts[()], *sizes) for name, counts in file["hist"].items()]


class _Axis:
    """The x coordinates of steps and of epochs' ends, given each epoch's number of steps."""

    def __init__(self, counts: Mapping[int, int], in_epochs: bool) -> None:
        self.counts, self.in_epochs = dict(counts), in_epochs
        self._ends = dict(zip(counts, np.cumsum(list(counts.values())), strict=True))

    def steps(self, count: int) -> np.ndarray:
        done = np.arange(1.0, count + 1)
        if not self.in_epochs or not self.counts:
            return done
        ends = [0, *self._ends.values()]
        return np.interp(done, ends, [min(self.counts), *(index + 1 for index in self.counts)])

    def epochs(self, indices: Iterable[int]) -> np.ndarray:
        return np.array([i + 1 if self.in_epochs else self._ends[i] for i in indices], float)


def _score_curves(rows: list[dict[str, Any]], axis: _Axis) -> list[Curve]:
    curves = []
    for name in dict.fromkeys(key for row in rows for key in row if key not in _NOT_SCORES):
        points = {int(row["epoch"]): row[name] for row in rows if name in row}
        curves.append(Curve(name, axis.epochs(points), np.array(list(points.values()))))
    return curves


def _h5_curves(path: Path, groups: tuple[str, ...], epoch_axis: bool) -> list[Curve]:
    with h5py.File(path, "r", locking=False) as file:
        if "time_markers/minibatch" not in file:
            raise ValueError(f"{path} is not a callback file: it has no time_markers")
        attrs = file["time_markers"].attrs
        done, steps = int(attrs["epochs_complete"]), int(attrs["minibatches_complete"])
        ends = file["time_markers/minibatch"][:done].astype(int)
        counts = dict(enumerate(np.diff(ends, prepend=0).tolist()))
        if (partial := steps - sum(counts.values())) > 0:
            counts[done] = max(partial, counts.get(done - 1, 0))
        axis = _Axis({index: count for index, count in counts.items() if count}, epoch_axis)
        curves = []
        for name, series in (item for group in groups for item in file.get(group, {}).items()):
            if series.attrs.get("time_markers") == "minibatch":
                values = series[:steps]
                curves.append(Curve(name, axis.steps(len(values)), values))
            else:
                every = int(series.attrs.get("epoch_freq", 1)) or done + 1
                epochs = series.attrs.get("epochs", range(every - 1, done, every))
                pairs = zip(epochs, series[()], strict=False)
                points = {i: value for i, value in pairs if i < done and i in axis.counts}
                curves.append(Curve(name, axis.epochs(points), np.array(list(points.values()))))
    return curves

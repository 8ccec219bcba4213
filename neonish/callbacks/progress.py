"""The progress line."""

from __future__ import annotations

import math
import shutil
import sys
from time import perf_counter
from typing import TYPE_CHECKING

import h5py
import numpy as np
from tqdm import tqdm

from neonish.callbacks.base import Callback, Frequency
from neonish.callbacks.recording import COST_WINDOW
from neonish.terminal import in_notebook

if TYPE_CHECKING:
    from neonish.models.model import Model

BAR_WIDTH = 20
NOTABLE_WAIT = 0.1  # of an epoch's time


class _Line(tqdm):
    monitor_interval = 0  # no thread: the loop redraws it, and data workers may be forked


class LiveLineCallback(Callback):
    """In a terminal or a notebook, redraws one line while training runs, and then erases it."""

    first_rank_only = True

    def __init__(
        self, epoch_freq: Frequency = 1, minibatch_freq: Frequency = 1, update_thresh_s: float = 0.1
    ) -> None:
        super().__init__(epoch_freq, minibatch_freq)
        self.update_thresh_s = update_thresh_s
        self._live: tqdm | None = None
        self._next_draw = -math.inf

    def on_epoch_begin(self, callback_data: h5py.File, model: Model, epoch: int) -> None:
        if self._live is None and self.minibatch_freq and (in_notebook() or sys.stdout.isatty()):
            self._live = _Line(file=sys.stdout, bar_format="{desc}", leave=False)
            self._next_draw = -math.inf

    def on_progress(self, callback_data: h5py.File, model: Model, epoch: int) -> None:
        now = model.journal.current
        if self._live is not None and now.costs and perf_counter() >= self._next_draw:
            self._next_draw = perf_counter() + self.update_thresh_s
            rest = f" [{now.samples_per_second:.0f} samples/s]"
            excess = len(training_part(model, BAR_WIDTH) + rest) - shutil.get_terminal_size()[0]
            width = BAR_WIDTH if in_notebook() else max(BAR_WIDTH - max(excess + 1, 0), 1)
            self._live.set_description_str(training_part(model, width) + rest)

    def close(self) -> None:
        if self._live is not None:
            self._live.close()
            self._live = None


class ProgressBarCallback(LiveLineCallback):
    """Prints a line for each epoch, and in a terminal or a notebook redraws it while that runs.

    The cost is the mean of the last ten steps. The validation loss and error follow if they were
    computed, then the speed, and the share of time spent waiting for data if that is notable.
    """

    def on_epoch_end(self, callback_data: h5py.File, model: Model, epoch: int) -> None:
        self.close()
        now, parts = model.journal.current, [training_part(model, BAR_WIDTH)]
        if loss := self._get_cached_epoch_loss(callback_data, model, epoch):
            parts.append(f"[{loss['costnm']} {_visible(loss['cost'])}, {loss['time']:.2f}s]")
        if "Top1Misclass" in now.scores:
            parts.append(f"[{now.scores['Top1Misclass']:.2%} error]")
        if "MeanIoU" in now.scores:
            parts.append(f"[mean IoU {now.scores['MeanIoU']:.3f}]")
        waited = now.data_seconds / now.seconds if now.seconds else 0
        remark = f", {waited:.0%} waiting for data" if waited >= NOTABLE_WAIT else ""
        print(*parts, f"[{now.samples_per_second:.0f} samples/s{remark}]", flush=True)

    def on_interrupt(self, callback_data: h5py.File, model: Model) -> None:
        self.close()
        if model.journal.unfinished and model.journal.current.costs:
            print(training_part(model, BAR_WIDTH), flush=True)


def training_part(model: Model, width: int) -> str:
    """`Epoch 0   [Train |████      |  120/246  batches, 3.51 cost, 3.30s]`"""
    journal = model.journal
    now, total = journal.current, model.nbatches
    done = len(now.costs)
    bar = _block() * (min(width * done // total, width) if total else 0)
    if journal.parts:
        means = np.mean(journal.parts[-COST_WINDOW:], axis=0)
        costs = f"({', '.join(f'{mean:.2f}' for mean in means)}) costs"
    else:
        costs = f"{np.mean(journal.recent_costs(COST_WINDOW) or math.nan):.2f} cost"
    counts = f"{done:>4}/{total or '?':<4} batches"
    return f"Epoch {now.index:<3} [Train |{bar:<{width}}| {counts}, {costs}, {now.seconds:.2f}s]"


def _visible(value: float) -> str:
    """With two decimals, or with as many as it takes not to look like zero."""
    if not 0 < abs(value) < 0.01:
        return f"{value:.2f}"
    return np.format_float_positional(value, precision=2, fractional=False)


def _block() -> str:
    try:
        "█".encode(getattr(sys.stdout, "encoding", None) or "utf-8")
    except UnicodeEncodeError:
        return "#"
    return "█"

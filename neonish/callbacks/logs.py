"""Callbacks that report training elsewhere: the logger, CSV, TensorBoard, `samples/sec` lines."""

from __future__ import annotations

import csv
import logging
import os
import sys
import time
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

import h5py
import numpy as np
from tqdm import tqdm

from neonish.callbacks.base import Callback, Frequency
from neonish.callbacks.files import CSV_LOG, EVENTS, RunFile
from neonish.callbacks.recording import steps_done
from neonish.extras import require_extra
from neonish.files.atomic import replacing
from neonish.files.spreadsheet import csv_line
from neonish.log import logger

if TYPE_CHECKING:
    from neonish.models.model import Model


class TrainLoggerCallback(Callback):
    """Logs the model and its costs at the level INFO."""

    first_rank_only = True

    def __init__(self, epoch_freq: Frequency = 1, minibatch_freq: Frequency = None) -> None:
        super().__init__(epoch_freq, minibatch_freq)

    def on_train_begin(self, callback_data: h5py.File, model: Model, epochs: int) -> None:
        logger.info("Model:\n%s", model)

    def on_minibatch_end(
        self, callback_data: h5py.File, model: Model, epoch: int, minibatch: int
    ) -> None:
        cost = model.journal.current.costs[-1]
        logger.info("Epoch %d Minibatch %d complete. Train cost: %f", epoch, minibatch, cost)

    def on_epoch_end(self, callback_data: h5py.File, model: Model, epoch: int) -> None:
        if not logger.isEnabledFor(logging.INFO):
            return
        text = f"Epoch {epoch} complete. Train Cost {model.total_cost:f}."
        if loss := self._get_cached_epoch_loss(callback_data, model, epoch):
            text += f" Eval Cost {loss['cost']:f}."
        logger.info("%s Waited %.2fs for data.", text, model.journal.current.data_seconds)


class SpeedometerCallback(Callback):
    """Prints the speed and the mean cost of every `frequency` steps, in the form of MXNet's logs.

    `Epoch[0] Batch [50]  Speed: 1234.56 samples/sec  cost=0.412345`
    """

    first_rank_only = True

    def __init__(self, frequency: int = 50) -> None:
        super().__init__(minibatch_freq=frequency)

    def on_epoch_begin(self, callback_data: h5py.File, model: Model, epoch: int) -> None:
        now = model.journal.current
        self._last = len(now.costs), now.samples, now.seconds

    def on_minibatch_end(
        self, callback_data: h5py.File, model: Model, epoch: int, minibatch: int
    ) -> None:
        now, (steps, samples, seconds) = model.journal.current, self._last
        speed = (now.samples - samples) / max(now.seconds - seconds, 1e-9)
        tqdm.write(
            f"Epoch[{epoch}] Batch [{minibatch + 1}]\tSpeed: {speed:.2f} samples/sec\t"
            f"cost={np.mean(now.costs[steps:]):f}"
        )
        sys.stdout.flush()
        self._last = len(now.costs), now.samples, now.seconds


class CSVLogCallback(Callback):
    """Keeps a CSV file with a row for each of the model's epochs, those before a resume too.

    The columns are epoch, steps, cost, seconds, data_seconds, samples_per_second, and the
    validation loss and metrics where they were computed. A file that is not this run's log is an
    error, unless `overwrite` is set.
    """

    first_rank_only = True

    def __init__(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        super().__init__()
        self.path, self.overwrite = Path(path).expanduser(), overwrite

    def _files_to_claim(self, epochs: range, others: Collection[RunFile] = ()) -> list[RunFile]:
        return [RunFile("the CSV log", self.path, CSV_LOG, self.overwrite)]

    def on_epoch_end(self, callback_data: h5py.File, model: Model, epoch: int) -> None:
        rows = [past.figures() for past in model.journal.epochs]
        columns = list(dict.fromkeys(name for row in rows for name in row))
        with (
            replacing(self.path) as temporary,
            open(temporary, "w", encoding="utf-8", newline="") as file,
        ):
            file.write(csv_line(columns) + "\r\n")
            csv.DictWriter(file, columns).writerows(rows)


class TensorBoardCallback(Callback):
    """Writes TensorBoard's event files: the mean cost of every `steps` steps, and each epoch.

    A resumed run replaces what was logged after its checkpoint. TensorBoard shows only the latest
    run in a folder, so a new run needs a new folder, or `overwrite`. This needs tensorboardX.
    """

    first_rank_only = True

    def __init__(
        self, log_dir: str | os.PathLike[str], steps: int = 10, *, overwrite: bool = False
    ) -> None:
        self._library = require_extra("tensorboardX", "tensorboard", "logging to TensorBoard")
        if steps < 1:
            raise ValueError(f"steps must be at least 1, not {steps}")
        super().__init__()
        self.log_dir, self.steps = Path(log_dir).expanduser().absolute(), steps
        self.overwrite = overwrite
        self._writer: Any = None

    def _files_to_claim(self, epochs: range, others: Collection[RunFile] = ()) -> list[RunFile]:
        first = min(self.log_dir.glob("events.out.tfevents.*"), default=self.log_dir / "events")
        return [RunFile("the TensorBoard log", first, EVENTS, self.overwrite)]

    def on_train_begin(self, callback_data: h5py.File, model: Model, epochs: int) -> None:
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import SessionLog

        self._logged = steps_done(model)
        # TensorBoard reads files in name order, and a name has only whole seconds, so add
        # nanoseconds. This writer has no thread, which would swallow the error of a full disk.
        self._writer = EventsWriter(str(self.log_dir / "events"), f".{time.time_ns()}")
        self._write(self._logged + 1, session_log=SessionLog(status=SessionLog.START))

    def on_progress(self, callback_data: h5py.File, model: Model, epoch: int) -> None:
        costs = model.journal.recent_costs(steps_done(model) - self._logged)
        for first in range(0, len(costs) - self.steps + 1, self.steps):
            self._logged += self.steps
            self._add("cost/train", np.mean(costs[first : first + self.steps]), self._logged)
        self._writer.flush()

    def on_epoch_end(self, callback_data: h5py.File, model: Model, epoch: int) -> None:
        self.on_progress(callback_data, model, epoch)
        now, step = model.journal.current, steps_done(model)
        self._add("cost/epoch", now.cost, step)
        self._add("speed/samples_per_second", now.samples_per_second, step)
        self._add("speed/data_seconds", now.data_seconds, step)
        for name, value in now.scores.items():
            self._add(f"validation/{name}", value, step)
        self._writer.flush()

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()

    def _add(self, tag: str, value: Any, step: int) -> None:
        self._write(step, summary=self._library.summary.scalar(tag, float(value)))

    def _write(self, step: int, **content: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event

        self._writer.write_event(Event(wall_time=time.time(), step=step, **content))

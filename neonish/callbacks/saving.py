"""Callbacks that write checkpoints."""

from __future__ import annotations

import math
import os
import re
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

import h5py

from neonish.callbacks.base import Callback, Frequency
from neonish.callbacks.evaluation import LossWatcher
from neonish.callbacks.files import CHECKPOINT, RunFile, adopt, is_earlier_state, recorded_costs
from neonish.distributed.replicas import gather_carried_state
from neonish.files.atomic import replacing
from neonish.formats.checkpoint import Checkpoint
from neonish.formats.checkpoint.saving import json_metadata
from neonish.outputs import real
from neonish.workers import world

if TYPE_CHECKING:
    from neonish.models.model import Model


class SerializeModelCallback(Callback):
    """Saves a checkpoint every `epoch_freq` epochs, at the end, and on Ctrl-C or SIGTERM.

    With a `history` above 1, that many epochs are kept, as `<stem>_<epoch><suffix>`, and
    `save_path` is the newest checkpoint. `minibatch_freq` also saves within an epoch.
    Files of another run are an error, unless `overwrite` is set.
    """

    def __init__(
        self,
        save_path: str | os.PathLike[str],
        epoch_freq: Frequency = 1,
        history: int = 1,
        minibatch_freq: Frequency = None,
        *,
        overwrite: bool = False,
    ) -> None:
        if history < 1:
            raise ValueError(f"history is a number of checkpoints, at least 1, not {history}")
        super().__init__(epoch_freq, minibatch_freq)
        self.save_path, self.history = Path(save_path).expanduser(), history
        self.overwrite = overwrite

    def _files_to_claim(self, epochs: range, others: Collection[RunFile] = ()) -> list[RunFile]:
        files = [RunFile("the checkpoint", self.save_path, CHECKPOINT, self.overwrite)]
        if self.history > 1:  # of all the numbered names, only those that are taken matter
            taken = [*self.save_path.parent.glob("*_*"), *(real(file.path) for file in others)]
            numbers = {int(n) for path in taken for n in re.findall(r"_(\d+)", path.name)}
            names = {path.name for path in taken}
            files += [
                RunFile(f"the checkpoint of epoch {epoch}", path, CHECKPOINT, self.overwrite)
                for epoch in sorted(numbers)
                if epoch in epochs and (path := self._numbered(epoch)).name in names
            ]
        return files

    def on_train_begin(self, callback_data: h5py.File, model: Model, epochs: int) -> None:
        json_metadata(model)  # fail now, and not after an epoch's work
        self._saved_step = model.step_index
        done = model.journal.epochs if self.history > 1 and world().rank == 0 else []
        earlier = (RunFile("", self._numbered(epoch.index), CHECKPOINT) for epoch in done)
        self._kept = [
            file.path
            for file in earlier
            if is_earlier_state(recorded_costs(file), CHECKPOINT, done)
        ]

    def on_minibatch_end(
        self, callback_data: h5py.File, model: Model, epoch: int, minibatch: int
    ) -> None:
        gather_carried_state(model.walk())
        model.save_params(self.save_path)

    def on_epoch_end(self, callback_data: h5py.File, model: Model, epoch: int) -> None:
        self._saved_step = model.step_index
        numbered = self._numbered(epoch)
        model.save_params(self.save_path if self.history == 1 else numbered)
        if self.history > 1 and world().rank == 0:
            adopt(numbered, model)
            with replacing(self.save_path) as temporary:
                _link_or_copy(numbered, temporary)
            self._kept = [path for path in self._kept if path != numbered] + [numbered]
            while len(self._kept) > self.history:
                self._kept.pop(0).unlink(missing_ok=True)

    def on_train_end(self, callback_data: h5py.File, model: Model) -> None:
        if self._saved_step != model.step_index:
            self.on_epoch_end(callback_data, model, model.epoch_index - 1)
        elif not world().broadcast(self.save_path.exists()):
            model.save_params(self.save_path)

    def on_interrupt(self, callback_data: h5py.File, model: Model) -> None:
        model.save_params(self.save_path)

    def _numbered(self, epoch: int) -> Path:
        return self.save_path.with_stem(f"{self.save_path.stem}_{epoch}")


class SaveBestStateCallback(LossWatcher):
    """Saves a checkpoint at each new lowest validation loss, or best value of `monitor`.

    A resumed run, or a further `fit`, has to beat the checkpoint that it saved earlier. A file of
    another run is an error, unless `overwrite` is set.
    """

    def __init__(
        self, path: str | os.PathLike[str], *, overwrite: bool = False, monitor: Any = None
    ) -> None:
        super().__init__(monitor=monitor)
        self.best_path, self.overwrite = Path(path).expanduser(), overwrite
        self.best_cost = math.inf

    def _files_to_claim(self, epochs: range, others: Collection[RunFile] = ()) -> list[RunFile]:
        return [RunFile("the best checkpoint", self.best_path, CHECKPOINT, self.overwrite)]

    def on_train_begin(self, callback_data: h5py.File, model: Model, epochs: int) -> None:
        json_metadata(model)
        saved = Checkpoint.read(self.best_path) if self.best_path in self._run_files else None
        scores = saved.journal().current.scores if saved else {}
        earlier = self._as_loss(scores.get(self._score, math.nan))
        self.best_cost = world().broadcast(min(math.inf, earlier))

    def observe(self, model: Model, loss: float) -> None:
        if loss < self.best_cost or self.best_cost == math.inf:  # the first is saved in any case
            self.best_cost = min(self.best_cost, loss)
            model.save_params(self.best_path)


def _link_or_copy(source: Path, target: Path) -> None:
    """Make a hard link or a copy. Saving through a symbolic link would overwrite `source`."""
    target.unlink()
    try:
        os.link(source.resolve(), target)
    except OSError:
        shutil.copyfile(source, target)

"""Callbacks that write checkpoints."""

from __future__ import annotations

import errno
import math
import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

import h5py

from neonish.callbacks.base import Callback, Frequency
from neonish.callbacks.evaluation import LossWatcher
from neonish.core.workers import world
from neonish.formats.atomic import replacing
from neonish.formats.checkpoint import Checkpoint
from neonish.formats.checkpoint.saving import plain_metadata

if TYPE_CHECKING:
    from neonish.models.model import Model


def require_writable(path: Path) -> None:
    """Fail now, and not after an epoch's work."""
    if path.exists() and not path.is_file():
        raise IsADirectoryError(f"cannot write {path}: it is a folder or a device, not a file")
    folder = path.resolve().parent
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))


def _require_savable(model: Model, path: Path) -> None:
    require_writable(path)
    plain_metadata(model)


class SerializeModelCallback(Callback):
    """Saves a checkpoint every `epoch_freq` epochs, at the end, and on Ctrl-C or SIGTERM.

    With a `history` above 1, that many epochs are kept, as `<stem>_<epoch><suffix>`, and
    `save_path` is the newest checkpoint. `minibatch_freq` also saves within an epoch.
    """

    def __init__(
        self,
        save_path: str | os.PathLike[str],
        epoch_freq: Frequency = 1,
        history: int = 1,
        minibatch_freq: Frequency = None,
    ) -> None:
        if history < 1:
            raise ValueError(f"history is a number of checkpoints, at least 1, not {history}")
        super().__init__(epoch_freq, minibatch_freq)
        self.save_path, self.history = Path(save_path).expanduser(), history

    def on_train_begin(self, callback_data: h5py.File, model: Model, epochs: int) -> None:
        _require_savable(model, self.save_path)
        self._saved_step = model.step_index
        resumed = model.journal.epochs if model.journal.is_resuming and self.history > 1 else []
        self._kept = [path for e in resumed if (path := self._numbered(e.index)).exists()]

    def on_minibatch_end(
        self, callback_data: h5py.File, model: Model, epoch: int, minibatch: int
    ) -> None:
        model.save_params(self.save_path)

    def on_epoch_end(self, callback_data: h5py.File, model: Model, epoch: int) -> None:
        self._saved_step = model.step_index
        numbered = self._numbered(epoch)
        model.save_params(self.save_path if self.history == 1 else numbered)
        if self.history > 1 and world().rank == 0:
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
    """Saves a checkpoint at each new lowest validation loss.

    A resumed run, or a further `fit`, has to beat the checkpoint that it has left there earlier.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__()
        self.best_path = Path(path).expanduser()
        self.best_cost = math.inf

    def on_train_begin(self, callback_data: h5py.File, model: Model, epochs: int) -> None:
        _require_savable(model, self.best_path)
        if model.journal.is_resuming or model.journal.epochs:
            saved = world().broadcast(math.inf if world().rank else self._saved_loss(model))
            self.best_cost = min(self.best_cost, saved)

    def _saved_loss(self, model: Model) -> float:
        try:
            saved = Checkpoint.read(self.best_path).journal()
            loss = saved.current.scores["loss"]
        except (OSError, ValueError, LookupError):
            return math.inf
        own = model.journal
        if own.is_resuming:  # perhaps from before the best epoch
            is_own = (saved.ndata, saved.seed) == (own.ndata, own.seed)
        else:
            is_own = any(epoch.scores.get("loss") == loss for epoch in own.epochs)
        return loss if is_own else math.inf

    def observe(self, model: Model, loss: float) -> None:
        if loss < self.best_cost:
            self.best_cost = loss
            model.save_params(self.best_path)


def _link_or_copy(source: Path, target: Path) -> None:
    """A hard link, since saving through a symbolic one would overwrite the numbered file."""
    target.unlink()
    try:
        os.link(source.resolve(), target)
    except OSError:
        shutil.copyfile(source, target)

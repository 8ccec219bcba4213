"""The base class of callbacks."""

from __future__ import annotations

import numbers
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from neonish.backends import Backend, current_backend

if TYPE_CHECKING:
    import h5py

    from neonish.callbacks.files import RunFile
    from neonish.models.model import Model

#: An int f means every f-th, a list means those indices, and None means never.
Frequency = int | Collection[int] | None


class Callback:
    """Override the hooks that you need. `callback_data` is an open HDF5 file that all share.

    Training does not wait for a step to end unless a minibatch hook is due. To watch it without
    slowing it, override `on_progress`, or give `minibatch_freq`.

    >>> class Announce(Callback):
    ...     def on_epoch_end(self, callback_data, model, epoch):
    ...         print(epoch, model.total_cost)
    """

    #: Set this to run only on rank 0, in a callback that only prints or writes files.
    first_rank_only = False
    epoch_freq: Any = 1
    minibatch_freq: Any = 1
    #: On rank 0, when training begins: the claimed files that this run has written before.
    _run_files: Collection[Path] = ()

    def __init__(self, epoch_freq: Frequency = 1, minibatch_freq: Frequency = 1) -> None:
        for name, given in (("epoch_freq", epoch_freq), ("minibatch_freq", minibatch_freq)):
            is_count = isinstance(given, numbers.Integral) and int(given) >= 0
            is_list = isinstance(given, Collection) and not isinstance(given, str)
            if not (given is None or is_count or is_list):
                raise ValueError(f"{name} is a whole number, a list or None, not {given!r}")
        self.epoch_freq, self.minibatch_freq = epoch_freq, minibatch_freq

    @property
    def be(self) -> Backend:
        """The model's backend, while a hook runs."""
        return current_backend()

    def on_train_begin(self, callback_data: h5py.File, model: Model, epochs: int) -> None:
        """`epochs` is the total, of which `model.epoch_index` are done."""

    def on_train_end(self, callback_data: h5py.File, model: Model) -> None:
        """After the last epoch, or an early stop."""

    def on_epoch_begin(self, callback_data: h5py.File, model: Model, epoch: int) -> None:
        """Also when a run is resumed in the middle of that epoch."""

    def on_epoch_end(self, callback_data: h5py.File, model: Model, epoch: int) -> None:
        """`model.total_cost` is the epoch's mean. Set `model.finished` to stop."""

    def on_minibatch_begin(
        self, callback_data: h5py.File, model: Model, epoch: int, minibatch: int
    ) -> None:
        """All earlier steps are done."""

    def on_minibatch_end(
        self, callback_data: h5py.File, model: Model, epoch: int, minibatch: int
    ) -> None:
        """The step is done, and `model.cost.cost` holds its cost."""

    def on_progress(self, callback_data: h5py.File, model: Model, epoch: int) -> None:
        """Up to ten times a second. `model.journal.current` has the costs that are known."""

    def on_interrupt(self, callback_data: h5py.File, model: Model) -> None:
        """After Ctrl-C or SIGTERM, between two steps, before the signal takes effect."""

    def catch_up(self, callback_data: h5py.File, model: Model) -> None:
        """Flush buffered records, since a hook may be about to read them."""

    def close(self) -> None:
        """After training, however it ended."""

    def _files_to_claim(self, epochs: range, others: Collection[RunFile] = ()) -> list[RunFile]:
        """The files that it would write in `epochs`. `others` are those of all callbacks."""
        return []

    @staticmethod
    def should_fire(index: int, freq: Frequency) -> bool:
        """True if a hook with this frequency is due at an epoch or minibatch, counted from 0."""
        if freq is None or isinstance(freq, Collection):
            return freq is not None and index in freq
        return freq > 0 and (index + 1) % freq == 0

    def _get_cached_epoch_loss(
        self, callback_data: h5py.File, model: Model, epoch: int, label: str = "loss"
    ) -> dict[str, Any] | None:
        """The `cost`, `time` and `costnm` of this epoch's evaluation.

        The method's name is neon's.
        """
        if f"cost/{label}" not in callback_data:
            return None
        losses = callback_data[f"cost/{label}"]
        slot = slot_of(epoch, losses.attrs.get("epoch_freq", losses.attrs.get("epochs")))
        if slot is None or slot >= len(losses):
            return None
        times = callback_data.get(f"time/{label}")
        function = getattr(model.cost, "costfunc", model.cost)
        return {
            "cost": float(losses[slot]),
            "time": 0.0 if times is None else float(times[slot]),
            "costnm": f"{getattr(function, '__name__', type(function).__name__)} Loss",
        }


def slot_of(epoch: int, freq: Any) -> int | None:
    """Where an epoch's value goes in a series of that frequency, if it has one."""
    if not Callback.should_fire(epoch, freq):
        return None
    return sorted(set(freq)).index(epoch) if isinstance(freq, Collection) else epoch // freq

"""Decide whether a call of `fit` resumes a run, has nothing to do, or starts a new run."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

from neonish.core.layout import ceil_div
from neonish.core.optimizer_state import entry_of
from neonish.data.digest import digest, first_batch_digest
from neonish.data.iterator import DataIterator
from neonish.optimizers import Optimizer
from neonish.optimizers.schedules import Progress
from neonish.training.history import Journal
from neonish.workers import world

if TYPE_CHECKING:
    from neonish.models.model import Model

_BY_FIRST_BATCH = "~"


def identify(data: DataIterator) -> str:
    """A data set's identity: its size, and a digest of it or of its first batch."""
    found = digest(data) or _BY_FIRST_BATCH + first_batch_digest(data)
    return world().broadcast(f"{data.ndata}:{found}")


def is_other_data(journal: Journal, identity: str) -> bool:
    """True if the journal's latest epochs are known to have been trained on other data."""
    latest = next(reversed(journal.requests), None)
    if latest and (identity in journal.requests or _BY_FIRST_BATCH not in identity + latest):
        return identity != latest
    size = int(identity.partition(":")[0])
    return bool(journal.ndata and size) and journal.ndata != size


def note_size(model: Model, data: DataIterator, accumulate: int) -> None:
    model.nbatches, model.ndata = ceil_div(data.nbatches, accumulate), data.ndata


def start_new_run(model: Model) -> None:
    """Count epochs and steps from 0. Of a loaded optimizer state, only the tensors are kept."""
    model.epoch_index = model.step_index = 0
    model.journal = Journal()
    for param in model.parameters().existing():
        for state in entry_of(param).loaded:
            state.record.steps, state.record.changed = 0, {}


class Position:
    """Sets the model, its journal, the data and the optimizer to where training continues.

    `num_epochs` is a total, so a call that has already been completed does nothing, and a script
    can be rerun. A different call whose total is already reached starts a new run.
    """

    def __init__(
        self,
        model: Model,
        data: DataIterator,
        optimizer: Optimizer,
        num_epochs: int,
        accumulate: int,
    ) -> None:
        self.model, self.data, self.optimizer, self.num_epochs = model, data, optimizer, num_epochs
        self._identity = identify(data)
        self._is_other = is_other_data(model.journal, self._identity)
        note_size(model, data, accumulate)
        requests = model.journal.requests
        if self._was_an_earlier_stage():
            self.num_epochs = min(num_epochs, model.epoch_index)
        elif self._is_new_run():
            start_new_run(model)
            model.journal.requests = requests
        journal = model.journal
        journal.rewind(model.epoch_index)
        journal.parts.clear()
        has_begun = bool(model.epoch_index or (journal.unfinished and journal.current.costs))
        latest = None if self._is_other else next(reversed(requests.values()), None)
        self._goes_on = has_begun and requests.get(self._identity, latest) == num_epochs
        model.finished = bool(model.finished) and self._goes_on and journal.optimizer is optimizer
        had_last_turn = self._goes_on or journal.optimizer is optimizer
        self.is_idle = model.epoch_index >= self.num_epochs
        if not self.is_idle:
            self._find_batch(data.batch_size * accumulate)
            self._take_random_state()
        if not self.is_idle or (model.epoch_index == num_epochs and not journal.unfinished):
            self._hand_over_state(had_last_turn)

    def begin(self) -> None:
        """Record the call, or report why it trains nothing. This runs after `on_train_begin`."""
        model, steps = self.model, self.optimizer.steps
        if not self.num_epochs:  # deliberate, for example to score an untrained model
            return
        if self.is_idle:
            reason = f"num_epochs is a total, and {model.epoch_index} are done"
        elif model.finished:
            reason = "training has been stopped early, so model.finished is set"
        elif self.optimizer.has_run_out(Progress(model.epoch_index, steps)) and not self._goes_on:
            raise ValueError(
                f"fit would train at the rate 0: the schedule has run out, after {steps} steps and "
                f"{model.epoch_index} epochs. Give the optimizer a schedule that covers them all, "
                "or set model.epoch_index = 0 and make a new optimizer"
            )
        else:
            model.journal.requests.pop(self._identity, None)  # so that it is the last
            model.journal.requests[self._identity] = int(self.num_epochs)
            return
        warnings.warn(f"fit has nothing to do: {reason}", stacklevel=4)

    def _was_an_earlier_stage(self) -> bool:
        """True if a resumed script has already completed this call and moved on to other data."""
        journal = self.model.journal
        asked = journal.requests.get(self._identity, 0)
        return journal.is_resuming and self._is_other and asked >= self.num_epochs

    def _is_new_run(self) -> bool:
        model, journal = self.model, self.model.journal
        if not journal.epochs and 0 < self.num_epochs <= model.epoch_index:
            raise ValueError(  # neon's files do not say what they were trained on
                f"fit: num_epochs ({self.num_epochs}) is a total, and the model has had "
                f"{model.epoch_index}. To train that many more, set model.epoch_index = 0"
            )
        if not self.num_epochs or not any(epoch.is_complete for epoch in journal.epochs):
            return False
        if model.epoch_index < self.num_epochs:
            return not model.epoch_index  # the user has reset it to 0
        is_stream = _BY_FIRST_BATCH in self._identity
        if not journal.is_resuming:
            return self._is_other or is_stream or journal.optimizer is not self.optimizer
        if self._identity in journal.requests:
            return False
        latest = next(reversed(journal.requests), None)
        if self._is_other or (latest and not (is_stream and _BY_FIRST_BATCH in latest)):
            return True
        raise ValueError(
            f"fit: num_epochs ({self.num_epochs}) is a total, and the checkpoint has had "
            f"{model.epoch_index}, but it cannot be told whether on this data. To train on it, set "
            "model.epoch_index = 0; to leave a finished run alone, call fit only if "
            "model.epoch_index < num_epochs"
        )

    def _find_batch(self, batch_size: int) -> None:
        """Resume within the unfinished epoch if the batches are the same, or else restart it."""
        data, journal = self.data, self.model.journal
        shuffled = bool(getattr(data, "shuffle", False))
        same_order = journal.batch_size == batch_size and journal.shuffled in (None, shuffled)
        if (part := journal.unfinished) and part.costs and (self._is_other or not same_order):
            warnings.warn(
                f"epoch {part.index} starts again: it was left after {len(part.costs)} batches "
                f"of {journal.batch_size} from {journal.ndata} samples, and now there are other "
                f"batches, of {batch_size} from {data.ndata}",
                stacklevel=5,
            )
            journal.epochs.pop()
        journal.is_resuming &= not self._is_other
        if journal.is_resuming and journal.seed is not None and hasattr(data, "seed"):
            data.seed = journal.seed
        journal.ndata, journal.batch_size, journal.shuffled = data.ndata, batch_size, shuffled
        journal.seed, journal.optimizer = getattr(data, "seed", None), self.optimizer

    def _take_random_state(self) -> None:
        journal, backend = self.model.journal, self.model.be
        saved, journal.random = journal.random, None
        if saved and journal.is_resuming:
            backend.rng.set_state(saved.generator)
            backend.random_state.set(saved.dropout)

    def _hand_over_state(self, had_last_turn: bool) -> None:
        """Give the optimizer its loaded state, before any callback can change the rate.

        If a file has the states of alternating optimizers, this one takes the state whose turn is
        next, or with `had_last_turn` the last one. The other states stay for their optimizers.
        """
        trained = [param for param in self.model.parameters().existing() if not param.frozen]
        for param in trained:
            entry, optimizer = entry_of(param), self.optimizer._optimizer_for(param)
            if had_last_turn and entry.loaded and not optimizer._states.get(param):
                entry.loaded.insert(0, entry.loaded.pop())
            optimizer.adopt([param])
            if not self.is_idle:
                entry.give_turn(optimizer._states.get(param))

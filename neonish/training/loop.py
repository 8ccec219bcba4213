"""The loop over epochs and batches.

Steps are launched before earlier costs are known, and the guard returns those as they arrive. The
loop waits for them only at the end of an epoch, and around a step that a callback has asked to see.
"""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from time import perf_counter
from typing import TYPE_CHECKING

from neonish.data.iterator import Batch, DataIterator
from neonish.distributed.replicas import gather_carried_state
from neonish.errors import NumericalError
from neonish.layers.base import streaming
from neonish.optimizers.schedules import Progress
from neonish.training.accumulation import Group
from neonish.training.guard import Guard, Outcome
from neonish.training.history import Epoch, History, MeanCost
from neonish.training.position import Position, note_size
from neonish.training.signals import TERMINATING, DeferredSignals
from neonish.training.step import TrainingStep
from neonish.workers import world

if TYPE_CHECKING:
    from neonish.models.model import Model

PROGRESS_SECONDS = 0.1
STEPS_BETWEEN_VOTES = 16  # several ranks have to stop at one step, so they vote on a signal
#: How long a signal waits for an evaluation to end. Job schedulers allow 10 to 30 s in all.
EVALUATION_GRACE_SECONDS = 2.0


class Hooks:
    """The loop's hooks, which do nothing by default. `Callbacks` implements them."""

    #: Whether any hook runs on single steps. If not, the loop never calls `wants_step`.
    watches_steps = False
    #: Whether `on_interrupt` saves the model.
    saves = False

    def prepare(self, model: Model, data: DataIterator | None = None) -> None:
        """Called before the loop reads the model, so that a checkpoint can be loaded."""

    def on_train_begin(self, epochs: int) -> None: ...

    def on_epoch_begin(self, epoch: int) -> None: ...

    def wants_step(self, hook: str, minibatch: int) -> bool:
        return False

    def on_minibatch_begin(self, epoch: int, minibatch: int) -> None: ...

    def on_minibatch_end(self, epoch: int, minibatch: int) -> None: ...

    def on_progress(self) -> None: ...

    def on_epoch_end(self, epoch: int) -> None: ...

    def on_interrupt(self) -> None: ...

    def on_train_end(self) -> None: ...

    def close(self) -> None:
        """After training, however it ended."""


class _Interrupted(BaseException):
    """Raised between two steps after a signal. Callbacks must not catch it."""


class Loop:
    """One call of `fit`."""

    def __init__(
        self,
        model: Model,
        data: DataIterator,
        step: TrainingStep,
        guard: Guard,
        hooks: Hooks,
        accumulate: int = 1,
    ) -> None:
        self.accumulate = accumulate  # the batches of one step
        self.model, self.data, self.step, self.guard, self.hooks = model, data, step, guard, hooks
        self.history = History()
        self._world = world()
        self._signals = DeferredSignals([signal.SIGINT, *TERMINATING * hooks.saves])
        self._origin = 0  # the model's step index at its optimizer's first step

    def run(self, num_epochs: int, train_epoch: Callable[[], None]) -> History:
        model, hooks = self.model, self.hooks
        position = Position(model, self.data, self.step.optimizer, num_epochs, self.accumulate)
        self._adopt_loss_scale()
        with self._signals:
            try:
                hooks.on_train_begin(position.num_epochs)
                position.begin()
                self._run_epochs(position.num_epochs, train_epoch)
                hooks.on_train_end()
            except _Interrupted:
                hooks.on_interrupt()
                self._world.barrier()  # otherwise the launcher would kill rank 0 while it saves
                # Sent to another rank.
                self._signals.pending = self._signals.pending or signal.SIGINT
            finally:
                model.journal.is_resuming &= position.is_idle
                model.journal.is_closing_epoch = False
                hooks.close()
        return self.history

    def _run_epochs(self, num_epochs: int, train_epoch: Callable[[], None]) -> None:
        try:
            while self.model.epoch_index < num_epochs and not self._anyone(self.model.finished):
                self._run_epoch(train_epoch)
                self._stop_if_signalled()
        except Exception as error:
            if self._signals.pending:  # the signal has also ended a process that we depend on
                raise _Interrupted from error
            raise

    def interruptible(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """The batches of a callback's evaluation, which a signal cuts short if it takes long."""
        can_stop = self._world.size == 1 and self.model.journal.is_closing_epoch
        can_stop &= threading.current_thread() is threading.main_thread()
        for batch in batches:
            if can_stop and self._signals.waited() > EVALUATION_GRACE_SECONDS:
                raise _Interrupted
            yield batch

    def _adopt_loss_scale(self) -> None:
        if loss_scale := self.step.loss_scale:
            live = {"scale": loss_scale.scale, "calm_steps": loss_scale.calm_steps}
            for name, tensor in live.items():
                tensor.set(self.model.journal.loss_scale.get(name, tensor))
            self.model.journal.loss_scale = live

    def _run_epoch(self, train_epoch: Callable[[], None]) -> None:
        model = self.model
        model.journal.rewind(model.epoch_index)
        if not model.journal.unfinished:
            model.journal.epochs.append(Epoch(model.epoch_index))
        epoch = model.journal.current
        done, seconds, started = len(epoch.costs), epoch.seconds, perf_counter()
        self.hooks.on_epoch_begin(epoch.index)
        with streaming(model, "training", self.data.continues, done):
            train_epoch()
        self.step.check_replicas()
        gather_carried_state(model.walk())
        note_size(model, self.data, self.accumulate)  # a stream's size is known by now
        epoch.seconds, epoch.is_complete = seconds + perf_counter() - started, True
        model.total_cost = MeanCost(epoch.cost)
        self.history.costs += epoch.costs[done:]
        self.history.epochs.append(epoch)
        model.journal.is_closing_epoch = True
        try:
            self.hooks.on_epoch_end(epoch.index)
        except _Interrupted:
            epoch.is_complete = False  # its steps are kept, and a resumed run evaluates it
            raise
        finally:
            model.journal.is_closing_epoch = False
            model.epoch_index = epoch.index + epoch.is_complete

    def train_epoch(self) -> None:
        """Take the steps that are left of the current epoch."""
        model, epoch = self.model, self.model.journal.current
        first_step = model.step_index - len(epoch.costs)
        self._origin = model.step_index - self.step.optimizer.steps
        batches = iter(self.step.batches(self.data, epoch.index, len(epoch.costs), self.accumulate))
        try:
            self._take_steps(epoch, batches)
            self._record(epoch, self.guard.drain())
        except BaseException as error:
            with suppress(Exception):  # steps in flight still count; the first error wins
                self._record(epoch, self.guard.drain())
            model.step_index = first_step + len(epoch.costs)
            if isinstance(error, NumericalError) and error.row is not None:
                self._name_the_sample(error, epoch, error.row)
            raise
        finally:
            getattr(batches, "close", lambda: None)()

    def _name_the_sample(self, error: NumericalError, epoch: Epoch, row: int) -> None:
        """Add the sample's row in the data set to an error that names its row in the batch."""
        if source_row := getattr(self.data, "source_row", None):
            found = source_row(epoch.index, len(epoch.costs) * self.model.journal.batch_size + row)
            where = f"The sample is row {found} of the data, counting from 0."
            error.args = (f"{error.args[0]} {where}",)

    def _take_steps(self, epoch: Epoch, batches: Iterable[Batch | Group]) -> None:
        model, guard, hooks, signals = self.model, self.guard, self.hooks, self._signals
        watched, alone = hooks.watches_steps, self._world.size == 1
        idle_since = perf_counter()
        origin, next_report = idle_since - epoch.seconds, idle_since
        for number, batch in enumerate(batches, start=len(epoch.costs)):
            epoch.data_seconds += perf_counter() - idle_since
            if watched and hooks.wants_step("on_minibatch_begin", number):
                self._record(epoch, guard.drain())
                hooks.on_minibatch_begin(epoch.index, number)
            progress = Progress(epoch.index, model.step_index, self._origin)
            self._record(epoch, guard.submit(batch, progress))
            vars(model)["step_index"] += 1  # bypass the change detection of `__setattr__`
            if watched and hooks.wants_step("on_minibatch_end", number):
                self._record(epoch, guard.drain())
                epoch.seconds = perf_counter() - origin
                hooks.on_minibatch_end(epoch.index, number)
            if signals.pending if alone else number % STEPS_BETWEEN_VOTES == 0:
                self._record(epoch, guard.drain())
                epoch.seconds = perf_counter() - origin
                self._stop_if_signalled()
            if (idle_since := perf_counter()) >= next_report:
                epoch.seconds, next_report = idle_since - origin, idle_since + PROGRESS_SECONDS
                hooks.on_progress()
                idle_since = perf_counter()

    def _record(self, epoch: Epoch, outcomes: list[Outcome]) -> None:
        for outcome in outcomes:
            self.step.optimizer.count_step()
            epoch.add(outcome.cost, outcome.samples)
            if outcome.parts:
                self.model.journal.parts.append(outcome.parts)

    def _stop_if_signalled(self) -> None:
        if self._anyone(self._signals.pending is not None):
            gather_carried_state(self.model.walk())
            raise _Interrupted

    def _anyone(self, flag: bool) -> bool:
        return flag if self._world.size == 1 else any(self._world.all_gather(flag))

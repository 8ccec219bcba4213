"""The training guard: launch steps ahead of their reports, audit some, diagnose cancelled ones."""

from __future__ import annotations

import math
import warnings
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from neonish.backends.base import Pending
from neonish.backends.host import view
from neonish.checking.audit import DEFAULT_SHARE
from neonish.checking.blame import Diagnosis, blame_backend, blame_nondeterminism, diagnose
from neonish.checking.conversions import is_timing_conversions, run_and_time_conversions
from neonish.checking.examination import examine
from neonish.checking.fault import Fault
from neonish.checking.inspection import Snapshot
from neonish.compiler.function import Program
from neonish.core import tree
from neonish.core.tensor import Tensor
from neonish.data.iterator import Batch
from neonish.distributed.batches import first_row
from neonish.errors import NumericalError
from neonish.optimizers.schedules import Progress
from neonish.training.accumulation import Group, GroupPosition
from neonish.training.step import TrainingStep, global_samples
from neonish.workers import world

ON_FAULT = ("raise", "fallback")
MAX_STEPS_AHEAD = 8

#: A spike is a cost above SPIKE_FACTOR times the recent peak, plus SPIKE_MARGIN times the first.
#: The margin is for the end of a run, where one hard sample can multiply a tiny cost.
SPIKE_FACTOR, SPIKE_MARGIN = 3.0, 0.25
_PEAK_DECAY = 0.99

#: Workers must audit the same steps, so they vote: on the first steps, on each new batch shape, and
#: at regular intervals.
_EARLY_VOTES, _STEPS_BETWEEN_VOTES = 4, 32
_WORKERS_STEPS_AHEAD = 2
_MOST_RETRIES = 2  # of a failed step whose replay shows no fault


@dataclass(slots=True)  # one is made per step, twice as fast as a named tuple
class Outcome:
    """The result of a completed step."""

    cost: float
    samples: int
    parts: tuple[float, ...] = ()  # of a `Multicost`


class _Work(NamedTuple):
    """One run of the step: a batch, and its place in its group if gradients are accumulated."""

    batch: Batch
    progress: Progress
    part: GroupPosition | None = None
    reached: set[Tensor] | None = None


#: A run that is under way, its report, and the cost limit that it was started with.
_Started = tuple[_Work, Pending, float]


class Guard:
    """Keeps each batch until its report has arrived, so that a cancelled step can be diagnosed.

    Args:
        audit: True rechecks samples of the kernels' outputs within 2% of the time, and a number
            below 1 within that share. 1 checks all of every step, and False nothing.
        on_fault: "raise", or "fallback" to replace a wrong kernel, warn, and redo the step.
    """

    def __init__(
        self, step: TrainingStep, audit: bool | float = True, on_fault: str = "raise"
    ) -> None:
        if not (isinstance(audit, (int, float, np.bool_, np.number)) and 0 <= float(audit) <= 1):
            raise ValueError(f"audit is True, False or a share of time up to 1, not {audit!r}")
        if on_fault not in ON_FAULT:
            raise ValueError(f"on_fault is 'raise' or 'fallback', not {on_fault!r}")
        self.step, self.on_fault = step, on_fault
        self._share = DEFAULT_SHARE if audit is True or audit is np.True_ else float(audit)
        step.audit.share, self._credited_until = self._share or DEFAULT_SHARE, perf_counter()
        self._alone = world().size == 1
        self._most_ahead = MAX_STEPS_AHEAD if self._alone else _WORKERS_STEPS_AHEAD
        self._started: deque[_Started] = deque()
        self._done: list[Outcome] = []
        self._of_group: list[Outcome] = []  # of the batches whose update is still to come
        self._count = 0  # of the steps that were started
        self._met: set[Hashable] = set()  # the shapes of their batches
        self._peak, self._margin, self._limit = -math.inf, math.nan, math.inf
        self._disabled: set[Hashable] = set()
        self._program: Program | None = None  # the latest one, to which the next two refer
        self._is_timed = False
        self._routine_until = -math.inf  # the time until which its steps need no audit or timing
        step.cost_limit.set(math.inf)
        step.halted.set(False)

    def submit(self, batch: Batch | Group, progress: Progress) -> list[Outcome]:
        """Start a step, and return the outcomes that have become known, oldest first."""
        if isinstance(batch, Group):
            for work in _runs_of(batch, progress):
                self._start(work, *self.step.prepare(*work))
                self._collect(self._most_ahead)
        else:
            program, arrays = self.step.prepare(batch, progress)
            if program is self._program and perf_counter() < self._routine_until:
                # Nothing is in flight, and the report is there at once. A step evicts the
                # interpreter from the caches, so each call saved here is worth 0.5 us.
                report = program.run_once(arrays)
                cost, is_halted, *parts = view(report.buffer, report.value).tolist()
                if not is_halted:
                    self._follow_cost(cost)
                    return [Outcome(cost, global_samples(batch), tuple(parts))]
                self._await(_Work(batch, progress), report)
            else:
                self._start(_Work(batch, progress), program, arrays)
            self._collect(self._most_ahead)
        done, self._done = self._done, []
        return done

    def drain(self) -> list[Outcome]:
        """Wait for all the steps that were started. After an error, return those before it."""
        if self._routine_until > self._credited_until:
            self._credit_audit()
        self._collect(0)
        done, self._done = self._done, []
        return done

    def _start(self, work: _Work, program: Program, arrays: list[Any]) -> None:
        self._routine_until = -math.inf
        if program is not self._program:
            self._program, self._is_timed = program, is_timing_conversions(program.plan)
        self._credit_audit()
        if self._share and self._is_audit_due(work, program):
            self._collect(0)
            report = self._run_audited(work).results[0]
            self._credited_until = perf_counter()
        elif self._is_timed:
            program.feed(arrays)
            run_and_time_conversions(program)
            report, self._is_timed = program.results[0], is_timing_conversions(program.plan)
        else:
            report = program.run_once(arrays)
            if self._alone and self.step.backend.is_synchronous:
                idle = self.step.audit.seconds_until_due() if self._share else math.inf
                self._routine_until = self._credited_until + idle
        self._await(work, report)

    def _await(self, work: _Work, report: Tensor) -> None:
        self._started.append((work, self.step.backend.read_later(report), self._limit))

    def _collect(self, most_left: int) -> None:
        started = self._started
        while started and (len(started) > most_left or (self._alone and started[0][1].ready())):
            work, pending, _ = oldest = started.popleft()
            report = pending.get().tolist()
            if not report[1]:
                self._record(work, report)
                continue
            later = list(started)  # `halted` has cancelled these too
            started.clear()
            try:
                self._record(work, self._redo(oldest, report[0]))
            except NumericalError as error:
                if error.row is not None:  # count it from the group's first batch
                    error.row += sum(outcome.samples for outcome in self._of_group)
                raise
            for work, _, _ in later:
                self._start(work, *self.step.prepare(*work))

    def _record(self, work: _Work, report: list[float]) -> None:
        cost = report[0]
        outcome = Outcome(cost, global_samples(work.batch), tuple(report[2:]))
        if work.part is None:
            self._done.append(outcome)
        else:
            self._of_group.append(outcome)
            if work.part.is_last:
                self._done.append(_mean(self._of_group))
                self._of_group = []
        self._follow_cost(cost)

    def _follow_cost(self, cost: float) -> None:
        """Move the limit above which a cost is a spike."""
        if not self._margin > 0:
            self._margin = SPIKE_MARGIN * abs(cost)
        self._peak = max(abs(cost), _PEAK_DECAY * self._peak)
        limit = SPIKE_FACTOR * self._peak + self._margin
        if limit and not 0.9 * limit <= self._limit <= 1.1 * limit:  # avoid a write per step
            self._set_limit(limit)

    def _set_limit(self, limit: float) -> None:
        self._limit = limit
        self.step.cost_limit.set(limit if limit < 1e38 else math.inf)

    # The audit

    def _credit_audit(self) -> None:
        """Add the time since the last call to the audit's budget."""
        before, self._credited_until = self._credited_until, perf_counter()
        self.step.audit.elapse(self._credited_until - before)

    def _is_audit_due(self, work: _Work, program: Program) -> bool:
        is_due = self._share == 1 or self.step.audit.is_due(program.plan)
        if self._alone or self._share == 1:
            return is_due
        count, self._count = self._count, self._count + 1
        arrays, _ = tree.flatten(tuple(work.batch))
        shapes = global_samples(work.batch), work.part, *(x.shape[1:] for x in arrays)
        votes = count < _EARLY_VOTES or count % _STEPS_BETWEEN_VOTES == 0 or shapes not in self._met
        self._met.add(shapes)
        return votes and any(world().all_gather(is_due, "a vote on an audit"))

    def _run_audited(self, work: _Work, replaced: Sequence[Fault] = ()) -> Program:
        """Take a step unless it has a fault. Layers with `replaced` kernels are checked in full."""
        suspects = {layer for fault in replaced for layer in fault.layer.split("+")}
        while True:
            program, arrays = self.step.prepare(*work)
            before = Snapshot()
            try:
                faults = self._audit(program, arrays, work.progress.step, before, suspects)
                diagnosis = blame_backend(faults, program.plan)
            except BaseException:  # undo a partial step
                before.restore()
                raise
            if diagnosis is None:
                return program
            before.restore()
            self._recover(diagnosis)
            suspects.update(layer for fault in faults for layer in fault.layer.split("+"))

    def _audit(
        self, program: Program, arrays: list[Any], step: int, before: Snapshot, suspects: set[str]
    ) -> list[Fault]:
        if self._share == 1:
            before.add(program.plan.state)
            return examine(program, arrays, step, keep=True).faults
        program.feed(arrays)
        fault = self.step.audit.run(program.plan, step, before, suspects)
        return [fault] if fault else []

    # A cancelled step

    def _redo(self, refused: _Started, cost: float) -> list[float]:
        """Diagnose a cancelled step. If it can be taken after all, return its report."""
        work, _, limit = refused
        step = work.progress.step
        was_spike, retries = math.isfinite(cost) and cost > 0.999 * limit, 0
        self._set_limit(math.inf)
        while True:
            self.step.halted.set(False)
            program, arrays = self.step.prepare(*work)
            diagnosis = diagnose(program, arrays, step, cost, first_row(program))
            if diagnosis is None and not was_spike:
                diagnosis = Diagnosis(blame_nondeterminism(program, step, cost, cost), (), True)
            if diagnosis is None:
                self._margin = max(self._margin, cost)  # this model's cost does spike
                program.run(arrays)
            else:
                retries += diagnosis.error.layer is None
                if retries > _MOST_RETRIES:
                    raise diagnosis.error
                self._recover(diagnosis)
                program = self._run_audited(work, diagnosis.faults)
            report = program.results[0].get().tolist()
            if not report[1]:
                return report
            cost, was_spike = report[0], False

    def _recover(self, diagnosis: Diagnosis) -> None:
        """Disable the faulty kernels and passes on the backend, or raise if that cannot help."""
        if self.on_fault == "raise" or not diagnosis.is_recoverable:
            raise diagnosis.error
        backend, disabled = self.step.backend, len(self._disabled)
        for fault in diagnosis.faults:
            if fault.kind == "rewrite":
                self._disabled.add(fault.kernel)
                backend.disabled_passes.add(fault.kernel)
                backend.revise()
            elif fault.evidence and fault.kernel != "reference":
                self._disabled.add((fault.evidence.node.signature(), fault.kernel))
                backend.ban(fault.evidence.node, fault.evidence.kernel)
            else:
                continue
            _warn(f"{fault}\nTraining redoes the step, and goes on without {fault.kernel} there.")
        if diagnosis.error.layer is None:
            _warn(f"{diagnosis.error.args[0]} Training redoes it, and goes on.")
        elif diagnosis.faults and len(self._disabled) == disabled:
            raise diagnosis.error


def _runs_of(batch: Group, progress: Progress) -> list[_Work]:
    samples, last = sum(map(global_samples, batch)), len(batch) - 1
    parts = (GroupPosition(i == 0, i == last, samples) if last else None for i in range(len(batch)))
    reached: set[Tensor] = set()
    return [_Work(one, progress, part, reached) for one, part in zip(batch, parts, strict=True)]


def _mean(outcomes: Sequence[Outcome]) -> Outcome:
    samples = [outcome.samples for outcome in outcomes]
    values = [(outcome.cost, *outcome.parts) for outcome in outcomes]
    cost, *parts = np.average(values, axis=0, weights=samples).tolist()
    return Outcome(cost, sum(samples), tuple(parts))


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)

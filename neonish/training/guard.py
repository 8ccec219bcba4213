"""Run steps ahead of their reports, and stop at the first that the gate refused."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

from neonish.backends.base import Pending
from neonish.data.iterator import Batch
from neonish.errors import NumericalError
from neonish.optimizers.schedules import Progress
from neonish.training.step import TrainingStep, sample_count

MAX_STEPS_AHEAD = 8


class Outcome(NamedTuple):
    """A step that is known to be done."""

    cost: float
    samples: int


class _Started(NamedTuple):
    batch: Batch
    progress: Progress
    report: Pending


class Guard:
    """Keeps each batch until its report is in, so that a refused step can be looked into."""

    def __init__(self, step: TrainingStep) -> None:
        self.step = step
        self._started: deque[_Started] = deque()

    def submit(self, batch: Batch, progress: Progress) -> list[Outcome]:
        """Start a step, and return the outcomes that have become known, oldest first."""
        program, arrays = self.step.prepare(batch, progress)
        program.run(arrays)
        report = self.step.backend.read_later(program.results[0])
        self._started.append(_Started(batch, progress, report))
        return self._collect(MAX_STEPS_AHEAD)

    def drain(self) -> list[Outcome]:
        """Wait for all the steps that were started."""
        return self._collect(0)

    def _collect(self, most_left: int) -> list[Outcome]:
        outcomes = []
        while self._started and (len(self._started) > most_left or self._started[0].report.ready()):
            started = self._started.popleft()
            cost, halted = started.report.get().tolist()
            if halted:
                self._explain(started, cost)
            outcomes.append(Outcome(cost, sample_count(started.batch[0])))
        return outcomes

    def _explain(self, refused: _Started, cost: float) -> None:
        program, arrays = self.step.prepare(refused.batch, refused.progress)
        program.run(arrays)  # still halted, so this changes nothing
        self._started.clear()
        self.step.halted.set(False)
        program.raise_for_bad_indices()
        step = refused.progress.step
        raise NumericalError(f"step {step}: the cost ({cost}) or a gradient is not finite", step)

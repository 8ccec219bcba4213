"""Recheck a run's kernels as it goes, since a cost that is wrong from the first step never jumps.

An audited step is the real step, launched in pieces with the referee looking at a sample of some
nodes' outputs in between. It makes the same calls on the same memory, so no result changes.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Iterator, Sequence
from functools import cache
from time import perf_counter
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from threadpoolctl import ThreadpoolController

from neonish.checking.blame import blame_backend
from neonish.checking.fault import Fault
from neonish.checking.inspection import Inspection, Snapshot, calls_of, mark_as_run, written_by
from neonish.checking.regions import Region
from neonish.compiler.function import Program
from neonish.compiler.plan import Launcher, Plan
from neonish.core.graph import Value
from neonish.core.layout import Shape, ceil_div
from neonish.core.op import communicates

#: Of a run's time. The promise is 2%, and the caches that an audit leaves cold take the rest.
DEFAULT_SHARE = 0.015

_WORK_PER_PASS = 2e7  # elements, shared out among the nodes of a plan
_LEAST_WORK = 3e4  # for one output: below this, Python takes longer than NumPy
_LATE_BYTES = 1 << 16  # see `_Pieces`
_TURN_SECONDS = 0.01  # at least, for one turn of the rotation
#: On a first step, velocities and biases are zero, which hides what is done with them. So a plan
#: gets a second pass two steps later, if its first was quick.
_SECOND_PASS_STEP, _QUICK_SECONDS = 2, 0.6


class Audit:
    """Where the audit of one plan stands. It lasts as long as the plan, across calls of `fit`."""

    def __init__(self, plan: Plan) -> None:
        self._count = len(plan.launchers)
        outputs = sum(len(one.node.outputs) for one in plan.launchers)
        self._most_work = max(_WORK_PER_PASS / outputs, _LEAST_WORK)
        self._sample_shapes: dict[Hashable, list[Shape]] = {}
        self._rng = np.random.default_rng(0)
        self._passes = 0  # over all nodes at once
        self._next_node = 0  # of the rotation
        self._steps_to_pass: float = 0
        self._due_at = math.inf
        self._snapshot_seconds = 0.0  # the latest: a turn should be worth them

    def is_due(self) -> bool:
        """Should the coming step be audited? Ask once for each step."""
        self._steps_to_pass -= 1
        return self._steps_to_pass < 0 or perf_counter() >= self._due_at

    def run(
        self, program: Program, step: int, share: float, before: Snapshot, suspects: Collection[str]
    ) -> Fault | None:
        """Take the step that has been fed, and return the first fault that shows.

        Args:
            share: of the time from now on, for further turns.
            before: an empty snapshot. It receives the state that the step replaces, and keeps that
                until the plan runs again.
            suspects: layers whose nodes are to be checked whole.
        """
        backend, launchers = program.backend, program.plan.launchers
        is_pass = self._steps_to_pass < 0 or not self._passes
        allowed = math.inf if is_pass else max(_TURN_SECONDS, 3 * self._snapshot_seconds)
        start, pieces, fault = perf_counter(), _Pieces(program, before), None
        spent = perf_counter() - start - before.seconds  # those are added at the end
        for position in range(0 if is_pass else self._next_node, self._count):
            launcher = launchers[position]
            if not communicates(launcher.node):
                pieces.launch_until(position)
                start = perf_counter()
                inspection = Inspection(backend, launcher, before)
                spent += perf_counter() - start
                pieces.launch_next()
                start = perf_counter()
                is_suspect = any(layer in suspects for layer in launcher.node.origin.layers)
                sample = None if is_suspect else dict(self._sample(launcher, inspection))
                with _numpys_blas().limit(limits=1):
                    fault = inspection.fault(step, sample)
                del inspection  # and with it its copies
                spent += perf_counter() - start
            if fault:
                break  # and the next turn begins here again
            self._next_node = (position + 1) % self._count
            if spent >= allowed:
                break
        pieces.launch_until(self._count)  # other workers may be waiting for these
        mark_as_run(program)
        self._snapshot_seconds = before.seconds
        spent += before.seconds

        if is_pass and not fault:
            self._passes += 1
            again = self._passes == 1 and spent < _QUICK_SECONDS
            self._steps_to_pass = _SECOND_PASS_STEP - 1 if again else math.inf
        charged = _TURN_SECONDS if is_pass else spent
        self._due_at = perf_counter() + (0 if fault else charged / share)
        return fault

    def _sample(self, launcher: Launcher, inspection: Inspection) -> Iterator[tuple[Value, Region]]:
        node = launcher.node
        if (key := node.signature()) not in self._sample_shapes:
            self._sample_shapes[key] = [
                inspection.referee.sample_shape(output, self._most_work) for output in node.outputs
            ]
        # The last positions come first, since kernels go wrong in their tails most of all.
        places = self._rng.random(2) if self._passes else np.ones(2)
        for output, sizes in zip(node.outputs, self._sample_shapes[key], strict=True):
            part = map(_span, sizes, output.shape, places)
            yield output, (*part, *map(range, output.shape[2:]))


class _Pieces:
    """Launches a step a piece at a time, and copies its state before that is replaced.

    The large tensors wait until the first of them is due. By then the activations are no longer
    needed, and the copies can take their memory.
    """

    def __init__(self, program: Program, before: Snapshot) -> None:
        self._plan, self._before, self._launched = program.plan, before, 0
        state = written_by(program)
        before.add(tensor for tensor in state if tensor.buffer.nbytes < _LATE_BYTES)
        self._late = [tensor for tensor in state if tensor.buffer.nbytes >= _LATE_BYTES]
        addresses = {tensor.buffer.address for tensor in self._late}
        writes = (
            i
            for i, launcher in enumerate(self._plan.launchers)
            if any(output.address in addresses for output in launcher.operands.outputs)
        )
        self._first_write = next(writes, 0)

    def launch_until(self, position: int) -> None:
        if self._late and position >= self._first_write:
            self._launch_until(self._first_write)
            idle = self._plan.idle_from(self._plan.launchers[self._first_write])
            self._before.add(self._late, idle)
            self._late = []
        self._launch_until(position)

    def launch_next(self) -> None:
        """After `launch_until`. The node's operands stay as it has left them."""
        self._launch_until(self._launched + 1)

    def _launch_until(self, position: int) -> None:
        self._plan.backend.launch(calls_of(self._plan.launchers[self._launched : position]))
        self._launched = position


@cache
def _numpys_blas() -> ThreadpoolController:
    """Its threads spin for a long while after a product, on the cores that the next steps need."""
    return ThreadpoolController().select(internal_api="openblas")


def _span(size: int, whole: int, place: float) -> range:
    """One of the parts of `size` that cover an axis: `place` runs from 0 to 1 along it."""
    start = min(int(place * ceil_div(whole, size or 1)) * size, whole - size)
    return range(start, start + size)


_audits: WeakKeyDictionary[Plan, Audit] = WeakKeyDictionary()


def audit_of(plan: Plan) -> Audit:
    audit = _audits.get(plan)
    if audit is None:
        audit = _audits[plan] = Audit(plan)
    return audit


def run_audited(program: Program, arrays: Sequence[Any], step: int = 0) -> None:
    """Run a new program with every node audited. A fault raises, and leaves the state as it was."""
    program.feed(arrays)
    before = Snapshot()
    fault = Audit(program.plan).run(program, step, DEFAULT_SHARE, before, ())
    if diagnosis := blame_backend([fault] if fault else []):
        before.restore()
        raise diagnosis.error

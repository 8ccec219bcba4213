"""The audit: spot checks of a run's kernels, which catch errors that cause no spike in the cost.

An audited run is the real run, launched in pieces, with a sample of some nodes' outputs recomputed
in float64 in between. It makes the same calls on the same memory, so no result changes.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from time import perf_counter
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
from threadpoolctl import ThreadpoolController

from neonish.checking.blame import blame_backend
from neonish.checking.fault import Fault
from neonish.checking.inspection import Inspection, Snapshot, SpareMemory
from neonish.checking.reference_check import BlockShapes
from neonish.compiler.function import Program
from neonish.compiler.kernel import Kernel
from neonish.compiler.plan import Launcher, Plan
from neonish.core.graph import Graph
from neonish.core.layout import Shape, ceil_div
from neonish.core.op import communicates
from neonish.errors import Step

#: The audit's share of a run's time. The documented limit is 2%; cache misses after an audit take
#: the rest.
DEFAULT_SHARE = 0.015

LEAST_WORK = 3e4  # elements per output; below this, Python's overhead dominates
_WORK_PER_PASS = 2e7  # elements for a training step, divided among its plan's outputs
_LATE_BYTES = 1 << 16  # see `_Pieces`
_TURN_SECONDS, _QUICK_TURN_SECONDS = 0.01, 0.002  # the least length of one turn
#: On the first step, velocities and biases are zero, which hides faults in the code that uses them.
#: So a function with state gets a second pass two steps later, if its first pass was quick.
_SECOND_PASS_STEP, _QUICK_PASS_SECONDS = 2, 0.6


@dataclass
class _Rotation:
    """The next node to audit in one stage of a plan, after its first pass."""

    next_node: int = 0


class Audit:
    """The audit of one function, whose plans share one time budget.

    Each new plan gets a *pass* over all its nodes. After that, each audited run is a *turn* that
    checks the next few nodes, round-robin, within `share` of the time reported to `elapse`. A
    `quick` audit takes small samples and short turns, for a caller that waits for each result.
    """

    def __init__(self, share: float = DEFAULT_SHARE, quick: bool = False) -> None:
        self.share, self._quick = share, quick
        self._rotations: WeakKeyDictionary[Graph, dict[int, _Rotation]] = WeakKeyDictionary()
        self._passed: WeakValueDictionary[Hashable, Kernel] = WeakValueDictionary()
        self._latest: Graph | None = None  # the latest graph known to have had its first pass
        self._sampler = Sampler()
        self._runs_to_second_pass = math.inf
        self._is_first = True
        self._debt = 0.0  # seconds of auditing in excess of the budget
        self._snapshot_seconds = 0.0  # the latest snapshot's cost, which a turn should amortise

    def elapse(self, seconds: float) -> None:
        """Add time spent outside the audit to its budget. Call this once for each run."""
        self._debt -= seconds * self.share
        self._runs_to_second_pass -= 1

    def is_due(self, plan: Plan, stage: int = 0) -> bool:
        """True if the next run should be audited."""
        if plan.graph is not self._latest or stage:  # skip the weak lookup, which is measurable
            if stage not in self._rotations.get(plan.graph, ()):
                return True
            self._latest = plan.graph
        return self._debt <= 0 or self._runs_to_second_pass <= 0

    def seconds_until_due(self) -> float:
        """After `is_due` has said no: for how long that stays so, for the same plan.

        Until then, a caller may save up its calls of `elapse`.
        """
        return self._debt / self.share if self._runs_to_second_pass == math.inf else 0

    def run(
        self,
        plan: Plan,
        step: Step,
        before: Snapshot,
        suspects: Collection[str] = (),
        stage: int = 0,
    ) -> Fault | None:
        """Run a stage whose inputs are in place, and return the first fault found.

        Args:
            before: an empty snapshot. It receives the state that the run overwrites, and is valid
                until a plan of the function runs again.
            suspects: layers whose nodes are checked in full, not sampled.
        """
        launchers = plan.stages[stage].launchers
        rotation = self._rotations.get(plan.graph, {}).get(stage)
        is_new, is_pass = rotation is None, rotation is None or self._runs_to_second_pass <= 0
        rotation = rotation or _Rotation()
        turn = _QUICK_TURN_SECONDS if self._quick else _TURN_SECONDS
        allowed = math.inf if is_pass else max(turn, 3 * self._snapshot_seconds)
        work = self._work_for(launchers, is_new)
        # A plan for a new shape skips the kernels that have passed in earlier plans.
        known = set(self._passed) if is_new and not suspects else set()
        if not stage:
            plan.prepare()
        spare = SpareMemory(plan.backend)
        start, pieces, fault = perf_counter(), _Pieces(plan, launchers, before), None
        spent = perf_counter() - start - before.seconds  # added at the end
        for position in range(0 if is_pass else rotation.next_node, len(launchers)):
            launcher = launchers[position]
            key = launcher.node.origin, id(launcher.kernel)
            if not communicates(launcher.node) and key not in known:
                pieces.launch_until(position)
                start = perf_counter()
                inspection = Inspection(plan.backend, launcher, before, spare)
                spent += perf_counter() - start
                pieces.launch_next()
                start = perf_counter()
                is_suspect = any(layer in suspects for layer in launcher.node.origin.layers)
                fault = self._sampler.fault(inspection, step, None if is_suspect else work, is_new)
                del inspection  # so that `spare` can free a block that it outgrows
                spent += perf_counter() - start
                if fault:
                    break  # the next turn starts at this node again
                self._passed[key] = launcher.kernel
            rotation.next_node = (position + 1) % len(launchers)
            if spent >= allowed:
                break
        pieces.launch_until(len(launchers))  # other workers may be waiting for these
        plan.mark_state_written()
        self._snapshot_seconds = before.seconds
        spent += before.seconds

        self._debt = 0 if fault else turn if is_pass else spent
        if is_pass and not fault:
            self._rotations.setdefault(plan.graph, {})[stage] = rotation
            if self._is_first and plan.state and spent < _QUICK_PASS_SECONDS:
                self._runs_to_second_pass = _SECOND_PASS_STEP
            elif not is_new:
                self._runs_to_second_pass = math.inf
            self._is_first = False
        return fault

    def _work_for(self, launchers: Sequence[Launcher], is_new: bool) -> float:
        if self._quick or (is_new and not self._is_first):
            return LEAST_WORK
        outputs = sum(len(one.node.outputs) for one in launchers)
        return max(_WORK_PER_PASS / max(outputs, 1), LEAST_WORK)


class Sampler:
    """Chooses the parts of a node's outputs to recompute."""

    def __init__(self) -> None:
        self._shapes: dict[Hashable, tuple[list[Shape], BlockShapes]] = {}
        self._rng = np.random.default_rng(0)

    def fault(
        self, inspection: Inspection, step: Step, work: float | None, is_first: bool
    ) -> Fault | None:
        """Check about `work` elements' worth of each output, or with None all of it."""
        with _numpy_blas().limit(limits=1):
            if work is None:
                return inspection.fault(step)
            return self._fault_in_sample(inspection, step, work, is_first)

    def _fault_in_sample(
        self, inspection: Inspection, step: Step, work: float, is_first: bool
    ) -> Fault | None:
        node, reference_check = inspection.launcher.node, inspection.reference_check
        if (known := self._shapes.get(key := (node.signature(), work))) is None:
            known = self._shapes[key] = (
                [reference_check.sample_shape(y, work) for y in node.outputs],
                {},
            )
        shapes, blocks = known
        # The last positions come first, since kernels go wrong in their tails most of all.
        axes = max(output.ndim for output in node.outputs)
        places = [1.0] * axes if is_first else self._rng.random(axes).tolist()
        sample = {
            output: tuple(map(_span, sizes, output.shape, places))
            for output, sizes in zip(node.outputs, shapes, strict=True)
        }
        return inspection.fault(step, sample, blocks)


class _Pieces:
    """Launches a stage a piece at a time, and copies its state before that is replaced.

    Copying the large tensors is deferred until the first of them is about to be overwritten. By
    then the activations are dead, and the copies can reuse their memory.
    """

    def __init__(self, plan: Plan, launchers: Sequence[Launcher], before: Snapshot) -> None:
        self._plan, self._launchers, self._before, self._launched = plan, launchers, before, 0
        before.add(tensor for tensor in plan.state if tensor.buffer.nbytes < _LATE_BYTES)
        self._late = [tensor for tensor in plan.state if tensor.buffer.nbytes >= _LATE_BYTES]
        addresses = {tensor.buffer.address for tensor in self._late}
        writes = (
            i
            for i, launcher in enumerate(launchers if addresses else ())
            if any(output.address in addresses for output in launcher.operands.outputs)
        )
        self._first_write = next(writes, 0)

    def launch_until(self, position: int) -> None:
        if self._late and position >= self._first_write:
            self._launch_until(self._first_write)
            self._before.add(self._late, self._plan.idle_from(self._launchers[self._first_write]))
            self._late = []
        self._launch_until(position)

    def launch_next(self) -> None:
        """Launch one more node after `launch_until`, and leave its operands intact for checking."""
        self._launch_until(self._launched + 1)

    def _launch_until(self, position: int) -> None:
        due = self._launchers[self._launched : position]
        self._plan.backend.launch([call for one in due for call in one.calls])
        self._launched = position


@cache
def _numpy_blas() -> ThreadpoolController:
    """NumPy's OpenBLAS, whose threads would spin after a matmul on cores that training needs."""
    return ThreadpoolController().select(internal_api="openblas")


def _span(size: int, whole: int, place: float) -> range:
    """One of the parts of `size` that cover an axis: `place` runs from 0 to 1 along it."""
    start = min(int(place * ceil_div(whole, size or 1)) * size, whole - size)
    return range(start, start + size)


def run_audited(program: Program, arrays: Sequence[Any], step: Step = 0) -> None:
    """Run a new program with every node audited. A fault raises and restores the state."""
    program.feed(arrays)
    before = Snapshot()
    fault = Audit().run(program.plan, step, before)
    if diagnosis := blame_backend([fault] if fault else [], program.plan):
        before.restore()
        raise diagnosis.error

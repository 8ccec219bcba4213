"""The full check of one training step. It runs the very plan that trains, and then undoes it.

1. The plan is replayed as in training.
2. It runs again node by node. The reference check tests each kernel on its actual inputs, and
   checksums show whether each input is still what its producer wrote.
3. The traced graph runs in float64, and whatever the compiler's passes changed is compared with it.
4. The cost and new state of the replay (1) must equal those of the checked run (2).
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from neonish.checking.fault import Fault
from neonish.checking.inspection import Inspection, Snapshot, calls_of, overlap
from neonish.checking.nan_tracer import NanTracer
from neonish.checking.reference_check import RELATIVE_BOUND, Mismatch, compare
from neonish.checking.regions import Stored
from neonish.checking.rewrites import Arrays, Translation, interpret
from neonish.checking.rounding import UNIT
from neonish.compiler.function import Program
from neonish.compiler.plan import Launcher
from neonish.compiler.simplify import drop_dead_nodes, merge_repeats
from neonish.core.dtypes import is_float
from neonish.core.graph import Node, Value
from neonish.core.op import communicates
from neonish.errors import Step


@dataclass
class Findings:
    """What examining one step found."""

    faults: list[Fault] = field(default_factory=list)  # the first is the likeliest cause
    nodes: int = 0
    cost: float = math.nan
    halted: bool = False
    exact_cost: float = math.nan  # of the traced graph in float64
    exact_halted: bool = False
    drift: float = math.nan  # relative L2 distance of the step's change of state from float64's
    first_non_finite: Node | None = None  # where the NaN or infinity that halted the step arose


def examine(
    program: Program,
    arrays: Sequence[Any],
    step: Step,
    *,
    keep: bool = False,
    progress: Callable[[float], object] = lambda share: None,
) -> Findings:
    """Check a step on a batch. With `keep`, a step that has no fault takes effect.

    `progress` is called with each further fraction of the work that is done.
    """
    program.feed(arrays)
    before = Snapshot(program.plan.state)
    kept = False
    try:
        findings = _Examination(program, step, before, progress).run()
        kept = keep and not findings.faults
        return findings
    finally:
        if not kept:
            before.restore()


class _Examination:
    def __init__(
        self, program: Program, step: Step, before: Snapshot, progress: Callable[[float], object]
    ) -> None:
        self.program, self.step, self.before, self.progress = program, step, before, progress
        self.backend, self.plan = program.backend, program.plan
        self.traced = drop_dead_nodes(program.traced.graph)
        #: The step's inputs, and later what other workers contributed to it.
        self.given = {value: self.plan.read(value) for value in self.traced.inputs}
        self.findings = Findings(nodes=len(self.plan.launchers))
        self.checksums: dict[Value, int] = {}

    def run(self) -> Findings:
        findings = self.findings
        self.plan.run()
        replayed = self._results()
        findings.cost, findings.halted = _report(replayed[0])
        self._start_again()
        self._run_node_by_node()
        stepped = self._results()

        translation = Translation(self.traced, self.plan.graph)
        share = 0.3 / len(self.traced.nodes)
        exact = self._interpret(translation, tick=lambda: self.progress(share))
        ideal = [exact[value] for value in self.traced.results]
        findings.exact_cost, findings.exact_halted = _report(ideal[0])
        findings.drift = self._distance(replayed, ideal)
        if fault := self._wrong_rewrite(translation, exact):
            findings.faults.append(fault)
        if not findings.faults and (fault := self._wrong_replay(replayed, stepped, ideal)):
            findings.faults.append(fault)
        return findings

    def _results(self) -> list[np.ndarray]:
        return [self.plan.read(value) for value in self.plan.graph.results]

    def _start_again(self) -> None:
        self.before.restore()
        for value in self.program.traced.arguments:
            self.backend.write(self.plan.buffer(value), value, self.given[value])

    def _interpret(self, translation: Translation, **options: Any) -> Arrays:
        wanted = {*translation.needed, *self.traced.results}
        return interpret(self.traced.nodes, self.given, wanted, **options)

    # Kernels and memory

    def _stored(self, value: Value) -> Stored:
        return Stored(self.backend, self.plan.buffer(value), value, self.plan.layouts[value])

    def _checksum(self, value: Value) -> int:
        return zlib.crc32(self._stored(value).raw().reshape(-1).view(np.uint8).data)

    def _run_node_by_node(self) -> None:
        launchers = {launcher.node: launcher for launcher in self.plan.launchers}
        self.checksums = {value: self._checksum(value) for value in self.plan.graph.inputs}
        tracer = NanTracer(self.plan)
        for node in self.plan.graph.nodes:
            launcher = launchers.get(node)
            if not communicates(node):  # a collective's inputs may be in flight
                self._check_memory(node, launcher)
            if launcher:  # a view has none
                tracer.before(node)
                inspection = Inspection(self.backend, launcher, self.before)
                self.backend.launch(calls_of([launcher]))
                tracer.after(node)
                if fault := inspection.fault(self.step):
                    self._add(fault)
                self.progress(0.7 / len(launchers))
            for value in node.outputs:
                self.checksums[value] = self._checksum(value)
                if communicates(node):
                    self.given[value] = self.plan.read(value)
        self.findings.first_non_finite = tracer.culprit.node if tracer.culprit else None

    def _add(self, fault: Fault) -> None:
        if self.findings.faults and fault.evidence:  # the arrays of one fault are enough
            fault = replace(fault, evidence=fault.evidence._replace(inputs=(), outputs=()))
        self.findings.faults.append(fault)

    def _check_memory(self, node: Node, launcher: Launcher | None) -> None:
        for value in node.inputs:
            if (checksum := self._checksum(value)) != self.checksums[value]:
                self.checksums[value] = checksum
                problem = f"its input {value} was overwritten {self._overwriter(value, node)}"
                kernel = launcher.kernel.name if launcher else "view"
                self._add(self._fault(node, kernel=kernel, kind="memory", problem=problem))

    def _overwriter(self, value: Value, reader: Node) -> str:
        nodes = self.plan.graph.nodes
        made_at = next((i for i, node in enumerate(nodes) if value in node.outputs), -1)
        between = set(nodes[made_at + 1 : nodes.index(reader)])
        for other in (one for one in self.plan.launchers if one.node in between):
            operands = other.operands
            theirs = *operands.outputs, operands.scratch, operands.thread_scratch, operands.packed
            if any(overlap(buffer, self.plan.buffer(value)) for buffer in theirs):
                culprit = other.node.origin.describe(other.node.op)
                return f"by {culprit}, to which the arena plan gives the same memory"
        return "by a kernel that writes outside its own memory"

    def _fault(self, node: Node, members: Sequence[Node] = (), **details: Any) -> Fault:
        return Fault.at(self.backend.name, self.step, node, members, **details)

    # Passes

    def _wrong_rewrite(self, translation: Translation, exact: Arrays) -> Fault | None:
        wrong = translation.first_error(exact)
        if wrong is None:
            return None
        graph, culprit = self.traced, "choose_kernels"
        for rewrite in (merge_repeats, *self.backend.passes()):
            name = getattr(rewrite, "__name__", repr(rewrite))
            if name not in self.backend.disabled_passes:
                graph = rewrite(graph)
                so_far = Translation(self.traced, graph)
                if so_far.needed and so_far.first_error(self._interpret(so_far)):
                    culprit = name
                    break
        problem = f"the compiler's pass {culprit} has changed what this computes"
        return self._fault(
            wrong.node,
            [wrong.member],
            kernel=culprit,
            kind="rewrite",
            problem=problem,
            mismatch=wrong.mismatch,
        )

    # The replay

    @cached_property
    def _old(self) -> Mapping[int, np.ndarray]:
        """The old value of each floating-point state tensor, by the position of its update."""
        updated = enumerate(self.traced.updates, start=len(self.traced.outputs))
        return {i: self.given[value] for i, value in updated if is_float(value.dtype)}

    def _distance(self, results: Sequence[np.ndarray], ideal: Sequence[np.ndarray]) -> float:
        with np.errstate(all="ignore"):
            error = sum(np.square(results[i] - ideal[i]).sum() for i in self._old)
            change = sum(np.square(ideal[i] - old).sum() for i, old in self._old.items())
            return math.sqrt(error / change) if change else 0.0

    def _wrong_replay(self, *runs: Sequence[np.ndarray]) -> Fault | None:
        replayed, stepped, ideal = runs
        if all(a.tobytes() == b.tobytes() for a, b in zip(replayed, stepped, strict=True)):
            return None
        baselines = []
        if not (self.backend.always_deterministic or self.backend.deterministic):
            # Two correct runs may be as far apart as float32 is from float64.
            rounded = interpret(self.traced.nodes, self.given, set(self.traced.results), False)
            baselines = [stepped, [rounded[value] for value in self.traced.results]]
        for i, value in enumerate(self.plan.graph.results):
            others = [run[i] for run in baselines]
            if mismatch := _replay_mismatch(
                replayed[i], stepped[i], ideal[i], self._old.get(i, 0), others
            ):
                launcher = self._first_to_differ()
                return self._fault(
                    launcher.node if launcher else self.plan.graph.producers()[value],
                    kernel=launcher.kernel.name if launcher else "unknown",
                    kind="replay",
                    problem="the step gives other results as a whole than node by node, which "
                    "points to a race or a stale buffer",
                    mismatch=mismatch,
                )
        return None

    def _first_to_differ(self) -> Launcher | None:
        """Replay longer and longer prefixes of the plan, and return the first node that differs."""
        launchers = self.plan.launchers
        if any(communicates(one.node) for one in launchers):
            return None  # the other workers would not join in
        for count, last in enumerate(launchers, start=1):
            self._start_again()
            self.backend.sequence(calls_of(launchers[:count]))()
            if any(self._checksum(v) != self.checksums[v] for v in last.node.outputs):
                return last
        return None


def _report(report: np.ndarray) -> tuple[float, bool]:
    return float(report[0]), bool(report[1])


def _replay_mismatch(
    got: np.ndarray, checked: np.ndarray, ideal: np.ndarray, old: Any, others: Sequence[np.ndarray]
) -> Mismatch | None:
    """Compare a replay with the checked run, allowing for how far `others` are from `ideal`."""
    if not got.size:
        return None
    got, checked = got.astype(np.float64), checked.astype(np.float64)
    with np.errstate(all="ignore"):
        slack = RELATIVE_BOUND * np.abs(checked - old) + 2 * UNIT * np.abs(checked)
        for other in others:
            error = np.abs(other.astype(np.float64) - ideal)
            slack = slack + 4 * (error + np.sqrt(np.mean(error**2)))
        return compare(got, checked, np.asarray(slack), summed=False)

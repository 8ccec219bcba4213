"""A traced function whose `backward` is called from outside it.

Forward and backward pass are compiled as one plan, with a `pause` between them. So the saved
activations stay in the arena, in the layouts that the kernels chose, just as they do in `fit`.
Each call whose backward pass is still to come occupies an arena.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from typing import Any

import neonish.ops.pause  # noqa: F401 (defines the op)
from neonish import ops
from neonish.checking.checked import CheckedFunction, Verdict, all_finite
from neonish.checking.non_finite import severity_of
from neonish.compiler.function import Program
from neonish.compiler.plan import Plan
from neonish.compiler.workspace import Workspace
from neonish.core import replay, tree
from neonish.core.context import attributed_to, scoped
from neonish.core.graph import Graph, Node, Value
from neonish.core.op import Saved
from neonish.core.tape import backpropagate
from neonish.core.tensor import Tensor
from neonish.core.trace import Trace, Traced
from neonish.imperative.arenas import Arenas
from neonish.ops.custom import record_call
from neonish.ops.sparse import RowSparse, row_sparse

FORWARD, BACKWARD = range(2)  # the stages of the plan


@dataclass
class BackwardPart:
    """The backward pass that was added to a trace."""

    nodes: slice
    heads: dict[int, Value]  # by position among the results: the gradient that comes from outside
    leaves: list[int | Tensor]  # what gets a gradient: an argument's position, or a parameter
    structure: Any  # of their gradients, each a tensor or for a sparse one (ids, rows)
    results: list[Tensor]  # those tensors, and then the verdict on them


def trace_backward(
    trace: Trace, arguments: Sequence[Tensor], results: Sequence[Any]
) -> BackwardPart | None:
    """Go on to trace the backward pass of `results`, if any of them has one."""
    live = {i: y for i, y in enumerate(results) if isinstance(y, Tensor) and y.requires_grad}
    if not live:
        return None
    first = len(trace.nodes)
    heads = {i: trace.placeholder(Value(y.shape, y.dtype)) for i, y in live.items()}
    root = trace.placeholder(Value((), trace.backend.dtype))
    with scoped(recording=True):
        record_call("hybridize", lambda saved, dy: [*heads.values()], [*live.values()], [root])
    found = backpropagate(root, root)
    gradients, structure = tree.flatten(
        [(g.ids, g.rows) if isinstance(g, RowSparse) else g for g in found.values()]
    )
    with attributed_to("guard", "bprop"):
        verdict = Verdict(ops.full((), True, bool), all_finite(gradients))
    positions = {argument: i for i, argument in enumerate(arguments)}
    return BackwardPart(
        slice(first, len(trace.nodes)),
        {i: head.value for i, head in heads.items()},
        [positions.get(leaf, leaf) for leaf in found],
        structure,
        [*gradients, *verdict],
    )


class TwoPartProgram(Program):
    """A trace whose results end with `part.results`. Its own `results` are the others.

    The forward pass hands out those, the findings of the index checks, and the next values of
    `state`. It takes that state as further arguments, since the backward pass may need the old one.
    """

    def __init__(
        self, traced: Traced, notes: replay.Notes, workspace: Workspace, part: BackwardPart
    ) -> None:
        self.part = part
        updates = traced.graph.updates
        self.state = {value: held for value, held in traced.captured.items() if value in updates}
        forward_results = traced.results[: -len(part.results)]
        super().__init__(replace(traced, results=forward_results), notes, workspace)

    def _make_plan(self, workspace: Workspace) -> Plan:
        graph, part = self.traced.graph, self.part
        first = len(self.traced.results)
        stop = first + len(part.results)
        handed_out = (
            *graph.outputs[:first],
            *graph.outputs[stop:],
            *(graph.updates[old] for old in self.state),
        )
        heads = tuple(part.heads.values())
        pause = Node(
            "pause", handed_out, heads, {"heads": tuple((v.shape, v.dtype) for v in heads)}
        )
        forward = (*graph.nodes[: part.nodes.start], *graph.nodes[part.nodes.stop :])
        nodes = (*forward, pause, *graph.nodes[part.nodes])
        captured = {v: held for v, held in self.traced.captured.items() if v not in self.state}
        return Plan(Graph(graph.inputs, nodes, graph.outputs[first:stop]), captured, workspace)


class PausedCall:
    """One call of a two-part program. It has an arena for as long as it exists."""

    def __init__(self, function: CheckedFunction, program: TwoPartProgram, arenas: Arenas) -> None:
        self._function, self._arenas = function, arenas
        self.slot = arenas.lend(program)
        self.program, self._reads = self.slot.place(program)
        self._activations_are_spent = False  # by a backward pass that retained the graph

    def __del__(self) -> None:
        self._arenas.take_back(self.slot)

    def run_forward(self) -> None:
        """Once it has been fed its arguments and then its state. The results stay in the arena."""
        program = self.program
        self._function.checks.run(program.plan)
        self._function.enforce(program)
        handed_out = program.plan.stages[FORWARD].outputs
        for state, new in zip(reversed(program.state.values()), reversed(handed_out), strict=False):
            state.set(new)

    def run_backward(
        self,
        feed: Callable[[], None],
        is_fed_finite: Callable[[], bool],
        changed: Container[Tensor],
    ) -> list[Tensor]:
        """The gradients, in the arena. `feed` writes those of the results, and the captured tensors
        in `changed` have been overwritten since the forward pass."""
        function, plan = self._function, self.program.plan

        def refuse_changes(stage: int) -> None:
            for tensor in self._reads[stage] if changed else ():
                if tensor in changed:
                    raise RuntimeError(
                        f"a tensor of {tensor.value} that {function.checks.name} reads was "
                        "overwritten between forward and backward"
                    )

        def rewind() -> None:
            if self._activations_are_spent:
                refuse_changes(FORWARD)
                plan.run(FORWARD)
            feed()

        refuse_changes(BACKWARD)
        rewind()
        self._activations_are_spent = True
        function.checks.run(plan, BACKWARD)
        results = plan.stages[BACKWARD].outputs
        # If the incoming gradients were already non-finite, the update's guard reports that.
        if not results[-1] and is_fed_finite():
            function.checks.enforce(plan, BACKWARD, results, rewind)
        return results[:-2]


class TapedCall(PausedCall):
    """A paused call whose backward pass our own tape calls."""

    def forward(self, arguments: Sequence[Any]) -> list[Tensor]:
        """The results, which are on the tape."""
        program = self.program
        program.feed([*arguments, *program.state.values()])
        self._versions = {x: x.buffer.version for read in self._reads for x in read}
        self.run_forward()
        results = [program.backend.duplicate(result) for result in program.results[:-2]]
        leaves = [arguments[x] if isinstance(x, int) else x for x in program.part.leaves]
        with scoped(recording=True):
            outputs = [results[i] for i in program.part.heads]
            record_call("a hybridized call", _gradient, leaves, outputs, call=self)
        return results

    def backward(self, heads: Sequence[Tensor]) -> list[Any]:
        program = self.program
        with self._function.lock:
            changed = {x for x, version in self._versions.items() if x.buffer.version != version}
            found = self.run_backward(
                lambda: program.plan.feed(heads, BACKWARD),
                lambda: not any(map(severity_of, heads)),
                changed,
            )
            return tree.unflatten(program.part.structure, map(program.backend.duplicate, found))


def _gradient(saved: Saved, *heads: Tensor | None) -> list[Any]:
    with saved.output.backend:
        given = [
            ops.full(y.shape, 0, y.dtype) if head is None else head
            for head, y in zip(heads, saved.outputs, strict=True)
        ]
    return [
        row_sparse(gradient[0], gradient[1], leaf.shape)
        if isinstance(gradient, tuple)
        else gradient
        for leaf, gradient in zip(saved.inputs, saved.attrs["call"].backward(given), strict=True)
    ]

"""A traced function whose `backward` is called from outside it.

Forward and backward pass are compiled as one plan, with a `pause` between them. So the saved
activations stay in the arena, in the layouts that the kernels chose, just as they do in `fit`.
Each call whose backward pass is still to come occupies a plan.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

import neonish.ops.pause  # noqa: F401 (defines the op)
from neonish import ops
from neonish.compiler.plan import Plan
from neonish.core import tree
from neonish.core.context import scoped
from neonish.core.graph import Graph, Node, Value
from neonish.core.layout import PLAIN
from neonish.core.op import Saved
from neonish.core.tape import backpropagate
from neonish.core.tensor import Tensor
from neonish.core.trace import Trace, Traced
from neonish.ops.custom import record_call
from neonish.ops.sparse import RowSparse, row_sparse

if TYPE_CHECKING:
    from neonish.backends.base import Backend


@dataclass
class BackwardPart:
    """The backward pass that was added to a trace."""

    nodes: slice
    heads: dict[int, Value]  # by position among the results: the gradient that comes from outside
    leaves: list[int | Tensor]  # what gets a gradient: an argument's position, or a parameter
    gradients: list[Any]  # for each of those a placeholder, or for a sparse one (ids, rows)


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
    positions = {argument: i for i, argument in enumerate(arguments)}
    return BackwardPart(
        slice(first, len(trace.nodes)),
        {i: head.value for i, head in heads.items()},
        [positions.get(leaf, leaf) for leaf in found],
        [(g.ids, g.rows) if isinstance(g, RowSparse) else g for g in found.values()],
    )


class TwoPartProgram:
    """Runs a trace whose results are (what the function returned, `part.gradients`)."""

    def __init__(self, backend: Backend, traced: Traced, part: BackwardPart) -> None:
        self.backend, self.traced, self.part = backend, traced, part
        gradients, self._gradient_structure = tree.flatten(part.gradients)
        graph, end = traced.graph, len(traced.results)
        self._result_count = end - len(gradients)
        # State that the forward pass changes is stored at the pause. The plan works on a copy,
        # since the backward pass may need the old value.
        self._state = {value: traced.captured[value] for value in graph.updates}
        handed_out = (
            *graph.outputs[: self._result_count],
            *graph.outputs[end:],
            *graph.updates.values(),
        )
        heads = tuple(part.heads.values())
        pause = Node(
            "pause", handed_out, heads, {"heads": tuple((v.shape, v.dtype) for v in heads)}
        )
        forward = (*graph.nodes[: part.nodes.start], *graph.nodes[part.nodes.stop :])
        nodes = (*forward, pause, *graph.nodes[part.nodes])
        self._graph = Graph(graph.inputs, nodes, graph.outputs[self._result_count : end])
        self._idle: list[_PausedPlan] = []

    def __call__(self, arguments: Sequence[Any]) -> list[Tensor]:
        """Run the forward pass, and return its results, which are on the tape."""
        lease = _Lease(self._idle.pop() if self._idle else self._new_plan(), self._idle)
        for hook in self.traced.before_replay:
            hook()
        handed_out = iter(lease.plan.forward([*arguments, *self._state.values()]))
        results = [self.backend.duplicate(next(handed_out)) for _ in range(self._result_count)]
        for check in self.traced.index_checks:
            check.raise_if_failed(next(handed_out).get().tolist())
        for state, new in zip(self._state.values(), handed_out, strict=True):
            state.set(new)

        leaves = [arguments[x] if isinstance(x, int) else x for x in self.part.leaves]
        with scoped(recording=True):
            outputs = [results[i] for i in self.part.heads]
            record_call("a hybridized call", self._gradient, leaves, outputs, lease=lease)
        return results

    def _gradient(self, saved: Saved, *heads: Tensor | None) -> list[Any]:
        with self.backend:
            given = [
                ops.full(y.shape, 0, y.dtype) if head is None else head
                for head, y in zip(heads, saved.outputs, strict=True)
            ]
        made = map(self.backend.duplicate, saved.attrs["lease"].plan.backward(given))
        return [
            row_sparse(gradient[0], gradient[1], leaf.shape)
            if isinstance(gradient, tuple)
            else gradient
            for leaf, gradient in zip(
                saved.inputs, tree.unflatten(self._gradient_structure, made), strict=True
            )
        ]

    def _new_plan(self) -> _PausedPlan:
        captured = self.traced.captured
        bound = {value: captured[value].buffer for value in captured if value not in self._state}
        plan = Plan(self.backend, self._graph, bound)
        return _PausedPlan(plan, [*self.traced.arguments, *self._state])


class _PausedPlan:
    def __init__(self, plan: Plan, arguments: Sequence[Value]) -> None:
        backend, launchers = plan.backend, plan.launchers
        at = next(i for i, one in enumerate(launchers) if one.node.op == "pause")
        preparation = [call for one in launchers for call in one.preparation]
        before = [call for one in launchers[:at] for call in one.calls]
        self._forward = backend.sequence([*preparation, *before])
        self._backward = backend.sequence([call for one in launchers[at:] for call in one.calls])
        self._activations_are_spent = False

        def tensors(values: Sequence[Value]) -> list[Tensor]:
            return [Tensor(backend, value, plan.buffer(value)) for value in values]

        self._plan = plan
        self._arguments, self._gradients = tensors(arguments), tensors(plan.graph.outputs)
        self._results = tensors(launchers[at].node.inputs)
        self._heads = tensors(launchers[at].node.outputs)

    def forward(self, arguments: Sequence[Any]) -> list[Tensor]:
        self._feed(self._arguments, arguments)
        self._forward()
        self._activations_are_spent = False
        return self._results

    def backward(self, heads: Sequence[Tensor]) -> list[Tensor]:
        if self._activations_are_spent:  # by an earlier backward pass that retained the graph
            self._forward()
        self._feed(self._heads, heads)
        self._backward()
        self._activations_are_spent = True
        return self._gradients

    def _feed(self, targets: Sequence[Tensor], sources: Sequence[Any]) -> None:
        backend = self._plan.backend
        for target, source in zip(targets, sources, strict=True):
            if isinstance(source, Tensor) and source.dtype == target.dtype:
                plain = backend.convert(source, PLAIN).buffer
                backend.copy(target.buffer, plain, target.value.nbytes())
            else:
                backend.feed(target.buffer, target.value, np.asarray(source))


class _Lease:
    """Keeps a plan from other calls, until the tape lets go of the call that it belongs to."""

    def __init__(self, plan: _PausedPlan, idle: list[_PausedPlan]) -> None:
        self.plan, self._idle = plan, idle

    def __del__(self) -> None:
        self._idle.append(self.plan)

"""The autograd tape, and reverse-mode differentiation along it."""

from __future__ import annotations

import heapq
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from neonish.core.context import context, scoped
from neonish.core.decomposition import run_fused
from neonish.core.dtypes import is_float
from neonish.core.graph import Origin
from neonish.core.op import Op, Saved, tape_only
from neonish.core.tensor import Tensor

_clock = itertools.count()

#: Where a tensor's gradient goes: to a leaf, or to an output of a recorded call. A gradient that
#: was taken without `create_graph` has no history, and to reach one is an error.
Edge = Tensor | tuple["Record", int] | Literal["a gradient"]


def edge_of(tensor: Tensor) -> Edge | None:
    if tensor.requires_grad:
        return tensor.source or tensor
    return "a gradient" if tensor._is_gradient else None


def is_recorded(inputs: Iterable[Tensor]) -> bool:
    """True if a call with these inputs goes on the tape."""
    return context.recording and any(x.requires_grad or x._is_gradient for x in inputs)


class Record:
    """One call made under `autograd.record`. Its outputs point to it, and it to its inputs' edges.

    A tensor that is assigned to gets a new history, which leaves earlier records as they were.
    """

    last_freed_at = -1  # when a backward pass last freed any record

    def __init__(
        self, op: Op, inputs: Sequence[Tensor], outputs: Sequence[Tensor], attrs: Mapping[str, Any]
    ) -> None:
        self.op = op
        self.time = next(_clock)
        self.origin = Origin(context.origin.layers, "bprop", op.name)
        self.edges = tuple(map(edge_of, inputs))
        self.output_count = len(outputs)
        self.is_traced = context.trace is not None
        # Aliases have no history, so no reference cycle keeps the activations alive.
        self.saved: Saved | None = Saved(
            tuple(x.alias() for x in inputs), tuple(y.alias() for y in outputs), attrs
        )
        self._versions = self._current_versions()
        self._adopt(outputs)

    def _adopt(self, outputs: Sequence[Tensor]) -> None:
        for position, output in enumerate(outputs):
            if is_float(output.dtype):
                output.source = self, position

    def _current_versions(self) -> list[int]:
        assert self.saved
        kept = (*self.saved.inputs, *self.saved.outputs)
        return [tensor.buffer.version for tensor in kept if not tensor.is_placeholder]

    def input_gradients(self, heads: Sequence[Any], create_graph: bool) -> list[tuple[Edge, Any]]:
        op, saved, where = self.op, self.saved, self.origin.describe(self.op.name)
        if saved is None:
            raise RuntimeError(
                f"backward has already been through {where} and freed what it needs; "
                "pass retain_graph=True the first time"
            )
        if self._versions != self._current_versions():
            raise RuntimeError(f"a tensor of {where} was overwritten between forward and backward")
        gradients: Sequence[Any]
        if op.decompose and (create_graph or not op.gradient):
            fused = None if create_graph else self._fused_gradients(saved, heads)
            gradients = fused or self._through_decomposition(saved, heads, create_graph)
        elif op.gradient is None:
            raise NotImplementedError(f"there is no second derivative through {where}")
        elif create_graph and op.differentiable_once:
            gradients = self._non_differentiable(saved, heads)
        else:
            gradients = op.gradient(self._with_history(saved) if create_graph else saved, *heads)
        found = []
        for edge, x, gradient in zip(self.edges, saved.inputs, gradients, strict=False):
            if edge is not None and (gradient := _computed(gradient)) is not None:
                assert gradient.shape == x.shape, (op.name, gradient.shape)
                found.append((edge, gradient))
        return found

    def _with_history(self, saved: Saved) -> Saved:
        """The saved tensors as they were on the tape, each input behind an edge of its own."""
        inputs, outputs = ([x.alias() for x in part] for part in (saved.inputs, saved.outputs))
        for x, edge in zip(inputs, self.edges, strict=True):
            if edge is not None:
                Record(_IDENTITY, [x], [x], {}).edges = (edge,)
        self._adopt(outputs)
        return Saved(tuple(inputs), tuple(outputs), saved.attrs)

    def _through_decomposition(
        self, saved: Saved, heads: Sequence[Any], create_graph: bool
    ) -> list[Any]:
        """Compute the op again from its parts, and differentiate those."""
        inputs = self._with_history(saved).inputs
        with saved.output.backend, scoped(recording=True):
            outputs = self.op.expand(*inputs, **saved.attrs)
        seeds = [(y, dy) for y, dy in zip(outputs, heads, strict=True) if dy is not None]
        found = differentiate(seeds, [x for x in inputs if x.source], create_graph, create_graph)
        return [found.get(x) for x in inputs]

    def _fused_gradients(self, saved: Saved, heads: Sequence[Any]) -> list[Any] | None:
        """`_through_decomposition` for a composite in eager mode, if the backend can fuse that."""
        if context.trace or not self.op.composite or not all(isinstance(h, Tensor) for h in heads):
            return None
        count = len(saved.inputs)

        def gradients(*tensors: Tensor) -> list[Any]:
            inputs, heads = tensors[:count], tensors[count:]  # the heads double as the outputs
            return self._through_decomposition(Saved(inputs, heads, saved.attrs), heads, False)

        key = self.op, repr(saved.attrs), tuple(edge is None for edge in self.edges)
        return run_fused(key, gradients, (*saved.inputs, *heads))

    def _non_differentiable(self, saved: Saved, heads: Sequence[Any]) -> list[Any]:
        """Compute gradients that raise an error if they are differentiated again."""
        assert self.op.gradient
        with scoped(recording=False):
            pairs = zip(self.edges, self.op.gradient(saved, *heads), strict=False)
            gradients = [None if edge is None else _computed(g) for edge, g in pairs]
        gradients = [g.alias() if isinstance(g, Tensor) else g for g in gradients]
        outputs = [getattr(g, "rows", g) for g in gradients if g is not None]
        Record(tape_only(self.op.name, None), [], outputs, {})
        return gradients


_IDENTITY = tape_only("copy", lambda saved, dy: [dy], differentiable_once=False)


def _computed(gradient: Any) -> Any:
    return gradient() if callable(gradient) else gradient


class Expiry:
    """Tells when a tensor that was assigned to under `record` loses its history.

    That happens when its trace ends, or when `backward` has freed part of its history. So
    backpropagation is truncated at state that one step leaves for the next, in eager mode as in a
    plan.
    """

    def __init__(self, record: Record) -> None:
        self._record, self._trace, self._checked_at = record, context.trace, Record.last_freed_at

    def __call__(self) -> bool:
        if self._trace is not None and self._trace is not context.trace:
            return True
        if self._checked_at == Record.last_freed_at:
            return False
        self._checked_at = Record.last_freed_at
        seen, waiting = {self._record}, [self._record]
        while waiting:
            record = waiting.pop()
            if record.saved is None:
                return True
            earlier = {edge[0] for edge in record.edges if isinstance(edge, tuple)} - seen
            seen |= earlier
            waiting += earlier
        return False


class Part(ABC):
    """A gradient that is zero outside one part of its tensor.

    Densifying n of them one by one would cost n passes over the whole tensor, so the tape collects
    them and sums them together.
    """

    shape: tuple[int, ...]

    @staticmethod
    @abstractmethod
    def dense(parts: Sequence[Any]) -> Iterable[Tensor]:
        """Tensors that add up to the same as `parts`."""


class _Sum:
    """Accumulates the gradient of one tensor."""

    def __init__(self) -> None:
        self._total: Any = None
        self._parts: list[Part] = []

    def add(self, term: Any) -> None:
        if isinstance(term, Part):
            self._parts.append(term)
            self._origin = context.origin
        elif self._total is None:
            self._total = term
        else:  # a row-sparse gradient can add a tensor, but cannot be added to one
            self._total = self._total + term if isinstance(term, Tensor) else term + self._total

    def total(self) -> Any:
        if parts := self._parts:
            self._parts = []
            with scoped(origin=self._origin):
                for term in parts[0].dense(parts):
                    self.add(term)
        return self._total


def differentiate(
    seeds: Iterable[tuple[Tensor, Tensor]],
    wanted: Sequence[Tensor] | None = None,
    retain: bool = False,
    create_graph: bool = False,
) -> dict[Tensor, Any]:
    """Walk back from each (tensor, its gradient), and return the gradients of `wanted`.

    By default those are all the leaves, in the order in which they are reached. With
    `create_graph` the walk is itself recorded.
    """
    inner = {x: x.source for x in wanted or () if x.source}
    kept = set(inner.values())
    # If no leaf is wanted, the walk stops at the earliest wanted tensor.
    all_inner = wanted is not None and all(x.source for x in wanted)
    end = min((record.time for record, _ in kept), default=-1) if all_inner else -1
    sums: dict[Any, _Sum] = {}
    waiting: list[tuple[int, Record]] = []  # a heap, latest first: reverse topological order
    reached: set[Record] = set()

    def deliver(edge: Edge | None, gradient: Any) -> None:
        if isinstance(edge, str):
            raise RuntimeError(
                "backward: the result depends on a gradient, which has no history. For a gradient "
                "penalty, take it with autograd.gradients(..., create_graph=True); to use it as a "
                "constant, detach it"
            )
        if edge is not None:
            sums.setdefault(edge, _Sum()).add(gradient)
        if isinstance(edge, tuple) and edge[0] not in reached:
            reached.add(edge[0])
            heapq.heappush(waiting, (-edge[0].time, edge[0]))

    def take(edge: tuple[Record, int]) -> Any:
        found = sums.get(edge) if edge in kept else sums.pop(edge, None)
        return found.total() if found else None

    with scoped(recording=create_graph):
        for tensor, gradient in seeds:
            deliver(edge_of(tensor), gradient)
        while waiting and waiting[0][1].time > end:
            _, record = heapq.heappop(waiting)
            reached.remove(record)
            if record.op is _IDENTITY and all_inner and (record, 0) in kept:
                continue  # an input of a decomposition: the caller goes on from there
            with scoped(origin=record.origin):
                heads = [take((record, i)) for i in range(record.output_count)]
                for edge, gradient in record.input_gradients(heads, create_graph):
                    deliver(edge, gradient)
            if not retain:
                record.saved, record.edges = None, ()
        if not retain:
            Record.last_freed_at = next(_clock)
        leaves = {edge: one.total() for edge, one in sums.items() if isinstance(edge, Tensor)}
        return leaves | {x: sums[edge].total() for x, edge in inner.items() if edge in sums}


def backpropagate(head: Tensor, head_gradient: Tensor) -> dict[Tensor, Any]:
    """The gradient of every leaf that `head` depends on, in the order in which they are reached."""
    return differentiate([(head, head_gradient)])

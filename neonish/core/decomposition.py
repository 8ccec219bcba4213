"""Turn a node into the nodes of its op's decomposition."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from neonish.core.context import context, scoped
from neonish.core.dtypes import is_float
from neonish.core.graph import Graph, Node, Origin, Value
from neonish.core.op import OPS, Op
from neonish.core.tensor import Tensor

if TYPE_CHECKING:
    from neonish.backends.base import Backend

Results = Sequence[Tensor | None]

_MOST_GRAPHS = 1024
_graphs: dict[Hashable, tuple[Graph, list[bool]]] = {}


class _Recorder:
    """Acts as both trace and backend, to record nodes. It has no memory and accepts no arrays."""

    def __init__(self, dtype: np.dtype) -> None:
        self.backend: Any = self
        self.dtype = dtype
        self.nodes: list[Node] = []

    def __enter__(self) -> None:
        context.backends.append(self.backend)

    def __exit__(self, *exception: object) -> None:
        context.backends.pop()

    def dtype_for(self, dtype: np.dtype) -> np.dtype:
        return self.dtype if is_float(dtype) else dtype

    def value_of(self, tensor: Tensor) -> Value:
        return tensor.value

    def add(self, node: Node) -> tuple[Tensor, ...]:
        self.nodes.append(node)
        return tuple(Tensor(self.backend, value) for value in node.outputs)


def decomposed(
    op: Op, inputs: Sequence[Value], attrs: Mapping[str, Any], origin: Origin | None = None
) -> Graph:
    """The graph of `op.decompose` on these inputs."""
    return _recorded(partial(op.expand, **attrs), inputs, origin or Origin())[0]


def _recorded(
    function: Callable[..., Results], inputs: Sequence[Value], origin: Origin
) -> tuple[Graph, list[bool]]:
    """The graph of `function`, and for each of its results whether it is a tensor or None."""
    floats = (value.dtype for value in inputs if is_float(value.dtype))
    recorder = _Recorder(next(floats, np.dtype(np.float32)))
    with recorder, scoped(trace=recorder, recording=False, origin=origin):
        results = function(*(Tensor(recorder.backend, value) for value in inputs))
    outputs = tuple(y.value for y in results if y is not None)
    return Graph(tuple(inputs), tuple(recorder.nodes), outputs), [y is not None for y in results]


def _recorded_once(
    key: Hashable, function: Callable[..., Results], inputs: Sequence[Value | Tensor]
) -> tuple[Graph, list[bool]]:
    key = key, context.origin, *((x.shape, x.dtype) for x in inputs)
    if (recorded := _graphs.get(key)) is None:
        if len(_graphs) >= _MOST_GRAPHS:
            _graphs.clear()
        values = [Value(x.shape, x.dtype) for x in inputs]
        recorded = _graphs[key] = _recorded(function, values, context.origin)
    return recorded


def results_of(op: Op, inputs: Sequence[Value], attrs: Mapping[str, Any]) -> tuple[Value, ...]:
    """The shape rule that follows from `op.decompose`."""
    graph, _ = _recorded_once((op, repr(attrs)), partial(op.expand, **attrs), inputs)
    return tuple(Value(y.shape, y.dtype) for y in graph.outputs)


def run_fused(
    key: Hashable, function: Callable[..., Results], inputs: Sequence[Tensor]
) -> list[Any] | None:
    """Run `function` eagerly as fused kernels, or return None if the backend cannot.

    `key` identifies the function in the cache.
    """
    if not inputs:
        return None
    graph, are_there = _recorded_once(key, function, inputs)
    if (outputs := inputs[0].backend.execute_fused(graph, inputs)) is None:
        return None
    remaining = iter(outputs)
    return [next(remaining) if is_there else None for is_there in are_there]


def runs_whole(backend: Backend, node: Node) -> bool:
    """True for a primitive, and for a composite that has an override or a kernel on `backend`."""
    if not OPS[node.op].composite or backend.is_overridden(node):
        return True
    return bool(backend.kernels and backend.kernels.factories(node.op))


def expand_composites(graph: Graph, is_claimed: Callable[[Node], bool] = lambda _: False) -> Graph:
    """Replace each composite for which `is_claimed` is false with its decomposition."""
    nodes: list[Node] = []
    renamed: dict[Value, Value] = {}  # results that are inputs of their node, or repeat each other

    def add(node: Node) -> None:
        node = node.substitute(renamed)
        if node.body or not OPS[node.op].composite or is_claimed(node):
            nodes.append(node)
            return
        parts = decomposed(OPS[node.op], node.inputs, node.attrs, node.origin)
        made = {value for part in parts.nodes for value in part.outputs}
        own: dict[Value, Value] = {}  # keep the node's output values, since others refer to them
        for inner, outer in zip(parts.outputs, node.outputs, strict=True):
            if inner not in made or own.setdefault(inner, outer) is not outer:
                renamed[outer] = own.get(inner, inner)
        for part in parts.nodes:
            inputs, outputs = (tuple(own.get(v, v) for v in x) for x in (part.inputs, part.outputs))
            add(Node(part.op, inputs, outputs, part.attrs, part.origin))

    for node in graph.nodes:
        add(node)
    return graph.rewritten(nodes, renamed)

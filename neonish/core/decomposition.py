"""Turn a node into the nodes of its op's decomposition."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from neonish.core.context import context, scoped
from neonish.core.graph import Graph, Node, Origin, Value
from neonish.core.op import OPS, Op
from neonish.core.tensor import Tensor

if TYPE_CHECKING:
    from neonish.backends.base import Backend


class _Recorder:
    """Stands in for a trace and its backend. It has no memory, so it takes no arrays."""

    def __init__(self, dtype: np.dtype) -> None:
        self.backend: Any = self
        self.dtype = dtype
        self.nodes: list[Node] = []

    def __enter__(self) -> None:
        context.backends.append(self.backend)

    def __exit__(self, *exception: object) -> None:
        context.backends.pop()

    def dtype_for(self, dtype: np.dtype) -> np.dtype:
        return self.dtype if dtype.kind == "f" else dtype

    def value_of(self, tensor: Tensor) -> Value:
        return tensor.value

    def add(self, node: Node) -> tuple[Tensor, ...]:
        self.nodes.append(node)
        return tuple(Tensor(self.backend, value) for value in node.outputs)


def decomposed(
    op: Op, inputs: Sequence[Value], attrs: Mapping[str, Any], origin: Origin | None = None
) -> Graph:
    """The graph of `op.decompose` on these inputs."""
    floats = (value.dtype for value in inputs if value.dtype.kind not in "biu")
    recorder = _Recorder(next(floats, np.dtype(np.float32)))
    with recorder, scoped(trace=recorder, recording=False, origin=origin or Origin()):
        outputs = op.expand(*(Tensor(recorder.backend, value) for value in inputs), **attrs)
    return Graph(tuple(inputs), tuple(recorder.nodes), tuple(y.value for y in outputs))


def runs_whole(backend: Backend, node: Node) -> bool:
    """Is `node` a primitive, or a composite that an override or a kernel of `backend` claims?"""
    if not OPS[node.op].composite or backend.is_overridden(node):
        return True
    return bool(backend.kernels and backend.kernels.makers(node.op))


def expand_composites(graph: Graph, is_claimed: Callable[[Node], bool] = lambda _: False) -> Graph:
    """Replace each composite that is not claimed with its decomposition."""
    nodes: list[Node] = []
    renamed: dict[Value, Value] = {}  # results that are inputs of their node, or repeat each other

    def add(node: Node) -> None:
        node = node.substitute(renamed)
        if node.body or not OPS[node.op].composite or is_claimed(node):
            nodes.append(node)
            return
        parts = decomposed(OPS[node.op], node.inputs, node.attrs, node.origin)
        made = {value for part in parts.nodes for value in part.outputs}
        own: dict[Value, Value] = {}  # the node's outputs live on, for whoever holds on to them
        for inner, outer in zip(parts.outputs, node.outputs, strict=True):
            if inner not in made or own.setdefault(inner, outer) is not outer:
                renamed[outer] = own.get(inner, inner)
        for part in parts.nodes:
            inputs, outputs = (tuple(own.get(v, v) for v in x) for x in (part.inputs, part.outputs))
            add(Node(part.op, inputs, outputs, part.attrs, part.origin))

    for node in graph.nodes:
        add(node)
    return graph.rewritten(nodes, renamed)

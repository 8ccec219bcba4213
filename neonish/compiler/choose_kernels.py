"""Choose each node's kernel, and with it the layouts. A change of layout becomes a node."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from neonish.compiler.fuse_horizontally import FUSED_HORIZONTALLY, parts_of
from neonish.compiler.kernel import Kernel, Unsupported
from neonish.core.graph import Graph, Node, Origin, Value
from neonish.core.layout import CONTIGUOUS, Layout

if TYPE_CHECKING:
    from neonish.backends.base import Backend


@dataclass
class Choices:
    """Each node's kernel and each value's layout. A reshape has no kernel: it is a view."""

    backend: Backend
    nodes: list[Node] = field(default_factory=list)
    kernels: dict[Node, Kernel] = field(default_factory=dict)
    layouts: dict[Value, Layout] = field(default_factory=dict)
    _converted: dict[tuple[Value, Layout], Value] = field(default_factory=dict)

    def add(self, node: Node) -> None:
        if node.op == "reshape" and not self.backend.is_overridden(node):
            (source,) = node.inputs
            self.nodes.append(
                node.substitute({source: self.stored_as(source, CONTIGUOUS, node.origin)})
            )
            self.layouts[node.output] = CONTIGUOUS
            return
        try:
            kernel = self.backend.kernel_for(node, tuple(self.layouts[v] for v in node.inputs))
        except Unsupported:  # only for a fused node, whose pieces then run one by one
            for piece in parts_of(node) if node.op == FUSED_HORIZONTALLY else node.body:
                self.add(piece)
            return
        needed = zip(node.inputs, kernel.input_layouts, strict=True)
        inputs = tuple(self.stored_as(value, layout, node.origin) for value, layout in needed)
        if inputs != node.inputs and node.body:  # its inputs are distinct, so each has one new name
            node = node.substitute(dict(zip(node.inputs, inputs, strict=True)))
        elif inputs != node.inputs:
            node = Node(node.op, inputs, node.outputs, node.attrs, node.origin)
        self.nodes.append(node)
        self.kernels[node] = kernel
        self.layouts.update(zip(node.outputs, kernel.output_layouts, strict=True))

    def stored_as(self, value: Value, layout: Layout, user: Origin) -> Value:
        """`value` in `layout`. It is converted once, and that is charged to its first user."""
        if self.layouts[value] == layout:
            return value
        if (value, layout) not in self._converted:
            converted = self._converted[value, layout] = Value(value.shape, value.dtype)
            self.add(Node("convert", (value,), (converted,), {"layout": layout}, user))
        return self._converted[value, layout]


def choose_kernels(graph: Graph, backend: Backend) -> tuple[Graph, Choices]:
    """Go through the nodes in order, offering each the layouts that its inputs already have.

    The graph's inputs and results are contiguous.
    """
    choices = Choices(backend, layouts=dict.fromkeys(graph.inputs, CONTIGUOUS))
    for node in graph.nodes:
        choices.add(node)
    producers = graph.producers()
    contiguous = {
        v: choices.stored_as(v, CONTIGUOUS, producers[v].origin)
        for v in graph.results
        if v in producers
    }
    ends = graph.rewritten((), contiguous)
    return ends.rewritten(choices.nodes), choices

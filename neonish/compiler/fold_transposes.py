"""Remove transposes that cancel, or that a GEMM or attention can do as it reads and writes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from neonish.compiler.fusion import Test
from neonish.compiler.simplify import drop_dead_nodes
from neonish.core.graph import Graph, Node, Origin, Value
from neonish.core.layout import Shape
from neonish.ops.attention import ATTENTION, ATTENTION_GRAD

_HEADS_AND_STEPS = (0, 2, 1, 3)
_MOVES = "slice", "concatenate", "reshape"


def fold_transposes(graph: Graph, allowed: Test) -> Graph:
    if not any(node.op == "transpose" for node in graph.nodes):
        return graph
    folder, consumers, results = _Folder(), graph.consumers(), set(graph.results)
    for original in graph.nodes:
        node = original.substitute(folder.renamed)
        if not allowed(node):
            folder.nodes.append(node)
        elif node.op == "transpose":
            y = folder.transposed(node.inputs[0], node.attrs["axes"], node.origin, node.output)
            folder.renamed.update({} if y is node.output else {node.output: y})
        elif node.op == "matmul":
            readers = [] if node.output in results else consumers[node.output]
            folder.add_gemm(node, len(readers) == 1 and _swaps_last_axes(readers[0]))
        elif node.op in (ATTENTION, ATTENTION_GRAD) and node.attrs["heads_first"]:
            folder.add_attention(node)
        elif node.op in _MOVES and all(
            x not in results and all(reader.op == node.op for reader in consumers[x])
            for x in original.inputs
        ):
            folder.add_move(node)
        else:
            folder.nodes.append(node)
    return drop_dead_nodes(graph.rewritten(folder.nodes, folder.renamed))


def _last_axes_swapped(ndim: int) -> Shape:
    return *range(ndim - 2), ndim - 1, ndim - 2


def _swaps_last_axes(node: Node) -> bool:
    return node.op == "transpose" and node.attrs["axes"] == _last_axes_swapped(node.output.ndim)


def _permuted(x: Value, axes: Sequence[int]) -> Value:
    return Value(tuple(x.shape[axis] for axis in axes), x.dtype)


def _order_after(node: Node, axes: Shape) -> Shape | None:
    """The transposition of a node's output that stands for `axes` on its inputs.

    A reshape has one only if it drops or adds a leading axis of size 1, as unbinding does.
    """
    x, y = node.inputs[0].shape, node.output.shape
    if node.op != "reshape":
        return axes
    if x == (1, *y):
        return tuple(axis - (axis > axes[0]) for axis in axes[1:])
    return (0, *(axis + 1 for axis in axes)) if y == (1, *x) else None


class _Folder:
    """Builds the new graph. A rewritten node is followed by transposes that restore its outputs,
    and those cancel against the ones that read them."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.renamed: dict[Value, Value] = {}
        self._transposes: dict[Value, Node] = {}  # by their outputs

    def transposed(self, x: Value, axes: Shape, origin: Origin, y: Value | None = None) -> Value:
        """`x` in another order: an earlier value, or else `y`."""
        if earlier := self._transposes.get(x):
            (x,), axes = earlier.inputs, tuple(earlier.attrs["axes"][axis] for axis in axes)
        if axes == tuple(range(x.ndim)):
            return x
        y = y or _permuted(x, axes)
        self._transposes[y] = Node("transpose", (x,), (y,), {"axes": axes}, origin)
        self.nodes.append(self._transposes[y])
        return y

    def add_gemm(self, node: Node, is_transposed_next: bool) -> None:
        operands = []
        for x, flag in zip(node.inputs, ("transpose_a", "transpose_b"), strict=True):
            folds = x in self._transposes and _swaps_last_axes(self._transposes[x])
            source = self._transposes[x].inputs[0] if folds else x
            operands.append((source, node.attrs[flag] != folds))
        y, swap = node.output, _last_axes_swapped(node.output.ndim)
        if is_transposed_next:  # (A B)^T = B^T A^T
            y, operands = _permuted(y, swap), [(x, not flag) for x, flag in operands[::-1]]
        (a, transpose_a), (b, transpose_b) = operands
        attrs = {**node.attrs, "transpose_a": transpose_a, "transpose_b": transpose_b}
        self.nodes.append(replace(node, inputs=(a, b), outputs=(y,), attrs=attrs))
        if is_transposed_next:
            self.transposed(y, swap, node.origin, node.output)

    def add_move(self, node: Node) -> None:
        """Move transposes past a node that only picks or joins, as from a projection of q, k and v
        together to the attention. Nothing else needs them, so this adds no work."""
        sources = [self._transposes[x] for x in node.inputs if x in self._transposes]
        orders = {source.attrs["axes"] for source in sources}
        is_uniform = len(sources) == len(node.inputs) and len(orders) == 1
        axes = _order_after(node, *orders) if is_uniform else None
        if not axes or axes[-1] != len(axes) - 1:  # or the node would copy single elements
            self.nodes.append(node)
            return
        back = sorted(range(len(axes)), key=axes.__getitem__)
        attrs = {
            key: axes[given] if key == "axis" else tuple(given[axis] for axis in back)
            for key, given in node.attrs.items()
        }
        inputs, y = tuple(source.inputs[0] for source in sources), _permuted(node.output, back)
        self.nodes.append(replace(node, inputs=inputs, outputs=(y,), attrs=attrs))
        if self.transposed(y, axes, node.origin, node.output) is y:
            self.renamed[node.output] = y

    def add_attention(self, node: Node) -> None:
        """It can take q, k and v as a projection leaves them, with the steps before the heads."""
        count, axes = 4 if node.op == ATTENTION_GRAD else 3, _HEADS_AND_STEPS
        sources = map(self._transposes.get, node.inputs[count - 3 : count])
        if not all(source and source.attrs["axes"] == axes for source in sources):
            self.nodes.append(node)
            return
        inputs = [self.transposed(x, axes, node.origin) for x in node.inputs[:count]]
        outputs = tuple(_permuted(y, axes) for y in node.outputs)
        attrs = {**node.attrs, "heads_first": False}
        self.nodes.append(
            replace(node, inputs=(*inputs, *node.inputs[count:]), outputs=outputs, attrs=attrs)
        )
        for new, old in zip(outputs, node.outputs, strict=True):
            self.transposed(new, axes, node.origin, old)

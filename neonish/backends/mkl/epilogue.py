"""Fuse a GEMM with the elementwise node that follows it, which then runs on parts still in cache.

The epilogue is generated and compiled like any fused elementwise kernel, and the GEMM calls it
through a pointer. So a bias, an activation, its gradient and a residual are all one mechanism, and
none of them makes the GEMM compile again.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from neonish.backends.codegen.expressions import is_supported
from neonish.backends.mkl.elementwise_loop import ElementwiseLoop
from neonish.compiler.fusion import Test, fused_node
from neonish.compiler.kernel import Operands
from neonish.core.graph import Graph, Node, Value
from neonish.core.layout import Shape
from neonish.core.op import OPS

if TYPE_CHECKING:
    from neonish.backends.mkl.backend import MklBackend

#: A `linear` or a `matmul` of two matrices, perhaps a reshape, and elementwise nodes.
FUSED_DENSE = "fused_dense"


def fuse_dense_layers(graph: Graph, fusible: Test) -> Graph:
    """Runs after `fuse_elementwise`. A GEMM moves down to its first reader, so no cycle arises."""
    consumers, results = graph.consumers(), set(graph.results)
    replaced: dict[Node, Node | None] = {}
    for gemm in reversed(graph.nodes):  # if one node reads several, the last is fused
        if not (_is_gemm(gemm) and fusible(gemm) and consumers[gemm.output]):
            continue
        chain, y = [gemm], gemm.output
        if [reader.op for reader in consumers[y]] == ["reshape"] and y not in results:
            chain += consumers[y]
            y = chain[-1].output
        reader, *later = consumers[y] or [gemm]
        if reader in replaced or not all(map(fusible, (*chain, reader))):
            continue
        if _can_follow(reader, gemm) and y.shape == reader.outputs[0].shape:
            is_needed = y in results or any(other is not reader for other in later)
            outputs = {*reader.outputs, *([y] if is_needed else [])}
            replaced.update(dict.fromkeys(chain))
            body = [*chain, *reader.members]
            replaced[reader] = fused_node(FUSED_DENSE, body, outputs.__contains__)
    return graph.rewritten(filter(None, (replaced.get(node, node) for node in graph.nodes)))


def _is_gemm(node: Node) -> bool:
    is_one = node.op == "linear" or (node.op == "matmul" and node.output.ndim == 2)
    return is_one and all(value.dtype == np.float32 and value.size for value in node.inputs)


def _can_follow(node: Node, gemm: Node) -> bool:
    if not (all(OPS[member.op].elementwise for member in node.members) and is_supported(node)):
        return False
    shape = node.outputs[0].shape
    return (
        node.origin.phase == gemm.origin.phase
        and shape[-1:] == gemm.output.shape[-1:]
        and any(y.dtype == np.float32 for y in node.outputs)
        and all(_matrix_strides(x, shape) for x in node.inputs)
    )


def _matrix_strides(x: Value, shape: Shape) -> Shape | None:
    """How `x`, broadcast to `shape`, is walked by rows and columns, if two strides can say it."""
    width = x.shape[-1] if x.ndim else 1
    if x.size == width:
        return 0, int(width > 1)
    return (width, int(width > 1)) if x.size == math.prod(shape[:-1]) * width else None


class Epilogue:
    """What a node does after its GEMM, which may be nothing.

    The GEMM writes into `result(operands)`. It then calls `epilogue(epilogue_args, first_row, rows,
    first_column, columns)` once for each part of that, on any thread.
    """

    def __init__(self, backend: MklBackend, node: Node) -> None:
        gemm, *rest = node.members
        y = rest.pop(0).output if rest and rest[0].op == "reshape" else gemm.output
        outputs = [value for value in node.outputs if value is not y]
        # If nobody else needs the GEMM's own result, the epilogue overwrites it.
        holder = y if y in node.outputs else next(v for v in outputs if v.dtype == np.float32)
        self._holder = node.outputs.index(holder)
        self._loop: ElementwiseLoop | None = None
        if rest:
            inputs = [x for x in node.inputs if any(x in member.inputs for member in rest)]
            operands = [*node.inputs, *node.outputs]
            self._places = [operands.index(value) for value in (holder, *inputs, *outputs)]
            strides: Any = [_matrix_strides(value, y.shape) for value in (y, *inputs, *outputs)]
            shape = math.prod(y.shape[:-1]), y.shape[-1]
            self._loop = ElementwiseLoop(
                backend, rest, [y, *inputs], outputs, shape, strides, in_tiles=True
            )

    @property
    def sources(self) -> Sequence[Any]:
        return [self._loop.source] if self._loop else []

    def result(self, o: Operands) -> Any:
        return o.outputs[self._holder]

    def bind(self, o: Operands) -> tuple[dict[str, int], object]:
        """The two fields of the GEMM's arguments, and what must live as long as they do."""
        if not self._loop:
            return {}, None
        buffers = [*o.inputs, *o.outputs]
        call = self._loop.bind([buffers[place].address for place in self._places])
        return {"epilogue": call.function, "epilogue_args": call.arguments[0]}, call

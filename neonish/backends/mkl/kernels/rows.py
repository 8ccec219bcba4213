"""Reductions along rows, with the elementwise work around them: generated C."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from neonish.backends.mkl.backend import MklBackend
from neonish.backends.mkl.elementwise_loop import zero_fill
from neonish.backends.mkl.kernels import KERNELS
from neonish.backends.mkl.row_reduction import row_kernel
from neonish.backends.table import require
from neonish.compiler.fuse_rows import FUSED_ROWS
from neonish.compiler.kernel import Call, Kernel, Operands
from neonish.compiler.rows import Rows
from neonish.core.decomposition import decomposed
from neonish.core.graph import Node, Value
from neonish.core.layout import Layouts
from neonish.core.op import OPS


@KERNELS.register(FUSED_ROWS)
def fused_rows(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    rows = next(filter(None, map(Rows.of, node.body)))
    return row_kernel(backend, rows, node.body, node.inputs, node.outputs)


def from_formula(
    backend: MklBackend, node: Node, width: int, formula: Callable[..., Any]
) -> Kernel:
    """Generate an op's kernel from a formula, which gets its large inputs as (rows, `width`)."""
    x = node.inputs[0]
    require(x.dtype == np.float32, "it is not float32")
    if not x.size:
        return _zeros(backend, node)
    rows = Rows(x.size // width, width)
    inputs = [Value((*rows,) if v.shape == x.shape else v.shape, v.dtype) for v in node.inputs]
    graph = decomposed(replace(OPS[node.op], decompose=formula), inputs, node.attrs)
    return row_kernel(backend, rows, graph.nodes, graph.inputs, graph.outputs)


def _zeros(backend: MklBackend, node: Node) -> Kernel:
    """With no rows, the only outputs that have elements are sums over the rows, which are 0."""
    fills = [zero_fill(backend, y.dtype, (y.size,), (1,)) for y in node.outputs]

    def bind(o: Operands) -> list[Call]:
        return [one.bind([y.address]) for one, y in zip(fills, o.outputs, strict=True) if y.nbytes]

    return Kernel("rows", bind, sources=[one.source for one in fills])

"""Sorting and running sums."""

from __future__ import annotations

import math

from neonish.backends.codegen.expressions import C_TYPES
from neonish.backends.mkl.backend import MklBackend
from neonish.backends.mkl.kernels import KERNELS
from neonish.backends.table import require
from neonish.compiler.kernel import Call, Kernel, Operands
from neonish.core.graph import Node
from neonish.core.layout import Layouts

_ENTRY_BYTES = 16


@KERNELS.register("argsort", "cumsum")
def along_rows(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    (x,) = node.inputs
    require(x.dtype.name in C_TYPES, f"there is no kernel for {x.dtype}")
    c_type = C_TYPES[x.dtype.name]
    source = backend.source("sorting.c", T=c_type, TOTAL="double" if c_type == "float" else c_type)
    rows, width = math.prod(x.shape[:-1]), x.shape[-1]
    parts = min(backend.threads, rows) if node.op == "argsort" else 0

    def bind(o: Operands) -> list[Call]:
        buffers = {"x": o.inputs[0], "y": o.outputs[0], "scratch": o.scratch}
        return [backend.call(source, node.op, rows=rows, width=width, parts=parts, **buffers)]

    return Kernel(node.op, bind, scratch_bytes=parts * 2 * width * _ENTRY_BYTES, sources=[source])

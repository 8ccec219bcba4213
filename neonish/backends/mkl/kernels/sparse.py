"""Row-sparse gradients and updates."""

from __future__ import annotations

import math

from neonish.backends.mkl.backend import MklBackend
from neonish.backends.mkl.kernels import KERNELS
from neonish.compiler.kernel import Call, Kernel, Operands
from neonish.core.graph import Node
from neonish.core.layout import Layouts

_ENTRY_BYTES = 16


@KERNELS.register("unique_ids")
def unique_ids(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    source, count, skip = backend.source("sparse.c"), node.inputs[0].size, node.attrs["skip"]
    sizes = {
        "count": count,
        "capacity": node.output.size,
        "limit": node.attrs["limit"],
        "skip": -1 if skip is None else skip,
    }

    def bind(o: Operands) -> list[Call]:
        buffers = {"ids": o.inputs[0], "distinct": o.outputs[0], "slots": o.outputs[1]}
        return [backend.call(source, "unique_ids", scratch=o.scratch, **buffers, **sizes)]

    return Kernel("radix_unique", bind, scratch_bytes=2 * count * _ENTRY_BYTES, sources=[source])


@KERNELS.register("put_rows")
def put_rows(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    source, table = backend.source("sparse.c"), node.output
    sizes = {
        "count": node.inputs[1].size,
        "table_rows": table.shape[0],
        "row_bytes": math.prod(table.shape[1:]) * table.dtype.itemsize,
    }

    def bind(o: Operands) -> list[Call]:
        buffers = dict(zip(("table", "ids", "rows"), o.inputs, strict=True))
        return [backend.call(source, "put_rows", result=o.outputs[0], **buffers, **sizes)]

    return Kernel("put_rows", bind, in_place=frozenset({(0, 0)}), sources=[source])

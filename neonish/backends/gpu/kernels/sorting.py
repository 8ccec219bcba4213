"""Sorting and prefix sums."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from neonish.backends.gpu.source import cuda_type
from neonish.backends.gpu.table import kernels
from neonish.compiler.kernel import Call, Kernel, Operands
from neonish.core.graph import Node
from neonish.core.layout import Layouts, ceil_div

if TYPE_CHECKING:
    from neonish.backends.gpu.backend import GpuBackend


@kernels.register("argsort")
def argsort(backend: GpuBackend, node: Node, offered: Layouts) -> Kernel:
    (x,) = node.inputs
    function = backend.function("sorting.cu", "merge_pass", T=cuda_type(x))
    count, width = x.size, x.shape[-1]
    passes = max(width - 1, 1).bit_length()

    def bind(operands: Operands) -> list[Call]:
        sides = operands.outputs[0], operands.scratch
        written = [sides[(passes - 1 - i) % 2] for i in range(passes)]  # the output comes last
        return [
            function.over(count, *operands.inputs, source, target, count, width, 1 << i)
            for i, (source, target) in enumerate(zip([None, *written], written, strict=False))
        ]

    return Kernel("cuda:merge_sort", bind, scratch_bytes=8 * count, sources=[function])


@kernels.register("cumsum")
def cumsum(backend: GpuBackend, node: Node, offered: Layouts) -> Kernel:
    (x,) = node.inputs
    types = {"T": cuda_type(x), "TOTAL": "long long" if x.dtype.kind == "i" else "double"}
    add, scan = (backend.function("sorting.cu", f"{s}_chunks", **types) for s in ("sum", "scan"))
    width = x.shape[-1]
    length = max(math.isqrt(width), 1)
    chunks = ceil_div(width, length)
    count = math.prod(x.shape[:-1]) * chunks
    geometry = count, chunks, length, width

    def bind(o: Operands) -> list[Call]:
        return [
            add.over(count, *o.inputs, o.scratch, *geometry),
            scan.over(count, *o.inputs, o.scratch, *o.outputs, *geometry),
        ]

    return Kernel("cuda:chunked_scan", bind, scratch_bytes=8 * count, sources=[add, scan])

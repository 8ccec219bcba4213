"""Reductions."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from neonish.backends.codegen.expressions import C_TYPES
from neonish.backends.codegen.loops import broadcast_strides, collapse, dense_strides
from neonish.backends.mkl.backend import MklBackend
from neonish.backends.mkl.elementwise_loop import zero_fill
from neonish.backends.mkl.kernels import KERNELS
from neonish.backends.mkl.toolchain import Source
from neonish.backends.table import require
from neonish.compiler.kernel import Call, Kernel, Operands
from neonish.core.dtypes import is_float
from neonish.core.graph import Node, Value
from neonish.core.layout import CONTIGUOUS, Layouts, ceil_div

MAX_LOOPS = 6
TILE = 1024
LEAST_PART = 16  # inputs of one output: merging smaller parts costs as much as summing them


def _source(backend: MklBackend, dtype: np.dtype, maximum: bool = False) -> Source:
    require(dtype.name in C_TYPES, f"there is no kernel for {dtype}")
    c_type = C_TYPES[dtype.name]
    total = "double" if is_float(dtype) and not maximum else c_type
    return backend.source("reduce.c", T=c_type, TOTAL=total, MAXIMUM=maximum)


@KERNELS.register("sum", "max")
def reduce(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    (x,), y = node.inputs, node.output
    source = _source(backend, x.dtype, maximum=node.op == "max")
    if not x.size:
        zeros = zero_fill(backend, y.dtype, (y.size,), (1,))
        return Kernel(
            "reduce", lambda o: [zeros.bind([o.outputs[0].address])], sources=[zeros.source]
        )

    # One value for each channel can be taken from any layout: its padding comes out last.
    per_channel = x.ndim > 1 and node.attrs["axis"] == (0, *range(2, x.ndim))
    layout = offered[0] if per_channel else CONTIGUOUS
    shape, kept_shape = layout.stored_shape(x.shape), layout.stored_shape(y.shape)
    loops = collapse(shape, [dense_strides(shape), broadcast_strides(kept_shape, len(shape))])
    width = loops.pop().length if loops[-1].strides[1] else 1
    kept = [(loop.length, loop.strides[0]) for loop in loops if loop.strides[1]]
    reduced = [(loop.length, loop.strides[0]) for loop in loops if not loop.strides[1]]
    run, run_stride = reduced.pop() if reduced else (1, 1)
    require(max(len(kept), len(reduced)) <= MAX_LOOPS, "it has too many axes that do not merge")
    groups, steps = (math.prod(length for length, _ in part) for part in (kept, reduced))
    tiles = groups * ceil_div(width, TILE)
    parts = backend.threads if tiles < 4 * backend.threads and x.size > 1 << 16 else 1
    parts = min(parts, ceil_div(steps * run, LEAST_PART))
    arguments: dict[str, Any] = {"groups": groups, "width": width, "steps": steps, "parts": parts}
    for name, part in (("kept", kept), ("reduced", reduced)):
        arguments[f"{name}_loops"] = len(part)
        arguments[f"{name}_length"] = [length for length, _ in part]
        arguments[f"{name}_stride"] = [stride for _, stride in part]
    arguments.update(run=run, run_stride=run_stride, outputs=y.size)

    def bind(o: Operands) -> list[Call]:
        buffers = {"x": o.inputs[0], "y": o.outputs[0], "partial": o.scratch}
        return [backend.call(source, "reduce", **buffers, **arguments)]

    return Kernel(
        "reduce", bind, [layout], scratch_bytes=8 * parts * groups * width, sources=[source]
    )


def around(value: Value, axis: int) -> dict[str, int]:
    """A contiguous tensor as [outer][length][inner]."""
    shape = value.shape
    return {
        "outer": math.prod(shape[:axis]),
        "length": shape[axis],
        "inner": math.prod(shape[axis + 1 :]),
    }


@KERNELS.register("argmax")
def argmax(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    source = _source(backend, node.inputs[0].dtype)
    sizes = around(node.inputs[0], *node.attrs["axis"])

    def bind(o: Operands) -> list[Call]:
        return [backend.call(source, "argmax", x=o.inputs[0], y=o.outputs[0], **sizes)]

    return Kernel("argmax", bind, sources=[source])


@KERNELS.register("all_finite")
def all_finite(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    require(all(x.dtype == np.float32 for x in node.inputs), "it is not float32")
    source = _source(backend, backend.dtype)
    sizes = [x.nbytes(layout) // 4 for x, layout in zip(node.inputs, offered, strict=True)]

    def bind(o: Operands) -> list[Call]:
        table = np.array(
            [(x.address, size) for x, size in zip(o.inputs, sizes, strict=True)], np.int64
        )
        arguments = {"arrays": table.ctypes.data, "count": len(sizes), "floats": sum(sizes)}
        return [backend.call(source, "all_finite", table, finite=o.outputs[0], **arguments)]

    return Kernel("all_finite", bind, offered, sources=[source])

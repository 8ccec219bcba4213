"""Weights as they are stored: multiplied by a few rows in place, or widened for a GEMM."""

from __future__ import annotations

import math

from neonish.backends.mkl.backend import MklBackend
from neonish.backends.mkl.gemv_fusion import FUSED_GEMV
from neonish.backends.mkl.kernels import KERNELS
from neonish.backends.mkl.widening import is_widening
from neonish.backends.table import require
from neonish.compiler.kernel import Call, Kernel, Operands
from neonish.core.graph import Node, Value
from neonish.core.layout import CONTIGUOUS, Layouts, ceil_div, round_up
from neonish.ops.quantized import DEQUANTIZE, GROUP

PARALLEL_WEIGHTS = 1 << 15


@KERNELS.register("cast", DEQUANTIZE, rank=-1)
def widen(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    require(is_widening(node), "it does not make float32 of bfloat16, or of int8 with such scales")
    require(node.op == DEQUANTIZE or offered == (CONTIGUOUS,), "it is an image in another layout")
    source = backend.source("widening.c", WEIGHT_BITS=8 * node.inputs[0].dtype.itemsize)
    shape = node.output.shape
    sizes = {"rows": math.prod(shape[:-1]), "depth": math.prod(shape[-1:])}

    def bind(o: Operands) -> list[Call]:
        inputs = dict(zip(("weights", "scales"), o.inputs, strict=False))
        return [backend.call(source, "widen", y=o.outputs[0], **inputs, **sizes)]

    return Kernel("widen", bind, sources=[source], foldable=False)


@KERNELS.register(FUSED_GEMV)
def gemv(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    linears = [member for member in node.body if member.op == "linear"]
    sources = {member.output: member.inputs for member in node.body}
    stored = [sources.get(linear.inputs[1], linear.inputs[1:2]) for linear in linears]
    (x,) = sources.get(linears[0].inputs[0], linears[0].inputs[:1])
    places, weight_bits = (*node.inputs, *node.outputs), 8 * stored[0][0].dtype.itemsize
    source = backend.source("gemv.c", WEIGHT_BITS=weight_bits)
    operands: dict[str, list[tuple[Value, ...]]] = {
        "weights": [inputs[:1] for inputs in stored],
        "scales": [inputs[1:] for inputs in stored],
        "bias": [linear.inputs[2:] for linear in linears],
        "y": [linear.outputs for linear in linears],
    }
    columns, depth = [linear.output.shape[-1] for linear in linears], x.shape[-1]
    parts = backend.threads if sum(columns) * depth >= PARALLEL_WEIGHTS else 1
    rows = x.size // depth
    # With int8, each thread has its own x in int16, and a float for each group of that.
    part_bytes = round_up(rows * ceil_div(depth, GROUP) * (2 * GROUP + 4), 64) * (weight_bits == 8)
    sizes = {"matrices": len(linears), "rows": rows, "depth": depth, "columns": columns}
    sizes |= {"parts": parts, "part_bytes": part_bytes}

    def bind(o: Operands) -> list[Call]:
        memory = dict(zip(places, (*o.inputs, *o.outputs), strict=True))
        pointers = {
            name: [memory[value[0]] if value else None for value in values]
            for name, values in operands.items()
        }
        return [backend.call(source, "gemv", x=memory[x], scratch=o.scratch, **pointers, **sizes)]

    return Kernel("gemv", bind, scratch_bytes=parts * part_bytes, sources=[source])

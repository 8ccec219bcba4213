"""Weights in bfloat16 and int8: widened for a GEMM, or multiplied by a few rows as they are."""

from __future__ import annotations

import math

from neonish.backends.mkl.backend import MklBackend
from neonish.backends.mkl.kernels import KERNELS
from neonish.backends.mkl.widening import FUSED_GEMV, is_widening
from neonish.backends.table import require
from neonish.compiler.kernel import Call, Kernel, Operands
from neonish.core.graph import Node, Value
from neonish.core.layout import PLAIN, Layouts
from neonish.ops.quantized import DEQUANTIZE

PARALLEL_WEIGHTS = 1 << 15


@KERNELS.register("cast", DEQUANTIZE, rank=-1)
def widen(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    require(is_widening(node), "it does not make float32 of bfloat16, or of int8 with such scales")
    require(node.op == DEQUANTIZE or offered == (PLAIN,), "it is an image in another layout")
    source, shape = backend.source("widening.c", INT8=node.op == DEQUANTIZE), node.output.shape
    sizes = {"rows": math.prod(shape[:-1]), "depth": math.prod(shape[-1:])}

    def bind(o: Operands) -> list[Call]:
        inputs = dict(zip(("weights", "scales"), o.inputs, strict=False))
        return [backend.call(source, "widen", y=o.outputs[0], **inputs, **sizes)]

    return Kernel("widen", bind, sources=[source], foldable=False)


@KERNELS.register(FUSED_GEMV)
def gemv(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    linears = [member for member in node.body if member.op == "linear"]
    widening_of = {member.output: member for member in node.body}
    stored = [widening_of[linear.inputs[1]].inputs for linear in linears]
    x, places = linears[0].inputs[0], (*node.inputs, *node.outputs)
    source = backend.source("widening.c", INT8=len(stored[0]) == 2)
    operands: dict[str, list[tuple[Value, ...]]] = {
        "weights": [inputs[:1] for inputs in stored],
        "scales": [inputs[1:] for inputs in stored],
        "bias": [linear.inputs[2:] for linear in linears],
        "y": [linear.outputs for linear in linears],
    }
    columns, depth = [linear.output.shape[-1] for linear in linears], x.shape[-1]
    parts = backend.threads if sum(columns) * depth >= PARALLEL_WEIGHTS else 1
    sizes = {"matrices": len(linears), "rows": x.size // depth, "depth": depth, "parts": parts}

    def bind(o: Operands) -> list[Call]:
        memory = dict(zip(places, (*o.inputs, *o.outputs), strict=True))
        pointers = {
            name: [memory[value[0]] if value else None for value in values]
            for name, values in operands.items()
        }
        return [backend.call(source, "gemv", x=memory[x], columns=columns, **pointers, **sizes)]

    return Kernel("gemv", bind, sources=[source])

"""Tiled attention, as in FlashAttention: memory grows linearly with the sequence length."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from neonish.backends.gpu.calls import THREADS
from neonish.backends.gpu.source import cuda_type
from neonish.backends.gpu.table import kernels
from neonish.backends.table import require
from neonish.compiler.kernel import Call, Kernel, Operands
from neonish.core.graph import Node
from neonish.core.layout import Layouts, ceil_div
from neonish.ops.attention import (
    ATTENTION,
    ATTENTION_GRAD,
    kernel_settings,
    operand_names,
    sizes_of,
)

if TYPE_CHECKING:
    from neonish.backends.gpu.backend import GpuBackend

_TILE, _BLOCK = 32, 128
_MOST_COLUMNS = 4  # tiles of the output that a block keeps in registers
_STATISTICS_BYTES = 12  # for each query


@kernels.register(ATTENTION, ATTENTION_GRAD)
def attention(backend: GpuBackend, node: Node, offered: Layouts) -> Kernel:
    require(node.inputs[0].dtype == np.float32, "it is not float32")
    sizes, names, settings = sizes_of(node), operand_names(node), kernel_settings(node)
    heads = sizes.batch * sizes.heads
    problem = [
        *sizes[1:],
        settings["heads_first"],
        settings["is_causal"],
        *settings["mask_strides"],
    ]
    shapes = {
        "statistics": (sizes.queries, 1),
        "y": (sizes.queries, sizes.value_size),
        "dq": (sizes.queries, sizes.key_size),
        "dk": (sizes.keys, sizes.key_size),
        "dv": (sizes.keys, sizes.value_size),
    }
    flags: dict[str, Any] = {"GRADIENT": "dy" in names, "DROPOUT": "state" in names}
    stages = []
    types = zip(names[len(node.inputs) :], map(cuda_type, node.outputs), strict=True)
    for output, c_type in (("statistics", "float"), *types):
        rows, width = shapes[output]
        columns = min(max(ceil_div(width, _TILE), 1), _MOST_COLUMNS)
        macros = {"STAGE": output.upper(), "COLUMNS": columns, "OUT": c_type, **flags}
        grid = heads * ceil_div(rows, _TILE), ceil_div(width, _TILE * columns)
        stages.append((output, backend.function("attention.cu", "attention", **macros), grid))
    scan = backend.function("attention.cu", "attention_may_skip")

    def bind(operands: Operands) -> list[Call]:
        buffers = dict(zip(names, (*operands.inputs, *operands.outputs), strict=True))
        tensors = [
            buffers.get(name) for name in ("q", "k", "v", "dy", "mask", "state", "first_row")
        ]
        may_skip = operands.scratch.address
        shared = *tensors, may_skip, may_skip + 4 * heads
        numbers = problem, settings["scale"], settings["boost"], settings["threshold"]
        calls: list[Call] = [
            function.launch(grid, _BLOCK, *shared, buffers.get(output), *numbers)
            for output, function, grid in stages
        ]
        if settings["is_causal"]:
            calls.insert(0, scan.launch(heads, THREADS, *tensors[:4], may_skip, problem))
        return calls

    return Kernel(
        "cuda:tiled_attention",
        bind,
        scratch_bytes=heads * (4 + sizes.queries * _STATISTICS_BYTES),
        sources=[function for _, function, _ in stages] + [scan] * settings["is_causal"],
    )

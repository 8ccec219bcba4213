"""Layer normalisation."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from neonish.backends.gpu.kernels.activation import row_threads
from neonish.backends.gpu.source import cuda_type
from neonish.backends.gpu.table import kernels
from neonish.backends.table import require
from neonish.compiler.kernel import Call, Kernel, Operands
from neonish.core.graph import Node
from neonish.core.layout import Layouts

if TYPE_CHECKING:
    from neonish.backends.gpu.backend import GpuBackend

_MOST_PARTS = 1024  # several blocks for each multiprocessor, yet little to add up afterwards


def _rows_and_width(node: Node) -> tuple[int, int]:
    require(node.inputs[0].dtype == np.float32, "it is not float32")
    *leading, width = node.output.shape
    return math.prod(leading) if width else 0, width


@kernels.register("layer_norm")
def layer_norm(backend: GpuBackend, node: Node, offered: Layouts) -> Kernel:
    rows, width = _rows_and_width(node)
    function = backend.function("row_norm.cu", "layer_norm", Y=cuda_type(node.output))

    def bind(operands: Operands) -> list[Call]:
        arguments = *operands.inputs, *operands.outputs, width, node.attrs["eps"]
        return [function.launch(rows, row_threads(width), *arguments)]

    return Kernel("cuda:layer_norm", bind, sources=[function])


@kernels.register("layer_norm_grad")
def layer_norm_grad(backend: GpuBackend, node: Node, offered: Layouts) -> Kernel:
    rows, width = _rows_and_width(node)
    parts = min(rows, _MOST_PARTS)
    grad, sums = (backend.function("row_norm.cu", f"layer_norm_{end}") for end in ("grad", "sums"))

    def bind(operands: Operands) -> list[Call]:
        dx, *vectors = operands.outputs
        arguments = *operands.inputs, dx, operands.scratch, rows, width, node.attrs["eps"]
        return [
            grad.launch(parts, row_threads(width), *arguments),
            sums.launch(2 * width, 32, operands.scratch, *vectors, parts, width),
        ]

    scratch_bytes = parts * 2 * width * 4
    return Kernel("cuda:layer_norm_grad", bind, scratch_bytes=scratch_bytes, sources=[grad, sums])

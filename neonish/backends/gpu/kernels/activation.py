"""Softmax and cross-entropy. The other activations are generated in `elementwise`."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from neonish.backends.gpu.source import cuda_type
from neonish.backends.gpu.table import kernels
from neonish.compiler.kernel import Call, Kernel, Operands
from neonish.core.graph import Node
from neonish.core.layout import Layout, ceil_div, round_up

if TYPE_CHECKING:
    from neonish.backends.gpu.backend import GpuBackend


def row_threads(length: int) -> int:
    """The size of a block that handles one row: whole warps, with a few elements to a thread."""
    return min(round_up(max(ceil_div(length, 4), 1), 32), 512)


@kernels.register("softmax", "log_softmax")
def softmax(backend: GpuBackend, node: Node, offered: tuple[Layout, ...]) -> Kernel:
    (x,), axis = node.inputs, node.attrs["axis"]
    length, inner = x.shape[axis], math.prod(x.shape[axis + 1 :])
    function = backend.function(
        "activation.cu", "softmax", T=cuda_type(x), LOG=node.op == "log_softmax"
    )

    def bind(operands: Operands) -> list[Call]:
        arguments = *operands.inputs, *operands.outputs, length, inner
        return [function.launch(x.size // length, row_threads(length), *arguments)]

    return Kernel(f"cuda:{node.op}", bind, sources=[function])


@kernels.register("cross_entropy", "cross_entropy_grad")
def cross_entropy(backend: GpuBackend, node: Node, offered: tuple[Layout, ...]) -> Kernel:
    logits, labels = node.inputs[:2]
    classes, ignore = logits.shape[-1], node.attrs["ignore_index"]
    function = backend.function(
        "activation.cu", node.op, T=cuda_type(logits), INDEX=cuda_type(labels)
    )

    def bind(operands: Operands) -> list[Call]:
        arguments = *operands.inputs, *operands.outputs, classes, -1 if ignore is None else ignore
        return [function.launch(labels.size, row_threads(classes), *arguments)]

    return Kernel(f"cuda:{node.op}", bind, sources=[function])

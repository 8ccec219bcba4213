"""Random words and masks."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from neonish.backends.gpu.source import cuda_type
from neonish.backends.gpu.table import kernels
from neonish.compiler.kernel import Call, Kernel, Operands
from neonish.core.graph import Node
from neonish.core.layout import Layout, ceil_div

if TYPE_CHECKING:
    from neonish.backends.gpu.backend import GpuBackend


@kernels.register("random_bits", "random_mask")
def draw(backend: GpuBackend, node: Node, offered: tuple[Layout, ...]) -> Kernel:
    y = node.output
    constants = y.size, math.prod(y.shape[1:]), node.attrs.get("threshold", 0)
    function = backend.function("random.cu", "draw", T=cuda_type(y), MASK=node.op == "random_mask")

    def bind(operands: Operands) -> list[Call]:
        threads = ceil_div(y.size, 4) + 1
        return [function.over(threads, *operands.inputs, *operands.outputs, *constants)]

    return Kernel("cuda:philox", bind, sources=[function])

"""Random masks."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from neonish.backends.gpu.table import kernels
from neonish.compiler.kernel import Call, Kernel, Operands
from neonish.core.graph import Node
from neonish.core.layout import Layout, ceil_div

if TYPE_CHECKING:
    from neonish.backends.gpu.backend import GpuBackend


@kernels.register("random_mask")
def random_mask(backend: GpuBackend, node: Node, offered: tuple[Layout, ...]) -> Kernel:
    mask = node.output
    constants = mask.size, math.prod(mask.shape[1:]), node.attrs["threshold"]
    function = backend.function("random.cu", "random_mask")

    def bind(operands: Operands) -> list[Call]:
        threads = ceil_div(mask.size, 4) + 1
        return [function.over(threads, *operands.inputs, *operands.outputs, *constants)]

    return Kernel("cuda:philox", bind, sources=[function])

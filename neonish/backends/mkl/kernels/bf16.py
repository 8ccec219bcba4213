"""Dense GEMMs in bfloat16. They are asked before the float32 kernels, which take what is left."""

from __future__ import annotations

from neonish.backends.mkl.backend import MklBackend
from neonish.backends.mkl.epilogue import FUSED_DENSE
from neonish.backends.mkl.kernels import KERNELS
from neonish.backends.mkl.kernels.linalg import any_product
from neonish.backends.table import require
from neonish.compiler.kernel import Kernel
from neonish.core.graph import Node
from neonish.core.layout import Layouts


@KERNELS.register(FUSED_DENSE, "matmul", "linear", rank=-2)
def bf16_product(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    require(backend.bf16, "the precision is not bf16")
    kernel = any_product(backend, node, offered, backend.bf16)
    require(kernel.rounds_operands, "float32 is as fast")
    return kernel

"""Dense GEMMs and attention in bfloat16. The float32 kernels take what these decline."""

from __future__ import annotations

from neonish.backends.mkl.backend import MklBackend
from neonish.backends.mkl.bf16 import LANES
from neonish.backends.mkl.epilogue import FUSED_DENSE
from neonish.backends.mkl.kernels import KERNELS
from neonish.backends.mkl.kernels.attention import attention
from neonish.backends.mkl.kernels.linalg import own_gemm
from neonish.backends.table import require
from neonish.compiler.kernel import Kernel
from neonish.core.graph import Node
from neonish.core.layout import Layouts, ceil_div
from neonish.ops.attention import ATTENTION, ATTENTION_GRAD, sizes_of

_BLOCK_QUERIES, _RUN_KEYS = 3 * LANES, 128  # of c/attention.c


@KERNELS.register(FUSED_DENSE, "matmul", "linear", rank=-2)
def bf16_gemm(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    require(backend.bf16, "the precision is not bf16")
    kernel = own_gemm(backend, node, offered, backend.bf16)
    require(kernel.rounds_operands, "float32 is as fast")
    return kernel


@KERNELS.register(ATTENTION, ATTENTION_GRAD, rank=-1)
def bf16_attention(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    """The softmax stays float32. Its weights are rounded only for the GEMM with the values."""
    bf16, sizes = backend.bf16, sizes_of(node)
    require(bf16 and node.output.size and sizes.keys, "the precision is not bf16, or it is empty")
    assert bf16
    queries, keys = min(sizes.queries, _BLOCK_QUERIES), min(sizes.keys, _RUN_KEYS)
    scoring = bf16.pays(keys, ceil_div(queries, LANES), sizes.key_size, adjacent=False)
    mixing = bf16.pays(queries, ceil_div(sizes.value_size, LANES), keys, adjacent=True)
    require(scoring and mixing, "float32 is as fast")
    return attention(backend, node, offered, bf16)

"""Matmul and linear layers."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from neonish.backends.gpu.cublaslt import Gemm
from neonish.backends.gpu.gemm import GemmKernel, cublaslt_gemm, direct_gemm
from neonish.backends.gpu.kernels.elementwise import add_bias, bias_adder
from neonish.backends.gpu.table import kernels
from neonish.backends.table import require
from neonish.compiler.kernel import Call, Kernel, Operands
from neonish.core.graph import Node
from neonish.core.layout import CONTIGUOUS, Layout

if TYPE_CHECKING:
    from neonish.backends.gpu.backend import GpuBackend


def _gemm(node: Node) -> Gemm:
    (a, b, *_), c = node.inputs, node.output
    require(a.dtype == b.dtype, "its operands differ in type")
    if node.op == "linear":
        gemm = Gemm(math.prod(c.shape[:-1]), c.shape[-1], a.shape[-1], transpose_b=True)
    else:
        flips = node.attrs["transpose_a"], node.attrs["transpose_b"]
        inner = a.shape[-2 if flips[0] else -1]
        gemm = Gemm(c.shape[-2], c.shape[-1], inner, *flips, batch=math.prod(c.shape[:-2]))
    return gemm._replace(dtype=a.dtype.name, result_dtype=c.dtype.name)


def _kernel(backend: GpuBackend, node: Node, gemm: GemmKernel) -> Kernel:
    y, adder = node.output, None
    if len(node.inputs) == 3:
        adder = bias_adder(backend, y, CONTIGUOUS, node.inputs[2], axis=y.ndim - 1)

    def bind(operands: Operands) -> list[Call]:
        a, b = operands.inputs[:2]
        call = gemm.bind(a, b, operands.outputs[0], operands.scratch)
        return [call, *add_bias(adder, operands)]

    return Kernel(
        gemm.name,
        bind,
        scratch_bytes=gemm.scratch_bytes,
        sources=[*gemm.sources, *(adder.sources if adder else ())],
        slow_because=gemm.slow_because,
    )


@kernels.register("matmul", "linear")
def with_cublaslt(backend: GpuBackend, node: Node, offered: tuple[Layout, ...]) -> Kernel:
    return _kernel(backend, node, cublaslt_gemm(backend, _gemm(node)))


@kernels.register("matmul", "linear", rank=1)
def direct(backend: GpuBackend, node: Node, offered: tuple[Layout, ...]) -> Kernel:
    return _kernel(backend, node, direct_gemm(backend, _gemm(node)))

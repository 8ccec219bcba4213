"""GEMM kernels, for matmul and for the ops that contain one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from neonish.backends.gpu.calls import DeviceCall, Function
from neonish.backends.gpu.cublaslt import DATA_TYPES, Gemm, Matmul
from neonish.backends.gpu.native import LibraryError
from neonish.backends.gpu.source import CUDA_TYPES
from neonish.backends.table import require
from neonish.compiler.kernel import Call, Unsupported
from neonish.core.buffer import Buffer

if TYPE_CHECKING:
    from neonish.backends.gpu.backend import GpuBackend


class GemmKernel(NamedTuple):
    """A kernel chosen for a `Gemm`. `bind(a, b, c, scratch)` needs scratch aligned to 256 bytes."""

    name: str
    bind: Callable[[Buffer, Buffer, Buffer, Buffer], Call]
    scratch_bytes: int = 0
    sources: Sequence[Function] = ()
    slow_because: str | None = None


def _require_floats(gemm: Gemm) -> None:
    for dtype in (gemm.dtype, gemm.result_dtype):
        require(dtype in DATA_TYPES, f"no CUDA kernel multiplies matrices of {dtype}")


def cublaslt_gemm(backend: GpuBackend, gemm: Gemm) -> GemmKernel:
    _require_floats(gemm)
    require(gemm.m and gemm.n and gemm.k and gemm.batch, "cuBLASLt takes no empty matrix")
    try:
        matmul = Matmul(backend.cublaslt, gemm, tf32=backend.precision == "tf32")
    except LibraryError as error:
        raise Unsupported(str(error)) from error

    def bind(a: Buffer, b: Buffer, c: Buffer, scratch: Buffer) -> Call:
        addresses = a.address, b.address, c.address, scratch.address
        return DeviceCall(backend.device, partial(matmul.enqueue, *addresses))

    return GemmKernel("cublaslt", bind, matmul.workspace_bytes)


def direct_gemm(backend: GpuBackend, gemm: Gemm) -> GemmKernel:
    _require_floats(gemm)
    types = {"T": CUDA_TYPES[gemm.dtype], "RESULT": CUDA_TYPES[gemm.result_dtype]}
    function = backend.function("linalg.cu", "direct_gemm", **types)
    flips = gemm.transpose_a, gemm.transpose_b, False
    strides = [
        (stride, 1, pitch) if flipped else (stride, pitch, 1)
        for (_, _, pitch, stride), flipped in zip(gemm.matrices(), flips, strict=True)
    ]
    count = gemm.batch * gemm.m * gemm.n

    def bind(a: Buffer, b: Buffer, c: Buffer, scratch: Buffer) -> Call:
        sizes = count, gemm.m, gemm.n, gemm.k
        return function.over(count, a, b, c, *sizes, *strides, gemm.accumulate)

    slow = "cuBLASLt has no usable algorithm for it, so it runs on a naive CUDA kernel"
    return GemmKernel("cuda:direct_gemm", bind, 0, [function], slow if count * gemm.k else None)


def choose_gemm(backend: GpuBackend, gemm: Gemm) -> GemmKernel:
    """cuBLASLt's kernel if it accepts the problem, and otherwise our naive one."""
    try:
        return cublaslt_gemm(backend, gemm)
    except Unsupported:
        return direct_gemm(backend, gemm)

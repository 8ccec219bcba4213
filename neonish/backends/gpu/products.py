"""Matrix products, for the kernels that are one or contain some."""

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


class Product(NamedTuple):
    """A `Gemm` that lacks only its memory: `bind(a, b, c, scratch)`, scratch aligned to 256."""

    name: str
    bind: Callable[[Buffer, Buffer, Buffer, Buffer], Call]
    scratch_bytes: int = 0
    sources: Sequence[Function] = ()
    slow_because: str | None = None


def _require_floats(gemm: Gemm) -> None:
    for dtype in (gemm.dtype, gemm.result_dtype):
        require(dtype in DATA_TYPES, f"no CUDA kernel multiplies matrices of {dtype}")


def library_product(backend: GpuBackend, gemm: Gemm) -> Product:
    _require_floats(gemm)
    require(gemm.m and gemm.n and gemm.k and gemm.batch, "cuBLASLt takes no empty matrix")
    try:
        matmul = Matmul(backend.cublaslt, gemm, tf32=backend.precision == "tf32")
    except LibraryError as error:
        raise Unsupported(str(error)) from error

    def bind(a: Buffer, b: Buffer, c: Buffer, scratch: Buffer) -> Call:
        addresses = a.address, b.address, c.address, scratch.address
        return DeviceCall(backend.device, partial(matmul.enqueue, *addresses))

    return Product("cublaslt", bind, matmul.workspace_bytes)


def direct_product(backend: GpuBackend, gemm: Gemm) -> Product:
    _require_floats(gemm)
    types = {"T": CUDA_TYPES[gemm.dtype], "RESULT": CUDA_TYPES[gemm.result_dtype]}
    function = backend.function("linalg.cu", "direct_product", **types)
    flips = gemm.transpose_a, gemm.transpose_b, False
    strides = [
        (stride, 1, pitch) if flipped else (stride, pitch, 1)
        for (_, _, pitch, stride), flipped in zip(gemm.matrices(), flips, strict=True)
    ]
    count = gemm.batch * gemm.m * gemm.n

    def bind(a: Buffer, b: Buffer, c: Buffer, scratch: Buffer) -> Call:
        sizes = count, gemm.m, gemm.n, gemm.k
        return function.over(count, a, b, c, *sizes, *strides, gemm.accumulate)

    slow = "cuBLASLt has no usable algorithm for it, so it runs on a plain CUDA kernel"
    return Product("cuda:direct_product", bind, 0, [function], slow if count * gemm.k else None)


def product(backend: GpuBackend, gemm: Gemm) -> Product:
    """cuBLASLt's, or else our own."""
    try:
        return library_product(backend, gemm)
    except Unsupported:
        return direct_product(backend, gemm)

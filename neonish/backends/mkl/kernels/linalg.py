"""Matrix products: our own for thin ones, and else oneMKL's or oneDNN's."""

from __future__ import annotations

import ctypes
import math
from typing import NamedTuple

import numpy as np

from neonish.backends.mkl import dnnl, machine
from neonish.backends.mkl.backend import MklBackend
from neonish.backends.mkl.calls import NativeCall, address_of
from neonish.backends.mkl.dnnl import Arg
from neonish.backends.mkl.dnnl_kernel import dnnl_kernel
from neonish.backends.mkl.kernels import KERNELS
from neonish.backends.mkl.products import panel_vectors, product_source
from neonish.backends.mkl.sweep import Sweep, copy_sweep, zero_sweep
from neonish.backends.table import require
from neonish.compiler.kernel import Call, Kernel, Operands, Packing
from neonish.core.graph import Node
from neonish.core.layout import PLAIN, Layouts, ceil_div

THIN_BATCH = 128  # with more rows than this, packing the weights pays for itself
PACKING_CYCLES = 16  # for each vector that is packed or transposed


class Product(NamedTuple):
    """A stack of products of (M, K) and (K, N), each stored in row order or transposed."""

    stack: int
    M: int
    N: int
    K: int
    transpose_a: bool
    transpose_b: bool

    @classmethod
    def of(cls, node: Node) -> Product:
        a, y = node.inputs[0], node.output
        require(y.dtype == np.float32, "it is not float32")
        require(a.size and y.size, "it is empty")
        if node.op == "linear":
            return cls(1, y.size // y.shape[-1], y.shape[-1], a.shape[-1], False, True)
        rows, columns = y.shape[-2:]
        count = math.prod(y.shape[:-2])
        return cls(count, rows, columns, a.size // (count * rows), **node.attrs)


@KERNELS.register("matmul", "linear", rank=-2)
def empty_product(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    y = node.output
    require(not (node.inputs[0].size and y.size), "it is not empty")
    if len(node.inputs) == 3:
        bias = _bias_sweep(backend, node)
        return Kernel("empty", lambda o: [bias.bind([o.inputs[2].address, o.outputs[0].address])])
    zeros = zero_sweep(backend, y.dtype, (y.size,), (1,))
    return Kernel("empty", lambda o: [zeros.bind([o.outputs[0].address])])


def _bias_sweep(backend: MklBackend, node: Node) -> Sweep:
    """Fill each row of the output with the bias."""
    y = node.output
    return copy_sweep(
        backend, y.dtype, (math.prod(y.shape[:-1]), y.shape[-1]), (0, 1), (y.shape[-1], 1)
    )


@KERNELS.register("matmul", "linear", rank=-1)
def thin_product(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    p = Product.of(node)
    require(p.stack == 1, "it is a stack of products")

    # Each operand as (count, its stride, the depth's stride, position among the inputs).
    a = (p.M, *((1, p.M) if p.transpose_a else (p.K, 1)), 0)
    b = (p.N, *((p.K, 1) if p.transpose_b else (1, p.N)), 1)

    def cycles(columns: int, rows: int, transposed: bool) -> float:
        vectors = ceil_div(columns, backend.lanes)
        return vectors * (p.K * (rows / 2 + PACKING_CYCLES) + rows * PACKING_CYCLES * transposed)

    transposed = cycles(p.M, p.N, True) < cycles(p.N, p.M, False)
    has_blas = not {"oneMKL", "oneDNN"} <= backend.missing.keys()
    is_dense_layer = transposed and p.transpose_b and p.M <= THIN_BATCH
    require(
        is_dense_layer or not has_blas, "BLAS is faster, unless a small batch meets rows of weights"
    )
    rows, columns = (b, a) if transposed else (a, b)
    vectors = ceil_div(columns[0], backend.lanes)
    source, products = backend.source("matmul.c"), product_source(backend, rows[2] != 1)
    sizes = {
        **dict(zip(("row_count", "row_stride", "row_depth_stride"), rows, strict=False)),
        **dict(
            zip(("column_count", "column_stride", "column_depth_stride"), columns, strict=False)
        ),
        **{
            "depth": p.K,
            "panels": ceil_div(vectors, panel_vectors(backend)),
            "transposed": transposed,
        },
    }

    def pack(o: Operands) -> list[Call]:
        return [
            backend.call(source, "pack", columns=o.inputs[columns[3]], packed=o.packed, **sizes)
        ]

    def bind(o: Operands) -> list[Call]:
        buffers = {"rows": o.inputs[rows[3]], "packed": o.packed, "y": o.outputs[0]}
        buffers.update(zip(["bias"], o.inputs[2:], strict=False))
        return [
            backend.call(
                source, "matmul", multiply=backend.symbol(products, "multiply"), **buffers, **sizes
            )
        ]

    packing = Packing((columns[3],), 4 * backend.lanes * vectors * p.K, pack)
    return Kernel("thin_product", bind, packing=packing, sources=[source, products])


@KERNELS.register("matmul", "linear")
def mkl_gemm(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    """BLAS is column-major, so it is asked for y^T = b^T a^T."""
    p, library = Product.of(node), backend.need_mkl().library
    require(p.stack == 1, "it is a stack of products")
    require(
        "Intel" in machine.cpu_field("vendor_id") or "oneDNN" in backend.missing,
        "oneDNN is faster on this CPU",
    )
    bias = _bias_sweep(backend, node) if len(node.inputs) == 3 else None
    leading = p.K if p.transpose_b else p.N, p.M if p.transpose_a else p.K, p.N
    n, m, k, ldb, lda, ldc = sizes = [ctypes.c_int64(size) for size in (p.N, p.M, p.K, *leading)]
    trans_b, trans_a = flags = [
        ctypes.c_char(b"T" if t else b"N") for t in (p.transpose_b, p.transpose_a)
    ]
    alpha, beta = scales = ctypes.c_float(1), ctypes.c_float(bias is not None)
    at = ctypes.addressof

    def bind(o: Operands) -> list[Call]:
        a, b, y = o.inputs[0].address, o.inputs[1].address, o.outputs[0].address
        head = at(trans_b), at(trans_a), at(n), at(m), at(k), at(alpha)
        arguments = [*head, b, at(ldb), a, at(lda), at(beta), y, at(ldc)]
        product = NativeCall(address_of(library.sgemm_64), arguments, (sizes, flags, scales))
        return [bias.bind([o.inputs[2].address, y]), product] if bias else [product]

    return Kernel("mkl:sgemm", bind, sources=[bias.source] if bias else [])


@KERNELS.register("matmul", "linear", rank=1)
def dnnl_matmul(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    p, library = Product.of(node), backend.need_dnnl()

    def matrices(rows: int, columns: int, transposed: bool = False) -> dnnl.Handle:
        strides = (1, rows) if transposed else (columns, 1)
        return library.strided((p.stack, rows, columns), (rows * columns, *strides))

    primitive = library.primitive(
        "matmul",
        matrices(p.M, p.K, p.transpose_a),
        matrices(p.K, p.N, p.transpose_b),
        library.describe((1, 1, p.N), PLAIN) if len(node.inputs) == 3 else None,
        matrices(p.M, p.N),
    )
    return dnnl_kernel(primitive, (Arg.SRC, Arg.WEIGHTS, Arg.BIAS), (Arg.DST,))

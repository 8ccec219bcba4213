"""GEMMs: our own, and oneMKL's or oneDNN's where those are as fast."""

from __future__ import annotations

import ctypes
import math
from typing import Any, NamedTuple

import numpy as np

from neonish.backends.mkl import dnnl, machine
from neonish.backends.mkl.backend import MklBackend
from neonish.backends.mkl.bf16 import Bf16
from neonish.backends.mkl.calls import NativeCall, address_of
from neonish.backends.mkl.dnnl import Arg
from neonish.backends.mkl.dnnl_kernel import dnnl_kernel
from neonish.backends.mkl.elementwise_loop import ElementwiseLoop, strided_copy, zero_fill
from neonish.backends.mkl.epilogue import FUSED_DENSE, Epilogue
from neonish.backends.mkl.kernels import KERNELS
from neonish.backends.mkl.long_sums import LONGEST_LIBRARY_CHAIN
from neonish.backends.mkl.matmul_schedule import (
    FEW_ROWS,
    Matrix,
    Schedule,
    chunk_rows,
    dot_schedule,
    schedule,
    sparse_schedule,
)
from neonish.backends.mkl.microkernel import DEPTH_STEP
from neonish.backends.mkl.toolchain import Source
from neonish.backends.table import require
from neonish.compiler.kernel import Call, Kernel, Operands
from neonish.core.graph import Node
from neonish.core.layout import CONTIGUOUS, Layouts

THIN = 128


class Gemm(NamedTuple):
    """A stack (batch) of GEMMs of (M, K) and (K, N), each stored in row order or transposed."""

    stack: int
    M: int
    N: int
    K: int
    transpose_a: bool
    transpose_b: bool

    @classmethod
    def of(cls, node: Node) -> Gemm:
        a, y = node.inputs[0], node.output
        require(y.dtype == np.float32, "it is not float32")
        require(a.size and y.size, "it is empty")
        if node.op == "linear":
            return cls(1, y.size // y.shape[-1], y.shape[-1], a.shape[-1], False, True)
        rows, columns = y.shape[-2:]
        count = math.prod(y.shape[:-2])
        return cls(count, rows, columns, a.size // (count * rows), **node.attrs)

    def operands(self, b_is_weights: bool = False) -> tuple[Matrix, Matrix]:
        M, N, K = self.M, self.N, self.K
        a = Matrix(M, 1, M) if self.transpose_a else Matrix(M, K, 1)
        return a, Matrix(N, K, 1, b_is_weights) if self.transpose_b else Matrix(N, 1, N)

    @property
    def is_too_deep_for_blas(self) -> bool:
        """A GEMM adds up blocks of the depth one after the other, and a GEMV single terms."""
        return LONGEST_LIBRARY_CHAIN * (1 if 1 in (self.M, self.N) else DEPTH_STEP) < self.K


@KERNELS.register("matmul", "linear", rank=-2)
def empty_gemm(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    y = node.output
    require(not (node.inputs[0].size and y.size), "it is not empty")
    if len(node.inputs) == 3:
        bias = _bias_fill(backend, node)
        return Kernel("empty", lambda o: [bias.bind([o.inputs[2].address, o.outputs[0].address])])
    zeros = zero_fill(backend, y.dtype, (y.size,), (1,))
    return Kernel("empty", lambda o: [zeros.bind([o.outputs[0].address])])


def _bias_fill(backend: MklBackend, node: Node) -> ElementwiseLoop:
    """Fill each row of the output with the bias."""
    y = node.output
    return strided_copy(
        backend, y.dtype, (math.prod(y.shape[:-1]), y.shape[-1]), (0, 1), (y.shape[-1], 1)
    )


@KERNELS.register(FUSED_DENSE, "matmul", "linear", rank=-1)
def dense_gemm(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    """Use our GEMM, unless a library is as fast and loses no digits.

    With no bias and no epilogue, a library is as fast for a GEMV whose matrix we would pack, and
    on Intel's CPUs for stacks and large GEMMs.
    """
    p = Gemm.of(node.members[0])
    is_gemv = 1 in (p.M, p.N) and not dot_schedule(*p.operands(), p.K, backend.lanes, 1)
    is_thin = p.N <= THIN < max(p.M, p.K) or (p.transpose_b and p.M <= THIN)
    if not (node.body or len(node.inputs) == 3 or p.is_too_deep_for_blas):
        require(not is_gemv, "BLAS has a GEMV")
        require(not _is_intel() or (p.stack == 1 and is_thin), "BLAS is as fast")
    return own_gemm(backend, node, offered)


def _is_intel() -> bool:
    return "Intel" in machine.cpu_field("vendor_id")


class _Variant(NamedTuple):
    """An entry point that computes the GEMM. `places` are its operands' among the node's inputs."""

    entry: str
    source: Source
    places: dict[str, int]
    sizes: dict[str, Any]
    partial_bytes: int = 0
    thread_bytes: int = 0


@KERNELS.register("matmul", "linear", rank=2)
def own_gemm(backend: MklBackend, node: Node, offered: Layouts, bf16: Bf16 | None = None) -> Kernel:
    """Our GEMM. Given `bf16`, it uses those instructions if that pays."""
    gemm, epilogue, lanes = node.members[0], Epilogue(backend, node), backend.lanes
    p = Gemm.of(gemm)
    stack_tasks = backend.threads if p.stack >= backend.threads else 1
    a, b = p.operands(b_is_weights=gemm.op == "linear")
    problem = a, b, p.K, lanes, backend.threads // stack_tasks
    places = dict(zip(("a", "b", "bias"), map(node.inputs.index, gemm.inputs), strict=False))
    stack = {"depth": p.K, "stack": p.stack, "stack_tasks": stack_tasks}

    def blocked(plan: Schedule, **macros: object) -> _Variant:
        left, right = (b, a) if plan.transposed else (a, b)
        swapped = {"a": places["b"], "b": places["a"]} if plan.transposed else {}
        chunk = chunk_rows(lanes, "SPARSE" in macros)
        source = backend.source("matmul.c", ADJACENT=left.is_copied, CHUNK_ROWS=chunk, **macros)
        sizes = _strides(left, right) | plan._asdict()
        partial_bytes = 4 * stack_tasks * (plan.depth_tasks - 1) * p.M * p.N
        own_bytes = 4 * lanes * sizes.pop("task_vectors")
        return _Variant("blocked_gemm", source, places | swapped, sizes, partial_bytes, own_bytes)

    rounds, sparse, microkernels = False, None, []
    if (a.size <= FEW_ROWS or not bf16) and (dots := dot_schedule(*problem)):
        source = backend.source("matmul_dots.c")
        dense = _Variant("dot_products", source, places, _strides(a, b) | dots)
    else:
        plan = schedule(*problem)
        block = plan.block_rows, plan.block_vectors, plan.k_block
        rounds = bool(bf16 and bf16.pays(*block, (b if plan.transposed else a).is_copied))
        dense = blocked(plan, **bf16.macros if bf16 and rounds else {})
        if not (rounds or "bias" in places) and (skipping := sparse_schedule(*problem)):
            sparse = blocked(skipping, SPARSE=1)
            microkernels = [backend.source("sparse_microkernel.c", ADJACENT=a.is_copied)]

    def bind(o: Operands) -> list[Call]:
        shared, keep = epilogue.bind(o)

        def call(one: _Variant, keep: object, **more: int) -> NativeCall:
            memory = {role: o.inputs[place] for role, place in one.places.items()}
            memory.update(y=epilogue.result(o), scratch=o.thread_scratch, partial=o.scratch)
            more["thread_bytes"] = backend.thread_bytes(o.thread_scratch)
            fields = memory | shared | stack | one.sizes | more
            return backend.call(one.source, one.entry, keep, **fields)

        first = call(dense, keep)
        if not sparse:
            return [first]
        multiply = backend.symbol(microkernels[0], "multiply")
        otherwise = {"dense": first.function, "dense_args": first.arguments[0]}
        return [call(sparse, first, sparse_multiply=multiply, **otherwise)]

    variants = [dense, sparse] if sparse else [dense]
    return Kernel(
        dense.entry + ":bf16" * rounds,
        bind,
        scratch_bytes=max(one.partial_bytes for one in variants),
        thread_scratch_bytes=backend.for_each_thread(max(one.thread_bytes for one in variants)),
        sources=[*(one.source for one in variants), *microkernels, *epilogue.sources],
        rounds_operands=rounds,
    )


def _strides(a: Matrix, b: Matrix) -> dict[str, Any]:
    rows = {"rows": a.size, "row_stride": a.stride, "a_depth_stride": a.depth_stride}
    return rows | {"columns": b.size, "column_stride": b.stride, "b_depth_stride": b.depth_stride}


@KERNELS.register("matmul", "linear")
def mkl_gemm(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    """BLAS is column-major, so it is asked for y^T = b^T a^T."""
    p, library = Gemm.of(node), backend.need_mkl().library
    require(p.stack == 1, "it is a batched GEMM")
    require(_is_intel() or "oneDNN" in backend.missing, "oneDNN is faster on this CPU")
    bias = _bias_fill(backend, node) if len(node.inputs) == 3 else None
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
        gemm = NativeCall(address_of(library.sgemm_64), arguments, (sizes, flags, scales))
        return [bias.bind([o.inputs[2].address, y]), gemm] if bias else [gemm]

    return Kernel("mkl:sgemm", bind, sources=[bias.source] if bias else [])


@KERNELS.register("matmul", "linear", rank=1)
def dnnl_matmul(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    p, library = Gemm.of(node), backend.need_dnnl()

    def matrices(rows: int, columns: int, transposed: bool = False) -> dnnl.Handle:
        strides = (1, rows) if transposed else (columns, 1)
        return library.strided((p.stack, rows, columns), (rows * columns, *strides))

    primitive = library.primitive(
        "matmul",
        matrices(p.M, p.K, p.transpose_a),
        matrices(p.K, p.N, p.transpose_b),
        library.describe((1, 1, p.N), CONTIGUOUS) if len(node.inputs) == 3 else None,
        matrices(p.M, p.N),
    )
    return dnnl_kernel(primitive, (Arg.SRC, Arg.WEIGHTS, Arg.BIAS), (Arg.DST,))

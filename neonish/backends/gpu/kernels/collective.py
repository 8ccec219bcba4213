"""The collectives on NCCL. Those that go by MPI are left to the portable kernels."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

from neonish.backends.gpu.nccl import Nccl
from neonish.backends.gpu.table import kernels
from neonish.backends.portable.kernels.collective import lone_part, packing, slots
from neonish.backends.table import require
from neonish.compiler.kernel import Call, Kernel, Operands
from neonish.core.buffer import Buffer
from neonish.core.graph import Node
from neonish.core.layout import Layouts

if TYPE_CHECKING:
    from neonish.backends.gpu.backend import GpuBackend

_FUNCTIONS = {"all_gather": "ncclAllGather", "reduce_scatter": "ncclReduceScatter"}


def _nccl(backend: GpuBackend, node: Node) -> Nccl:
    require(node.attrs["via"] == "nccl", "it goes by MPI")
    return backend.library(Nccl)


def _copies(backend: GpuBackend, pairs: Iterable[tuple[Buffer, Buffer]]) -> list[Call]:
    sized = ((to, source, min(to.nbytes, source.nbytes)) for to, source in pairs)
    return [backend.copying(to, source, nbytes) for to, source, nbytes in sized if nbytes]


@kernels.register("all_reduce_start")
def all_reduce_start(backend: GpuBackend, node: Node, offered: Layouts) -> Kernel:
    nccl, total = _nccl(backend, node), node.output

    def bind(operands: Operands) -> list[Call]:
        (bucket,) = operands.outputs
        start = partial(nccl.start, "ncclAllReduce", bucket, bucket, total.size, total.dtype)
        return [*_copies(backend, packing(node, operands)), start]

    return Kernel("nccl:all_reduce", bind, in_place=lone_part(node))


@kernels.register("all_reduce_finish")
def all_reduce_finish(backend: GpuBackend, node: Node, offered: Layouts) -> Kernel:
    nccl = _nccl(backend, node)

    def bind(operands: Operands) -> list[Call]:
        parts = slots(operands.inputs[0], node.outputs)
        return [nccl.join, *_copies(backend, zip(operands.outputs, parts, strict=True))]

    return Kernel("nccl:wait", bind)


@kernels.register(*_FUNCTIONS)
def gather_or_scatter(backend: GpuBackend, node: Node, offered: Layouts) -> Kernel:
    nccl, count = _nccl(backend, node), min(node.inputs[0].size, node.output.size)

    def bind(operands: Operands) -> list[Call]:
        buffers = operands.inputs[0], operands.outputs[0]
        return [
            partial(nccl.start, _FUNCTIONS[node.op], *buffers, count, node.output.dtype),
            nccl.join,
        ]

    return Kernel(f"nccl:{node.op}", bind)

"""The collectives on NCCL. Those that go by MPI are left to the portable kernels."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from neonish.backends.gpu.nccl import Nccl
from neonish.backends.gpu.table import kernels
from neonish.backends.portable.kernels.collective import slots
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


def _copies(
    backend: GpuBackend, targets: Sequence[Buffer], sources: Sequence[Buffer]
) -> list[Call]:
    pairs = zip(targets, sources, strict=True)
    return [backend.copying(to, source, min(to.nbytes, source.nbytes)) for to, source in pairs]


@kernels.register("all_reduce_start")
def all_reduce_start(backend: GpuBackend, node: Node, offered: Layouts) -> Kernel:
    nccl, total = _nccl(backend, node), node.output

    def bind(operands: Operands) -> list[Call]:
        (bucket,) = operands.outputs
        sent = operands.inputs[0] if len(node.inputs) == 1 else bucket
        start = partial(nccl.start, "ncclAllReduce", sent, bucket, total.size, total.dtype)
        if sent is not bucket:
            return [start]
        return [*_copies(backend, list(slots(bucket, node.inputs)), operands.inputs), start]

    return Kernel("nccl:all_reduce", bind)


@kernels.register("all_reduce_finish")
def all_reduce_finish(backend: GpuBackend, node: Node, offered: Layouts) -> Kernel:
    nccl = _nccl(backend, node)

    def bind(operands: Operands) -> list[Call]:
        parts = list(slots(operands.inputs[0], node.outputs))
        unpacking = _copies(backend, operands.outputs, parts) if len(node.inputs) == 1 else []
        return [nccl.join, *unpacking]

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

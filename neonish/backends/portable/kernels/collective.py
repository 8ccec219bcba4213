"""The collectives on MPI, which works on host memory directly, and on a copy of a GPU's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from functools import partial

import numpy as np

from neonish.backends.base import Backend
from neonish.backends.host import HostBackend, view
from neonish.backends.portable import KERNELS
from neonish.backends.table import require
from neonish.compiler.kernel import Call, Kernel, Operands
from neonish.core.buffer import Buffer
from neonish.core.graph import Node, Value
from neonish.core.layout import Layout
from neonish.workers import cores_of_this_rank, team

#: By the address of a bucket: its all-reduce, if that is under way, and the array that it sums.
_started: dict[int, tuple[Future[None] | None, np.ndarray]] = {}


def slots(bucket: Buffer, parts: Sequence[Value]) -> Iterator[Buffer]:
    """Where in a bucket each of its parts lies."""
    offset = 0
    for part in parts:
        yield bucket.part(offset, part.nbytes())
        offset += part.nbytes()


def lone_part(node: Node) -> frozenset[tuple[int, int]]:
    """`Kernel.in_place` of an all-reduce: a single part can be its own bucket."""
    return frozenset({(0, 0)} if len(node.inputs) == 1 else ())


def packing(node: Node, operands: Operands) -> list[tuple[Buffer, Buffer]]:
    """(slot, part) for each part that is not in its bucket yet."""
    pairs = zip(slots(operands.outputs[0], node.inputs), operands.inputs, strict=True)
    return [(slot, part) for slot, part in pairs if slot.address != part.address]


def _require_mpi(node: Node) -> None:
    require(node.attrs["via"] == "mpi", "NCCL needs the gpu backend")


def _describe(node: Node) -> str:
    return f"{node.op.removesuffix('_start')} of {node.output}"


def _gains_from_overlap(backend: Backend) -> bool:
    """Whether to all-reduce in the background. Within one host, that needs a spare core.

    There the exchange is CPU work, not a wait for a network. If the kernels keep all cores busy, a
    further thread only spins while its peer is descheduled.
    """
    is_local = team().local_size == team().size and isinstance(backend, HostBackend)
    return not is_local or backend.threads < cores_of_this_rank()


def _on_host(backend: Backend, buffer: Buffer, value: Value) -> np.ndarray:
    return view(buffer, value) if isinstance(backend, HostBackend) else backend.read(buffer, value)


@KERNELS.register("all_reduce_start")
def all_reduce_start(backend: Backend, node: Node, offered: tuple[Layout, ...]) -> Kernel:
    _require_mpi(node)
    workers, purpose = team(), _describe(node)
    is_overlapped = node.attrs["background"] and _gains_from_overlap(backend)
    run = workers.in_background if is_overlapped else workers.collective

    def bind(operands: Operands) -> list[Call]:
        (bucket,) = operands.outputs
        copies = packing(node, operands)

        def call() -> None:
            for slot, part in copies:
                backend.copy(slot, part, slot.nbytes)
            array = _on_host(backend, bucket, node.output)
            _started[bucket.address] = run(purpose, partial(workers.add_up, array)), array

        return [call]

    return Kernel("mpi_all_reduce", bind, in_place=lone_part(node))


@KERNELS.register("all_reduce_finish")
def all_reduce_finish(backend: Backend, node: Node, offered: tuple[Layout, ...]) -> Kernel:
    _require_mpi(node)

    def bind(operands: Operands) -> list[Call]:
        bucket = operands.inputs[0]
        copies = list(zip(operands.outputs, slots(bucket, node.outputs), strict=True))

        def call() -> None:
            under_way, array = _started.pop(bucket.address)
            if under_way:
                under_way.result()
            if not isinstance(backend, HostBackend):
                backend.write(bucket, node.inputs[0], array)
            for part, slot in copies:
                backend.copy(part, slot, slot.nbytes)

        return [call]

    return Kernel("mpi_wait", bind)


@KERNELS.register("all_gather", "reduce_scatter")
def gather_or_scatter(backend: Backend, node: Node, offered: tuple[Layout, ...]) -> Kernel:
    _require_mpi(node)
    workers, purpose = team(), _describe(node)
    comm = workers.comm
    exchange = comm.Allgather if node.op == "all_gather" else comm.Reduce_scatter_block

    def bind(operands: Operands) -> list[Call]:
        (source,), (target,) = operands.inputs, operands.outputs
        staged = not isinstance(backend, HostBackend)
        result = node.output
        received = np.empty(result.shape, result.dtype) if staged else view(target, result)

        def call() -> None:
            sent = _on_host(backend, source, node.inputs[0])
            workers.collective(purpose, partial(exchange, sent.reshape(-1), received.reshape(-1)))
            if staged:
                backend.write(target, result, received)

        return [call]

    return Kernel(f"mpi_{node.op}", bind)

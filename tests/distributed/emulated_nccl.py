"""The emulated `gpu` backend with NCCL's C functions, which here move their data by MPI.

A collective waits on its stream until something needs it, so a missing fence reads stale data.
"""

import ctypes

import numpy as np

from neonish.backends.gpu.nccl import ENUMS, Nccl
from neonish.workers import world
from tests.gpu.emulation import emulated_backend
from tests.gpu.emulator.device import HostDevice, Stream
from tests.gpu.emulator.libraries import HostLibrary, put, strided_view

NAME = bytes([7, 0] * 64)
TYPES = {number: name[4:].lower() for name, number in ENUMS.items() if name != "ncclSum"}


class HostNccl(HostLibrary):
    signatures = Nccl.signatures
    BAD_PARAMETER = 4
    asynchronous_error = 0

    def ncclGetErrorString(self, status):
        return self.text(b"invalid argument")

    def ncclGetLastError(self, communicator):
        return self.text(self.last_error)

    def ncclGetUniqueId(self, address):
        ctypes.memmove(address, NAME, len(NAME))

    def ncclCommInitRank(self, result, size, name, rank):
        assert self.device.depth and (rank, size, bytes(name)) == (world().rank, world().size, NAME)
        self.size, self.rank = size, rank
        self.comm = world().mpi.COMM_WORLD.Dup() if size > 1 else None
        put(result, ctypes.c_void_p, 0xC0)

    def ncclCommGetAsyncError(self, communicator, result):
        put(result, ctypes.c_int, self.asynchronous_error)

    def ncclAllReduce(self, sent, received, count, kind, op, *where):
        self.enqueue("sum", sent, count, received, kind, lambda parts: parts.sum(0), *where)

    def ncclAllGather(self, sent, received, count, kind, *where):
        self.enqueue("gather", sent, count, received, kind, np.ravel, *where)

    def ncclReduceScatter(self, sent, received, count, kind, op, *where):
        def own(parts):
            return parts.sum(0).reshape(self.size, count)[self.rank]

        self.enqueue("scatter", sent, self.size * count, received, kind, own, *where)

    def enqueue(self, name, sent, count, received, kind, combine, communicator, stream):
        assert self.device.depth and self.device.capturing is None and communicator == 0xC0
        assert stream == self.device.side_stream.handle
        self.calls.append(name)

        def run():
            own = strided_view(sent, TYPES[kind], [count], [1]).copy()
            result = combine(np.stack(self.comm.allgather(own) if self.comm else [own]))
            strided_view(received, TYPES[kind], result.shape, [1])[...] = result

        self.device.side_stream.queue.append(run)


class DeviceWithNccl(HostDevice):
    def __init__(self, card):
        super().__init__()
        self.identity, self.side_stream = card, Stream(handle=0x5300)
        self.libraries["nccl"] = HostNccl(self)

    def new_stream(self):
        return self.side_stream


def backend_on(card, **options):
    return emulated_backend(DeviceWithNccl(card), **options)

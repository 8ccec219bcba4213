"""NCCL's collectives, on a stream of their own so that they overlap the backward pass."""

from __future__ import annotations

import atexit
import ctypes
import threading
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

import numpy as np

from neonish.backends.gpu.device import Device
from neonish.backends.gpu.native import Library
from neonish.core.buffer import Buffer
from neonish.workers import world

POLL_SECONDS = 1.0
ENUMS = {
    "ncclSum": 0,
    "ncclInt8": 0,
    "ncclUint8": 1,
    "ncclInt32": 2,
    "ncclUint32": 3,
    "ncclInt64": 4,
    "ncclUint64": 5,
    "ncclFloat16": 6,
    "ncclFloat32": 7,
    "ncclFloat64": 8,
}


class UniqueId(ctypes.Structure):
    """ncclUniqueId. It may contain zero bytes, so it is not declared as a string."""

    _fields_ = (("internal", ctypes.c_ubyte * 128),)


_REDUCTION = c_int, c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p


class Nccl(Library):
    """One rank's NCCL communicator. All ranks must create theirs at the same time.

    The calls are made from the host, between the plan's CUDA graphs, and return at once.
    """

    name = "nccl"
    signatures = {  # noqa: RUF012
        "ncclGetErrorString": (c_char_p, c_int),
        "ncclGetLastError": (c_char_p, c_void_p),
        "ncclGetUniqueId": (c_int, c_void_p),
        "ncclCommInitRank": (c_int, c_void_p, c_int, UniqueId, c_int),
        "ncclCommGetAsyncError": (c_int, c_void_p, c_void_p),
        "ncclAllReduce": _REDUCTION,
        "ncclReduceScatter": _REDUCTION,
        "ncclAllGather": (c_int, c_void_p, c_void_p, c_size_t, c_int, c_void_p, c_void_p),
    }

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self.workers, self.stream = world(), device.new_stream()
        # It lasts as long as the process: destroying it would wait for ranks that may have died.
        self.communicator = c_void_p()
        rank, size, name = self.workers.rank, self.workers.size, UniqueId()
        if rank == 0:
            self.call("ncclGetUniqueId", byref(name))
        name = UniqueId.from_buffer_copy(self.workers.broadcast(bytes(name), 0, "starting NCCL"))
        with device:
            self.call("ncclCommInitRank", byref(self.communicator), size, name, rank)
        if size > 1:
            exiting = threading.Event()
            atexit.register(exiting.set)
            threading.Thread(None, self.watch, "neonish-nccl", [exiting], daemon=True).start()

    def watch(self, stop: threading.Event) -> None:
        """Abort the job if the network fails, since the collective would otherwise hang."""
        status = c_int()
        while not status.value:
            if stop.wait(POLL_SECONDS):
                return
            self.call("ncclCommGetAsyncError", self.communicator, byref(status))
        self.workers.abort(f"NCCL failed during an exchange: {self.explain(status.value)}")

    def explain(self, status: int) -> str:
        kind = self.functions["ncclGetErrorString"](status).decode()
        detail = (self.functions["ncclGetLastError"](self.communicator) or b"").decode()
        return f"{kind}{detail and ': '}{detail} (NCCL_DEBUG=WARN says more)"

    def start(self, function: str, sent: Buffer, received: Buffer, count: int, dtype: Any) -> None:
        """Begin a collective, after the work that is now on the card's main stream.

        `count` is the number of elements in the smaller of the two buffers.
        """
        if (kind := ENUMS.get(f"nccl{np.dtype(dtype).name.capitalize()}")) is None:
            raise TypeError(
                f"NCCL cannot exchange tensors of {dtype}; cast them to int32 or float32"
            )
        summing = () if function == "ncclAllGather" else (ENUMS["ncclSum"],)
        arguments = sent.address, received.address, count, kind, *summing
        # A host barrier comes first, because the card would wait forever for a rank that has died.
        self.workers.meet(f"{function} of {count} {dtype}")
        self.device.wait(self.stream, self.device.record(self.device.stream))
        with self.device:
            self.call(function, *arguments, self.communicator, self.stream.handle)

    def join(self) -> None:
        """Make later work on the main stream wait for the collectives that have been started."""
        self.device.wait(self.device.stream, self.device.record(self.stream))

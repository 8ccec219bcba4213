"""Memory for the backends that compute on the host."""

from __future__ import annotations

import ctypes
import mmap
from collections import defaultdict
from typing import Any

import numpy as np

from neonish.backends.base import Backend, Pending
from neonish.core.buffer import ArrayInterface, Buffer
from neonish.core.graph import Value
from neonish.core.layout import CONTIGUOUS, Layout, round_up
from neonish.core.tensor import Tensor

ALIGNMENT_BYTES = 64
POOLED_BYTES = range(1 << 16, 1 << 28)  # malloc is fast below this; above it, free the memory
POOL_LIMIT_BYTES = 1 << 30


class _Pool:
    """Keeps freed blocks for reuse, since page faults cost eager code more than arithmetic."""

    def __init__(self) -> None:
        self._free: defaultdict[int, list[np.ndarray]] = defaultdict(list)
        self._free_bytes = 0

    def take(self, nbytes: int) -> np.ndarray:
        try:
            block = self._free[nbytes].pop()
        except IndexError:
            return np.empty(nbytes, np.uint8)
        self._free_bytes -= nbytes
        return block

    def give_back(self, block: np.ndarray) -> None:
        if self._free_bytes + block.nbytes > POOL_LIMIT_BYTES:
            self._free.clear()
            self._free_bytes = 0
        self._free[block.nbytes].append(block)
        self._free_bytes += block.nbytes


class _Allocation:
    """The one owner of a block. Buffers refer to it, and so does every array that views them."""

    __slots__ = ("_block", "_pool", "start")

    def __init__(self, nbytes: int, pool: _Pool | None) -> None:
        self._pool = None
        self._block = pool.take(nbytes) if pool else np.empty(nbytes, np.uint8)
        self._pool = pool
        self.start: int = ctypes.addressof(ctypes.c_char.from_buffer(self._block.data))

    def __del__(self) -> None:
        if self._pool:
            self._pool.give_back(self._block)


class _Ready:
    def __init__(self, array: np.ndarray) -> None:
        self._array = array

    def ready(self) -> bool:
        return True

    def get(self) -> np.ndarray:
        return self._array


def view(buffer: Buffer, value: Value, layout: Layout = CONTIGUOUS) -> np.ndarray:
    """A host buffer as a writable array, in its stored shape."""
    viewed = buffer.viewed
    if viewed is None or viewed[1] is not value or viewed[2] is not layout:
        array = np.asarray(
            ArrayInterface(buffer, layout.stored_shape(value.shape), value.dtype.str)
        )
        if array.dtype != value.dtype:  # the array interface has no name for bfloat16
            array = array.view(value.dtype)
        viewed = buffer.viewed = array, value, layout
    return viewed[0]


class HostBackend(Backend):
    is_synchronous = True

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._pool = _Pool()

    def allocate(self, nbytes: int, pooled: bool = True) -> Buffer:
        padded = nbytes + 2 * ALIGNMENT_BYTES
        if pooled and padded in POOLED_BYTES:  # round up to one of eight sizes per power of two
            owner = _Allocation(round_up(padded, 1 << (padded.bit_length() - 4)), self._pool)
        else:
            owner = _Allocation(padded, None)
        return Buffer(round_up(owner.start, ALIGNMENT_BYTES), nbytes, owner)

    def borrow(self, buffer: Buffer, value: Value, layout: Layout = CONTIGUOUS) -> np.ndarray:
        return layout.unpack(view(buffer, value, layout), value.shape)

    def read(self, buffer: Buffer, value: Value, layout: Layout = CONTIGUOUS) -> np.ndarray:
        return (view if layout is CONTIGUOUS else self.borrow)(buffer, value, layout).copy()

    def write(
        self, buffer: Buffer, value: Value, array: np.ndarray, layout: Layout = CONTIGUOUS
    ) -> None:
        view(buffer, value, layout)[...] = layout.pack(array)

    def feed(self, buffer: Buffer, value: Value, array: np.ndarray) -> None:
        view(buffer, value)[...] = array

    def copy(self, target: Buffer, source: Buffer, nbytes: int) -> None:
        ctypes.memmove(target.address, source.address, nbytes)

    def discard(self, buffer: Buffer) -> None:
        start = round_up(buffer.address, mmap.PAGESIZE)
        nbytes = (buffer.address + buffer.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
        if nbytes > 0:
            span = ctypes.c_void_p(start), ctypes.c_size_t(nbytes)
            ctypes.CDLL(None).madvise(*span, mmap.MADV_DONTNEED)

    def read_later(self, tensor: Tensor) -> Pending:
        return _Ready(self.read(tensor.buffer, tensor.value, tensor.layout))

"""Asynchronous copies between host and card."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from neonish.backends.gpu.device import Device, Event, Stream
from neonish.core.buffer import Buffer
from neonish.core.layout import round_up

SMALL_BYTES = 1 << 16  # up to this size, staging in pinned memory beats waiting for the upload
BATCHES_AHEAD = 4  # staging buffers on the card, for each size class
MOST_SIZES = 16  # size classes that keep their staging buffers; the others' go back to the pool


def _size_class(nbytes: int) -> int:
    """Round up to one of four sizes per power of two, so that a block serves many requests."""
    return round_up(max(nbytes, 1), max(1 << max(nbytes.bit_length() - 3, 0), 256))


def as_bytes(array: np.ndarray) -> np.ndarray:
    """A view of a contiguous array. The buffer protocol does not know bfloat16."""
    return array.reshape(-1).view(np.uint8)


class _Lease:
    """The base of a pinned array. The block is free again when the last view of it is gone."""

    def __init__(self, block: np.ndarray, free: list[np.ndarray]) -> None:
        self._block, self._free = block, free
        self.__array_interface__ = block.__array_interface__

    def __del__(self) -> None:
        self._free.append(self._block)


def is_pinned(array: Any) -> bool:
    """True for an array from a `PinnedPool`, or a view of one."""
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, _Lease)


class PinnedPool:
    """Page-locked arrays, for any thread. Locking pages is slow, so blocks are kept for reuse."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._free: defaultdict[int, list[np.ndarray]] = defaultdict(list)
        self.locked_bytes = 0

    def empty(self, shape: Sequence[int], dtype: Any) -> np.ndarray:
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        size = _size_class(int(nbytes))
        try:
            block = self._free[size].pop()
        except IndexError:
            block = self._lock(size)
        return np.asarray(_Lease(block, self._free[size]))[:nbytes].view(dtype).reshape(shape)

    def _lock(self, nbytes: int) -> np.ndarray:
        block = self._device.pin(nbytes)
        if block is None:
            raise MemoryError(
                f"{nbytes / 2**20:,.1f} MiB of host memory cannot be page-locked, with "
                f"{self.locked_bytes / 2**20:,.1f} MiB locked already. Use a smaller batch, or "
                "give the iterator device_id=-1"
            )
        self.locked_bytes += nbytes
        return block


pinned_pool = cache(PinnedPool)


class Download:
    """A pending copy from the card to the host."""

    def __init__(self, device: Device, done: Event, result: Callable[[], np.ndarray]) -> None:
        self._device, self._done, self._result = device, done, result

    def ready(self) -> bool:
        with self._device:
            return self._done.query()

    def get(self) -> np.ndarray:
        with self._device:
            self._done.synchronize()
        return self._result()


class _Slot(NamedTuple):
    """A staging buffer on the card, which holds a batch until its step runs."""

    buffer: Buffer
    emptied: Event


class Transfers:
    def __init__(self, device: Device, allocate: Callable[[int], Buffer]) -> None:
        self._device, self._allocate = device, allocate
        self._pinned = pinned_pool(device)
        self._slots: dict[int, deque[_Slot]] = {}  # by size, the least recently used first
        self._in_flight = _in_flight(device)

    def write(self, target: Buffer, array: np.ndarray, dtype: np.dtype) -> None:
        """Upload on the compute stream. The caller may change `array` as soon as this returns."""
        small = array.size * dtype.itemsize <= SMALL_BYTES
        data = self._pinned_copy(array, dtype) if small else np.ascontiguousarray(array, dtype)
        self._upload(target, data, self._device.stream, wait=not small)

    def feed(self, target: Buffer, array: np.ndarray, dtype: np.dtype) -> None:
        """Upload to a staging buffer on the copy stream, then copy to `target` in stream order.

        The upload overlaps earlier steps. An array from the pinned pool is read after this returns,
        and must not be changed.
        """
        device, nbytes = self._device, array.size * dtype.itemsize
        as_stored = array.dtype == dtype and array.flags.c_contiguous
        if not as_stored or (nbytes <= SMALL_BYTES and not is_pinned(array)):
            array = self._pinned_copy(array, dtype)
        size = _size_class(nbytes)
        with device:
            slots = self._slots[size] = self._slots.pop(size, deque())
            if len(self._slots) > MOST_SIZES:
                del self._slots[next(iter(self._slots))]
            if len(slots) < BATCHES_AHEAD:  # kernels in flight may still use the pool's memory
                buffer, emptied = self._allocate(size), device.record(device.stream)
            else:
                buffer, emptied = slots.popleft()
        device.wait(device.copy_stream, emptied)
        arrived = self._upload(buffer, array, device.copy_stream, wait=not is_pinned(array))
        device.wait(device.stream, arrived)
        device.copy(target.address, buffer.address, nbytes)
        slots.append(_Slot(buffer, device.record(device.stream)))

    def read(self, source: Buffer, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
        array = np.empty(shape, dtype)
        if array.size:
            self._device.download(as_bytes(array), source.address)
        self._device.synchronize()
        return array

    def start_read(
        self, source: Buffer, shape: Sequence[int], dtype: np.dtype
    ) -> tuple[np.ndarray, Event]:
        """A pinned array, and the event after which it is filled."""
        array = self._pinned.empty(shape, dtype)
        if array.size:
            self._device.download(as_bytes(array), source.address)
        return array, self._hold(array, self._device.stream)

    def _pinned_copy(self, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
        copy = self._pinned.empty(array.shape, dtype)
        copy[...] = array
        return copy

    def _upload(self, target: Buffer, data: np.ndarray, stream: Stream, wait: bool) -> Event:
        self._device.upload(target.address, as_bytes(data), stream)
        done = self._hold(data, stream)
        if wait:  # the caller's memory may be pinned by another library, and so be read later
            with self._device:
                done.synchronize()
        return done

    def _hold(self, array: np.ndarray, stream: Stream) -> Event:
        """Keep `array` out of the pool until the work now on `stream` is done."""
        done = self._device.record(stream)
        with self._device:
            while self._in_flight and self._in_flight[0][0].query():
                self._in_flight.popleft()
        self._in_flight.append((done, array))
        return done


@cache
def _in_flight(device: Device) -> deque[tuple[Event, np.ndarray]]:
    """The arrays with a copy in flight. They must outlive the backend that started the copy."""
    return deque()

"""A `Device` on the host, which is as awkward as a card is allowed to be.

Streams run nothing until somebody waits for it, so a missing wait reads stale data. New and freed
memory holds NaNs, and has guard bytes on both sides. A capture refuses what CUDA refuses.
"""

import ctypes
import time
from collections import Counter, deque

import numpy as np

from neonish.backends.gpu.backend import SLACK_BYTES
from tests.gpu.emulator import kernels
from tests.gpu.emulator.libraries import HostCublasLt, HostCudnn

GUARD_BYTES = 256
POISON = 0xFF  # NaN in every float type
MAX_QUEUED = 1024  # a real stream holds the host up at some point, too


class Stream:
    def __init__(self, handle):
        self.handle = handle
        self.queue = deque()
        self.done = 0

    def run_until(self, count):
        while self.done < count:
            self.done += 1
            self.queue.popleft()()

    @property
    def enqueued(self):
        return self.done + len(self.queue)

    def synchronize(self):
        self.run_until(self.enqueued)


class Event:
    def __init__(self, device, stream, timed):
        self._device, self._stream, self._timed = device, stream, timed
        stream.queue.append(self._happen)
        self._time = None

    def _happen(self):
        self._time = time.perf_counter()

    def query(self):
        assert self._device.depth, "the context is not current"
        return self._time is not None

    def await_on_card(self):
        while self._time is None:
            self._stream.run_until(self._stream.done + 1)

    def synchronize(self):
        assert self._device.depth, "the context is not current"
        self._device.counts["host waits"] += self._time is None
        self.await_on_card()

    def time_till(self, later):
        assert self._timed and later._timed
        return (later._time - self._time) * 1e3


class Allocation:
    def __init__(self, device, nbytes):
        block = np.full(nbytes + 3 * GUARD_BYTES, POISON, np.uint8)
        start = GUARD_BYTES + -block.ctypes.data % 256
        self.address, self._device, self._block = block.ctypes.data + start, device, block
        self._guards = block[:start], block[start + nbytes - SLACK_BYTES :]
        self._nbytes = nbytes
        device.used_bytes += nbytes

    def __del__(self):
        block, guards = self._block, self._guards

        def release():
            assert all((guard == POISON).all() for guard in guards), "a write outside a buffer"
            block[...] = POISON

        self._device.used_bytes -= self._nbytes
        self._device.stream.queue.append(release)


class HostDevice:
    """With `prompt_copies`, the copy stream runs as early as it may, and not as late."""

    name = "host emulator"
    architecture = "host"

    def __init__(self, index=0, memory_bytes=8 << 30, capability=(9, 0), prompt_copies=False):
        self.index, self.capability, self.prompt_copies = index, capability, prompt_copies
        self.total_bytes, self.used_bytes = memory_bytes, 0
        self.stream, self.copy_stream = Stream(handle=0x5100), Stream(handle=0x5200)
        self.counts = Counter()  # of what happened, for tests
        self.depth = 0
        self.capturing = None
        self.libraries = {"cudnn": HostCudnn(self), "cublasLt": HostCublasLt(self)}
        self._pinned = []

    def __enter__(self):
        self.depth += 1

    def __exit__(self, *exception):
        self.depth -= 1

    def describe(self):
        return {"card": f"{self.index}: {self.name}"}

    def library(self, name):
        return self.libraries[name]

    def enqueue(self, work):
        """Put a function on the stream, or into the graph that is being captured."""
        if self.capturing is not None:
            self.capturing.append(work)
            return
        self.counts["direct launches"] += 1
        self.stream.queue.append(work)
        self.stream.run_until(self.stream.enqueued - MAX_QUEUED)

    def _outside_capture(self, what):
        assert self.capturing is None, f"{what} during a capture"

    def allocate(self, nbytes, pooled):
        self._outside_capture("an allocation")
        self.counts["allocations"] += 1
        return Allocation(self, nbytes) if self.used_bytes + nbytes <= self.total_bytes else None

    def memory_bytes(self):
        return self.total_bytes - self.used_bytes, self.total_bytes

    def card_of(self, address):
        return self.index

    def pin(self, nbytes):
        if nbytes > self.total_bytes:
            return None
        self._pinned.append(np.full(nbytes, POISON, np.uint8))
        return self._pinned[-1]

    def _is_pinned(self, data):
        return any(0 <= data.ctypes.data - b.ctypes.data < b.nbytes for b in self._pinned)

    def upload(self, address, data, stream):
        self._outside_capture("an upload")
        pinned, source, nbytes = self._is_pinned(data), data.ctypes.data, data.nbytes
        self.counts[f"{'pinned' if pinned else 'pageable'} bytes up"] += nbytes
        self.counts["copy stream bytes"] += nbytes * (stream is self.copy_stream)
        source = source if pinned else data.tobytes()  # the driver stages pageable memory at once
        stream.queue.append(lambda: ctypes.memmove(address, source, nbytes))
        if self.prompt_copies and stream is self.copy_stream:
            stream.synchronize()

    def download(self, data, address):
        self._outside_capture("a download")
        target, nbytes = data.ctypes.data, data.nbytes
        self.counts["bytes down"] += nbytes
        self.stream.queue.append(lambda: ctypes.memmove(target, address, nbytes))

    def copy(self, target, source, nbytes):
        self.enqueue(lambda: ctypes.memmove(target, source, nbytes))

    def fill(self, address, byte, nbytes):
        self.enqueue(lambda: ctypes.memset(address, byte, nbytes))

    def record(self, stream, timed=False):
        self._outside_capture("an event")
        return Event(self, stream, timed)

    def wait(self, stream, event):
        stream.queue.append(event.await_on_card)

    def order(self, first, then):
        """Other libraries' streams are the host itself, which runs everything at once."""
        if first == self.stream.handle != then:
            self.stream.synchronize()

    def synchronize(self):
        self._outside_capture("a wait")
        self.counts["host waits"] += 1
        self.stream.synchronize()

    def load(self, sources):
        self._outside_capture("loading a module")
        kernels.load(sources)

    def launcher(self, source, grid, block, parameters, shared_bytes):
        run = kernels.runner(source, grid, block, parameters, shared_bytes)

        def launch():
            assert self.depth, "the context is not current"
            self.enqueue(run)

        return launch

    def capture(self, enqueue):
        self._outside_capture("a capture")
        self.capturing = graph = []
        try:
            with self:
                enqueue()
        finally:
            self.capturing = None
        self.counts["captures"] += 1

        def replay():
            self.counts["graph launches"] += 1
            self.stream.queue.extend(graph)

        return replay

"""One card. This is the only module that talks to PyCUDA and the driver."""

from __future__ import annotations

import ctypes
import gc
import socket
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any, Protocol

import numpy as np

from neonish.backends.gpu import nvrtc, requirements
from neonish.backends.gpu.requirements import INSTALL, unavailable
from neonish.backends.gpu.source import TranslationUnit
from neonish.core.locks import fork_safe_lock
from neonish.workers import world

Dim3 = tuple[int, int, int]

LEAST_CAPABILITY = (7, 5)  # CUDA 13 has dropped the older cards
DEFAULT_SHARED_BYTES = 48 << 10  # a kernel must opt in to use more


class Event(Protocol):
    def query(self) -> bool: ...

    def synchronize(self) -> object: ...

    def time_till(self, later: Any) -> float: ...


class Stream(Protocol):
    handle: int

    def synchronize(self) -> None: ...


class _Allocation:
    """Device memory. PyCUDA can only free it while its context is current, on any thread.

    It is safe to free while work is in flight: the pool serves one stream, and cuMemFree waits.
    """

    __slots__ = ("_block", "_device", "address")

    def __init__(self, device: Device, block: Any) -> None:
        self._device, self._block, self.address = device, block, int(block)

    def __del__(self) -> None:
        with self._device:
            self._block.free()


class _Event:
    """A PyCUDA event. PyCUDA can only destroy it while its context is current."""

    __slots__ = ("_device", "native")

    def __init__(self, device: Device, native: Any) -> None:
        self._device, self.native = device, native

    def query(self) -> bool:
        return self.native.query()

    def synchronize(self) -> None:
        self.native.synchronize()

    def time_till(self, later: _Event) -> float:
        return self.native.time_till(later.native)

    def __del__(self) -> None:
        with self._device:
            del self.native


@contextmanager
def _gc_disabled() -> Iterator[None]:
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


class Device:
    """A card's primary context, which PyTorch and CuPy share, and two streams in it.

    All kernels run on `stream`, so freed memory can be reused at once. The context is current only
    inside `with device:`, which restores the thread's previous context on exit. That block also
    holds a lock: a capture would record another thread's work on the stream, and the libraries'
    handles are not thread-safe.
    """

    def __init__(self, index: int) -> None:
        from cuda.bindings import driver as bindings
        from pycuda import driver

        self._cuda, self._bindings = driver, bindings
        card = driver.Device(index)
        self.index = index
        self.name: str = card.name()
        self.identity = socket.gethostname(), card.pci_bus_id()  # tells the ranks' cards apart
        self.capability: tuple[int, int] = card.compute_capability()
        if self.capability < LEAST_CAPABILITY:
            raise unavailable(
                "card {} ({}) has compute capability {}.{}, and {}.{} is needed".format(
                    index, self.name, *self.capability, *LEAST_CAPABILITY
                )
            )
        self._lock = fork_safe_lock()
        self._context = card.retain_primary_context()
        # Never freed: PyCUDA 2026.1 would detach it at exit, while other libraries still use it.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._context))
        self._functions: dict[TranslationUnit, Any] = {}
        self.stream, self.copy_stream = self.new_stream(), self.new_stream()
        with self:
            self._pool = driver.DeviceMemoryPool()

    def __enter__(self) -> None:
        self._lock.acquire()
        try:
            self._context.push()
        except BaseException:
            self._lock.release()
            raise

    def __exit__(self, *exception: object) -> None:
        try:
            self._context.pop()
        finally:
            self._lock.release()

    def new_stream(self) -> Stream:
        with self:
            return self._cuda.Stream(int(self._bindings.CUstream_flags.CU_STREAM_NON_BLOCKING))

    def describe(self) -> dict[str, str]:
        import pycuda

        return {
            "card": f"{self.index}: {self.name}",
            "instruction set": self.architecture,
            "driver": f"CUDA {requirements.cuda_version(self._cuda.get_driver_version())}",
            "pycuda": pycuda.VERSION_TEXT,
            "nvrtc": nvrtc.version(),
        }

    @property
    def architecture(self) -> str:
        return "sm_{}{}".format(*self.capability)

    def library(self, name: str) -> Any:
        """One of NVIDIA's shared libraries: "cudnn", "cublasLt" or "nccl"."""
        from cuda import pathfinder

        try:
            return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib(name).abs_path)
        except (RuntimeError, ValueError, OSError) as error:
            raise unavailable(f"{name} cannot be loaded ({error}); {INSTALL}") from error

    # Memory

    def allocate(self, nbytes: int, pooled: bool) -> Any:
        """An object that owns memory at its `address`, or None if the card has no room."""
        with self:
            for last_try in (False, True):
                try:
                    take = self._pool.allocate if pooled else self._cuda.mem_alloc
                    return _Allocation(self, take(nbytes))
                except self._cuda.MemoryError:
                    if not last_try:
                        gc.collect()
                        self._pool.free_held()
        return None

    def memory_bytes(self) -> tuple[int, int]:
        """The free and the total memory."""
        with self:
            return self._cuda.mem_get_info()

    def card_of(self, address: int) -> int:
        ordinal = self._bindings.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        with self:
            return int(self._call("cuPointerGetAttribute", ordinal, address))

    def pin(self, nbytes: int) -> np.ndarray | None:
        """Page-locked bytes that every card can copy from, or None if no more can be locked."""
        portable = self._cuda.host_alloc_flags.PORTABLE
        with self:
            try:
                return self._cuda.pagelocked_empty(nbytes, np.uint8, mem_flags=portable)
            except self._cuda.MemoryError:
                return None

    # Stream operations. They are asynchronous, except that a copy of pageable memory may block.

    def upload(self, address: int, data: np.ndarray, stream: Stream) -> None:
        with self:
            self._cuda.memcpy_htod_async(address, data, stream)

    def download(self, data: np.ndarray, address: int) -> None:
        with self:
            self._cuda.memcpy_dtoh_async(data, address, self.stream)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        with self:
            self._cuda.memcpy_dtod_async(target, source, nbytes, self.stream)

    def fill(self, address: int, byte: int, nbytes: int) -> None:
        with self:
            self._cuda.memset_d8_async(address, byte, nbytes, self.stream)

    def record(self, stream: Stream, timed: bool = False) -> Event:
        """An event that completes when the work now on `stream` is done."""
        flags = self._cuda.event_flags
        with self:
            event = self._cuda.Event(flags.DEFAULT if timed else flags.DISABLE_TIMING)
            return _Event(self, event.record(stream))

    def order(self, first: int, then: int) -> None:
        """Make later work on the stream with the handle `then` wait for the work now on `first`."""
        with self:
            flags = self._bindings.CUevent_flags.CU_EVENT_DISABLE_TIMING
            event = self._call("cuEventCreate", int(flags))
            self._call("cuEventRecord", event, first)
            self._call("cuStreamWaitEvent", then, event, 0)
            self._call("cuEventDestroy", event)

    def wait(self, stream: Any, event: Any) -> None:
        """Make later work on `stream` wait for `event`."""
        with self:
            stream.wait_for_event(event.native)

    def synchronize(self) -> None:
        with self:
            self.stream.synchronize()

    # Kernels and graphs

    def compile(self, source: TranslationUnit) -> bytes:
        return nvrtc.cubin(source, self.architecture)

    def load(self, sources: Iterable[TranslationUnit]) -> None:
        """Compile, on several threads, and load those of `sources` that are new."""
        new = [source for source in dict.fromkeys(sources) if source not in self._functions]
        if not new:
            return
        # Do not hold the lock here: garbage collection on a compiler thread may need it.
        with ThreadPoolExecutor() as compilers:
            cubins = list(compilers.map(self.compile, new))
        with self:
            for source, cubin in zip(new, cubins, strict=True):
                module = self._cuda.module_from_buffer(cubin)
                self._functions[source] = module.get_function(source.name)

    def launcher(
        self, source: TranslationUnit, grid: Dim3, block: Dim3, parameters: bytes, shared_bytes: int
    ) -> Callable[[], None]:
        """A function that launches a kernel, when it is called inside `with device:`."""
        self.load([source])
        function = self._functions[source]
        if shared_bytes > DEFAULT_SHARED_BYTES:
            limit = self._cuda.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES
            with self:
                function.set_attribute(limit, max(shared_bytes, function.get_attribute(limit)))
        function.prepare([f"{len(parameters)}s"])
        return lambda: function.prepared_async_call(
            grid, block, self.stream, parameters, shared_size=shared_bytes
        )

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """Record, without running it, what `enqueue` puts on the stream. The result replays it."""
        handle = self.stream.handle
        mode = self._bindings.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        with self, _gc_disabled():  # freeing device memory would invalidate the capture
            self._call("cuStreamBeginCapture", handle, mode)
            try:
                enqueue()
            except BaseException:
                status, unfinished = self._bindings.cuStreamEndCapture(handle)
                if status == self._bindings.CUresult.CUDA_SUCCESS:
                    self._bindings.cuGraphDestroy(unfinished)
                raise
            graph = self._call("cuStreamEndCapture", handle)
            try:
                executable = self._call("cuGraphInstantiate", graph, 0)
            finally:
                self._call("cuGraphDestroy", graph)

        def replay() -> None:
            with self:
                self._call("cuGraphLaunch", executable, handle)

        weakref.finalize(replay, self._bindings.cuGraphExecDestroy, executable)
        return replay

    def _call(self, function: str, *arguments: Any) -> Any:
        status, *results = getattr(self._bindings, function)(*arguments)
        if status != self._bindings.CUresult.CUDA_SUCCESS:
            raise RuntimeError(f"{function} failed on card {self.index} with {status.name}")
        return results[0] if results else None


_open = cache(Device)


def open_device(index: int | None) -> Device:
    """Card `index`, by default the one of this process's rank on its host. Backends share it."""
    requirements.require_driver()
    requirements.require_packages()
    try:
        from pycuda import driver

        nvrtc.version()
    except (ImportError, RuntimeError) as error:
        raise unavailable(f"{error}; {INSTALL}") from error
    count = driver.Device.count()
    if index is None:
        index = world().local_rank % count
    if not 0 <= index < count:
        raise unavailable(f"there is no card {index}; device_id is from 0 to {count - 1} here")
    try:
        return _open(index)
    except driver.Error as error:
        raise unavailable(
            f"card {index} does not open ({error}). `nvidia-smi` shows who is using it"
        ) from error

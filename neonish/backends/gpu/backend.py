"""The `gpu` backend."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from neonish.backends.base import Backend, Pending
from neonish.backends.gpu import foreign, passes
from neonish.backends.gpu.calls import DeviceCall, Function, Replay
from neonish.backends.gpu.cublaslt import CublasLt
from neonish.backends.gpu.cudnn import Cudnn
from neonish.backends.gpu.device import Device, open_device
from neonish.backends.gpu.native import Library
from neonish.backends.gpu.reduction import COUNTERS
from neonish.backends.gpu.requirements import unavailable
from neonish.backends.gpu.source import MAX_ELEMENTS, read_file, specialise
from neonish.backends.gpu.table import kernels
from neonish.backends.gpu.transfers import Download, Transfers, pinned_pool
from neonish.compiler.kernel import Call, Kernel
from neonish.core import dlpack
from neonish.core.buffer import Buffer
from neonish.core.graph import Graph, Node, Value
from neonish.core.layout import CONTIGUOUS, Layout
from neonish.core.op import communicates
from neonish.core.tensor import Tensor
from neonish.errors import SlowPathWarning
from neonish.workers import world

L = TypeVar("L", bound=Library)

SLACK_BYTES = 64  # a kernel may read this far past the end of a buffer
_AMPERE = (8, 0)

_libraries: dict[tuple[type, Device], Any] = {}


def _mebibytes(nbytes: int) -> str:
    return f"{nbytes / 2**20:,.0f} MiB"


class GpuBackend(Backend):
    """Runs on one NVIDIA card. Calls return once their work is enqueued, and reads synchronize."""

    name = "gpu"
    kernels = kernels
    precisions = ("fp32", "tf32", "bf16", "fp16")
    pins_batches = True
    always_deterministic = False

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.device = self.open_device(self.device_id)
        self.device_id = self.device.index
        if self.precision in ("tf32", "bf16") and self.device.capability < _AMPERE:
            raise unavailable(
                f"{self.precision} needs compute capability 8.0, which {self.device.name} lacks; "
                "choose the precision fp32 or fp16"
            )
        self.cudnn, self.cublaslt = self.library(Cudnn), self.library(CublasLt)
        self._transfers = Transfers(self.device, self.allocate)
        self._route: str | None = None

    def open_device(self, index: int | None) -> Device:
        return open_device(index)

    def library(self, kind: type[L]) -> L:
        """This card's instance of one of NVIDIA's libraries."""
        if (key := (kind, self.device)) not in _libraries:
            _libraries[key] = kind(self.device)
        return _libraries[key]

    def describe(self) -> dict[str, str]:
        free, total = self.device.memory_bytes()
        return {
            **super().describe(),
            **self.device.describe(),
            "memory": f"{_mebibytes(free)} free of {_mebibytes(total)}",
            "cudnn": self.cudnn.version,
            "cublaslt": self.cublaslt.version,
        }

    def collective_route(self) -> str:
        """NCCL if each rank has a card of its own, and otherwise MPI."""
        if self._route is None:
            cards = world().all_gather(self.device.identity, "comparing cards")
            self._route = "nccl" if len(set(cards)) == len(cards) else "mpi"
            if self._route == "mpi" and world().rank == 0:
                warnings.warn(
                    "some ranks share a card, which NCCL does not allow, so gradients travel "
                    "through host memory and MPI",
                    SlowPathWarning,
                    stacklevel=2,
                )
        return self._route

    # Memory

    def allocate(self, nbytes: int, pooled: bool = True) -> Buffer:
        owner = self.device.allocate(nbytes + SLACK_BYTES, pooled)
        if owner is None:
            free, total = self.device.memory_bytes()
            halve = "" if self.precision in ("bf16", "fp16") else ' or precision="bf16"'
            raise MemoryError(
                f"card {self.device_id} ({self.device.name}) is out of memory: "
                f"{_mebibytes(nbytes)} are needed, and {_mebibytes(free)} of {_mebibytes(total)} "
                f"are free. Use a smaller batch{halve}, or see with `nvidia-smi` who else is "
                "using the card"
            )
        return Buffer(owner.address, nbytes, owner)

    def read(self, buffer: Buffer, value: Value, layout: Layout = CONTIGUOUS) -> np.ndarray:
        stored = self._transfers.read(buffer, layout.stored_shape(value.shape), value.dtype)
        return np.asarray(layout.unpack(stored, value.shape), order="C")

    def read_later(self, tensor: Tensor) -> Pending:
        shape, layout = tensor.shape, tensor.layout
        stored, done = self._transfers.start_read(
            tensor.buffer, layout.stored_shape(shape), tensor.dtype
        )
        return Download(self.device, done, lambda: layout.unpack(stored, shape).copy())

    def write(
        self, buffer: Buffer, value: Value, array: np.ndarray, layout: Layout = CONTIGUOUS
    ) -> None:
        if value.size:
            stored = layout.pack(np.broadcast_to(array, value.shape))
            self._transfers.write(buffer, stored, value.dtype)

    def feed(self, buffer: Buffer, value: Value, array: np.ndarray) -> None:
        assert array.shape == value.shape
        if value.size:
            self._transfers.feed(buffer, array, value.dtype)

    def empty_batch(
        self, shape: Sequence[int], dtype: Any, device_id: int | None = None
    ) -> np.ndarray:
        if device_id == -1:
            return np.empty(shape, dtype)
        device = self.device if device_id in (None, self.device_id) else self.open_device(device_id)
        return pinned_pool(device).empty(shape, dtype)

    def copy(self, target: Buffer, source: Buffer, nbytes: int) -> None:
        if nbytes and target.address != source.address:
            self.device.copy(target.address, source.address, nbytes)

    def synchronize(self) -> None:
        self.device.synchronize()

    # Other libraries

    def array(self, data: Any, dtype: Any = None, name: str | None = None, **hints: Any) -> Tensor:
        """A tensor with a copy of `data`, which may be another library's array on this card."""
        if not foreign.is_on_a_card(data):
            return super().array(data, dtype, name, **hints)
        tensor = foreign.copy_of(self, data, dtype)
        tensor.name = name
        return tensor

    def dlpack_device(self) -> tuple[int, int]:
        return dlpack.CUDA, self.device.index

    def hand_over(self, stream: int | None) -> None:
        if stream != -1:  # in DLPack, -1 means that the consumer synchronizes by itself
            self.device.order(self.device.stream.handle, stream or foreign.LEGACY_STREAM)

    # Building blocks for kernel factories

    def function(self, file: str, name: str, **defines: object) -> Function:
        """The kernel `name` of a file in `cu/`, compiled with `defines` as macros."""
        return Function(self.device, specialise(read_file(file), name, **defines))

    @cached_property
    def arrivals(self) -> Buffer:
        """Atomic counters that identify the last block of a reduction. Kernels leave them at 0."""
        counters = self.allocate(4 * COUNTERS, pooled=False)
        self.filling(counters)()
        return counters

    def filling(self, buffer: Buffer, byte: int = 0, nbytes: int | None = None) -> DeviceCall:
        """A call that sets every byte of `buffer`, or the first `nbytes`."""
        device, count = self.device, buffer.nbytes if nbytes is None else nbytes

        def enqueue() -> None:
            if count:
                device.fill(buffer.address, byte, count)

        return DeviceCall(device, enqueue, warm=True)

    def copying(self, target: Buffer, source: Buffer, nbytes: int) -> DeviceCall:
        return DeviceCall(self.device, lambda: self.copy(target, source, nbytes), warm=True)

    def candidates(self, node: Node, offered: tuple[Layout, ...]) -> Iterator[Kernel]:
        values = *node.inputs, *node.outputs
        _check_sizes(node, values, [CONTIGUOUS] * len(values))
        if node.outputs and not any(v.size for v in node.outputs) and not communicates(node):
            layout = node.attrs["layout"] if node.op == "convert" else CONTIGUOUS
            yield Kernel("nothing", lambda operands: [], offered, [layout] * len(node.outputs))
        for kernel in super().candidates(node, offered):
            _check_sizes(node, values, [*kernel.input_layouts, *kernel.output_layouts])
            yield kernel

    def passes(self) -> Sequence[Callable[[Graph], Graph]]:
        return passes.in_order(self)

    def build(self, kernels: Sequence[Kernel]) -> None:
        self.device.load(function.source for kernel in kernels for function in kernel.sources)

    # Running

    def sequence(self, calls: Sequence[Call]) -> Call:
        return Replay(self.device, calls)

    def launch(self, calls: Sequence[Call]) -> None:
        for call in calls:
            call()

    def time_ms(self, groups: Sequence[Sequence[Call]]) -> list[float]:
        """The time of each group's CUDA graph, measured with events on the card."""
        device = self.device
        replays = [Replay(device, calls) for calls in groups]
        for replay in replays:
            replay.capture()
        events = [device.record(device.stream, timed=True)]
        for replay in replays:
            replay()
            events.append(device.record(device.stream, timed=True))
        with device:
            events[-1].synchronize()
            return [start.time_till(end) for start, end in itertools.pairwise(events)]


def _check_sizes(node: Node, values: Sequence[Value], layouts: Sequence[Layout]) -> None:
    for value, layout in zip(values, layouts, strict=True):
        if (count := math.prod(layout.stored_shape(value.shape))) > MAX_ELEMENTS:
            raise ValueError(
                f"{node.origin.describe(node.op)}: a tensor on gpu has at most {MAX_ELEMENTS:,} "
                f"elements, and {value} needs {count:,}; use a smaller batch"
            )

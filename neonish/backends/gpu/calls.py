"""Work for the stream, and how a list of it becomes a CUDA graph."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from neonish.backends.gpu.device import Device, Dim3
from neonish.backends.gpu.source import Source, pack_arguments
from neonish.compiler.kernel import Call, Kernel, Operands
from neonish.core.layout import ceil_div

THREADS = 256  # in a block, unless a kernel has a reason


class DeviceCall:
    """A call that only puts work on the device's stream, so that it can be captured.

    A library loads code and allocates when it first meets a problem, which a capture forbids. So
    its calls are not `warm` until they have been made once. A call keeps `memory` from being freed.
    """

    __slots__ = ("device", "enqueue", "memory", "warm")

    def __init__(
        self, device: Device, enqueue: Callable[[], Any], warm: bool = False, memory: object = None
    ) -> None:
        self.device, self.enqueue, self.warm, self.memory = device, enqueue, warm, memory

    def __call__(self) -> None:
        with self.device:
            self.enqueue()
        self.warm = True


def _dim3(sizes: int | Sequence[int]) -> Dim3:
    x, y, z, *_ = *(sizes if isinstance(sizes, Sequence) else [sizes]), 1, 1
    return int(x), int(y), int(z)


@dataclass(frozen=True)
class Function:
    """One of our kernels. List it in `Kernel.sources`, so that a plan compiles all at once."""

    device: Device
    source: Source

    def launch(
        self,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        *arguments: Any,
        shared_bytes: int = 0,
    ) -> DeviceCall:
        """A launch with fixed arguments; `pack_arguments` says what they may be."""
        blocks, parameters = _dim3(grid), pack_arguments(self.source, arguments)
        if 0 in blocks:
            return DeviceCall(self.device, lambda: None, warm=True)
        enqueue = self.device.launcher(self.source, blocks, _dim3(block), parameters, shared_bytes)
        return DeviceCall(self.device, enqueue, warm=True, memory=arguments)

    def over(self, count: int, *arguments: Any) -> DeviceCall:
        """A launch with at least `count` threads. Those whose `thread_index()` is more return."""
        return self.launch(ceil_div(count, THREADS), THREADS, *arguments)


@dataclass(frozen=True, kw_only=True)
class FlatKernel(Kernel):
    """One launch whose threads know nothing but `thread_index()`. It can join a batch of such."""

    threads: int
    arguments: Callable[[Operands], tuple[Any, ...]]

    @classmethod
    def of(
        cls,
        function: Function,
        threads: int,
        arguments: Callable[[Operands], tuple[Any, ...]],
        **fields: Any,
    ) -> FlatKernel:
        def bind(operands: Operands) -> list[Call]:
            return [function.over(threads, *arguments(operands))]

        name = f"cuda:{function.source.name}"
        return cls(name, bind, sources=[function], threads=threads, arguments=arguments, **fields)


class Replay:
    """Calls that are made again and again: each run of device calls is one CUDA graph.

    Calls that are not warm make the first run a direct one. It is a real run, so no warm-up ever
    touches the weights. Host calls, such as a user's override, stand between the graphs.
    """

    def __init__(self, device: Device, calls: Sequence[Call]) -> None:
        self._device, self._calls = device, calls
        self._captured: list[Call] | None = None

    def capture(self) -> None:
        """Make the graphs, if that is still to do and can be done."""
        if self._captured is None and all(getattr(call, "warm", True) for call in self._calls):
            steps: list[Call] = []
            for on_device, run in itertools.groupby(self._calls, _is_on_device):
                calls = list(run)
                steps += [self._graph(calls)] if on_device else calls
            self._captured = steps

    def _graph(self, calls: Sequence[Any]) -> Call:
        def enqueue() -> None:
            for call in calls:
                call.enqueue()

        return self._device.capture(enqueue)

    def __call__(self) -> None:
        self.capture()
        for call in self._captured or self._calls:
            call()


def _is_on_device(call: Call) -> bool:
    return isinstance(call, DeviceCall)

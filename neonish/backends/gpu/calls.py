"""Calls that enqueue work on the stream, and their capture into CUDA graphs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from neonish.backends.gpu.device import Device, Dim3
from neonish.backends.gpu.source import TranslationUnit, pack_arguments
from neonish.compiler.kernel import Call, Kernel, Operands
from neonish.core.layout import ceil_div

THREADS = 256  # the default block size


class DeviceCall:
    """A call that only puts work on the device's stream, so that it can be captured.

    A library loads code and allocates memory the first time it sees a problem, which is forbidden
    during capture. So a library call is not `warm` until it has run once. A call holds a reference
    to `memory`, to keep it from being freed.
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
    source: TranslationUnit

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
        """A launch with at least `count` threads. The kernel must ignore the surplus threads."""
        return self.launch(ceil_div(count, THREADS), THREADS, *arguments)


@dataclass(frozen=True, kw_only=True)
class FlatKernel(Kernel):
    """A launch whose threads use only `thread_index()`, so that it can be fused horizontally."""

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
    """A repeated list of calls. Consecutive device calls are captured into one CUDA graph.

    If any call is not warm, the first run is made without graphs. That run counts as a real step,
    so no extra warm-up run changes the weights. Host calls, such as a user's override, run between
    the graphs.
    """

    def __init__(self, device: Device, calls: Sequence[Call]) -> None:
        self._device, self._calls = device, calls
        self._captured: list[Call] | None = None

    def capture(self) -> None:
        """Capture the graphs, unless they exist already or a call is not warm yet."""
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

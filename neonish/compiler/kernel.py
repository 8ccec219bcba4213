"""What a backend gives the compiler for one node."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from neonish.core.buffer import Buffer
from neonish.core.layout import Layout

#: One launch, with all its arguments fixed. A backend may know a faster way to run its own kind.
Call = Callable[[], Any]


class Unsupported(Exception):
    """A kernel does not take a node. The message says why, and the next kernel is asked."""


class Operands(NamedTuple):
    """The memory of one node. Scratch holds nothing from one call to the next."""

    inputs: Sequence[Buffer]
    outputs: Sequence[Buffer]
    scratch: Buffer
    thread_scratch: Buffer
    packed: Buffer


@dataclass(frozen=True)
class Packing:
    """A kernel's first stage, which rearranges some inputs (weights) into `Operands.packed`.

    A plan in which those inputs do not change from run to run does this only when they have.
    """

    inputs: tuple[int, ...]
    nbytes: int
    bind: Callable[[Operands], Sequence[Call]]
    #: Equal for two packings that make the same bytes of the same inputs, whatever the batch size.
    #: Plans then share one packed copy. None shares nothing.
    format: Hashable = None


@dataclass(frozen=True)
class Kernel:
    """One way to compute a node. It has done its set-up, and only lacks the addresses.

    Nodes with equal signatures share a kernel, so `bind` may be called many times.
    """

    name: str
    bind: Callable[[Operands], Sequence[Call]]
    input_layouts: Sequence[Layout] = ()  # what it needs; missing entries are contiguous
    output_layouts: Sequence[Layout] = ()
    scratch_bytes: int = 0
    packing: Packing | None = None
    in_place: frozenset[tuple[int, int]] = frozenset()  # (output, input) that may share memory
    sources: Sequence[Any] = ()  # to be compiled before `bind`; the backend does many at a time
    tile: int = 1  # the side, in pixels, of a tile in which Winograd mixes rounding errors and NaNs
    foldable: bool = True  # False: run it every time, rather than keep a result that is constant
    rounds_operands: bool = False  # of its GEMMs, from float32 to the nearest bfloat16
    slow_because: str | None = None  # a reason for a SlowPathWarning
    #: More scratch, for all threads together, of which each takes an equal part. A plan gives all
    #: its kernels the same, so that a thread never has to win its part from another core's cache.
    thread_scratch_bytes: int = 0

    def operands(
        self, inputs: Sequence[Buffer], outputs: Sequence[Buffer], allocate: Callable[[int], Buffer]
    ) -> Operands:
        """For a node that runs by itself, with new memory for all but its inputs and outputs."""
        packed_bytes = self.packing.nbytes if self.packing else 0
        sizes = self.scratch_bytes, self.thread_scratch_bytes, packed_bytes
        return Operands(inputs, outputs, *map(allocate, sizes))

    def calls(self, operands: Operands) -> list[Call]:
        """Both stages, for a node that runs by itself."""
        return [*(self.packing.bind(operands) if self.packing else ()), *self.bind(operands)]

"""Check one launch of a node against the reference, and snapshot a program's state."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from time import perf_counter
from typing import TYPE_CHECKING

import numpy as np

from neonish.checking.fault import Evidence, Fault
from neonish.checking.reference_check import BlockShapes, ReferenceCheck
from neonish.checking.regions import Reader, Region, Stored, whole
from neonish.checking.rounding import Arithmetic
from neonish.compiler.kernel import Call
from neonish.compiler.plan import Launcher
from neonish.compiler.plan_arena import ALIGNMENT_BYTES
from neonish.core.buffer import Buffer
from neonish.core.dtypes import is_float
from neonish.core.graph import Value
from neonish.core.layout import round_up
from neonish.core.op import communicates
from neonish.core.tensor import Tensor
from neonish.errors import Step

if TYPE_CHECKING:
    from neonish.backends.base import Backend

_LARGE_BYTES = 1 << 22  # larger copies bypass the allocator's pool


def calls_of(launchers: Iterable[Launcher]) -> list[Call]:
    return [call for one in launchers for call in (*one.preparation, *one.calls)]


def overlap(first: Buffer, second: Buffer) -> bool:
    ends = first.address + first.nbytes, second.address + second.nbytes
    return max(first.address, second.address) < min(ends)


class Snapshot:
    """Copies of some tensors, kept on their backend."""

    def __init__(self, tensors: Iterable[Tensor] = ()) -> None:
        self._copies: dict[Tensor, Buffer] = {}
        self.buffers: dict[int, Buffer] = {}  # each copy, by the address of the original
        self.seconds = 0.0
        self.add(tensors)

    def add(self, tensors: Iterable[Tensor], idle: Iterable[Buffer] = ()) -> None:
        """Copy further tensors, into `idle` memory while there is enough of it."""
        start, rooms = perf_counter(), list(idle)
        for tensor in tensors:
            nbytes = tensor.value.nbytes(tensor.layout)
            taken = round_up(nbytes, ALIGNMENT_BYTES)
            if room := next((room for room in rooms if room.nbytes >= taken), None):
                rooms[rooms.index(room)] = room.part(taken, room.nbytes - taken)
            copy = room.part(0, nbytes) if room else tensor.backend.allocate(nbytes)
            tensor.backend.copy(copy, tensor.buffer, nbytes)
            self._copies[tensor] = self.buffers[tensor.buffer.address] = copy
        self.seconds += perf_counter() - start

    def restore(self) -> None:
        for tensor, copy in self._copies.items():
            tensor.backend.copy(tensor.buffer, copy, copy.nbytes)
            tensor.buffer.version += 1


class SpareMemory:
    """Numbered blocks that successive nodes reuse, to avoid page faults."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._blocks: dict[int, Buffer] = {}

    def block(self, number: int, nbytes: int) -> Buffer:
        if number not in self._blocks or self._blocks[number].nbytes < nbytes:
            self._blocks[number] = self._backend.allocate(nbytes, pooled=nbytes < _LARGE_BYTES)
        return self._blocks[number].part(0, nbytes)


class Inspection:
    """The check of one launch. Create it before the launch, and call `fault` right after.

    An input that the kernel overwrites is found in `before`, or else copied into `spare` memory.
    """

    def __init__(
        self,
        backend: Backend,
        launcher: Launcher,
        before: Snapshot | None = None,
        spare: SpareMemory | None = None,
    ) -> None:
        self.backend, self.launcher = backend, launcher
        node, kernel, operands = launcher.node, launcher.kernel, launcher.operands
        places = zip(
            (*operands.inputs, *operands.outputs),
            (*node.inputs, *node.outputs),
            (*kernel.input_layouts, *kernel.output_layouts),
            strict=True,
        )
        stored = {value: Stored(backend, at, value, layout) for at, value, layout in places}
        self.stored = stored
        spare, copies = spare or SpareMemory(backend), 0
        for value, buffer in zip(node.inputs, operands.inputs, strict=True):
            if any(overlap(buffer, output) for output in operands.outputs):  # it works in place
                copy = before.buffers.get(buffer.address) if before else None
                if copy is None:
                    copy, copies = spare.block(copies, buffer.nbytes), copies + 1
                    backend.copy(copy, buffer, buffer.nbytes)
                stored[value] = stored[value]._replace(buffer=copy)
        # Not a method: the reference cycle would keep the copies until a garbage collection.
        self.read: Reader = lambda value, region: stored[value].read(region)
        self.reference_check = ReferenceCheck(node, self.read, Arithmetic.of(backend, kernel))

    def fault(
        self,
        step: Step,
        sample: Mapping[Value, Region] | None = None,
        blocks: BlockShapes | None = None,
    ) -> Fault | None:
        """The fault in the outputs, or None. If a `sample` fails, the full check decides."""
        node, kernel = self.launcher.node, self.launcher.kernel
        if communicates(node) or (sample and not self.reference_check.judge(sample, blocks)):
            return None
        verdict = self.reference_check.judge()
        if verdict:
            problem = "the kernel's result is wrong"
        elif not sample and any(map(self._has_dirty_padding, node.outputs)):
            problem = "the kernel leaves other values than zero in its output's padding"
        else:
            return None
        inputs, outputs = (
            [self.read(value, whole(value)).copy() for value in values]
            for values in (node.inputs, node.outputs)
        )
        return Fault.at(
            self.backend.name,
            step,
            node,
            verdict.members if verdict else (),
            kernel=kernel.name,
            kind="kernel",
            problem=problem,
            mismatch=verdict.mismatch if verdict else None,
            evidence=Evidence(self.backend, node, kernel, inputs, outputs),
        )

    def _has_dirty_padding(self, output: Value) -> bool:
        stored = self.stored[output]
        if output.nbytes(stored.layout) == output.nbytes() or not is_float(output.dtype):
            return False
        operands = (self.read(value, whole(value)) for value in self.stored)
        if not all(np.isfinite(array).all() for array in operands):  # NaN times zero is NaN
            return False
        return np.count_nonzero(stored.raw()) != np.count_nonzero(stored.read(whole(output)))

"""The arenas of calls that wait for their backward pass."""

from __future__ import annotations

import copy
import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, ref

from neonish.compiler.workspace import Workspace
from neonish.core.locks import fork_safe_lock

if TYPE_CHECKING:
    from neonish.backends.base import Backend
    from neonish.core.buffer import Buffer
    from neonish.core.tensor import Tensor
    from neonish.imperative.two_part import TwoPartProgram

    Placed = tuple[TwoPartProgram, list[list[Tensor]]]

_REMEMBERED_STEPS = 8


class Slot:
    """An arena for one paused call at a time, of any program.

    A call may *lease* its results to the caller instead of copying them out. If they are still in
    use at the next call, they keep their pages, the slot gets a new arena, and `on_overstay` is
    called.
    """

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self._twins: WeakKeyDictionary[TwoPartProgram, Placed] = WeakKeyDictionary()
        self._lease: Callable[[], Any] = _nothing
        self._leased: Sequence[Buffer] = ()
        self._on_overstay: Callable[[], None] = _nothing

    def place(self, program: TwoPartProgram) -> Placed:
        """`program` in this arena, and the captured tensors that each stage reads."""
        if self._lease() is not None:
            self.trim()
            self.workspace.release()
            self._on_overstay()
        self._lease, self._leased, self._on_overstay = _nothing, (), _nothing
        if program not in self._twins:
            twin = copy.copy(program)
            twin.plan = program.plan.twin(self.workspace)
            reads = [twin.plan.captured_by(stage) for stage in range(len(twin.plan.stages))]
            self._twins[program] = twin, reads
        return self._twins[program]

    def lease(self, token: Any, parts: Sequence[Buffer], on_overstay: Callable[[], None]) -> None:
        """Leave `parts` of the arena alone for as long as `token` exists."""
        self._lease, self._leased, self._on_overstay = ref(token), parts, on_overstay

    def trim(self) -> None:
        """Return the pages that are not leased to the OS."""
        self.workspace.discard(but=() if self._lease() is None else self._leased)

    def misfit(self, program: TwoPartProgram) -> tuple[float, bool]:
        """A sort key that prefers an arena of the program's own size, so small ones stay small."""
        ratio = (self.workspace.arena_bytes + 1) / (program.plan.arena_bytes + 1)
        return abs(math.log(ratio)), program not in self._twins


def _nothing() -> None:
    pass


class Arenas:
    """Lends slots, and keeps as many as any of the latest steps has needed at once."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._lock = fork_safe_lock()
        self._idle: list[Slot] = []
        self._lent = 0
        self._peaks = deque([0], maxlen=_REMEMBERED_STEPS)

    def lend(self, program: TwoPartProgram) -> Slot:
        with self._lock:
            self._lent += 1  # first, since garbage collection may bring a slot back meanwhile
            self._peaks[-1] = max(self._peaks[-1], self._lent)
            if not self._idle:
                return Slot(Workspace(self._backend))
            slot = min(reversed(self._idle), key=lambda one: one.misfit(program))
            self._idle.remove(slot)
            return slot

    def take_back(self, slot: Slot) -> None:
        with self._lock:
            self._idle.append(slot)
            self._lent -= 1
            if not self._lent:
                kept = max(self._peaks)
                for spare in self._idle[:-kept]:
                    spare.trim()  # a lease would keep all of it
                del self._idle[:-kept]
                self._peaks.append(0)

    def trim(self) -> None:
        """Return the pages of the idle slots to the OS."""
        with self._lock:
            for slot in list(self._idle):
                slot.trim()

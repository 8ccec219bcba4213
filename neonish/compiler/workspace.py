"""The memory that a function's plans share, so that a new shape needs next to none of its own."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING
from weakref import WeakSet, WeakValueDictionary

from neonish.core.buffer import Buffer

if TYPE_CHECKING:
    from neonish.backends.base import Backend
    from neonish.compiler.plan import Plan


class Workspace:
    """One arena for plans that never run at the same time, and one copy of each of their constants.

    The arena is as large as the largest plan needs. When it grows, the plans let go of the old one.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.constant_bytes = 0  # allocated so far
        self._arena: Buffer | None = None
        self._bound: WeakSet[Plan] = WeakSet()
        self._constants: WeakValueDictionary[Hashable, Buffer] = WeakValueDictionary()

    @property
    def arena_bytes(self) -> int:
        return self._arena.nbytes if self._arena else 0

    def arena_for(self, plan: Plan) -> Buffer:
        if self._arena is None or self._arena.nbytes < plan.arena_bytes:
            self.release()
            self._arena = self.backend.allocate(plan.arena_bytes, pooled=False)
        self._bound.add(plan)
        return self._arena

    def release(self) -> None:
        """Free the arena, until a plan needs it again."""
        self._arena = None
        while self._bound:
            self._bound.pop().unbind()

    def discard(self, but: Iterable[Buffer] = ()) -> None:
        """Return the arena's pages to the OS, except for some parts. The plans stay bound."""
        if arena := self._arena:
            kept = sorted((part.address - arena.address, part.nbytes) for part in but)
            offset = 0
            for start, nbytes in [*kept, (arena.nbytes, 0)]:
                self.backend.discard(arena.part(offset, max(start - offset, 0)))
                offset = max(offset, start + nbytes)

    def constant(self, key: Hashable, nbytes: int) -> Buffer:
        """Memory that lasts while a plan uses it. Plans that give one key must write one value."""
        buffer = self._constants.get((key, nbytes))
        if buffer is None:
            buffer = self._constants[key, nbytes] = self.backend.allocate(nbytes, pooled=False)
            self.constant_bytes += nbytes
        return buffer

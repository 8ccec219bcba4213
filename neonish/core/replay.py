"""Library state outside the graph that a compiled function reads or changes.

Examples are which gradients are fresh, and values gathered from other workers. Code that depends on
such state declares it during tracing. Outside a trace these calls record nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from neonish.core.context import context, holding
from neonish.workers import world

T = TypeVar("T")


@dataclass
class Notes:
    """The assumptions, side effects and gathered values that one trace declared."""

    assumptions: list[Callable[[], bool]] = field(default_factory=list)
    effects: list[Callable[[], None]] = field(default_factory=list)
    agreements: dict[Hashable, list[Any]] = field(default_factory=dict)  # may be filled beforehand
    agreements_made: int = 0
    ran_backward: bool = False
    serial: int | None = None  # the same on every rank, if the ranks traced it together


_notes: ContextVar[Notes | None] = ContextVar("notes", default=None)


def taking(notes: Notes) -> AbstractContextManager[Notes]:
    return holding(_notes, notes)


def current() -> Notes:
    return (_notes.get() if context.trace else None) or Notes()


def assume(condition: Callable[[], bool]) -> None:
    """Replay the open trace only while `condition` holds."""
    current().assumptions.append(condition)


def after_replay(effect: Callable[[], None]) -> None:
    current().effects.append(effect)


def agree(purpose: str, item: T) -> list[T]:
    """Gather every rank's `item`.

    A trace that depends on them is replayed on all ranks or on none.
    """
    notes = current()
    key = notes.agreements_made, purpose
    notes.agreements_made += 1
    if key not in notes.agreements:
        notes.agreements[key] = world().all_gather(item, purpose)
    return notes.agreements[key]

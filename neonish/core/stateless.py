"""Forward passes that stand alone, as those of an exported model do."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_stateless = ContextVar("stateless", default=False)


@contextmanager
def stateless() -> Iterator[None]:
    """Have layers that carry state between batches start from zeros, and keep nothing."""
    token = _stateless.set(True)
    try:
        yield
    finally:
        _stateless.reset(token)


def is_stateless() -> bool:
    return _stateless.get()

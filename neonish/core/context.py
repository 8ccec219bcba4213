"""The thread-local context of an op call: backend, mode, open trace and current layer."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from neonish.core.graph import Origin
from neonish.errors import Phase

if TYPE_CHECKING:
    from neonish.backends.base import Backend
    from neonish.core.trace import Trace

T = TypeVar("T")
Stream = Literal["training", "inference"]


class Context(threading.local):
    def __init__(self) -> None:
        self.backends: list[Backend] = []  # the open `with backend:` blocks
        self.recording = False
        self.training = False
        self.stream: Stream | None = None  # set if each batch continues the previous one
        self.stateless = False
        self.trace: Trace | None = None
        self.origin = Origin()

    @property
    def mode(self) -> Hashable:
        """The fields that affect what a layer computes. They are part of a plan's cache key."""
        return self.training, self.stream, self.stateless


context = Context()
_default_backend: Backend | None = None


@contextmanager
def scoped(**changes: Any) -> Iterator[None]:
    """Change fields of the context for the length of a block."""
    before = {name: getattr(context, name) for name in changes}
    vars(context).update(changes)
    try:
        yield
    finally:
        vars(context).update(before)


@contextmanager
def holding(variable: ContextVar[Any], value: T) -> Iterator[T]:
    """Give a context variable this value for the length of a block."""
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


def attributed_to(layer: str | None, phase: Phase | None = None) -> AbstractContextManager[None]:
    """Name `layer` as the origin of the ops in a block."""
    return scoped(origin=Origin((layer,) if layer else (), phase or context.origin.phase))


def stateless() -> AbstractContextManager[None]:
    """Make layers that carry state between batches start from zeros and store nothing."""
    return scoped(stateless=True)


def set_default_backend(backend: Backend | None) -> None:
    global _default_backend
    _default_backend = backend


def find_backend() -> Backend | None:
    return context.backends[-1] if context.backends else _default_backend


def current_backend() -> Backend:
    """The backend of the innermost `with backend:` block, or else that of `gen_backend`."""
    backend = find_backend()
    if backend is None:
        raise RuntimeError("there is no backend yet: call neonish.backends.gen_backend() first")
    return backend

"""Defer Ctrl-C and SIGTERM until training is between two steps."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Iterable
from typing import Any

#: `timeout` and `mpiexec` can deliver one request twice, so a repeat counts only after this long.
REPEAT_SECONDS = 1.0
#: What a job scheduler sends, and a terminal that is closed.
TERMINATING = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


class DeferredSignals:
    """Inside its block a signal only sets `pending`, and it takes effect when the block ends.

    A second signal takes effect at once.
    """

    def __init__(self, numbers: Iterable[signal.Signals]) -> None:
        self.pending: int | None = None
        self._numbers = numbers
        self._handlers: dict[int, Any] = {}
        self._received = 0.0

    def __enter__(self) -> DeferredSignals:
        if threading.current_thread() is threading.main_thread():
            for number in self._numbers:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._handlers[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *exception: object) -> None:
        while self._handlers:
            signal.signal(*self._handlers.popitem())
        number, self.pending = self.pending, None
        if number:
            signal.raise_signal(number)

    def waited(self) -> float:
        """The seconds for which a signal has been pending, or 0."""
        return time.monotonic() - self._received if self.pending else 0.0

    def _receive(self, number: int, frame: object) -> None:
        if self.pending is None:
            self.pending, self._received = number, time.monotonic()
        elif self.waited() > REPEAT_SECONDS:
            self.pending = number
            self.__exit__()

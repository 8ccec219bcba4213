"""Check that a trace is still valid, and warn if checking or retracing keeps costing time."""

from __future__ import annotations

import warnings
from typing import Any
from weakref import WeakKeyDictionary

from neonish.core.dependencies import Dependencies
from neonish.core.guards import first_failing
from neonish.core.revision import Revised
from neonish.core.side_effects import located, placeholders_in
from neonish.errors import SlowPathWarning

#: Warn after this many traces in a row that were each replayed at most once. Fewer may just be a
#: user trying out settings.
RETRACES_TO_WARN = 5


class _History:
    """The retraces and warnings of one backend."""

    def __init__(self) -> None:
        # By cause: consecutive traces that it invalidated at once.
        self.streaks: dict[str, int] = {}
        self.warned: set[str] = set()

    def warn_once(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            warnings.warn(message, SlowPathWarning, stacklevel=2)


_histories: WeakKeyDictionary[Any, _History] = WeakKeyDictionary()


class Validity:
    """The revisions and guards of one trace."""

    def __init__(self, state: Dependencies, is_reusable: bool = True) -> None:
        self.watched = list(state.watched.values())
        # A placeholder was stored by the function itself during the trace, so it needs no guard.
        self.guards = [guard for guard in state.read.values() if not placeholders_in(guard.value)]
        self._revision = Revised.latest
        self._is_valid = is_reusable
        self._checks = 0
        self._history = _histories.setdefault(state.backend, _History())
        self._streaks = dict(self._history.streaks)
        for source in state.large:
            self._history.warn_once(
                f"{located(source)} is large, and is checked for changes before every call. Keep "
                "it in a tensor, made once with backend.array, or make it a tuple or a read-only "
                "array"
            )

    def check(self) -> bool:
        if self._revision != Revised.latest:
            latest = Revised.latest  # read once, since another thread may advance it
            for watched in self.watched:
                if watched.revised_since(self._revision):
                    return self._invalidate(_revised_setting(watched))
            self._revision = latest
        if self.guards and (guard := first_failing(self.guards)):
            return self._invalidate(located(guard.source))
        self._checks += 1
        return self._is_valid

    def _invalidate(self, cause: str | None) -> bool:
        was_valid, self._is_valid = self._is_valid, False
        if was_valid and cause:
            streak = self._streaks.get(cause, 0) + 1 if self._checks <= 1 else 0
            self._history.streaks[cause] = streak
            if streak >= RETRACES_TO_WARN:
                self._history.warn_once(
                    f"{cause} changes at every step, and each change means tracing and compiling "
                    "again. Keep the value in a tensor, and update that with tensor.set(value)"
                )
        return False


def _revised_setting(watched: Revised) -> str | None:
    owner = getattr(watched, "name", None) or type(watched).__name__
    return watched._revised_attribute and f"`{owner}.{watched._revised_attribute}`"

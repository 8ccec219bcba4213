"""`neonish.logger`: a standard logger with neon's `display`, for what is always to be shown."""

from __future__ import annotations

import logging
from typing import Any

DISPLAY = 41  # above ERROR, so that no level of verbosity hides it
logging.addLevelName(DISPLAY, "DISPLAY")


class _Logger(logging.Logger):
    """A standard logger, with neon's `display`."""

    def display(self, message: object, *args: Any, **kwargs: Any) -> None:
        """Log at the level DISPLAY. Until logging is configured, that prints to stderr."""
        kwargs.setdefault("stacklevel", 2)
        self.log(DISPLAY, message, *args, **kwargs)


def _logger() -> _Logger:
    found = logging.getLogger("neonish")
    found.__class__ = _Logger  # setLoggerClass would reach other libraries' loggers too
    assert isinstance(found, _Logger)
    return found


logger = _logger()

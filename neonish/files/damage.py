"""Error handling and size limits for reading a damaged or untrusted file."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

#: Weights up to this size are always allocated, so that an error can show both shapes.
_HARMLESS_VALUES = 1 << 22
_FROM_BAD_DATA = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    ArithmeticError,
    MemoryError,
    RecursionError,
    NotImplementedError,
)


@contextmanager
def reported_as(problem: str) -> Iterator[None]:
    """Turn the errors that a block raises on unchecked data into a ValueError."""
    try:
        yield
    except _FROM_BAD_DATA as error:
        cause = str(error)
        if isinstance(error, KeyError):
            cause = f"it lacks the entry {error}"
        elif isinstance(error, (AttributeError, IndexError)):
            cause = f"an entry has the wrong form ({error})"
        raise ValueError(f"{problem}: {cause}") from error


def most_values(arrays: Iterable[Any]) -> int:
    """An upper bound on the size of a parameter that these arrays can fill."""
    return max(sum(map(np.size, arrays)), _HARMLESS_VALUES)

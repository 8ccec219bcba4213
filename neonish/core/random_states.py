"""The random states in use and the numbering of their streams, both of which `rng_reset` resets."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from neonish.core.tensor import Tensor

#: The highest stream that each backend has given to a layer.
last_stream: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
_states: WeakValueDictionary[int, Tensor] = WeakValueDictionary()


def tracked(state: Tensor) -> Tensor:
    """Make a state, [seed, stream, calls], known to `restart_streams`."""
    _states[id(state)] = state
    return state


def restart_streams(backend: Any) -> None:
    """Take every stream back to its first draw, and number those of new layers from the start."""
    last_stream.pop(backend, None)
    for state in [backend.random_state, *_states.values()]:
        if state.backend is backend:
            state.set(state.get() * np.array([1, 1, 0]))

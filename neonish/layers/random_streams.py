"""A random stream for each layer that draws, so that no two of them draw the same masks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from neonish.core.random_states import last_stream, tracked
from neonish.core.tensor import Tensor

if TYPE_CHECKING:
    from neonish.backends.base import Backend
    from neonish.layers.base import Layer


def new_random_state(layer: Layer) -> Tensor:
    """[seed, stream, calls], as `neonish.ops.random` reads it.

    In a model, streams are numbered by a counter for each backend, so the backend's generator is
    used only for the weights. A layer outside a model has no position, and draws its number.
    """
    be = layer.be
    stream = _next_stream(be, layer.position) if layer.position else be.rng.randint(2**16, 2**31)
    return tracked(be.array([be.rng_seed, stream, 0], np.int64))


def separate_streams(root: Layer) -> None:
    """Give a new stream to each layer that shares one with another, as copied layers do."""
    found = (layer.tensors().get("random_state") for layer in root.walk())
    states = {state: state.get() for state in found if state is not None and state.shape == (3,)}
    last = max((int(values[1]) for values in states.values()), default=0)
    taken = set()
    for state, (seed, stream, calls) in states.items():
        if (seed, stream) in taken:
            state.set(np.array([seed, _next_stream(state.backend, last + 1), calls]))
        taken.add((seed, stream))


@contextmanager
def restoring_streams(backend: Backend) -> Iterator[None]:
    """Restore the stream counter after a block, so that its layers do not change later masks."""
    last = last_stream.get(backend, 0)
    try:
        yield
    finally:
        last_stream[backend] = last


def _next_stream(backend: Backend, least: int) -> int:
    stream = last_stream[backend] = max(least, last_stream.get(backend, 0) + 1)
    return stream

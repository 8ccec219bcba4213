"""A parameter's initial values, drawn and written block by block so that no copy of it is held."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import numpy as np

from neonish.core.context import holding
from neonish.core.graph import Value
from neonish.core.layout import Shape
from neonish.core.tensor import Tensor
from neonish.initializers import Constant, Initializer

if TYPE_CHECKING:
    from neonish.layers.base import Layer

_STRIP_ROWS = 16  # 16 float32 values fill a cache line of the transpose

_most_values: ContextVar[float] = ContextVar("most_values", default=math.inf)
_skipped: ContextVar[bool] = ContextVar("initial_values_skipped", default=False)
_unwritten: ContextVar[bool] = ContextVar("parameters_unwritten", default=False)
_matrix_type: ContextVar[np.dtype | None] = ContextVar("matrix_type", default=None)


@contextmanager
def parameters_within(values: int) -> Iterator[None]:
    """In a block whose sizes come from a file, refuse a parameter of more than `values`."""
    with holding(_most_values, values):
        yield


@contextmanager
def without_initial_values(matrices: np.dtype | None = None) -> Iterator[None]:
    """Have the library's layers start at zero and draw nothing, since weights will be loaded.

    A custom layer still gets its values, since it may keep them where loading does not reach.
    Given a type of `matrices`, a transformer's have it, and are left uninitialised.
    """
    with holding(_skipped, True), holding(_matrix_type, matrices):
        yield


@contextmanager
def left_unwritten(matrices: np.dtype | None = None) -> Iterator[None]:
    """Leave the parameters made in a block uninitialised. The caller must write all of them.

    A transformer's matrices get the type `matrices`, by default the backend's.
    """
    with holding(_unwritten, True), holding(_matrix_type, matrices):
        yield


def matrix_type() -> np.dtype | None:
    return _matrix_type.get()


def as_shape(shape: int | Iterable[int]) -> Shape:
    return tuple(np.atleast_1d(shape).astype(int).tolist())  # type: ignore[arg-type]


def initial_blocks(layer: Layer, shape: Shape, init: Any) -> Iterator[np.ndarray]:
    """What `init` gives for a shape, as consecutive blocks of rows. A vector is a column."""
    if isinstance(init, type):
        raise TypeError(f"an initializer is an object: write {init.__name__}(...)")
    if math.prod(shape) > _most_values.get():
        raise ValueError(f"weights of the shape {shape} are more than the file holds")
    if _unwritten.get():
        return iter(())
    if _skipped.get() and type(layer).__module__.startswith("neonish."):
        init = 0
    init = init if isinstance(init, Initializer) else Constant(init)
    return init._blocks((*shape, 1, 1)[: max(len(shape), 2)], layer.be)


def transposed(matrix: np.ndarray) -> np.ndarray:
    """A contiguous `matrix.T`, copied in strips: NumPy's copy misses the cache at each element."""
    result = np.empty(matrix.shape[::-1], matrix.dtype)
    for first in range(0, len(matrix), _STRIP_ROWS):
        result[:, first : first + _STRIP_ROWS] = matrix[first : first + _STRIP_ROWS].T
    return result


def write_blocks(tensor: Tensor, blocks: Iterable[np.ndarray], first_row: int = 0) -> None:
    """Write arrays one after the other into a contiguous tensor."""
    offset_bytes = first_row * math.prod(tensor.shape[1:]) * tensor.dtype.itemsize
    for block in blocks:
        value = Value(block.shape, tensor.dtype)
        tensor.backend.write(tensor.buffer.part(offset_bytes, value.nbytes()), value, block)
        offset_bytes += value.nbytes()

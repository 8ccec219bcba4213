"""Initializers. They draw on the host, so that a seed gives the same weights on every backend.

Their formulae refer to a matrix of (rows, columns), as neon stored it: (outputs, inputs) for a
dense layer, but (inputs * window, filters) for a convolution.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from neonish.core.configurable import Configurable
from neonish.core.dtypes import is_float
from neonish.core.layout import Shape
from neonish.core.tensor import Tensor

if TYPE_CHECKING:
    from neonish.backends.base import Backend

Matrix = tuple[int, int]

BLOCK_VALUES = 1 << 18  # drawn at once, in float64


class Initializer(Configurable):
    """Subclasses write `draw`, or as in neon `fill(param)`, with `self.be.rng` for randomness."""

    def __init__(self, name: str | None = None) -> None:
        self.name = name

    def draw(self, shape: Matrix, rng: np.random.RandomState) -> np.ndarray:
        """A matrix of starting values."""
        raise NotImplementedError(
            f"{type(self).__name__} must define draw(shape, rng) or fill(param)"
        )

    def fill(self, param: Tensor) -> None:
        """Overwrite a tensor, whose first axis is taken for the rows."""
        rows = param.shape[0] if param.shape else 1
        param.set(self.draw((rows, param.size // rows), param.backend.rng).reshape(param.shape))

    def _blocks(self, shape: Shape, backend: Backend) -> Iterator[np.ndarray]:
        """The values for a shape, as a matrix in consecutive blocks of rows."""
        matrix = shape[0], math.prod(shape[1:])
        if type(self).fill is Initializer.fill:
            yield from self._drawn_blocks(matrix, backend.rng)
        else:
            self.fill(tensor := backend.zeros(shape))
            yield tensor.get().reshape(matrix)

    def _drawn_blocks(self, shape: Matrix, rng: np.random.RandomState) -> Iterator[np.ndarray]:
        yield self.draw(shape, rng).reshape(shape)


class _Independent(Initializer):
    """Draws independent values, which are the same in blocks as all at once."""

    def _sample(self, shape: Matrix, rng: np.random.RandomState, size: Matrix) -> np.ndarray:
        """The next block of `size`, of a matrix of `shape`."""
        raise NotImplementedError

    def draw(self, shape: Matrix, rng: np.random.RandomState) -> np.ndarray:
        return self._sample(shape, rng, shape)

    def _drawn_blocks(self, shape: Matrix, rng: np.random.RandomState) -> Iterator[np.ndarray]:
        rows, columns = shape
        if type(self).draw is not _Independent.draw or rows * columns <= BLOCK_VALUES:
            yield from super()._drawn_blocks(shape, rng)
            return
        step = max(BLOCK_VALUES // columns, 1)
        for first in range(0, rows, step):
            yield self._sample(shape, rng, (min(step, rows - first), columns))


class Constant(Initializer):
    """One number everywhere, or a given array."""

    def __init__(self, val: Any = 0.0, name: str | None = None) -> None:
        super().__init__(name)
        self.val = val

    def draw(self, shape: Matrix, rng: np.random.RandomState) -> np.ndarray:
        return np.array(self._matrix(shape), np.float64)

    def _drawn_blocks(self, shape: Matrix, rng: np.random.RandomState) -> Iterator[np.ndarray]:
        is_stock = type(self).draw is Constant.draw
        yield self._matrix(shape) if is_stock else self.draw(shape, rng).reshape(shape)

    def _matrix(self, shape: Matrix) -> np.ndarray:
        """A view of the values, where that is possible."""
        values = np.asarray(self.val)
        values = values if is_float(values.dtype) else values.astype(np.float64)
        if values.size == 1:
            return np.broadcast_to(values.item(), shape)
        if values.size != math.prod(shape) or (
            values.ndim == 2 and 1 not in shape and values.shape != shape
        ):
            raise ValueError(f"the initial values have the shape {values.shape}, not {shape}")
        return values.reshape(shape)


class Array(Constant):
    """A given array, in the shape of the matrix."""

    def __init__(self, val: Any, name: str | None = None) -> None:
        super().__init__(val, name)


class Uniform(_Independent):
    """Uniform on [low, high)."""

    def __init__(self, low: float = 0.0, high: float = 1.0, name: str | None = None) -> None:
        super().__init__(name)
        self.low, self.high = low, high

    def _sample(self, shape: Matrix, rng: np.random.RandomState, size: Matrix) -> np.ndarray:
        return rng.uniform(self.low, self.high, size)


class Gaussian(_Independent):
    """Normal, with mean `loc` and standard deviation `scale`."""

    def __init__(self, loc: float = 0.0, scale: float = 1.0, name: str | None = None) -> None:
        super().__init__(name)
        self.loc, self.scale = loc, scale

    def _sample(self, shape: Matrix, rng: np.random.RandomState, size: Matrix) -> np.ndarray:
        return rng.normal(self.loc, self.scale, size)


class GlorotUniform(_Independent):
    """Uniform within sqrt(6 / (rows + columns))."""

    def _sample(self, shape: Matrix, rng: np.random.RandomState, size: Matrix) -> np.ndarray:
        bound = math.sqrt(6 / sum(shape))
        return rng.uniform(-bound, bound, size)


class _ByFan(_Independent):
    def __init__(self, local: bool = True, name: str | None = None) -> None:
        super().__init__(name)
        self.local = local

    def fan(self, shape: Matrix) -> int:
        return shape[0] if self.local else shape[1]


class Xavier(_ByFan):
    """Uniform within sqrt(3 / fan). The fan is the rows if `local`, and else the columns."""

    def _sample(self, shape: Matrix, rng: np.random.RandomState, size: Matrix) -> np.ndarray:
        bound = math.sqrt(3 / self.fan(shape))
        return rng.uniform(-bound, bound, size)


class Kaiming(_ByFan):
    """Normal, with deviation sqrt(2 / fan). The fan is the rows if `local`, and else the columns.

    So the fan-in is `Kaiming()` for a convolution, but `Kaiming(local=False)` for a dense layer.
    """

    def _sample(self, shape: Matrix, rng: np.random.RandomState, size: Matrix) -> np.ndarray:
        return rng.normal(0, math.sqrt(2 / self.fan(shape)), size)


class Orthonormal(Initializer):
    """`scale` times a random matrix whose rows, or columns if they are fewer, are orthonormal."""

    def __init__(self, scale: float = 1.1, name: str | None = None) -> None:
        super().__init__(name)
        self.scale = scale

    def draw(self, shape: Matrix, rng: np.random.RandomState) -> np.ndarray:
        left, _, right = np.linalg.svd(rng.normal(0, 1, shape), full_matrices=False)
        return self.scale * (left @ right)


class IdentityInit(_ByFan):
    """The identity, then columns of zeros."""

    def draw(self, shape: Matrix, rng: np.random.RandomState) -> np.ndarray:
        if shape[0] > shape[1]:
            raise ValueError(f"IdentityInit needs at least as many columns as rows, not {shape}")
        return np.eye(*shape)

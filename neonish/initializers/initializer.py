"""Initializers. They draw on the host, so that a seed gives the same weights on every backend.

Their formulae speak of a matrix of (rows, columns), as neon stored it: (outputs, inputs) for a
dense layer, but (inputs * window, filters) for a convolution.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from neonish.core.configurable import Configurable
from neonish.core.tensor import Tensor

Matrix = tuple[int, int]


class Initializer(Configurable):
    """Subclasses write `draw`, or as in neon `fill(param)`, with `self.be.rng` for randomness."""

    freezes_layer = False  # whether a layer that has this as its `init` is left out of training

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


class Constant(Initializer):
    """One number everywhere, or a given array."""

    def __init__(self, val: Any = 0.0, name: str | None = None) -> None:
        super().__init__(name)
        self.val = val

    def draw(self, shape: Matrix, rng: np.random.RandomState) -> np.ndarray:
        values = np.asarray(self.val, np.float64)
        if values.size == 1:
            return np.full(shape, values.item())
        if values.size != math.prod(shape) or (
            values.ndim == 2 and 1 not in shape and values.shape != shape
        ):
            raise ValueError(f"the initial values have the shape {values.shape}, not {shape}")
        return values.reshape(shape)


class Array(Constant):
    """A given array, in the shape of the matrix."""

    def __init__(self, val: Any, name: str | None = None) -> None:
        super().__init__(val, name)


class Uniform(Initializer):
    """Uniform on [low, high)."""

    def __init__(self, low: float = 0.0, high: float = 1.0, name: str | None = None) -> None:
        super().__init__(name)
        self.low, self.high = low, high

    def draw(self, shape: Matrix, rng: np.random.RandomState) -> np.ndarray:
        return rng.uniform(self.low, self.high, shape)


class Gaussian(Initializer):
    """Normal, with mean `loc` and standard deviation `scale`."""

    def __init__(self, loc: float = 0.0, scale: float = 1.0, name: str | None = None) -> None:
        super().__init__(name)
        self.loc, self.scale = loc, scale

    def draw(self, shape: Matrix, rng: np.random.RandomState) -> np.ndarray:
        return rng.normal(self.loc, self.scale, shape)


class GlorotUniform(Initializer):
    """Uniform within sqrt(6 / (rows + columns))."""

    def draw(self, shape: Matrix, rng: np.random.RandomState) -> np.ndarray:
        bound = math.sqrt(6 / sum(shape))
        return rng.uniform(-bound, bound, shape)


class _ByFan(Initializer):
    def __init__(self, local: bool = True, name: str | None = None) -> None:
        super().__init__(name)
        self.local = local

    def fan(self, shape: Matrix) -> int:
        return shape[0] if self.local else shape[1]


class Xavier(_ByFan):
    """Uniform within sqrt(3 / fan). The fan is the rows if `local`, and else the columns."""

    def draw(self, shape: Matrix, rng: np.random.RandomState) -> np.ndarray:
        bound = math.sqrt(3 / self.fan(shape))
        return rng.uniform(-bound, bound, shape)


class Kaiming(_ByFan):
    """Normal, with deviation sqrt(2 / fan). The fan is the rows if `local`, and else the columns.

    So the fan-in is `Kaiming()` for a convolution, but `Kaiming(local=False)` for a dense layer.
    """

    def draw(self, shape: Matrix, rng: np.random.RandomState) -> np.ndarray:
        return rng.normal(0, math.sqrt(2 / self.fan(shape)), shape)


class Orthonormal(Initializer):
    """`scale` times a random matrix whose rows, or columns if they are fewer, are orthonormal."""

    def __init__(self, scale: float = 1.1, name: str | None = None) -> None:
        super().__init__(name)
        self.scale = scale

    def draw(self, shape: Matrix, rng: np.random.RandomState) -> np.ndarray:
        left, _, right = np.linalg.svd(rng.normal(0, 1, shape), full_matrices=False)
        return self.scale * (left @ right)


class IdentityInit(_ByFan):
    """The identity, then columns of zeros. As in neon, a layer with this `init` is frozen."""

    freezes_layer = True

    def draw(self, shape: Matrix, rng: np.random.RandomState) -> np.ndarray:
        if shape[0] > shape[1]:
            raise ValueError(f"IdentityInit needs at least as many columns as rows, not {shape}")
        return np.eye(*shape)

"""Reductions."""

from __future__ import annotations

import numpy as np

from neonish.backends.reference import reference
from neonish.core.dtypes import is_float
from neonish.core.layout import Shape


@reference("sum")
def total(x: np.ndarray, axis: Shape) -> np.ndarray:
    # NumPy adds pairwise only along the last axis, so a float32 sum could lose many digits.
    return x.sum(axis, np.float64 if is_float(x.dtype) else x.dtype, keepdims=True)


@reference("max")
def largest(x: np.ndarray, axis: Shape) -> np.ndarray:
    return x.max(axis, keepdims=True)


@reference()
def argmax(x: np.ndarray, axis: Shape) -> np.ndarray:
    return x.argmax(axis[0], keepdims=True)


@reference()
def all_finite(*arrays: np.ndarray) -> bool:
    return all(np.isfinite(array).all() for array in arrays)

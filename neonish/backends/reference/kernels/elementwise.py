"""Elementwise ops. Most are NumPy's functions of the same name."""

from __future__ import annotations

import numpy as np

from neonish.backends.reference import reference
from neonish.core.layout import Shape

_AS_IN_NUMPY = """
    add subtract multiply divide power maximum minimum negative abs sign floor rint
    exp expm1 log log1p sqrt sin cos tanh
    equal not_equal less less_equal greater greater_equal isfinite
    logical_and logical_or logical_not where copy broadcast_to
    bitwise_and bitwise_or bitwise_xor left_shift right_shift fmod
"""
for _name in _AS_IN_NUMPY.split():
    reference(_name)(getattr(np, _name))


@reference()
def quotient(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a - np.fmod(a, b)) // b


@reference()
def cast(x: np.ndarray, dtype: str) -> np.ndarray:
    return x  # every result is converted to its value's type


@reference()
def full(shape: Shape, value: float, dtype: str) -> np.ndarray:
    return np.full(shape, value, dtype)

"""Sorting and running sums, along the last axis."""

from __future__ import annotations

import numpy as np

from neonish.backends.reference import reference
from neonish.core.dtypes import is_float


@reference()
def argsort(x: np.ndarray) -> np.ndarray:
    return x.argsort(kind="stable")


@reference()
def cumsum(x: np.ndarray) -> np.ndarray:
    return x.cumsum(-1, np.float64 if is_float(x.dtype) else x.dtype)

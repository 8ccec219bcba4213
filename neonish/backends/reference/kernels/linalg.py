"""Matrix products."""

from __future__ import annotations

import numpy as np

from neonish.backends.reference import reference


@reference()
def matmul(a: np.ndarray, b: np.ndarray, transpose_a: bool, transpose_b: bool) -> np.ndarray:
    return (a.swapaxes(-1, -2) if transpose_a else a) @ (b.swapaxes(-1, -2) if transpose_b else b)


@reference()
def linear(x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
    y = np.tensordot(x, weight, (-1, 1))
    return y if bias is None else y + bias

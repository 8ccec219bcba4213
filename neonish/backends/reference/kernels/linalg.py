"""Matrix products."""

from __future__ import annotations

import math

import numpy as np

from neonish.backends.reference import reference

LONGEST_RUN = 1 << 15


def product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`a @ b`, a great depth in runs. In BLAS's one sum, the roundings of equal terms pile up."""
    depth = a.shape[-1]
    if depth <= LONGEST_RUN:
        return a @ b
    runs = (slice(start, start + LONGEST_RUN) for start in range(0, depth, LONGEST_RUN))
    total = sum((a[..., run] @ b[..., run, :]).astype(np.float64) for run in runs)
    return np.asarray(total, a.dtype)


@reference()
def matmul(a: np.ndarray, b: np.ndarray, transpose_a: bool, transpose_b: bool) -> np.ndarray:
    return product(
        a.swapaxes(-1, -2) if transpose_a else a, b.swapaxes(-1, -2) if transpose_b else b
    )


@reference()
def linear(x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    y = product(rows, weight.T).reshape(*x.shape[:-1], len(weight))
    return y if bias is None else y + bias

"""Matrix multiplication."""

from __future__ import annotations

import math

import numpy as np

from neonish.backends.reference import reference

#: This many equal terms stay within 1e-5 of their sum in float32, even when added one by one.
K_BLOCK = 512


def blocked_matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`a @ b`, summed in blocks of K, since BLAS's own error depends on the shape and the CPU."""
    depth = a.shape[-1]
    if depth <= K_BLOCK or np.result_type(a, b) != np.float32:
        return a @ b
    runs = (slice(start, start + K_BLOCK) for start in range(0, depth, K_BLOCK))
    parts = (a[..., run] @ b[..., run, :] for run in runs)
    total = next(parts).astype(np.float64)
    for part in parts:
        total += part
    return total.astype(np.float32)


@reference()
def matmul(a: np.ndarray, b: np.ndarray, transpose_a: bool, transpose_b: bool) -> np.ndarray:
    return blocked_matmul(
        a.swapaxes(-1, -2) if transpose_a else a, b.swapaxes(-1, -2) if transpose_b else b
    )


@reference()
def linear(x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    y = blocked_matmul(rows, weight.T).reshape(*x.shape[:-1], len(weight))
    return y if bias is None else y + bias

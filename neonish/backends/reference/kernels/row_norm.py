"""Layer normalisation. The formulae are derived in `neonish.ops.row_norm`."""

from __future__ import annotations

import numpy as np

from neonish.backends.reference import reference


def _row_means(x: np.ndarray) -> np.ndarray:
    return x.sum(-1, np.float64, keepdims=True) / x.shape[-1]


def _standardized(x: np.ndarray, eps: float) -> tuple[np.ndarray, np.ndarray]:
    centred = x - _row_means(x)
    r = 1 / np.sqrt(_row_means(centred * centred) + eps)
    return centred * r, r


@reference()
def layer_norm(x: np.ndarray, weight: np.ndarray, bias: np.ndarray, eps: float) -> np.ndarray:
    return _standardized(x, eps)[0] * weight + bias


@reference()
def layer_norm_grad(
    dy: np.ndarray, x: np.ndarray, weight: np.ndarray, eps: float
) -> tuple[np.ndarray, ...]:
    (z, r), g, rows = _standardized(x, eps), dy * weight, tuple(range(x.ndim - 1))
    dx = r * (g - _row_means(g) - z * _row_means(g * z))
    return dx, (dy * z).sum(rows), dy.sum(rows, np.float64)

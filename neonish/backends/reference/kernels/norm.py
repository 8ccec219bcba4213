"""Batch normalisation. The formulae are derived in `neonish.ops.norm`."""

from __future__ import annotations

import numpy as np

from neonish.backends.reference import reference


def _along_channels(x: np.ndarray, *vectors: np.ndarray) -> list[np.ndarray]:
    return [vector.reshape((-1,) + (1,) * (x.ndim - 2)) for vector in vectors]


def _channel_sums(x: np.ndarray) -> np.ndarray:
    return x.sum((0, *range(2, x.ndim)), np.float64)


@reference()
def batch_moments(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    count = x.size // x.shape[1]
    mean = _channel_sums(x) / count
    return mean, _channel_sums((x - _along_channels(x, mean)[0]) ** 2) / count


@reference()
def batch_norm(x: np.ndarray, *vectors: np.ndarray, eps: float, training: bool) -> np.ndarray:
    mean, var, weight, bias = _along_channels(x, *vectors)
    return (x - mean) * (weight / np.sqrt(var + eps)) + bias


@reference()
def batch_norm_param_grads(
    dy: np.ndarray, x: np.ndarray, mean: np.ndarray, var: np.ndarray, eps: float
) -> tuple[np.ndarray, np.ndarray]:
    centred = x - _along_channels(x, mean)[0]
    return _channel_sums(dy * centred) / np.sqrt(var + eps), _channel_sums(dy)


@reference()
def batch_norm_input_grad(
    dy: np.ndarray, x: np.ndarray, *vectors: np.ndarray, eps: float
) -> np.ndarray:
    mean, var, weight, mean_dweight, mean_dbias = _along_channels(x, *vectors)
    r = 1 / np.sqrt(var + eps)
    return weight * r * (dy - mean_dbias - (x - mean) * (r * mean_dweight))

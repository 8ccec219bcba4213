"""Activation functions, softmax and cross-entropy."""

from __future__ import annotations

import math

import numpy as np

from neonish.backends.reference import reference

_erfc = np.vectorize(math.erfc, otypes=[np.float64])  # NumPy has none of its own
_TANH_SCALE, _TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715


reference("erf")(np.vectorize(math.erf, otypes=[np.float64]))


@reference()
def relu(x: np.ndarray) -> np.ndarray:
    return np.maximum(x, 0)


@reference()
def relu_grad(dy: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.where(y <= 0, 0, dy)


@reference()
def sigmoid(x: np.ndarray) -> np.ndarray:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


@reference()
def softplus(x: np.ndarray) -> np.ndarray:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def _gelu_share(x: np.ndarray, approximate: str) -> np.ndarray:
    if approximate == "tanh":  # (1 + tanh(u)) / 2 = sigmoid(2u)
        return sigmoid(2 * _TANH_SCALE * (x + _TANH_CUBIC * x * x * x))
    return _erfc(-x / math.sqrt(2)) / 2


@reference()
def gelu(x: np.ndarray, approximate: str) -> np.ndarray:
    return x * _gelu_share(x, approximate)


@reference()
def gelu_grad(dy: np.ndarray, x: np.ndarray, approximate: str) -> np.ndarray:
    share = _gelu_share(x, approximate)
    if approximate == "tanh":
        slope = share * (1 - share) * 2 * _TANH_SCALE * (1 + 3 * _TANH_CUBIC * x * x)
    else:
        slope = np.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    return dy * (share + x * slope)


@reference()
def log_softmax(x: np.ndarray, axis: int) -> np.ndarray:
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


@reference()
def softmax(x: np.ndarray, axis: int) -> np.ndarray:
    weights = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return weights / weights.sum(axis, keepdims=True)


def _hits(labels: np.ndarray, classes: int, ignore_index: int | None) -> np.ndarray:
    """One-hot rows; all false for a label that is ignored or out of range."""
    labels = labels[..., None]
    return (labels == np.arange(classes)) & (labels != ignore_index)


@reference()
def cross_entropy(logits: np.ndarray, labels: np.ndarray, ignore_index: int | None) -> np.ndarray:
    hits = _hits(labels, logits.shape[-1], ignore_index)
    return np.where(hits, -log_softmax(logits, -1), 0).sum(-1)


@reference()
def cross_entropy_grad(
    logits: np.ndarray, labels: np.ndarray, dy: np.ndarray, ignore_index: int | None
) -> np.ndarray:
    hits = _hits(labels, logits.shape[-1], ignore_index)
    return np.where(hits.any(-1, keepdims=True), (softmax(logits, -1) - hits) * dy[..., None], 0)

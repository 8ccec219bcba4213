"""Convolution as im2col and a matmul."""

from __future__ import annotations

import math

import numpy as np

from neonish.backends.reference import reference
from neonish.backends.reference.kernels.linalg import blocked_matmul
from neonish.backends.reference.kernels.windows import Windows
from neonish.core.layout import Shape
from neonish.ops.conv import CONVOLUTIONS, TRANSPOSED_CONVOLUTIONS, convolved_sizes, restored_sizes


def _columns(x: np.ndarray, taps: Shape, counts: Shape, groups: int, **window: Shape) -> np.ndarray:
    """(N, groups, C / groups * cells, windows)"""
    cells = Windows(x.shape[2:], counts, taps, **window).gather(x)
    return cells.reshape(len(x), groups, x.shape[1] // groups * math.prod(taps), math.prod(counts))


def _as_rows(w: np.ndarray, groups: int) -> np.ndarray:
    """(groups, K / groups, C / groups * cells)"""
    return w.reshape(groups, len(w) // groups, -1)


def _by_group(y: np.ndarray, groups: int) -> np.ndarray:
    """(N, groups, K / groups, windows)"""
    return y.reshape(len(y), groups, y.shape[1] // groups, math.prod(y.shape[2:]))


def _biased(y: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
    return y if bias is None else y + bias.reshape((-1,) + (1,) * (y.ndim - 2))


@reference(*CONVOLUTIONS)
def conv(
    x: np.ndarray, w: np.ndarray, bias: np.ndarray | None = None, *, groups: int, **window: Shape
) -> np.ndarray:
    counts = convolved_sizes(x.shape[2:], w.shape[2:], **window)
    y = blocked_matmul(_as_rows(w, groups), _columns(x, w.shape[2:], counts, groups, **window))
    return _biased(y.reshape(len(x), len(w), *counts), bias)


@reference()
def conv_input_grad(
    dy: np.ndarray, w: np.ndarray, shape: Shape, groups: int, **window: Shape
) -> np.ndarray:
    taps, counts = w.shape[2:], dy.shape[2:]
    columns = blocked_matmul(_as_rows(w, groups).swapaxes(1, 2), _by_group(dy, groups))
    cells = columns.reshape(*shape[:2], math.prod(taps), *counts)
    return Windows(shape[2:], counts, taps, **window).scatter(cells)


@reference()
def conv_weight_grad(
    x: np.ndarray, dy: np.ndarray, shape: Shape, groups: int, **window: Shape
) -> np.ndarray:
    columns = _columns(x, shape[2:], dy.shape[2:], groups, **window)
    dw = np.zeros((groups, shape[0] // groups, columns.shape[2]), np.float64)
    for sample_dy, sample_columns in zip(_by_group(dy, groups), columns, strict=True):
        dw += blocked_matmul(sample_dy, sample_columns.swapaxes(1, 2))
    return dw.reshape(shape)


@reference(*TRANSPOSED_CONVOLUTIONS)
def conv_transpose(
    x: np.ndarray, w: np.ndarray, bias: np.ndarray | None = None, *, groups: int, **window: Shape
) -> np.ndarray:
    shape = (len(x), w.shape[1] * groups, *restored_sizes(x.shape[2:], w.shape[2:], **window))
    del window["output_padding"]
    return _biased(conv_input_grad(x, w, shape, groups, **window), bias)

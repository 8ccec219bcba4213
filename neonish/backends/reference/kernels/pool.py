"""Pooling."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from neonish.backends.reference import reference
from neonish.backends.reference.kernels.windows import Windows
from neonish.core.layout import Shape
from neonish.ops.pool import AVG_POOLS, MAX_POOLS, pooled_sizes


def _windows(shape: Shape, attrs: dict[str, Any]) -> Windows:
    sizes, taps = shape[2:], attrs["kernel_size"]
    dilation = attrs.get("dilation", (1,) * len(sizes))
    return Windows(
        sizes, pooled_sizes(sizes, **attrs), taps, attrs["stride"], attrs["padding"], dilation
    )


@reference(*MAX_POOLS)
def max_pool(x: np.ndarray, **attrs: Any) -> np.ndarray:
    return _windows(x.shape, attrs).gather(x, -np.inf).max(2)


@reference()
def max_pool_index(x: np.ndarray, **attrs: Any) -> np.ndarray:
    windows = _windows(x.shape, attrs)
    cells, real = windows.gather(x, -np.inf), windows.gather(np.ones((1, 1, *x.shape[2:]), bool))
    return (real & ((cells == cells.max(2, keepdims=True)) | np.isnan(cells))).argmax(2)


@reference()
def max_pool_grad(dy: np.ndarray, index: np.ndarray, shape: Shape, **attrs: Any) -> np.ndarray:
    cells = np.arange(math.prod(attrs["kernel_size"])).reshape((-1,) + (1,) * (dy.ndim - 2))
    return _windows(shape, attrs).scatter(np.where(index[:, :, None] == cells, dy[:, :, None], 0))


def _divisors(shape: Shape, dtype: np.dtype, attrs: dict[str, Any]) -> np.ndarray:
    """The cells that count in each window. Those that `ceil_mode` adds never do."""
    if attrs["divisor_override"]:
        return np.asarray(attrs["divisor_override"], dtype)
    sizes = shape[2:]
    axes = pooled_sizes(sizes, **attrs), attrs["kernel_size"], attrs["stride"], attrs["padding"]
    divisors = np.ones((), dtype)
    for size, count, taps, stride, padding in zip(sizes, *axes, strict=True):
        margin = padding if attrs["count_include_pad"] else 0
        starts = np.arange(count) * stride - padding
        cells = np.minimum(starts + taps, size + margin) - np.maximum(starts, -margin)
        divisors = np.multiply.outer(divisors, cells.astype(dtype))
    return divisors


@reference(*AVG_POOLS)
def avg_pool(x: np.ndarray, **attrs: Any) -> np.ndarray:
    return _windows(x.shape, attrs).gather(x).sum(2) / _divisors(x.shape, x.dtype, attrs)


@reference()
def avg_pool_grad(dy: np.ndarray, shape: Shape, **attrs: Any) -> np.ndarray:
    shares = (dy / _divisors(shape, dy.dtype, attrs))[:, :, None]
    cells = (*dy.shape[:2], math.prod(attrs["kernel_size"]), *dy.shape[2:])
    return _windows(shape, attrs).scatter(np.broadcast_to(shares, cells))

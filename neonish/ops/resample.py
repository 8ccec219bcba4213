"""Resizing (N, C, *spatial): interpolation and adaptive pooling.

All are separable. Along one axis, each output is made of a few inputs, its taps, whose positions
and weights follow from the sizes alone.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from neonish.core.tensor import Tensor
from neonish.ops.arrange import repeat
from neonish.ops.conv import Ints
from neonish.ops.elementwise import where
from neonish.ops.indexing import take_known
from neonish.ops.operands import Operand, as_tensor, floats, per_axis, refuse
from neonish.ops.pool import avg_pool2d

OutputSize = int | Sequence[int | None]

#: The number of spatial axes that each mode takes, or None for any
_MODES = {"nearest": None, "nearest-exact": None, "area": None}
_SMOOTH_MODES = {"linear": 1, "bilinear": 2, "trilinear": 3, "bicubic": 2}
_KEYS_A = -0.75  # the parameter of Keys' cubic kernel, as in PyTorch and OpenCV


def interpolate(
    input: Operand,
    size: Ints | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> Tensor:
    """Resize the spatial axes to `size`, or by `scale_factor`, without antialiasing.

    The modes are "nearest", "nearest-exact", "linear", "bilinear", "trilinear", "bicubic" and
    "area". With `align_corners`, the centres of the corner pixels coincide, and not their edges.
    """
    x, modes = as_tensor(input), _MODES | _SMOOTH_MODES
    ndim = x.ndim - 2
    if mode not in modes:
        raise refuse("interpolate", f"the mode is one of {', '.join(modes)}, not {mode!r}")
    if ndim < 1 or modes[mode] not in (None, ndim) or 0 in x.shape[2:]:
        raise refuse("interpolate", f"{mode!r} does not suit {x.shape}, which is (N, C, *spatial)")
    if align_corners is not None and mode in _MODES:
        raise refuse("interpolate", f"{mode!r} has no align_corners")
    if (size is None) == (scale_factor is None):
        raise refuse("interpolate", "give either size or scale_factor")
    if size is None:
        factors = np.asarray(scale_factor, float)
        if factors.shape not in ((), (ndim,)) or not np.isfinite(factors).all():
            raise refuse("interpolate", f"scale_factor takes 1 or {ndim} numbers, not {factors}")
        factors = np.broadcast_to(factors, ndim)
        size = np.floor(factors * x.shape[2:]).astype(int).tolist()
    sizes = per_axis("interpolate", "size", size, ndim, least=1)
    strides = np.divide(x.shape[2:], sizes) if scale_factor is None else 1 / factors
    if mode == "area":
        return _adaptive("interpolate", ndim, _window_means, x, sizes)
    for axis in reversed(range(2, x.ndim)):  # the last axis is the slowest, so resize it first
        count, stride = sizes[axis - 2], strides[axis - 2]
        if mode in _MODES:
            x = _nearest(x, axis, count, stride, 0.5 if mode == "nearest-exact" else 0)
        else:
            x = _smooth(floats(x)[0], axis, count, stride, bool(align_corners), mode == "bicubic")
    return x


def _nearest(x: Tensor, axis: int, count: int, stride: float, offset: float) -> Tensor:
    size = x.shape[axis]
    # Round in float32, as PyTorch does, so that pretrained models see the same pixels.
    places = np.float32(stride) * (np.arange(count) + offset).astype(np.float32)
    taps = np.minimum(places.astype(int), size - 1)
    is_exact = not offset and count in (size, 2 * size)  # there PyTorch disregards the factor
    if is_exact or np.array_equal(taps, np.repeat(np.arange(size), count // size)):
        return repeat(x, count // size, axis)
    return take_known(x, taps, axis)


def _smooth(x: Tensor, axis: int, count: int, stride: float, corners: bool, cubic: bool) -> Tensor:
    size = x.shape[axis]
    if count == size and (stride == 1 or not cubic):
        return x
    places = np.linspace(0, size - 1, count) if corners else (np.arange(count) + 0.5) * stride - 0.5
    taps = np.floor(places) + np.array([-1, 0, 1, 2] if cubic else [0, 1])[:, None]
    d, a = np.abs(taps - places), _KEYS_A
    keys = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a)
    weights = (keys if cubic else 1 - d).reshape(-1, count, *[1] * (x.ndim - 1 - axis))
    pairs = zip(np.clip(taps, 0, size - 1).astype(int), weights, strict=True)
    first, *others = (take_known(x, tap, axis) * weight for tap, weight in pairs)
    return sum(others, first)


def _windows(x: Tensor, axis: int, count: int) -> tuple[Tensor, np.ndarray]:
    """`x` with the axis split into (count, taps), and each window's length.

    A short window repeats its last element.
    """
    size, numbers = x.shape[axis], np.arange(count)[:, None]
    if size % count == 0:
        lengths = np.full((count, 1), size // count)
        return x.reshape(*x.shape[:axis], count, size // count, *x.shape[axis + 1 :]), lengths
    starts, ends = numbers * size // count, ((numbers + 1) * size + count - 1) // count
    taps = np.minimum(starts + np.arange((ends - starts).max()), ends - 1)
    return take_known(x, taps, axis), ends - starts


def _window_maxima(x: Tensor, axis: int, count: int) -> Tensor:
    return _windows(x, axis, count)[0].max(axis + 1)


def _window_means(x: Tensor, axis: int, count: int) -> Tensor:
    windows, lengths = _windows(x, axis, count)
    after = (1,) * (x.ndim - 1 - axis)
    if not (real := np.arange(windows.shape[axis + 1]) < lengths).all():
        windows = where(real.reshape(real.shape + after), windows, 0)
    return windows.sum(axis + 1) / lengths.reshape(count, *after)


def _adaptive(
    op: str, ndim: int, pool: Callable[[Tensor, int, int], Tensor], input: Operand, size: OutputSize
) -> Tensor:
    (x,) = floats(input)
    sizes = x.shape[-ndim:]
    if x.ndim not in (ndim + 1, ndim + 2) or not math.prod(sizes):
        raise refuse(op, f"the input needs {ndim} spatial axes, none empty, not {x.shape}")
    if isinstance(size, Sequence) and len(size) == ndim:
        size = [old if new is None else new for old, new in zip(sizes, size, strict=True)]
    counts = per_axis(op, "output_size", size, ndim, least=1)
    if pool is _window_means and ndim == 2 and not np.mod(sizes, counts).any():
        return avg_pool2d(x, np.floor_divide(sizes, counts).tolist())  # which takes any layout
    for axis, count in enumerate(counts, start=x.ndim - ndim):
        x = x if count == x.shape[axis] else pool(x, axis, count)
    return x


def _adaptive_pool(kind: str, ndim: int) -> Callable[[Operand, OutputSize], Tensor]:
    name = f"adaptive_{kind}_pool{ndim}d"
    pool, what = (_window_means, "mean") if kind == "avg" else (_window_maxima, "maximum")

    def function(input: Operand, output_size: OutputSize) -> Tensor:
        return _adaptive(name, ndim, pool, input, output_size)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = (
        f"The {what} of each of `output_size` windows that cover the input, in {ndim}-D."
    )
    return function


adaptive_avg_pool1d, adaptive_max_pool1d = _adaptive_pool("avg", 1), _adaptive_pool("max", 1)
adaptive_avg_pool2d, adaptive_max_pool2d = _adaptive_pool("avg", 2), _adaptive_pool("max", 2)
adaptive_avg_pool3d, adaptive_max_pool3d = _adaptive_pool("avg", 3), _adaptive_pool("max", 3)

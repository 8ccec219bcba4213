"""Reductions. In the table they keep the reduced axes, with size 1."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from neonish.core.dispatch import apply
from neonish.core.dtypes import BOOL, INT64, is_float, name_of
from neonish.core.graph import Value
from neonish.core.layout import Shape
from neonish.core.op import Gradient, Saved, define
from neonish.core.tensor import Tensor
from neonish.ops.axes import summed_along_axis, whole_along_axis
from neonish.ops.elementwise import broadcast_to, detach, exp, isfinite, log, sqrt, where
from neonish.ops.operands import Axes, Operand, as_tensor, floats, promote, refuse, sorted_axes
from neonish.ops.rules import along_later_axes, require, require_axes, require_sizes


def _reduced(x: Value, axis: Shape, dtype: np.dtype) -> Value:
    require_axes(x, *require_sizes("axis", axis))
    shape = tuple(1 if i in axis else size for i, size in enumerate(x.shape))
    return Value(shape, dtype)


def _infer_sum(x: Value, axis: Shape) -> Value:
    require(
        is_float(x.dtype) or x.dtype == INT64, f"it adds floats or int64, not {name_of(x.dtype)}"
    )
    return _reduced(x, axis, x.dtype)


def _infer_max(x: Value, axis: Shape) -> Value:
    y = _reduced(x, axis, x.dtype)
    if 0 in (x.shape[i] for i in axis):
        raise ValueError(f"the axes {axis} of {x.shape} hold no element to pick")
    return y


def _infer_argmax(x: Value, axis: Shape) -> Value:
    return Value(_infer_max(x, require_sizes("axis", axis, 1)).shape, INT64)


def _max_gradient(saved: Saved, dy: Tensor) -> Sequence[Gradient]:
    hits = (saved.inputs[0] == saved.output).astype(dy.dtype)
    return [hits * (dy / hits.sum(saved.attrs["axis"], keepdims=True))]


define(
    "sum",
    _infer_sum,
    lambda saved, dy: [broadcast_to(dy, saved.inputs[0].shape)],
    keeps_steps=along_later_axes,
    rounding="sum",
    autocast="reads",
    axes=summed_along_axis,
)
define(
    "max",
    _infer_max,
    _max_gradient,
    keeps_steps=along_later_axes,
    rounding="exact",
    axes=whole_along_axis,
)
define(
    "argmax", _infer_argmax, keeps_steps=along_later_axes, rounding="exact", axes=whole_along_axis
)
define("all_finite", lambda *values: Value((), BOOL), rounding="exact", autocast="reads")


def _reduce(op: str, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    axes = sorted_axes(op, axis, x.ndim)
    y = apply(op, x, axis=axes) if axes else x
    return y if keepdims else y.reshape([n for i, n in enumerate(x.shape) if i not in axes])


def sum(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The sum over some axes, or all. Integers and booleans add up as int64."""
    x = as_tensor(x)
    return _reduce("sum", x if is_float(x.dtype) else x.astype(INT64), axis, keepdims)


def mean(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The mean over some axes, or all."""
    (x,) = floats(x)
    count = math.prod(x.shape[i] for i in sorted_axes("mean", axis, x.ndim))
    return sum(x, axis, keepdims) / count


def var(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The biased variance. It takes two passes, so a large mean costs no precision."""
    (x,) = floats(x)
    return mean((x - mean(x, axis, keepdims=True)) ** 2, axis, keepdims)


def std(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The square root of `var`."""
    return sqrt(var(x, axis, keepdims))


def max(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The largest element. Ties share the gradient equally."""
    return _reduce("max", as_tensor(x), axis, keepdims)


def min(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The smallest element. Ties share the gradient equally."""
    x = as_tensor(x)
    return _mirrored(max(_mirrored(x), axis, keepdims)).astype(x.dtype)


def argmax(x: Operand, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The position of the first maximum (or the first NaN) along an axis, or in the flat tensor."""
    x = as_tensor(x)
    if axis is None:
        return argmax(x.reshape(-1), 0).reshape((1,) * x.ndim if keepdims else ())
    return _reduce("argmax", x, axis, keepdims)


def argmin(x: Operand, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The position of the first minimum."""
    return argmax(_mirrored(as_tensor(x)), axis, keepdims)


def any(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """True if any element is true, along some axes or all."""
    return sum(as_tensor(x, dtype=BOOL), axis, keepdims) > 0


def all(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """True if every element is true, along some axes or all."""
    return sum(~as_tensor(x, dtype=BOOL), axis, keepdims) == 0


def logsumexp(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """log(sum(exp(x))) over some axes or all, without overflow."""
    (x,) = floats(x)
    top = max(detach(x), axis, keepdims=True)
    top = where(isfinite(top), top, 0)
    total = sum(exp(x - top), axis, keepdims)
    return log(total) + top.reshape(total.shape)


def norm(x: Operand, ord: float | None = None, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """sum(|x| ** ord) ** (1 / ord) over some axes or all, by default with `ord` 2.

    `ord` may also be infinite, or 0 to count what is not zero. At 0 the gradient is 0.
    """
    (x,) = floats(x)
    # NumPy and PyTorch would take these for a matrix, whose 2-norm is its largest singular value.
    if ord is not None and len(sorted_axes("norm", axis, x.ndim)) == 2:
        raise refuse("norm", "there are no matrix norms; leave ord out, or reshape to vectors")
    power = 2 if ord is None else ord
    if math.isinf(power):
        return (max if power > 0 else min)(abs(x), axis, keepdims)
    if power in (0, 1):
        return sum(abs(x) if power else (x != 0).astype(x.dtype), axis, keepdims)
    total = sum(x * x if power == 2 else abs(x) ** power, axis, keepdims)
    if power < 0:
        return total ** (1 / power)
    safe = where(total == 0, 1, total)  # the root's derivative is infinite at 0
    return where(total == 0, 0, sqrt(safe) if power == 2 else safe ** (1 / power))


def all_finite(*tensors: Any) -> Tensor:
    """True if no element of any tensor is NaN or infinite."""
    return apply("all_finite", *(promote(x, at_least="float")[0] for x in tensors))


def _mirrored(x: Tensor) -> Tensor:
    """An order-reversing map that is its own inverse. -x would overflow at the least integer."""
    if is_float(x.dtype):
        return -x
    if x.dtype == np.uint64:
        return np.iinfo(np.uint64).max - x
    return -1 - (x if x.dtype.kind == "i" else x.astype(INT64))

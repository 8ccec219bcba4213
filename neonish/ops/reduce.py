"""Reductions. In the table they keep the reduced axes, with size 1."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from neonish.core.dispatch import apply
from neonish.core.graph import Value
from neonish.core.op import Gradient, Saved, define
from neonish.core.tensor import Tensor
from neonish.ops.elementwise import broadcast_to, sqrt
from neonish.ops.operands import (
    BOOL,
    INT64,
    Axes,
    Operand,
    as_tensor,
    floats,
    is_float,
    promote,
    sorted_axes,
)


def _infer_sum(x: Value, axis: tuple[int, ...], dtype: np.dtype | None = None) -> Value:
    shape = tuple(1 if i in axis else size for i, size in enumerate(x.shape))
    return Value(shape, dtype or x.dtype)


def _infer_max(x: Value, axis: tuple[int, ...], dtype: np.dtype | None = None) -> Value:
    if any(x.shape[i] == 0 for i in axis):
        raise ValueError(f"the axes {axis} of {x.shape} hold no element to pick")
    return _infer_sum(x, axis, dtype)


def _max_gradient(saved: Saved, dy: Tensor) -> Sequence[Gradient]:
    hits = (saved.inputs[0] == saved.output).astype(dy.dtype)
    return [hits * (dy / hits.sum(saved.attrs["axis"], keepdims=True))]


define("sum", _infer_sum, lambda saved, dy: [broadcast_to(dy, saved.inputs[0].shape)])
define("max", _infer_max, _max_gradient)
define("argmax", lambda x, axis: _infer_max(x, axis, INT64))  # over one axis
define("all_finite", lambda *values: Value((), BOOL))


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
    """The biased variance, from the deviations so that a large mean does no harm."""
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


def all_finite(*tensors: Any) -> Tensor:
    """Is every element of every tensor neither NaN nor infinite?"""
    return apply("all_finite", *(promote(x, at_least="float")[0] for x in tensors))


def _mirrored(x: Tensor) -> Tensor:
    """Reverses the order, and is its own inverse. -x would overflow at the least integer."""
    if is_float(x.dtype):
        return -x
    if x.dtype == np.uint64:
        return np.iinfo(np.uint64).max - x
    return -1 - (x if x.dtype.kind == "i" else x.astype(INT64))

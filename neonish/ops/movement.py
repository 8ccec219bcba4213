"""Ops that rearrange elements without looking at them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from neonish.core.dispatch import apply
from neonish.core.graph import Value
from neonish.core.layout import Shape
from neonish.core.op import Gradient, Saved, define
from neonish.core.tensor import Tensor
from neonish.ops.operands import (
    Axes,
    Operand,
    as_tensor,
    one_axis,
    promote,
    refuse,
    sorted_axes,
    whole_sizes,
)


def _infer_concatenate(*parts: Value, axis: int) -> Value:
    def other_axes(part: Value) -> tuple[int, Shape, Shape]:
        return part.ndim, part.shape[:axis], part.shape[axis + 1 :]

    if any(other_axes(part) != other_axes(parts[0]) for part in parts):
        shapes = ", ".join(str(part.shape) for part in parts)
        raise ValueError(f"the shapes {shapes} differ in other axes than {axis}")
    _, before, after = other_axes(parts[0])
    return Value((*before, sum(part.shape[axis] for part in parts), *after), parts[0].dtype)


def _concatenate_gradient(saved: Saved, dy: Tensor) -> list[Gradient]:
    axis, start = saved.attrs["axis"], 0
    gradients: list[Gradient] = []
    for part in saved.inputs:
        gradients.append(partial(narrow, dy, axis, start, part.shape[axis]))
        start += part.shape[axis]
    return gradients


define(
    "reshape",
    lambda x, shape: Value(shape, x.dtype),
    lambda saved, dy: [dy.reshape(saved.inputs[0].shape)],
)
define(
    "transpose",
    lambda x, axes: Value(tuple(x.shape[axis] for axis in axes), x.dtype),
    lambda saved, dy: [transpose(dy, np.argsort(saved.attrs["axes"]).tolist())],
)
# y[i] = x[start + i * step] along each axis, for i within `shape`. Steps may be negative.
define(
    "slice",
    lambda x, start, step, shape: Value(shape, x.dtype),
    lambda saved, dy: [apply("unslice", dy, **{**saved.attrs, "shape": saved.inputs[0].shape})],
)
# Zeros of `shape`, but for y[start + i * step] = x[i]
define(
    "unslice",
    lambda x, start, step, shape: Value(shape, x.dtype),
    lambda saved, dy: [apply("slice", dy, **{**saved.attrs, "shape": saved.inputs[0].shape})],
)
define("concatenate", _infer_concatenate, _concatenate_gradient)
# The same values in another layout. Only the compiler makes these, and says which layout.
define("convert", lambda x, layout: Value(x.shape, x.dtype))


def reshape(x: Operand, shape: int | Sequence[int]) -> Tensor:
    """The same elements, in row order, in another shape. One size may be -1."""
    x = as_tensor(x)
    wanted = whole_sizes("reshape", shape)
    known = math.prod(size for size in wanted if size != -1)
    sizes = tuple(x.size // known if size == -1 and known else size for size in wanted)
    if wanted.count(-1) > 1 or min(sizes, default=0) < 0 or math.prod(sizes) != x.size:
        raise refuse("reshape", f"the {x.size} elements of {x.shape} do not fill {wanted}")
    return x if sizes == x.shape else apply("reshape", x, shape=sizes)


def flatten(x: Operand) -> Tensor:
    """One row for each sample: (N, ...) becomes (N, features)."""
    x = as_tensor(x)
    if not x.ndim:
        raise refuse("flatten", "a scalar has no axis of samples")
    return reshape(x, (x.shape[0], math.prod(x.shape[1:])))


def expand_dims(x: Operand, axis: int) -> Tensor:
    """`x` with a new axis of size 1."""
    x = as_tensor(x)
    axis = one_axis("expand_dims", axis, x.ndim + 1)
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def squeeze(x: Operand, axis: Axes = None) -> Tensor:
    """`x` without the given axes of size 1, or without all of them."""
    x = as_tensor(x)
    axes = sorted_axes("squeeze", axis, x.ndim)
    if axis is not None and any(x.shape[i] != 1 for i in axes):
        raise refuse("squeeze", f"axis {axis} of {x.shape} is not of size 1")
    return reshape(x, [size for i, size in enumerate(x.shape) if size != 1 or i not in axes])


def transpose(x: Operand, axes: Sequence[int] | None = None) -> Tensor:
    """`x` with its axes in the given order, or reversed."""
    x = as_tensor(x)
    identity = tuple(range(x.ndim))
    order = (
        identity[::-1] if axes is None else tuple(one_axis("transpose", i, x.ndim) for i in axes)
    )
    if tuple(sorted(order)) != identity:
        raise refuse("transpose", f"{axes} is not an order of the axes of {x.shape}")
    return x if order == identity else apply("transpose", x, axes=order)


def narrow(x: Tensor, axis: int, start: int, length: int) -> Tensor:
    """`length` positions of one axis, from `start` on."""
    return x[(slice(None),) * axis + (slice(start, start + length),)]


def pad(x: Operand, widths: Sequence[tuple[int, int]]) -> Tensor:
    """`x` among zeros: `widths` gives how many come before and after it, for each axis."""
    x = as_tensor(x)
    if len(widths) != x.ndim or any(min(pair) < 0 for pair in widths):
        raise refuse("pad", f"{x.shape} needs {x.ndim} pairs of widths of at least 0, not {widths}")
    pairs = [whole_sizes("pad", pair) for pair in widths]
    shape = tuple(size + sum(pair) for size, pair in zip(x.shape, pairs, strict=True))
    if shape == x.shape:
        return x
    start = tuple(before for before, _ in pairs)
    return apply("unslice", x, start=start, step=(1,) * x.ndim, shape=shape)


def concatenate(tensors: Sequence[Operand], axis: int = 0) -> Tensor:
    """The tensors, joined along an axis that they have."""
    if not len(tensors):
        raise refuse("concatenate", "there are no tensors to join")
    parts = promote(*tensors)
    return apply("concatenate", *parts, axis=one_axis("concatenate", axis, parts[0].ndim))


def stack(tensors: Sequence[Operand], axis: int = 0) -> Tensor:
    """The tensors, joined along a new axis."""
    return concatenate([expand_dims(part, axis) for part in promote(*tensors)], axis)

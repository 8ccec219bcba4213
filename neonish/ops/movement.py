"""Ops that only rearrange elements."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from neonish.core.dispatch import apply
from neonish.core.dtypes import INT64
from neonish.core.graph import Node, Value
from neonish.core.layout import Shape
from neonish.core.op import Gradient, Saved, define
from neonish.core.tape import Part
from neonish.core.tensor import Tensor
from neonish.ops.axes import reshaped, spelled, transposed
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
from neonish.ops.rules import first_input, require, require_axes, require_one_type, require_sizes

_FEW_WINDOWS = 4  # up to this many are densified one by one, and their sum is fused


def _infer_concatenate(*parts: Value, axis: int) -> Value:
    def other_axes(part: Value) -> tuple[int, Shape, Shape]:
        return part.ndim, part.shape[:axis], part.shape[axis + 1 :]

    require_one_type(*parts)
    require_axes(parts[0], axis)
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


def _infer_reshape(x: Value, shape: Shape) -> Value:
    y = Value(require_sizes("the shape", shape), x.dtype)
    require(y.size == x.size, f"{shape} does not fit the {x.size} elements of {x.shape}")
    return y


def _infer_transpose(x: Value, axes: Shape) -> Value:
    require_axes(x, *require_sizes("the order", axes, x.ndim))
    return Value(tuple(x.shape[axis] for axis in axes), x.dtype)


def _require_window(whole: Shape, start: Shape, step: Shape, part: Shape) -> None:
    require_sizes("the start", start, len(whole))
    require_sizes("the step", step, len(whole), least=-(2**63))
    require_sizes("the shape of the part", part, len(whole))
    axes = zip(start, step, part, whole, strict=True)
    if 0 not in part and not all(
        by and first < size and 0 <= first + (count - 1) * by < size
        for first, by, count, size in axes
    ):
        raise ValueError(f"{part} from {start} in steps of {step} does not fit {whole}")


def _infer_slice(x: Value, start: Shape, step: Shape, shape: Shape) -> Value:
    _require_window(x.shape, start, step, shape)
    return Value(shape, x.dtype)


def _infer_unslice(x: Value, start: Shape, step: Shape, shape: Shape) -> Value:
    _require_window(require_sizes("the shape", shape), start, step, x.shape)
    return Value(shape, x.dtype)


def _from_the_first_step(node: Node) -> Sequence[int]:
    return [0] if node.attrs["start"][:2] == (0, 0) and node.attrs["step"][:2] == (1, 1) else []


@dataclass(frozen=True, eq=False)
class _Window(Part):
    """The gradient of a tensor of `shape`, of which a slice has the gradient `dy`."""

    dy: Tensor
    start: Shape
    step: Shape
    shape: Shape

    def unsliced(self) -> Tensor:
        if self.dy.shape == self.shape and set(self.step) == {1}:
            return self.dy
        return apply("unslice", self.dy, start=self.start, step=self.step, shape=self.shape)

    @staticmethod
    def dense(parts: Sequence[_Window]) -> Iterator[Tensor]:
        """Windows that differ along one axis only are joined, and scattered in one pass."""
        if (joined := _tiled(parts)) is not None:
            yield joined
            return
        if len(parts) <= _FEW_WINDOWS or not parts[0].shape:
            yield from (part.unsliced() for part in parts)
            return
        axis = max(range(parts[0].dy.ndim), key=lambda i: len({part.start[i] for part in parts}))

        def but(sizes: Shape, size: int) -> Shape:
            return *sizes[:axis], size, *sizes[axis + 1 :]

        groups = defaultdict(list)
        size = parts[0].shape[axis]
        for part in parts:
            groups[but(part.start, 0), but(part.step, 1), but(part.dy.shape, size)].append(part)
        for (start, step, shape), group in groups.items():
            ids = [p.start[axis] + p.step[axis] * np.arange(p.dy.shape[axis]) for p in group]
            dy = concatenate([part.dy for part in group], axis)
            positions = dy.backend.array(np.concatenate(ids), INT64)
            total = apply("take_grad", dy, positions, axis=axis, shape=shape, skip=None)
            yield _Window(total, start, step, parts[0].shape).unsliced()


def _tiled(parts: Sequence[_Window]) -> Tensor | None:
    """The windows' concatenation, if they cover the tensor exactly, as the parts of a split do."""
    parts, whole = sorted(parts, key=lambda part: part.start), parts[0].shape
    axis = next((i for i, first in enumerate(parts[-1].start) if first), None)
    if axis is None:
        return None
    before, after, end = whole[:axis], whole[axis + 1 :], 0
    for part in parts:
        size, start = part.dy.shape[axis], (*[0] * len(before), end, *[0] * len(after))
        if (part.start, part.dy.shape) != (start, (*before, size, *after)) or {*part.step} != {1}:
            return None
        end += size
    return concatenate([part.dy for part in parts], axis) if end == whole[axis] else None


define(
    "reshape",
    _infer_reshape,
    lambda saved, dy: [dy.reshape(saved.inputs[0].shape)],
    keeps_steps=first_input,
    rounding="exact",
    autocast="follows",
    axes=reshaped,
)
define(
    "transpose",
    _infer_transpose,
    lambda saved, dy: [transpose(dy, np.argsort(saved.attrs["axes"]).tolist())],
    keeps_steps=lambda node: [0] if node.attrs["axes"][:2] == (0, 1) else [],
    rounding="exact",
    autocast="follows",
    axes=transposed,
)
# y[i] = x[start + i * step] along each axis, for i within `shape`. Steps may be negative.
define(
    "slice",
    _infer_slice,
    lambda saved, dy: [_Window(dy, **{**saved.attrs, "shape": saved.inputs[0].shape})],
    keeps_steps=_from_the_first_step,
    rounding="exact",
    autocast="follows",
)
# Zeros of `shape`, but for y[start + i * step] = x[i]
define(
    "unslice",
    _infer_unslice,
    lambda saved, dy: [apply("slice", dy, **{**saved.attrs, "shape": saved.inputs[0].shape})],
    keeps_steps=_from_the_first_step,
    rounding="exact",
    autocast="follows",
)
define(
    "concatenate",
    _infer_concatenate,
    _concatenate_gradient,
    keeps_steps=lambda node: range(len(node.inputs)),
    rounding="exact",
)
# The same values in another layout. Only the compiler makes these, and says which layout.
define(
    "convert",
    lambda x, layout: Value(x.shape, x.dtype),
    rounding="exact",
    in_inference=False,
    axes=spelled("{x}->{x}"),
)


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


def swapaxes(x: Operand, axis1: int, axis2: int) -> Tensor:
    """`x` with two of its axes exchanged."""
    x = as_tensor(x)
    a, b = (one_axis("swapaxes", axis, x.ndim) for axis in (axis1, axis2))
    return transpose(x, [{a: b, b: a}.get(i, i) for i in range(x.ndim)])


def flip(x: Operand, axis: Axes = None) -> Tensor:
    """`x`, reversed along some axes or all."""
    x = as_tensor(x)
    axes = sorted_axes("flip", axis, x.ndim)
    return x[tuple(slice(None, None, -1 if i in axes else 1) for i in range(x.ndim))]


def narrow(x: Tensor, axis: int, start: int, length: int) -> Tensor:
    """`length` positions of one axis, from `start` on."""
    return x[(slice(None),) * axis + (slice(start, start + length),)]


def pad_with_zeros(x: Tensor, pairs: Sequence[Shape]) -> Tensor:
    """`x` among zeros: `pairs` gives how many come before and after it, for each axis."""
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

"""Picking elements by position: `take`, `embedding`, and NumPy's `x[...]`.

A kernel cannot raise, so an index out of range touches no memory and reads as zeros. `find_invalid`
records it. In eager mode that raises `ValueError` at once. In a plan it cancels the step's updates,
and Python raises at its next read from the device.
"""

from __future__ import annotations

import math
import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from neonish.core.context import context
from neonish.core.dispatch import apply
from neonish.core.dtypes import INT32, INT64, is_float
from neonish.core.graph import Node, Value
from neonish.core.layout import Shape
from neonish.core.op import Gradient, Saved, define
from neonish.core.tensor import Tensor
from neonish.core.trace import IndexCheck
from neonish.ops.axes import spelled
from neonish.ops.elementwise import clip, where
from neonish.ops.operands import Operand, as_tensor, one_axis, refuse
from neonish.ops.rules import (
    along_later_axes,
    first_input,
    require,
    require_axes,
    require_floats,
    require_indices,
    require_sizes,
)


def _infer_take(x: Value, indices: Value, axis: int = 0) -> Value:
    require_axes(x, axis)
    require_indices(indices)
    return Value((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype)


def _take_gradient(saved: Saved, dy: Tensor) -> Sequence[Gradient]:
    x, indices = saved.inputs
    return [apply("take_grad", dy, indices, axis=saved.attrs["axis"], shape=x.shape, skip=None)]


def _embedding_gradient(saved: Saved, dy: Tensor) -> Sequence[Gradient]:
    ids, table = saved.inputs
    skip = saved.attrs["padding_idx"]
    return [None, apply("take_grad", dy, ids, axis=0, shape=table.shape, skip=skip)]


def _infer_take_grad(dy: Value, indices: Value, axis: int, shape: Shape, skip: int | None) -> Value:
    require_floats(dy)
    table = Value(require_sizes("the shape", shape), dy.dtype)
    fits = _infer_take(table, indices, axis).shape == dy.shape
    require(fits, f"{dy.shape} does not fit {indices.shape} places along axis {axis} of {shape}")
    return table


def _take_grad_gradient(saved: Saved, dy: Tensor) -> Sequence[Gradient]:
    indices, skip = saved.inputs[1], saved.attrs["skip"]
    indices = indices if skip is None else where(indices == skip, -1, indices)
    return [apply("take", dy, indices, axis=saved.attrs["axis"])]


def _take_axes(node: Node) -> str:
    is_grad, axis = node.op == "take_grad", node.attrs["axis"]
    whole = string.ascii_uppercase[: (node.output if is_grad else node.inputs[0]).ndim]
    ids = string.ascii_lowercase[: node.inputs[1].ndim]
    table, taken = (f"{whole[:axis]}{middle}{whole[axis + 1 :]}" for middle in (".", ids))
    return f"{taken},{ids}->{table}" if is_grad else f"{table},{ids}->{taken}"


def _infer_find_invalid(indices: Value, low: int, high: int, ignore: int | None) -> Value:
    require_indices(indices)
    return Value((2,), INT64)


define(
    "take",
    _infer_take,
    _take_gradient,
    keeps_steps=along_later_axes,
    rounding="exact",
    axes=_take_axes,
)
define(
    "embedding",
    lambda ids, table, padding_idx: _infer_take(table, ids),
    _embedding_gradient,
    keeps_steps=first_input,
    rounding="exact",
    axes=spelled("{x},.Z->{x}Z"),
)
# (dy, indices) -> zeros of `shape`, plus dy at the indices along `axis`, other than `skip`
define("take_grad", _infer_take_grad, _take_grad_gradient, rounding="sum", axes=_take_axes)
# (indices) -> (flat position, value) of the first one outside [low, high) but not `ignore`; (-1, 0)
define("find_invalid", _infer_find_invalid, rounding="exact")


def as_indices(x: Operand) -> Tensor:
    """`x` as int32 or int64, the two types that kernels take indices in."""
    x = as_tensor(x)
    if is_float(x.dtype):
        raise TypeError(
            f"{context.origin.describe('indexing')}: indices are integers, not {x.dtype}"
        )
    return x if x.dtype in (INT32, INT64) else x.astype(INT64)


def require_in_range(
    op: str, noun: str, indices: Tensor, count: int, low: int = 0, ignore: int | None = None
) -> None:
    """Raise an error that names the index and its row if any index is outside [low, count)."""
    who, shape = context.origin.describe(op), indices.shape

    def explain(position: int, index: int) -> str:
        row = _in_row(position, shape)
        return f"{who}: {noun} {index}{row} is out of range; it must be from {low} to {count - 1}"

    finding = apply("find_invalid", indices, low=low, high=count, ignore=ignore)
    IndexCheck(finding, explain).enforce()


def require_all(op: str, holds: Tensor, problem: str) -> None:
    """Raise an error that names the `problem` and its row if `holds` is false anywhere."""
    who, shape = context.origin.describe(op), holds.shape

    def explain(position: int, index: int) -> str:
        return f"{who}: {problem}{_in_row(position, shape)}"

    finding = apply("find_invalid", holds.astype(INT32), low=1, high=2, ignore=None)
    IndexCheck(finding, explain).enforce()


def _in_row(position: int, shape: Shape) -> str:
    return f" in row {position // math.prod(shape[1:])} of the batch" if shape else ""


def checked_indices(op: str, x: Tensor, indices: Operand, axis: int) -> Tensor:
    """Range-check indices into an axis of `x`, and make the negative ones positive."""
    indices, size = as_indices(as_tensor(indices, x.backend)), x.shape[axis]
    require_in_range(op, "index", indices, size, low=-size)
    return where(indices < 0, indices + size, indices)


def take(x: Operand, indices: Operand, axis: int | None = None) -> Tensor:
    """The elements at `indices` along an axis, or of the flat tensor."""
    x = as_tensor(x)
    if axis is None:
        x, axis = x.reshape(-1), 0
    axis = one_axis("take", axis, x.ndim)
    return apply("take", x, checked_indices("take", x, indices, axis), axis=axis)


def take_rows(table: Tensor, ids: Tensor) -> Tensor:
    """The rows with these ids, and zeros for an id that is out of range."""
    return apply("take", table, ids, axis=0)


def take_known(x: Tensor, indices: np.ndarray, axis: int) -> Tensor:
    """`take`, for an array of indices that are known to be in range."""
    return apply("take", x, x.backend.array(indices, INT32), axis=axis)


def embedding(input: Operand, weight: Operand, padding_idx: int | None = None) -> Tensor:
    """The rows of `weight` (V, F) that the ids pick. Row `padding_idx` gets no gradient."""
    table = as_tensor(weight, input.backend if isinstance(input, Tensor) else None)
    if table.ndim != 2:
        raise refuse("embedding", f"the table has two axes, not the shape {table.shape}")
    ids, rows = as_indices(as_tensor(input, table.backend)), table.shape[0]
    if padding_idx is not None:
        if not -rows <= padding_idx < rows:
            raise refuse("embedding", f"a table of {rows} rows has no padding row {padding_idx}")
        padding_idx = int(padding_idx) % rows
    require_in_range("embedding", "id", ids, rows)
    return apply("embedding", ids, table, padding_idx=padding_idx)


def one_hot(labels: Operand, num_classes: int) -> Tensor:
    """Rows of zeros with a one at each label. The result keeps its labels, for cross-entropy."""
    labels = as_indices(labels)
    require_in_range("one_hot", "label", labels, num_classes)
    classes = labels.backend.array(np.arange(num_classes), labels.dtype)
    rows = (labels.reshape((*labels.shape, 1)) == classes).astype(labels.backend.dtype)
    rows.labels = labels
    return rows


def index(x: Operand, key: Any) -> Tensor:
    """`x[key]`, by NumPy's rules. A boolean mask cannot be traced, since it decides the shape."""
    x = as_tensor(x)
    entries = one_entry_per_axis(x, key)
    fancy = any(isinstance(entry, Tensor) for entry in entries)

    start: list[int] = []
    shape: list[int] = []
    step, lengths = [], []
    picked: dict[int, Tensor] = {}  # by axis of the sliced tensor
    ellipsis_at = 0
    for entry in entries:
        if entry is Ellipsis:
            ellipsis_at = len(shape)
            continue
        if entry is None:
            shape.append(1)
            continue
        size = x.shape[len(start)]
        if isinstance(entry, int) and not -size <= entry < size:
            raise IndexError(f"index {entry} is outside axis {len(start)} of the shape {x.shape}")
        if isinstance(entry, slice):
            span = range(size)[entry]
        elif fancy:  # beside an index array, NumPy treats an integer as one too
            span, picked[len(shape)] = range(size), as_tensor(entry, x.backend)
        else:
            span = range(size)[int(entry) :][:1]
        start.append(span.start if span else 0)
        step.append(span.step)
        lengths.append(len(span))
        if fancy or isinstance(entry, slice):
            shape.append(len(span))
    y = x
    if tuple(lengths) != x.shape or any(stride < 0 for stride in step):
        y = apply("slice", x, start=tuple(start), step=tuple(step), shape=tuple(lengths))
    y = _pick(y.reshape(shape), picked, ellipsis_at) if fancy else y.reshape(shape)
    if x.lengths is not None and y.lengths is None and not fancy:
        y.lengths = _lengths_of_slice(x.lengths, x.shape[1], entries)
    return y


def _lengths_of_slice(lengths: Tensor, steps: int, entries: list[Any]) -> Tensor | None:
    """The `lengths` of `x[rows, span]`, if that is still a padded batch."""
    rows, span = [entry for entry in entries if entry is not Ellipsis][:2]
    if not (isinstance(rows, slice) and isinstance(span, slice) and (span.step or 1) > 0):
        return None
    kept = range(steps)[span]
    return clip(-((kept.start - lengths[rows]) // kept.step), 0, len(kept))


def one_entry_per_axis(x: Tensor, key: Any) -> list[Any]:
    """Normalise a key: follow `...` with the slices that it means, and turn masks into indices."""
    entries: list[Any] = []
    for entry in key if isinstance(key, tuple) else (key,):
        if entry is None or entry is Ellipsis or isinstance(entry, slice):
            entries.append(entry)
        elif isinstance(entry, (int, np.integer)) and not isinstance(entry, bool):
            entries.append(int(entry))
        else:
            array = entry if isinstance(entry, Tensor) else np.asarray(entry)
            if array.dtype.kind == "b":
                if not array.ndim:
                    raise IndexError("a single boolean is no index; a mask has at least one axis")
                entries.append(np.asarray(array))
            else:
                entries.append(as_tensor(array, x.backend, None if array.size else INT64))

    def axes_taken(entry: Any) -> int:
        if isinstance(entry, np.ndarray):
            return entry.ndim
        return int(entry is not None and entry is not Ellipsis)

    spare = x.ndim - sum(map(axes_taken, entries))
    ellipses = sum(entry is Ellipsis for entry in entries)
    if spare < 0 or ellipses > 1:
        raise IndexError(f"too many indices for the shape {x.shape}")
    written: list[Any] = []
    for entry in entries if ellipses else [*entries, Ellipsis]:
        if entry is Ellipsis:
            written += [Ellipsis, *[slice(None)] * spare]
        elif isinstance(entry, np.ndarray):
            axis = sum(map(axes_taken, written))
            if entry.shape != x.shape[axis : axis + entry.ndim]:
                raise IndexError(f"a mask of shape {entry.shape} does not fit {x.shape}")
            written += [x.backend.array(positions) for positions in entry.nonzero()]
        else:
            written.append(entry)
    return written


def _pick(x: Tensor, picked: dict[int, Tensor], ellipsis_at: int) -> Tensor:
    """Index several axes at once: merge them into one, and take from that."""
    axes = list(picked)
    flat: Any = None
    for axis, indices in picked.items():
        positions = checked_indices("index", x, indices, axis).astype(INT64)
        flat = positions if flat is None else flat * x.shape[axis] + positions
    first = axes[0]
    # If anything lies between them, even an empty `...`, NumPy puts the new axes in front.
    if axes[-1] - first >= len(axes) or first < ellipsis_at <= axes[-1]:
        x, first = x.transpose([*axes, *(i for i in range(x.ndim) if i not in axes)]), 0
    last = first + len(axes)
    merged = x.reshape((*x.shape[:first], math.prod(x.shape[first:last]), *x.shape[last:]))
    return apply("take", merged, flat, axis=first)

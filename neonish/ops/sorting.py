"""Sorting and running sums. In the table, both work along the last axis."""

from __future__ import annotations

import operator
from collections.abc import Callable

from neonish.core.annotations import inherit_lengths
from neonish.core.dispatch import apply
from neonish.core.dtypes import INT64, is_float
from neonish.core.graph import Value
from neonish.core.op import define
from neonish.core.tensor import Tensor
from neonish.ops.along_axis import pick_along
from neonish.ops.axes import spelled
from neonish.ops.movement import flip, narrow, swapaxes
from neonish.ops.operands import Operand, as_tensor, one_axis, refuse
from neonish.ops.rules import first_input, over_features, require


def _infer_argsort(x: Value) -> Value:
    require(x.ndim, "a scalar has no axis to sort")
    return Value(x.shape, INT64)


def _infer_cumsum(x: Value) -> Value:
    require(x.ndim and (is_float(x.dtype) or x.dtype == INT64), f"it cannot add along {x}")
    return Value(x.shape, x.dtype)


# stable, with NaN last
define(
    "argsort",
    _infer_argsort,
    keeps_steps=over_features,
    rounding="exact",
    axes=spelled("{rows}->{rows}"),
)
define(
    "cumsum",
    _infer_cumsum,
    lambda saved, dy: [flip(apply("cumsum", flip(dy, -1)), -1)],
    keeps_steps=first_input,
    rounding="sum",
    axes=spelled("{rows}->{rows}"),
)


def _along(op: str, x: Operand, axis: int | None, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply a function of the last axis along `axis`, or to the flat tensor."""
    x = as_tensor(x)
    if axis is None:
        return function(x.reshape(-1))
    axis = one_axis(op, axis, x.ndim)
    return swapaxes(function(swapaxes(x, axis, -1)), axis, -1)


def _order(x: Tensor, descending: bool) -> Tensor:
    if not descending:
        return apply("argsort", x)
    return x.shape[-1] - 1 - flip(apply("argsort", flip(x, -1)), -1)  # so that it stays stable


def argsort(x: Operand, axis: int | None = -1, *, descending: bool = False) -> Tensor:
    """The positions that sort an axis. Equal elements keep their order, and NaN is the largest."""
    return _along("argsort", x, axis, lambda rows: _order(rows, descending))


def sort(x: Operand, axis: int | None = -1, *, descending: bool = False) -> Tensor:
    """The values of `x`, in the order of `argsort`."""
    return _along("sort", x, axis, lambda rows: pick_along(rows, _order(rows, descending), -1))


def topk(input: Operand, k: int, axis: int = -1, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The `k` largest or smallest elements along an axis, in order, and their positions."""
    x = as_tensor(input)
    axis = one_axis("topk", axis, x.ndim)
    if not 0 <= operator.index(k) <= x.shape[axis]:
        raise refuse("topk", f"axis {axis} of {x.shape} does not have {k} elements")
    positions = narrow(argsort(x, axis, descending=largest), axis, 0, k)
    return pick_along(x, positions, axis), positions


def cumsum(x: Operand, axis: int | None = None) -> Tensor:
    """The running sum along an axis, or of the flat tensor. Integers add up as int64."""
    x = as_tensor(x)
    x = x if is_float(x.dtype) else x.astype(INT64)
    return inherit_lengths(_along("cumsum", x, axis, lambda rows: apply("cumsum", rows)), x)

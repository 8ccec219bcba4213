"""Reductions. To PyTorch a scalar has the axis 0, and an empty list names all the axes."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from neonish import ops
from neonish.core.tensor import Tensor
from neonish.ops.along_axis import pick_along
from neonish.pytorch.table.entries import (
    Ints,
    Translation,
    add_all,
    cast,
    require,
    times,
    translates,
)


def _axes(x: Tensor, dims: int | Ints | None) -> Any:
    return dims if x.ndim and (isinstance(dims, int) or dims) else None


def _reduction(function: Translation) -> Translation:
    def translation(x: Tensor, dims: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
        return function(cast(x, dtype), _axes(x, dims), keepdim)

    return translation


def _any_or_all(function: Translation) -> Translation:
    return lambda x, dims=None, keepdim=False: function(x, dims if x.ndim else None, keepdim)


def _extreme(find: Translation, x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    """The first maximum or minimum, which alone gets the gradient, and its position."""
    rows = x if x.ndim else x.reshape(1)
    positions = find(rows, dim, True)
    found = pick_along(rows, positions, dim), positions
    return [y if keepdim and x.ndim else y.squeeze(dim) for y in found]


@translates("var.correction")
def _var(x: Tensor, dims: Any, correction: float | None, keepdim: bool) -> Tensor:
    biased = ops.var(x, _axes(x, dims), keepdim)
    count = x.size // max(biased.size, 1)
    freedom = count - (1 if correction is None else correction)
    require(freedom > 0, "a variance without a degree of freedom")
    return times(biased, count / freedom)


@translates("std.correction")
def _std(x: Tensor, dims: Any, correction: float | None, keepdim: bool) -> Tensor:
    var = _var(x, dims, correction, keepdim)
    return ops.where(var == 0, 0, ops.sqrt(ops.where(var == 0, 1, var)))  # with no gradient at 0


@translates("linalg_vector_norm")
def _vector_norm(x: Tensor, order: float, dims: Any, keepdim: bool, dtype: Any) -> Tensor:
    require(order in (1, 2, math.inf), f"the order {order}")
    x, axes = cast(x, dtype), _axes(x, dims)
    if order == 2:
        return ops.norm(x, None, axes, keepdim)
    return (ops.sum if order == 1 else ops.max)(abs(x), axes, keepdim)


def _along(function: Translation) -> Translation:
    return lambda x, dim, dtype: function(cast(x, dtype).reshape(x.shape or 1), dim).reshape(
        x.shape
    )


@translates("sort.stable")
def _sort(x: Tensor, stable: bool | None, dim: int, descending: bool) -> list[Tensor]:
    require(stable, "stable=False, whose order of ties is PyTorch's own")
    rows = x.reshape(x.shape or 1)
    order = ops.argsort(rows, dim, descending=descending)
    return [y.reshape(x.shape) for y in (pick_along(rows, order, dim), order)]


add_all(
    {
        "sum": lambda x, dtype: ops.sum(cast(x, dtype)),
        "mean": lambda x, dtype: ops.mean(cast(x, dtype)),
        "sum.dim_IntList": _reduction(ops.sum),
        "mean.dim": _reduction(ops.mean),
        "max amax": _reduction(ops.max),
        "min amin": _reduction(ops.min),
        "argmax": _reduction(ops.argmax),
        "argmin": _reduction(ops.argmin),
        "logsumexp": _reduction(ops.logsumexp),
        "any any.dim any.dims": _any_or_all(ops.any),
        "all all.dim all.dims": _any_or_all(ops.all),
        "max.dim": partial(_extreme, ops.argmax),
        "min.dim": partial(_extreme, ops.argmin),
        "var_mean.correction": lambda x, dims, correction, keepdim: (
            _var(x, dims, correction, keepdim),
            ops.mean(x, _axes(x, dims), keepdim),
        ),
        "std_mean.correction": lambda x, dims, correction, keepdim: (
            _std(x, dims, correction, keepdim),
            ops.mean(x, _axes(x, dims), keepdim),
        ),
        "softmax.int": _along(ops.softmax),
        "log_softmax.int": _along(ops.log_softmax),
        "cumsum": _along(ops.cumsum),
    }
)

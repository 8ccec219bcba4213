"""Gather and scatter-add along an axis, written as `take` and its gradient on flat tensors."""

from __future__ import annotations

import math
import operator

import numpy as np

from neonish.core.annotations import inherit_lengths
from neonish.core.dispatch import apply
from neonish.core.dtypes import INT64, is_float
from neonish.core.tensor import Tensor
from neonish.ops.elementwise import broadcast_to, full, where
from neonish.ops.indexing import checked_indices, take_rows
from neonish.ops.movement import concatenate
from neonish.ops.operands import Operand, as_tensor, backend_of, one_axis, promote, refuse


def _flat_positions(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """The flat position in `x` of each index.

    Other axes than `axis` use the index's own position.
    """
    positions = indices.astype(INT64) * math.prod(x.shape[axis + 1 :])
    for i, size in enumerate(indices.shape):
        if i != axis and size > 1:
            places = x.backend.array(np.arange(size).reshape(-1, *[1] * (x.ndim - i - 1)), INT64)
            positions = positions + places * math.prod(x.shape[i + 1 :])
    return positions


def pick_along(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`gather`, for indices that are known to be in range."""
    axis %= x.ndim
    y = take_rows(x.reshape(x.size), _flat_positions(x, indices, axis))
    return inherit_lengths(y, x) if axis > 1 else y


def _checked_places(op: str, x: Tensor, axis: int, index: Operand) -> tuple[Tensor, int]:
    indices, axis = as_tensor(index, x.backend), one_axis(op, axis, x.ndim)
    others = (i for i in range(x.ndim) if i != axis)
    if indices.ndim != x.ndim or any(indices.shape[i] > x.shape[i] for i in others):
        raise refuse(op, f"the indices {indices.shape} do not fit {x.shape} beside axis {axis}")
    return checked_indices(op, x, indices, axis), axis


def gather(input: Operand, axis: int, index: Operand) -> Tensor:
    """y[i, j] = input[i, index[i, j]] for axis 1, and likewise for any other, as in PyTorch."""
    x = as_tensor(input, backend_of((input, index)))
    return pick_along(x, *_checked_places("gather", x, axis, index))


def take_along_axis(x: Operand, indices: Operand, axis: int = -1) -> Tensor:
    """`gather` with NumPy's arguments: along the other axes, `x` and the indices broadcast."""
    backend = backend_of((x, indices))
    x, indices = as_tensor(x, backend), as_tensor(indices, backend)
    axis = one_axis("take_along_axis", axis, x.ndim)
    if indices.ndim != x.ndim:
        raise refuse("take_along_axis", f"{x.shape} and {indices.shape} need equally many axes")

    common = [n if m == 1 else m for m, n in zip(x.shape, indices.shape, strict=True)]

    def spread(part: Tensor) -> Tensor:
        return broadcast_to(part, [*common[:axis], part.shape[axis], *common[axis + 1 :]])

    return gather(spread(x), axis, spread(indices))


def scatter_add(input: Operand, axis: int, index: Operand, src: Operand) -> Tensor:
    """`input`, plus each src[i, j] at [i, index[i, j]] for axis 1: the transpose of `gather`."""
    x, terms = promote(input, src, at_least="int")
    indices, axis = _checked_places("scatter_add", x, axis, index)
    if terms.ndim != x.ndim or any(map(operator.lt, terms.shape, indices.shape)):
        raise refuse("scatter_add", f"src {terms.shape} does not cover the indices {indices.shape}")
    terms = terms[tuple(map(slice, indices.shape))]
    positions = _flat_positions(x, indices, axis)
    if is_float(x.dtype):
        sums = apply("take_grad", terms, positions, axis=0, shape=(x.size,), skip=None)
    else:
        sums = _integer_sums(terms.ravel().astype(INT64), positions.ravel(), x.size)
    return x + sums.reshape(x.shape).astype(x.dtype)


def _integer_sums(terms: Tensor, positions: Tensor, size: int) -> Tensor:
    """Integer scatter-add: sort by position, and take differences of the cumulative sum."""
    order = apply("argsort", positions)
    terms, positions = take_rows(terms, order), take_rows(positions, order)
    running = apply("cumsum", terms)
    with terms.backend:
        edge, zeros = full(1, -1, INT64), full(size, 0, INT64)
    fenced = concatenate([edge, positions, edge])
    firsts, lasts = (
        where(positions == other, -1, positions) for other in (fenced[:-2], fenced[2:])
    )
    return apply("put_rows", zeros, lasts, running) - apply(
        "put_rows", zeros, firsts, running - terms
    )

"""Shapes and indexing."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from neonish import ops
from neonish.core.dtypes import BOOL
from neonish.core.tensor import Tensor
from neonish.ops.indexing import require_in_range, take_known
from neonish.ops.movement import narrow
from neonish.ops.operands import promote
from neonish.pytorch.table.entries import (
    Ints,
    Translation,
    add_all,
    require,
    translates,
)


def _at(x: Tensor, dim: int, entry: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * (dim % x.ndim), entry)


def _squeeze(x: Tensor, dims: int | Ints | None = None) -> Tensor:
    named = range(x.ndim) if dims is None else np.atleast_1d(dims) % max(x.ndim, 1)
    return x.reshape([size for i, size in enumerate(x.shape) if size != 1 or i not in named])


def _expand(x: Tensor, sizes: Ints, implicit: bool) -> Tensor:
    old = (1,) * (len(sizes) - x.ndim) + x.shape
    return ops.broadcast_to(x, [a if b == -1 else b for a, b in zip(old, sizes, strict=True)])


def _split(x: Tensor, sizes: int | Ints, dim: int) -> list[Tensor]:
    if isinstance(sizes, int):
        return ops.split(x, list(range(sizes, x.shape[dim], sizes or 1)), dim)
    return ops.split(x, np.cumsum(sizes)[:-1].tolist(), dim)


def _cat(parts: list[Tensor], dim: int) -> Tensor:
    parts = [x for x in promote(*parts) if x.shape != (0,)] or parts[:1]  # cat skips those
    return parts[0] if len(parts) == 1 else ops.concatenate(parts, dim)


@translates("unfold")
def _unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    require(x.ndim, "a scalar")
    dim %= x.ndim
    starts = np.arange(0, x.shape[dim] - size + 1, step)
    windows = take_known(x, starts[:, None] + np.arange(size), dim)
    return windows.transpose([*(i for i in range(windows.ndim) if i != dim + 1), dim + 1])


def _pad(mode: str, x: Tensor, pad: Ints, value: float = 0) -> Tensor:
    """PyTorch lists the last axis first, and crops where a width is negative."""
    pairs = [(0, 0)] * (x.ndim - len(pad) // 2) + [*zip(pad[::2], pad[1::2], strict=True)][::-1]
    widths = [(max(before, 0), max(after, 0)) for before, after in pairs]
    y = ops.pad(x, widths, mode, np.asarray(value).astype(x.dtype).item())
    return y[
        tuple(slice(-min(a, 0), n + min(b, 0)) for (a, b), n in zip(pairs, y.shape, strict=True))
    ]


def _key(indices: list[Tensor | None]) -> tuple[Any, ...]:
    are_masks = (index is not None and index.dtype in (BOOL, np.uint8) for index in indices)
    require(not any(are_masks), "a mask as an index")
    return tuple(slice(None) if index is None else index for index in indices)


def _assigned(x: Tensor, key: Any, values: Any) -> Tensor:
    y = ops.copy(x)
    ops.assign(y, values, key)
    return y


@translates("index_put")
def _index_put(x: Tensor, indices: list[Any], values: Tensor, accumulate: bool) -> Tensor:
    *before, last = indices
    is_mask = last is not None and last.dtype == BOOL and all(one is None for one in before)
    if is_mask and values.size == 1:
        mask = last.reshape(last.shape + (1,) * (x.ndim - len(before) - last.ndim))
        value = values.reshape(())
        return ops.where(mask, x + value if accumulate else value, x)
    # At a repeated position, PyTorch gives a gradient also to the values that were overwritten.
    require(accumulate or not values.requires_grad, "assigning values that need a gradient")
    if not accumulate:
        return _assigned(x, _key(indices), values)
    places = x.backend.array(np.arange(x.size).reshape(x.shape))[_key(indices)]
    terms = ops.broadcast_to(values, places.shape)
    return ops.scatter_add(x.ravel(), 0, places.ravel(), terms.ravel()).reshape(x.shape)


def _positions(op: str, x: Tensor, dim: int, index: Tensor) -> Tensor:
    """`index`, which here may not count from the end."""
    require(x.ndim, "a scalar")
    require_in_range(op, "index", index, x.shape[dim])
    return index


@translates("gather")
def _gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool) -> Tensor:
    require(not sparse_grad, "sparse_grad=True")
    return ops.gather(x, dim, _positions("gather", x, dim, index))


@translates("embedding")
def _embedding(table: Tensor, ids: Tensor, padding: int, by_frequency: bool, sparse: bool) -> Any:
    require(not by_frequency, "scale_grad_by_freq=True")
    require(not sparse, "sparse=True")
    return ops.embedding(ids, table, None if padding < 0 else padding)


@translates("one_hot")
def _one_hot(labels: Tensor, classes: int) -> Tensor:
    require(classes > 0, "counting the classes")
    return ops.one_hot(labels, classes)


def _triangle(function: Translation) -> Translation:
    return lambda x, diagonal: function(x, max(-(2**30), min(diagonal, 2**30)))


add_all(
    {
        "reshape _unsafe_view": ops.reshape,
        "permute": lambda x, dims: x.transpose(list(dims)) if x.ndim else x,
        "transpose.int": lambda x, a, b: ops.swapaxes(x, a, b) if x.ndim else x,
        "t": ops.transpose,
        "unsqueeze": ops.expand_dims,
        "squeeze squeeze.dim squeeze.dims": _squeeze,
        "expand": _expand,
        "slice.Tensor": lambda x, dim, start, end, step: x[_at(x, dim, slice(start, end, step))],
        "select.int": lambda x, dim, index: x[_at(x, dim, index)],
        "split.Tensor split_with_sizes unsafe_split.Tensor": _split,
        "unbind.int": lambda x, dim: [
            narrow(x, dim % x.ndim, i, 1).squeeze(dim) for i in range(x.shape[dim])
        ],
        "cat": _cat,
        "stack": ops.stack,
        "repeat": ops.tile,
        "flip": lambda x, dims: ops.flip(x, dims) if x.ndim and dims else x,
        "roll": lambda x, shifts, dims: ops.roll(x, shifts, dims or None),
        "tril": _triangle(ops.tril),
        "triu": _triangle(ops.triu),
        "pixel_shuffle": ops.pixel_shuffle,
        "constant_pad_nd": partial(_pad, "constant"),
        "reflection_pad1d reflection_pad2d reflection_pad3d": partial(_pad, "reflect"),
        "replication_pad1d replication_pad2d replication_pad3d": partial(_pad, "edge"),
        "index.Tensor": lambda x, indices: x[_key(indices)],
        "take": ops.take,
        "index_select": lambda x, dim, index: ops.take(
            x, _positions("index_select", x, dim, index).ravel(), dim
        ),
        "scatter_add": lambda x, dim, index, source: ops.scatter_add(
            x, dim, _positions("scatter_add", x, dim, index), source
        ),
    }
)

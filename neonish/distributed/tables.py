"""An embedding table whose rows are divided among the ranks."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from neonish import ops
from neonish.core import replay
from neonish.core.context import scoped
from neonish.core.layout import Shape
from neonish.core.tensor import Tensor
from neonish.distributed.exchange import gather_ids
from neonish.distributed.shards import block_shape, own_rows
from neonish.ops.collective import reduce_scatter
from neonish.ops.indexing import as_indices, require_in_range
from neonish.ops.sparse import record_lookup, sparse_embedding, take_rows
from neonish.workers import world

if TYPE_CHECKING:
    from neonish.backends.base import Backend

ROWS_DRAWN_AT_ONCE = 1 << 16


class _Table(Tensor):
    """The weight of a layer with `sparse_weight=True`. A single worker holds all of it."""


def is_sharded_table(param: Tensor) -> bool:
    return isinstance(param, _Table) or param.whole_shape is not None


def sharded_table(backend: Backend, shape: Shape, values: Callable[[range], np.ndarray]) -> Tensor:
    """This rank's block of a new parameter. `values(rows)` gives a range of its rows.

    Every rank draws all the ranges in turn, so the table does not depend on the number of ranks,
    and no rank ever holds all of it.
    """
    own, block = own_rows(shape), np.zeros(block_shape(shape), backend.dtype)
    for start in range(0, shape[0], ROWS_DRAWN_AT_ONCE):
        run = range(shape[0])[start : start + ROWS_DRAWN_AT_ONCE]
        drawn, first, stop = values(run), max(run.start, own.start), min(run.stop, own.stop)
        if first < stop:
            block[first - own.start : stop - own.start] = drawn[first - start : stop - start]
    stored = backend.array(block)
    table = _Table(backend, stored.value, stored.buffer)
    table.whole_shape = shape if world().size > 1 else None
    table.attach_grad()
    return table


def lookup(ids: Tensor, table: Tensor, padding_idx: int | None = None) -> Tensor:
    """`sparse_embedding`, for a table that may be sharded. Every rank must then call it.

    Each rank learns the ids of all, and answers with its own rows and zeros for the others. The
    gradients of all ranks come back the same way, so the table's gradient needs no exchange.
    """
    if table.whole_shape is None:
        return sparse_embedding(ids, table, padding_idx)
    ids, own = as_indices(ids), own_rows(table.whole_shape)
    require_in_range("embedding", "id", ids, table.whole_shape[0])
    slots = max(replay.agree(f"counting the ids for {table.layer}", ids.size))
    asked = gather_ids(ids.reshape(-1).astype("int64"), slots)
    places = ops.where((asked >= own.start) & (asked < own.stop), asked - own.start, -1)
    with scoped(recording=False):
        answers = take_rows(table, places)
    skip = None if padding_idx is None else padding_idx % table.whole_shape[0] - own.start
    record_lookup(places, table, answers, skip)
    return reduce_scatter(answers)[: ids.size].reshape(*ids.shape, -1)

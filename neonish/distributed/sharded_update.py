"""`update_on_kvstore`: each rank updates its block of every parameter, and the others pull that.

The parameters stay whole on every rank. The optimizer's state and work are sharded, as in ZeRO
stage 1.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from neonish import ops
from neonish.core.context import attributed_to
from neonish.core.graph import Value
from neonish.core.tensor import Tensor
from neonish.distributed.exchange import Gradient, buckets, padded, sum_over_ranks
from neonish.distributed.shards import block_shape, own_rows
from neonish.ops.collective import all_gather, all_reduce, reduce_scatter
from neonish.ops.sparse import ParameterPart, Rows, RowSparse, take_rows, write_rows
from neonish.workers import world

Update = Callable[[Mapping[Tensor, Gradient]], None]


def update_in_shards(gradients: Mapping[Tensor, Gradient], update: Update) -> None:
    """In a trace: sum this rank's `gradients` over all ranks, and have `update` apply them."""
    dense = {
        param: gradient
        for param, gradient in gradients.items()
        if isinstance(gradient, Tensor) and param.ndim and param.whole_shape is None
    }
    others, _ = sum_over_ranks({p: g for p, g in gradients.items() if p not in dense})
    groups = [group for group in buckets(list(dense)) if group]
    own: dict[Tensor, Tensor] = {}  # by parameter: what this rank updates of it
    own_gradients: dict[Tensor, Gradient] = {}

    with attributed_to("exchange", "update"):
        for group in groups:
            sums = reduce_scatter(ops.concatenate([_by_rank(dense[p]) for p in group], axis=1))
            for param, flat in zip(group, _split(sums, group), strict=True):
                own[param] = _own_block(param)
                own_gradients[own[param]] = flat.reshape(own[param].shape)
        for param, gradient in others.items():
            if isinstance(gradient, RowSparse) and param.whole_shape is None:
                own[param] = rows = _own_rows(param, gradient.ids)
                own_gradients[rows] = _if_owned(rows, gradient.rows)
            else:
                own_gradients[param] = gradient

    update(own_gradients)

    with attributed_to("exchange", "update"):
        for group in groups:
            pulled = all_gather(ops.concatenate([own[param].reshape(-1) for param in group]))
            for param, blocks in zip(group, _split(pulled, group), strict=True):
                param.set(blocks.reshape(-1, *param.shape[1:])[: len(param)])
        for param, gradient in others.items():
            if isinstance(part := own.get(param), Rows) and isinstance(gradient, RowSparse):
                part.write_state()
                write_rows(param, gradient.ids, *all_reduce(_if_owned(part, part)))


def _by_rank(x: Tensor) -> Tensor:
    """`x` padded and reshaped to (ranks, elements per block)."""
    size = world().size
    return padded(x, size * block_shape(x.shape)[0]).reshape(size, -1)


def _split(joined: Tensor, params: Sequence[Tensor]) -> Iterator[Tensor]:
    start = 0
    for param in params:
        stop = start + math.prod(block_shape(param.shape))
        yield joined[..., start:stop]
        start = stop


def _own_block(param: Tensor) -> ParameterPart:
    rows, shape = own_rows(param.shape), block_shape(param.shape)
    values = padded(param[rows.start : rows.stop], shape[0]) if rows else ops.full(shape, 0)
    block = ParameterPart(param, values)
    block.whole_shape = param.shape
    return block


def _own_rows(param: Tensor, ids: Tensor) -> Rows:
    """The rows `ids`, with optimizer state only for those that lie in this rank's block."""
    rows = own_rows(param.shape)
    block = ParameterPart(
        param, Tensor(param.backend, Value(block_shape(param.shape), param.dtype))
    )
    block.whole_shape = param.shape
    places = ops.where((ids >= rows.start) & (ids < rows.stop), ids - rows.start, -1)
    return Rows(block, places, take_rows(param, ids))


def _if_owned(rows: Rows, values: Tensor) -> Tensor:
    return ops.where(rows.ids.reshape(-1, *[1] * (values.ndim - 1)) >= 0, values, 0)

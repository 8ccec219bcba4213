"""Bucketed all-reduce of the gradients, overlapped with the backward pass."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from neonish import ops
from neonish.core import replay
from neonish.core.context import attributed_to, context
from neonish.core.tensor import Tensor
from neonish.distributed.batches import counted, is_idle
from neonish.ops.collective import all_gather, all_reduce, finish_all_reduce, start_all_reduce
from neonish.ops.sparse import RowSparse, merge_rows

Gradient = Tensor | RowSparse

#: A bucket is sent once it holds this much. Smaller ones would pay the network's latency too often,
#: and larger ones would overlap with less of the backward pass.
BUCKET_BYTES = 2 << 20


def sum_over_ranks(
    gradients: Mapping[Tensor, Gradient], extras: Sequence[Tensor] = ()
) -> tuple[dict[Tensor, Gradient], list[Tensor]]:
    """In a trace: the sums of the parameters' gradients, and of `extras`.

    Gradients are bucketed in the order in which the backward pass finishes them. Each full bucket
    starts its all-reduce in the background as soon as it is complete. The remainder is sent with
    the extras. The gradient of a sharded table is a sum already.
    """
    summed = dict(gradients)
    whole = {param: g for param, g in gradients.items() if param.whole_shape is None}
    dense = {param: g for param, g in whole.items() if isinstance(g, Tensor)}
    *full, rest = buckets(in_order_of_completion(dense))
    under_way: list[tuple[list[Tensor], list[Tensor], Tensor]] = []
    for params in full:
        parts, earlier = [dense[param] for param in params], [b for _, _, b in under_way]
        with as_soon_as([*parts, *earlier]), attributed_to("exchange", "bprop"):
            parts = list(map(counted, parts))
            under_way.append((params, parts, start_all_reduce(parts)))

    with attributed_to("exchange", "bprop"):
        parts = [*(counted(dense[param]) for param in rest), *extras]
        sums = all_reduce(*parts) if parts else []
        summed.update(zip(rest, sums, strict=False))
        for params, parts, bucket in under_way:
            summed.update(zip(params, finish_all_reduce(bucket, parts), strict=True))
    for param, gradient in whole.items():
        if isinstance(gradient, RowSparse):
            with attributed_to(param.layer, "bprop"):
                summed[param] = sum_rows(gradient, f"{param.layer}.{param.name}")
    return summed, sums[len(rest) :]


def sum_rows(gradient: RowSparse, name: str) -> RowSparse:
    """The sum of a row-sparse tensor over the ranks. Only its ids and rows are sent."""
    slots = max(replay.agree(f"counting the rows of {name}", gradient.ids.size))
    ids = gather_ids(gradient.ids, slots)
    return merge_rows(ids, all_gather(padded(gradient.rows, slots)), gradient.shape)


def gather_ids(ids: Tensor, slots: int) -> Tensor:
    """The ids of all ranks, as (ranks, slots), filled up with -1."""
    own = ops.full(slots, -1, ids.dtype) if is_idle() else padded(ids + 1, slots) - 1
    return all_gather(own)


def padded(x: Tensor, rows: int) -> Tensor:
    """`x`, padded with zeros to `rows` rows."""
    return ops.pad(x, [(0, rows - len(x)), *[(0, 0)] * (x.ndim - 1)])


def buckets(params: Sequence[Tensor]) -> list[list[Tensor]]:
    """Group the parameters into buckets of at least `BUCKET_BYTES`, and then the remainder.

    A parameter that fills a bucket is sent alone, which saves two copies.
    """
    full: list[list[Tensor]] = []
    rest: list[Tensor] = []
    for param in params:
        if param.value.nbytes() >= BUCKET_BYTES:
            full.append([param])
            continue
        rest.append(param)
        if sum(small.value.nbytes() for small in rest) >= BUCKET_BYTES:
            full.append(rest)
            rest = []
    return [*full, rest]


def in_order_of_completion(gradients: Mapping[Tensor, Tensor]) -> list[Tensor]:
    """The parameters in the order of their gradients on rank 0. Other ranks may differ."""
    params = list(gradients)
    own = sorted(range(len(params)), key=lambda i: _ready_at([gradients[params[i]]]))
    return [params[i] for i in replay.agree(f"ordering {len(params)} gradients", own)[0]]


@contextmanager
def as_soon_as(ready: Sequence[Tensor]) -> Iterator[None]:
    """Hoist the nodes of a block to just after `ready`. They must read nothing newer."""
    assert context.trace
    nodes, place = context.trace.nodes, _ready_at(ready)
    first = len(nodes)
    yield
    nodes[place:] = [*nodes[first:], *nodes[place:first]]


def _ready_at(tensors: Sequence[Tensor]) -> int:
    """How many nodes of the open trace it takes to compute all of `tensors`."""
    trace = context.trace
    assert trace
    values = {trace.value_of(tensor) for tensor in tensors}
    counts = range(len(trace.nodes), 0, -1)
    return next((n for n in counts if not values.isdisjoint(trace.nodes[n - 1].outputs)), 0)

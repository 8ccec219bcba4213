"""Gradient accumulation: one update from several batches, in the memory that one of them needs."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from neonish import ops
from neonish.core import replay
from neonish.core.context import attributed_to, context
from neonish.core.tensor import Tensor
from neonish.data.iterator import Batch
from neonish.distributed.exchange import Gradient
from neonish.ops.sparse import RowSparse, merge_rows
from neonish.optimizers.guarded_update import Gradients


class Group(list[Batch]):
    """The batches of one update."""


class GroupPosition(NamedTuple):
    """A batch's place in its group."""

    is_first: bool
    is_last: bool
    samples: int  # of the whole group


def in_groups(batches: Iterable[Batch], size: int) -> Iterator[Group]:
    """`size` batches at a time. The last group is short."""
    remaining = iter(batches)
    try:
        while group := Group(itertools.islice(remaining, size)):
            yield group
    finally:
        getattr(remaining, "close", lambda: None)()


class Accumulator:
    """The sums of a group's gradients. For a row-sparse one it also records the touched rows."""

    def __init__(self) -> None:
        #: The parameters that have had a gradient in the current group. Each group has its own set.
        self.reached: set[Tensor] = set()
        self._sums: dict[Tensor, Tensor] = {}
        self._row_counts: dict[Tensor, Tensor] = {}

    def add(self, gradients: Gradients, part: GroupPosition, skipped: Tensor | None) -> Gradients:
        """In a trace: add a batch's gradients. For the last batch, return the totals.

        Where a step is `skipped` for an overflow in fp16, its batch adds nothing.
        """
        for param, gradient in gradients.items():
            if param not in self._sums:
                self._sums[param] = param.backend.zeros_like(param)
                if isinstance(gradient, RowSparse):
                    self._row_counts[param] = param.backend.zeros((len(param), 1))
        known = len(self._sums)
        replay.assume(lambda: len(self._sums) == known)

        assert context.trace
        own_params = frozenset(gradients)
        context.trace.before_replay.append(lambda: self.reached.update(own_params))

        totals: dict[Tensor, Gradient] = {}
        for param, held in self._sums.items():
            with attributed_to(param.layer, "update"):
                own = gradients.get(param)
                dense = own.to_dense() if isinstance(own, RowSparse) else own
                totals[param] = total = _carry(held, dense, part, skipped)
                if (counts := self._row_counts.get(param)) is not None:
                    counts = _carry(counts, _count_rows(own, counts), part, skipped)
                    ids = ops.where(counts[:, 0] > 0, param.backend.array(range(len(param))), -1)
                    totals[param] = merge_rows(ids, total, param.shape)
        if not part.is_last:
            return {}
        # A parameter that the whole group has skipped is left alone, momentum and decay included.
        absent = self._sums.keys() - own_params
        unused = absent - self.reached
        replay.assume(lambda: absent - self.reached == unused)
        return {p: total for p, total in totals.items() if p not in unused and not p.frozen}


def _carry(
    held: Tensor, term: Tensor | None, part: GroupPosition, skipped: Tensor | None
) -> Tensor:
    """The sum so far, which stays in `held` for the next batch."""
    term = ops.full(held.shape, 0, held.dtype) if term is None else term
    total = term if part.is_first else held + term
    trace = context.trace
    assert trace and trace.commit is not None
    if part.is_first and skipped is not None:  # clear the previous group's sum anyway
        trace.assign(
            held, ops.where(trace.commit, total, ops.where(skipped, 0, held)), conditional=False
        )
    elif not part.is_last:
        held.set(total)
    return total


def _count_rows(gradient: Gradient | None, like: Tensor) -> Tensor:
    if not isinstance(gradient, RowSparse):
        return ops.full(like.shape, gradient is not None, like.dtype)
    ones = ops.full((len(gradient.ids), 1), 1, like.dtype)
    return merge_rows(gradient.ids, ones, like.shape).to_dense()

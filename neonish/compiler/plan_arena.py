"""Lay out a plan's temporaries in one block of memory, reusing what is no longer needed."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

from neonish.core.layout import round_up

ALIGNMENT_BYTES = 256


class Lifetime(NamedTuple):
    """`nbytes` that are in use from node `first` to node `last`, both included."""

    first: int
    last: int
    nbytes: int


def plan_arena(lifetimes: Mapping[Hashable, Lifetime]) -> tuple[dict[Hashable, int], int]:
    """Return each block's offset and the arena's size, in bytes.

    Blocks are placed from the largest down, each in the lowest gap that the blocks alive at the
    same time leave.
    """
    offsets: dict[Hashable, int] = {}
    placed: list[tuple[int, int, int, int]] = []  # start, end, first, last
    for key, (first, last, nbytes) in sorted(lifetimes.items(), key=lambda item: -item[1].nbytes):
        size, offset = round_up(nbytes, ALIGNMENT_BYTES), 0
        if size:
            for start, end, _, _ in sorted(p for p in placed if p[2] <= last and first <= p[3]):
                if offset + size <= start:
                    break
                offset = max(offset, end)
            placed.append((offset, offset + size, first, last))
        offsets[key] = offset
    return offsets, max((end for _, end, _, _ in placed), default=0)


def gaps_from(
    node: int, blocks: Iterable[tuple[int, Lifetime]], arena_bytes: int
) -> Iterator[tuple[int, int]]:
    """The offset and size of each gap that no block fills at that node or later."""
    used = sorted((at, round_up(b.nbytes, ALIGNMENT_BYTES)) for at, b in blocks if b.last >= node)
    offset = 0
    for start, size in [*used, (arena_bytes, 0)]:
        if start > offset:
            yield offset, start - offset
        offset = max(offset, start + size)

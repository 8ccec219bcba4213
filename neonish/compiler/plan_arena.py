"""Lay out a plan's temporaries in one block of memory, reusing what is no longer needed."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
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
    same time leave. A segment tree over time finds those: a lifetime is made up of O(log n)
    segments, and each segment has the merged address ranges of its blocks.
    """
    leaves = 1 << max((lifetime.last for lifetime in lifetimes.values()), default=0).bit_length()
    throughout: defaultdict[int, _Ranges] = defaultdict(_Ranges)  # in use during all of a segment
    within: defaultdict[int, _Ranges] = defaultdict(_Ranges)  # during all or part of it
    offsets: dict[Hashable, int] = {}
    arena_bytes = 0
    for key, (first, last, nbytes) in sorted(lifetimes.items(), key=lambda item: -item[1].nbytes):
        size, offsets[key] = round_up(nbytes, ALIGNMENT_BYTES), 0
        if not size:
            continue
        segments, ancestors = _segments(leaves + first, leaves + last + 1)
        taken = [within[s] for s in segments if s in within]
        taken += [throughout[s] for s in ancestors if s in throughout]
        start = offsets[key] = _first_fit(taken, size)
        for segment in segments:
            throughout[segment].add(start, start + size)
        for segment in (*segments, *ancestors):
            within[segment].add(start, start + size)
        arena_bytes = max(arena_bytes, start + size)
    return offsets, arena_bytes


class _Ranges:
    """A union of address ranges, as the sorted bounds (start, end, start, end, ...)."""

    def __init__(self) -> None:
        self._bounds: list[int] = []

    def add(self, start: int, end: int) -> None:
        low, high = bisect_left(self._bounds, start), bisect_right(self._bounds, end)
        self._bounds[low:high] = [start] * (low % 2 == 0) + [end] * (high % 2 == 0)

    def gap_from(self, start: int, size: int) -> int:
        """The first address, from `start` on, at which `size` bytes are free."""
        bounds = self._bounds
        at = bisect_right(bounds, start)
        if at % 2:
            start, at = bounds[at], at + 1
        while at < len(bounds) and bounds[at] < start + size:
            start, at = bounds[at + 1], at + 2
        return start


def _segments(low: int, high: int) -> tuple[list[int], set[int]]:
    """The nodes of a binary heap that make up the leaves from `low` to `high`, and all above."""
    segments = []
    while low < high:
        segments += [low] * (low % 2) + [high - 1] * (high % 2)
        low, high = (low + 1) // 2, high // 2
    ancestors: set[int] = set()
    for segment in segments:
        while (segment := segment // 2) and segment not in ancestors:
            ancestors.add(segment)
    return segments, ancestors


def _first_fit(taken: list[_Ranges], size: int) -> int:
    start, before = 0, -1
    while start != before:
        before = start
        for ranges in taken:
            start = ranges.gap_from(start, size)
    return start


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

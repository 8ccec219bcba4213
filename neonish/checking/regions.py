"""Regions, which are boxes of a tensor's elements: sizing, tiling and reading them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from neonish.core import dlpack
from neonish.core.buffer import Buffer
from neonish.core.graph import Value
from neonish.core.layout import Layout, Shape, ceil_div

if TYPE_CHECKING:
    from neonish.backends.base import Backend

Region = tuple[range, ...]  # the positions along each axis
Reader = Callable[[Value, Region], np.ndarray]


class Stored(NamedTuple):
    """A tensor in a backend's memory."""

    backend: Backend
    buffer: Buffer
    value: Value
    layout: Layout

    def raw(self) -> np.ndarray:
        """The elements as stored, padding included. It may be a view."""
        shape = self.layout.stored_shape(self.value.shape)
        stored = self.value if shape == self.value.shape else Value(shape, self.value.dtype)
        return self.backend.borrow(self.buffer, stored)

    def read(self, region: Region) -> np.ndarray:
        """A part of the logical tensor, without unpacking the rest. It may be a view."""
        if self.layout.kind == "contiguous" or not size_of(region):
            return self._read_as_stored(region)
        rows, channels, *spatial = region
        if self.layout.kind != "blocked":
            return np.moveaxis(self._read_as_stored((rows, *spatial, channels)), -1, 1)
        block = self.layout.block
        blocks = range(channels.start // block, ceil_div(channels.stop, block))
        lanes = shifted(channels, -blocks.start * block)
        if len(blocks) == 1:
            return np.moveaxis(self._read_as_stored((rows, blocks, *spatial, lanes))[:, 0], -1, 1)
        stored = self._read_as_stored((rows, blocks, *spatial, range(block)))
        shape = (len(rows), lanes.stop, *map(len, spatial))
        return self.layout.unpack(stored, shape)[:, lanes.start :]

    def _read_as_stored(self, region: Region) -> np.ndarray:
        """Read only the contiguous range around `region`, since reading from a GPU copies."""
        shape, dtype = self.layout.stored_shape(self.value.shape), self.value.dtype
        if not size_of(region):
            return np.empty(shape_of(region), dtype)
        if self.backend.dlpack_device()[0] == dlpack.CPU:
            return crop(self.raw(), region)
        lead = next((axis + 1 for axis, span in enumerate(region) if len(span) > 1), len(region))
        around = (*region[:lead], *map(range, shape[lead:]))
        stretch = Value(shape_of(around), dtype)
        start = flat_index(tuple(span.start for span in around), shape) * dtype.itemsize
        array = self.backend.borrow(self.buffer.part(start, stretch.nbytes()), stretch)
        return crop(array, region, around)


def whole(value: Value) -> Region:
    return tuple(map(range, value.shape))


def shape_of(region: Region) -> Shape:
    return tuple(map(len, region))


def size_of(region: Region) -> int:
    return math.prod(map(len, region))


def shifted(span: range, by: int) -> range:
    return range(span.start + by, span.stop + by)


def flat_index(index: Shape, shape: Shape) -> int:
    """The position in row order. Unlike NumPy's, the first index may exceed its axis."""
    position = 0
    for i, size in zip(index, shape, strict=True):
        position = position * size + i
    return position


def crop(array: np.ndarray, region: Region, within: Region | None = None) -> np.ndarray:
    """The `region` of a tensor, from an array that holds all of it, or the part `within`."""
    if shape_of(region) == array.shape:
        return array
    starts = [span.start for span in within] if within else [0] * len(region)
    spans = zip(region, starts, strict=True)
    return array[tuple(slice(span.start - start, span.stop - start) for span, start in spans)]


def blocks_of(region: Region, shape: Shape) -> Iterator[Region]:
    """Tile a region with blocks of `shape`, which are smaller at its far edges."""
    axes = zip(region, shape, strict=True)
    return itertools.product(
        *([span[i : i + n] for i in range(0, len(span), n)] for span, n in axes)
    )


def shrink(shape: Shape, cost: Callable[[Region], float], budget: float) -> Shape:
    """Halve axes until a region's `cost` is within the budget, or no halving saves much of it."""
    current = cost(tuple(map(range, shape)))
    while current > budget:
        best, target = None, 0.85 * current
        for axis in (axis for axis, size in enumerate(shape) if size > 1):
            halved = (*shape[:axis], ceil_div(shape[axis], 2), *shape[axis + 1 :])
            if (less := cost(tuple(map(range, halved)))) < target:
                # A later axis must be clearly better, since cutting it scatters the reads.
                best, target = (halved, less), 0.9 * less
                if target < current / 2:
                    break
        if best is None:
            break
        shape, current = best
    return shape

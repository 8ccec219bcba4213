"""Collapse the iteration over several strided tensors into as few nested loops as possible."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from neonish.core.layout import Shape


class Loop(NamedTuple):
    length: int
    strides: tuple[int, ...]  # in elements, one for each tensor


def dense_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def broadcast_strides(shape: Shape, ndim: int) -> Shape:
    """The strides of a contiguous tensor, seen with `ndim` axes: 0 where it is broadcast."""
    padded = (1,) * (ndim - len(shape)) + shape
    return tuple(0 if n == 1 else s for n, s in zip(padded, dense_strides(padded), strict=True))


def collapse(shape: Shape, strides: Sequence[Shape]) -> list[Loop]:
    """The loops over `shape`, outermost first: at least one. `strides` has a row per tensor."""
    loops: list[Loop] = []
    for axis, length in enumerate(shape):
        steps = tuple(row[axis] for row in strides)
        if length == 1:
            continue
        if loops and loops[-1].strides == tuple(step * length for step in steps):
            length *= loops.pop().length
        loops.append(Loop(length, steps))
    return loops or [Loop(1, (0,) * len(strides))]

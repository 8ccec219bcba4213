"""Sliding windows over (N, C, *spatial), shared by convolution and pooling."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from neonish.core.layout import Shape


class Windows:
    """`counts` windows of `taps` cells along each axis, over an input of `sizes`."""

    def __init__(
        self,
        sizes: Shape,
        counts: Shape,
        taps: Shape,
        stride: Shape,
        padding: Shape,
        dilation: Shape,
    ) -> None:
        self._axes = list(zip(counts, taps, stride, dilation, strict=True))
        self._inside: Any = (
            ...,
            *(slice(p, p + size) for p, size in zip(padding, sizes, strict=True)),
        )
        reach = (
            (count - 1) * step + (cells - 1) * gap + 1 for count, cells, step, gap in self._axes
        )
        self._padded = tuple(map(max, reach, map(sum, zip(sizes, padding, strict=True))))

    def _view(self, padded: np.ndarray) -> np.ndarray:
        """(N, C, *padded sizes) as (N, C, *taps, *counts), without a copy."""
        counts, taps, stride, dilation = zip(*self._axes, strict=True)
        pixel = padded.strides[2:]
        steps = *map(operator.mul, dilation, pixel), *map(operator.mul, stride, pixel)
        shape = (*padded.shape[:2], *taps, *counts)
        return as_strided(padded, shape, (*padded.strides[:2], *steps))

    def gather(self, x: np.ndarray, fill: float = 0) -> np.ndarray:
        """(N, C, *sizes) -> (N, C, cells, *counts), with `fill` for the padding."""
        padded = np.full((*x.shape[:2], *self._padded), fill, x.dtype)
        padded[self._inside] = x
        counts, taps, _, _ = zip(*self._axes, strict=True)
        return self._view(padded).copy().reshape(*x.shape[:2], math.prod(taps), *counts)

    def scatter(self, cells: np.ndarray) -> np.ndarray:
        """The transpose of `gather`: add each cell to the place that it came from."""
        padded = np.zeros((*cells.shape[:2], *self._padded), cells.dtype)
        places = self._view(padded)
        cells = cells.reshape(places.shape)
        counts, taps, _, _ = zip(*self._axes, strict=True)
        # Windows overlap, so add one cell of all windows at a time, or one of a few large windows.
        all_taps = (slice(None),) * (2 + len(taps))
        if math.prod(taps) > 64 * math.prod(counts):
            turns = [(*all_taps, *window) for window in np.ndindex(counts)]
        else:
            turns = [(*all_taps[:2], *cell) for cell in np.ndindex(taps)]
        for turn in turns:
            places[turn] += cells[turn]
        return padded[self._inside]

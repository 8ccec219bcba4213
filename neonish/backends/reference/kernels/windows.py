"""Sliding windows over (N, C, *spatial): the common ground of convolution and pooling."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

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

    def _cells(self) -> Iterator[tuple[Any, ...]]:
        """For each cell of the window, in row order: where it lies in all the windows."""
        per_axis = (
            [slice(i * gap, i * gap + (count - 1) * step + 1, step) for i in range(cells)]
            for count, cells, step, gap in self._axes
        )
        return ((..., *cell) for cell in itertools.product(*per_axis))

    def gather(self, x: np.ndarray, fill: float = 0) -> np.ndarray:
        """(N, C, *sizes) -> (N, C, cells, *counts), with `fill` for the padding."""
        padded = np.full((*x.shape[:2], *self._padded), fill, x.dtype)
        padded[self._inside] = x
        return np.stack([padded[cell] for cell in self._cells()], axis=2)

    def scatter(self, cells: np.ndarray) -> np.ndarray:
        """The transpose of `gather`: add each cell to the place that it came from."""
        padded = np.zeros((*cells.shape[:2], *self._padded), cells.dtype)
        for i, cell in enumerate(self._cells()):
            padded[cell] += cells[:, :, i]
        return padded[self._inside]

"""How the elements of a tensor are arranged in memory.

Shapes are always logical, (N, C, *spatial). Layouts are internal to a backend.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

import numpy as np

Shape = tuple[int, ...]


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


class Layout(NamedTuple):
    """An arrangement of (N, C, *spatial), with C padded by zeros to a multiple of `block`.

    - contiguous:    (N, C, *spatial) in row-major order, for any number of axes
    - channels_last: (N, *spatial, padded C)
    - filters:       (padded N, *spatial, padded C), for the weights of a convolution
    - blocked:       (N, padded C / block, *spatial, block)

    Every kernel that writes a tensor also writes its padding, so readers can rely on the zeros.
    """

    kind: Literal["contiguous", "channels_last", "filters", "blocked"]
    block: int = 1

    def __str__(self) -> str:
        return self.kind if self.block == 1 else f"{self.kind}{self.block}"

    def stored_shape(self, shape: Shape) -> Shape:
        if self.kind == "contiguous":
            return shape
        n, channels, *spatial = shape
        if self.kind == "blocked":
            return (n, ceil_div(channels, self.block), *spatial, self.block)
        rows = round_up(n, self.block) if self.kind == "filters" else n
        return (rows, *spatial, round_up(channels, self.block))

    def pack(self, array: np.ndarray) -> np.ndarray:
        """Rearrange a logical array into its stored form."""
        if self.kind == "contiguous":
            return array
        n, channels, *spatial = array.shape
        rows = self.stored_shape(array.shape)[0]
        padded = np.zeros((rows, round_up(channels, self.block), *spatial), array.dtype)
        padded[:n, :channels] = array
        if self.kind != "blocked":
            return np.moveaxis(padded, 1, -1)
        blocks = ceil_div(channels, self.block)
        return np.moveaxis(padded.reshape(n, blocks, self.block, *spatial), 2, -1)

    def unpack(self, stored: np.ndarray, shape: Shape) -> np.ndarray:
        """The inverse of `pack`."""
        if self.kind == "contiguous":
            return stored
        n, channels, *spatial = shape
        moved = np.moveaxis(stored[:n], -1, 2 if self.kind == "blocked" else 1)
        return moved.reshape(n, round_up(channels, self.block), *spatial)[:, :channels]


CONTIGUOUS = Layout("contiguous")
Layouts = tuple[Layout, ...]

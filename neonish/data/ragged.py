"""Rows of token ids that differ in length. They are stored end to end, and padded when read."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

_Rows = TypeVar("_Rows", bound="RaggedRows")


class RaggedRows:
    """A selection of rows is padded on the right with zeros: to `shape[1]`, or to its longest."""

    dtype = np.dtype(np.int32)

    def __init__(self, rows: Sequence[np.ndarray], width: int | None = None) -> None:
        self.lengths = np.array(list(map(len, rows)), np.int32)
        self.shape: tuple[int, ...] = (len(rows), width or int(self.lengths.max(initial=1)))
        self._starts = np.cumsum(self.lengths, dtype=np.int64) - self.lengths
        self._ids = np.concatenate([np.empty(0, np.int32), *rows])

    def with_width(self: _Rows, width: int) -> _Rows:
        """A view of the same rows that pads every selection to at least this width."""
        clone = copy.copy(self)
        clone.shape = self.shape[0], width
        return clone

    def _width(self, rows: slice | np.ndarray) -> int:
        return int(self.lengths[rows].max(initial=self.shape[1]))

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        lengths, width = self.lengths[rows], self._width(rows)
        row, step = np.nonzero(np.arange(width) < lengths[:, None])
        ids = np.zeros((len(lengths), width), np.int32)
        ids[row, step] = self._ids[self._starts[rows][row] + step]
        return ids

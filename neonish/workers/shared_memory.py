"""An all-reduce through a shared-memory window, for ranks that are all on one host.

A rank adds straight from its peers' buffers, where MPI would first copy from them.
"""

from __future__ import annotations

from typing import Any

import numpy as np

#: The size of each rank's buffer. Smaller pieces lose more at the fences than they gain in cache.
BUFFER_BYTES = 2 << 20
_LINE_BYTES = 64


class SharedWindow:
    """A buffer for each rank of `comm`, which all can read and write. They create it together.

    Slot r of a buffer carries its owner's part r of a piece to rank r, and then the sum back.
    """

    def __init__(self, mpi: Any, comm: Any) -> None:
        self._rank, self._size = comm.rank, comm.size
        self._slot_bytes = BUFFER_BYTES // comm.size // _LINE_BYTES * _LINE_BYTES
        self._window = mpi.Win.Allocate_shared(comm.size * self._slot_bytes, comm=comm)
        self._buffers = [self._window.Shared_query(rank)[0] for rank in range(comm.size)]

    def all_reduce(self, array: np.ndarray) -> None:
        """Sum a flat array over the ranks, in place. All of them get the same bits."""
        length = self._size * self._slot_bytes // array.itemsize
        with np.errstate(all="ignore"):  # it is the guard that reports an overflow
            for first in range(0, len(array), length):
                self._sum_piece(array[first : first + length])

    def _sum_piece(self, piece: np.ndarray) -> None:
        """A reduce-scatter and an all-gather, in which rank r sums part r."""
        rank, parts = self._rank, np.array_split(piece, self._size)
        others = [other for other in range(self._size) if other != rank]

        def slot(owner: int, number: int) -> np.ndarray:
            offset_bytes = number * self._slot_bytes
            return np.frombuffer(
                self._buffers[owner], piece.dtype, len(parts[number]), offset_bytes
            )

        for other in others:
            slot(rank, other)[:] = parts[other]
        self._window.Fence()
        for other in others:
            parts[rank] += slot(other, rank)
        for other in others:
            slot(other, rank)[:] = parts[rank]
        self._window.Fence()
        for other in others:
            parts[other][:] = slot(rank, other)

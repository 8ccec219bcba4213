"""How `c/matmul.c` divides a product over the threads and the caches, from its shape alone."""

from __future__ import annotations

from typing import NamedTuple

from neonish.backends.mkl import machine
from neonish.core.layout import ceil_div, round_up

CHUNK_ROWS = 48
MOST_SLAB = 512  # bounds the rounding error of one running sum
LEAST_SLAB = 256

# Cycles for each vector that is moved, and for starting the threads and waiting for them.
COPY_CYCLES, TRANSPOSE_CYCLES, THREADS_CYCLES = 3, 8, 8000


class Matrix(NamedTuple):
    """An operand: `size` rows of A or columns of B, each as long as the depth."""

    size: int
    stride: int
    depth_stride: int


class Schedule(NamedTuple):
    """The fields of `matmul_args` that have these names."""

    transposed: bool
    row_tasks: int
    column_tasks: int
    task_vectors: int
    block_rows: int
    block_vectors: int
    slab: int


def schedule(a: Matrix, b: Matrix, depth: int, lanes: int, threads: int) -> Schedule:
    """The cheapest way to compute a b, or else b^T a^T and store it transposed."""
    splits = {(down, threads // down) for down in range(1, threads + 1)} | {(1, 1)}
    options = (
        _costed(*operands, depth, lanes, transposed, *split)
        for transposed, operands in ((False, (a, b)), (True, (b, a)))
        for split in splits
    )
    return min(options)[1]


def _costed(
    a: Matrix, b: Matrix, depth: int, lanes: int, transposed: bool, down: int, across: int
) -> tuple[float, Schedule]:
    """The cycles of the largest task, with the result cut `down` x `across` times."""
    all_vectors = ceil_div(b.size, lanes)
    down, across = min(down, a.size), min(across, all_vectors)
    rows, vectors = ceil_div(a.size, down), ceil_div(all_vectors, across)

    room = machine.l2_bytes() // 4 // (4 * lanes)  # vectors, for B and again for the sums
    slab = _evenly(depth, max(LEAST_SLAB, min(MOST_SLAB, room // vectors)))
    block_vectors = _evenly(vectors, max(1, room // slab))
    block_rows = rows if slab == depth else _evenly(rows, max(CHUNK_ROWS, room // block_vectors))
    sums = CHUNK_ROWS if slab == depth else block_rows
    task_vectors = (slab + sums + lanes) * block_vectors + slab * CHUNK_ROWS // lanes

    multiplying = depth * max(rows * max(vectors, 1.6) / 2, 4)  # loads, and then latency, limit it
    packing = depth * vectors * (COPY_CYCLES if b.stride == 1 else TRANSPOSE_CYCLES)
    reading = depth * rows / lanes * COPY_CYCLES
    storing = round_up(rows, lanes if transposed else 1) * vectors
    cycles = (
        multiplying
        + packing * ceil_div(rows, block_rows)
        + reading * ceil_div(vectors, block_vectors)
        + storing * (TRANSPOSE_CYCLES if transposed else COPY_CYCLES)
        + THREADS_CYCLES * (down * across > 1)
    )
    return cycles, Schedule(transposed, down, across, task_vectors, block_rows, block_vectors, slab)


def _evenly(count: int, most: int) -> int:
    """The size of the fewest equal parts of `count` that have at most `most` each."""
    return ceil_div(count, ceil_div(count, most))

"""How our dense GEMMs are divided over the threads and the caches, from their shapes alone."""

from __future__ import annotations

from typing import NamedTuple

from neonish.backends.mkl import machine
from neonish.backends.mkl.long_sums import parts_for
from neonish.backends.mkl.microkernel import skipping_zeros_pays
from neonish.core.layout import ceil_div, round_up

MOST_K_BLOCK = 512  # bounds the rounding error of one running sum
LEAST_K_BLOCK = 256
COPIED_K_BLOCK = 160  # where A is copied too

# Cycles for each vector that is moved, and for starting the threads, waiting for them and moving
# the lines of a small GEMM between their caches. They were fitted on Zen 3.
COPY_CYCLES, TRANSPOSE_CYCLES, THREADS_CYCLES = 5, 8, 8000
# The optimizer gives each thread a range of a layer's units. If another thread reads their weights,
# the next update must fetch each vector back from that core's cache.
COHERENCE_CYCLES = 20

# Skipping A's zeros multiplies the time of the arithmetic by SPARSE_BASE + SPARSE_SLOPE * density.
SPARSE_BASE, SPARSE_SLOPE = 0.25, 1.1
MOST_ZEROS = 0.75  # a GEMM that would need more seldom meets them
SAMPLING_MARGIN = 0.07
SPARSE_CHUNK_ROWS = 144  # an odd number of cache lines, so that a copy uses all sets of L1

FEW_ROWS = 8  # never pay for packing
PARALLEL_WEIGHTS = 1 << 15
# With more rows, dot products win if the depth outweighs the sums across lanes, a tile still fits
# in L1, and a packed A would serve too few columns.
DOT_DEPTHS, DEPTH_PER_COLUMN = range(256, 1025), 12


class Matrix(NamedTuple):
    """An operand: `size` rows of A or columns of B, each as long as the depth."""

    size: int
    stride: int
    depth_stride: int
    is_weights: bool = False  # of `size` units

    @property
    def is_copied(self) -> bool:
        """As A, it is if its rows are adjacent."""
        return self.depth_stride != 1


class Schedule(NamedTuple):
    """The fields of `matmul_args` that have these names, and the size of a thread's scratch."""

    transposed: bool
    row_tasks: int
    column_tasks: int
    depth_tasks: int
    task_vectors: int
    block_rows: int
    block_vectors: int
    k_block: int
    least_zeros: float = 0


def chunk_rows(lanes: int, is_sparse: bool) -> int:
    """Of A, at a time: whole vectors, and whole tiles of 4, 6 or 8 rows."""
    return SPARSE_CHUNK_ROWS if is_sparse else max(24, 3 * lanes)


def schedule(a: Matrix, b: Matrix, depth: int, lanes: int, threads: int) -> Schedule:
    """The cheapest way to compute a b, or else b^T a^T and store it transposed."""
    return _cheapest(a, b, depth, lanes, threads)[1]


def sparse_schedule(a: Matrix, b: Matrix, depth: int, lanes: int, threads: int) -> Schedule | None:
    """How to skip the zeros of `a`, if that can pay, and from what share of zeros it does.

    Eight sums fill the pipelines.
    """
    if not skipping_zeros_pays(lanes) or b.size % lanes or depth < lanes:
        return None
    (empty, _), (full, plan) = (_cheapest(a, b, depth, lanes, threads, d) for d in (0.0, 1.0))
    dense, _ = _cheapest(a, b, depth, lanes, threads)
    least_zeros = (full - dense) / (full - empty) + SAMPLING_MARGIN
    is_large = plan.block_vectors >= 8 and plan.block_rows >= 32
    pays = is_large and least_zeros <= MOST_ZEROS
    return plan._replace(least_zeros=least_zeros) if pays else None


def _cheapest(
    a: Matrix, b: Matrix, depth: int, lanes: int, threads: int, density: float | None = None
) -> tuple[float, Schedule]:
    """A large depth is cut into more tasks than the threads need, for accuracy."""
    most_deep = max(1, min(threads, depth // LEAST_K_BLOCK))
    splits = {(1, 1, 1)} | {
        (down, threads // deep // down, deep)
        for deep in range(1, most_deep + 1)
        for down in range(1, threads // deep + 1)
    }
    cycles, best = min(
        _costed(*((b, a) if transposed else (a, b)), depth, lanes, transposed, split, density)
        for transposed in ((False, True) if density is None else (False,))
        for split in splits
    )
    k_blocks = ceil_div(depth, best.k_block)
    return cycles, best._replace(depth_tasks=parts_for(k_blocks, best.depth_tasks, k_blocks))


def dot_schedule(
    a: Matrix, b: Matrix, depth: int, lanes: int, threads: int
) -> dict[str, int] | None:
    """The fields that `c/matmul_dots.c` needs, if that kernel applies and is the faster."""
    if a.depth_stride != 1 or b.depth_stride != 1:
        return None
    if a.size <= FEW_ROWS:
        is_shared = b.size * depth >= PARALLEL_WEIGHTS
        down, across = 1, min(threads, ceil_div(b.size, lanes)) if is_shared else 1
    elif depth in DOT_DEPTHS and depth % lanes == 0:
        packed = schedule(a, b, depth, lanes, threads)
        down, across = (packed.row_tasks, packed.column_tasks)[:: -1 if packed.transposed else 1]
        down *= packed.depth_tasks
        if depth * across < DEPTH_PER_COLUMN * b.size:
            return None
    else:
        return None
    group = 12  # vectors of columns that are whole tiles of 3 or of 4
    groups = max(1, machine.l2_bytes() // 2 // (4 * lanes * group * depth))
    return {"row_tasks": down, "column_tasks": across, "block_vectors": groups * group}


def _costed(
    a: Matrix,
    b: Matrix,
    depth: int,
    lanes: int,
    transposed: bool,
    split: tuple[int, int, int],
    density: float | None,
) -> tuple[float, Schedule]:
    """The cycles of the largest task. Given A's `density`, its zeros are skipped."""
    down, across, deep = split
    all_vectors, copies_a = ceil_div(b.size, lanes), a.is_copied
    down, across = min(down, a.size), min(across, all_vectors)
    rows, vectors = ceil_div(a.size, down), ceil_div(all_vectors, across)
    depth = ceil_div(depth, deep)

    room = machine.l2_bytes() // 2 // (4 * lanes)  # vectors, for a K block of B
    most_k_block = (
        COPIED_K_BLOCK if copies_a else max(LEAST_K_BLOCK, min(MOST_K_BLOCK, room // vectors))
    )
    k_block = _evenly(depth, most_k_block)
    block_vectors = _evenly(vectors, max(1, room // k_block))
    chunk = chunk_rows(lanes, density is not None)
    most_rows = rows if k_block == depth or not transposed else 4 * room // block_vectors
    block_rows = _evenly(rows, max(chunk, most_rows))
    sums = (chunk if k_block == depth else block_rows) + lanes
    copy = k_block * chunk // lanes
    task_vectors = (k_block + sums * transposed) * block_vectors + copy * copies_a

    multiplying = depth * max(rows * max(vectors, 1.6) / 2, 4)  # loads, and then latency, limit it
    if density is not None:
        multiplying *= SPARSE_BASE + SPARSE_SLOPE * density
    packing = depth * vectors * (COPY_CYCLES if b.stride == 1 else TRANSPOSE_CYCLES)
    reading = depth * rows / lanes * COPY_CYCLES
    storing = round_up(rows, lanes if transposed else 1) * vectors
    borrowed = 0.0
    for operand, parts in ((a, down), (b, across)):
        if operand.is_weights:
            borrowed = operand.size / parts * depth / lanes * (1 - parts / (down * across * deep))
    adding = THREADS_CYCLES + rows * vectors * 2 * COPY_CYCLES
    cycles = (
        multiplying
        + packing * ceil_div(rows, block_rows)
        + reading * ceil_div(vectors, block_vectors)
        + storing * (TRANSPOSE_CYCLES if transposed else COPY_CYCLES)
        + borrowed * COHERENCE_CYCLES
        + THREADS_CYCLES * (down * across * deep > 1)
        + adding * (deep > 1)
    )
    blocks = block_rows, block_vectors, k_block
    return cycles, Schedule(transposed, down, across, deep, task_vectors, *blocks)


def _evenly(count: int, most: int) -> int:
    """The size of the fewest equal parts of `count` that have at most `most` each."""
    return ceil_div(count, ceil_div(count, most))

"""Launch a kernel that is built on `cu/reduction.cuh`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from neonish.backends.codegen.loops import Loop, collapse
from neonish.backends.gpu.source import divisor
from neonish.backends.gpu.walks import element_strides, pack_size, walk, walk_axes
from neonish.compiler.kernel import Call, Kernel, Operands
from neonish.core.graph import Value
from neonish.core.layout import Layout, ceil_div, round_up

if TYPE_CHECKING:
    from neonish.backends.gpu.backend import GpuBackend

THREADS = 256  # as in reduction.cuh
STATE_BYTES = 16  # no reducer's state is larger
SATURATING_BLOCKS = 512  # enough to fill a large card
MAX_PARTS = 256  # unless accuracy needs more: a single block combines them
MIN_STEPS, MAX_STEPS = 8, 1024  # per thread; 32 runs of 32 keep the rounding error small
#: The length of `GpuBackend.arrivals`. In a grid wider than SATURATING_BLOCKS, a column is split
#: only if at least half of its threads would exceed MAX_STEPS. A tensor of 2^31 elements has at
#: most this many such columns.
COUNTERS = 2**31 // (MAX_STEPS * THREADS // 2)


def _power_of_two_from(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def _in_packs(loops: list[Loop], lanes: int) -> list[Loop]:
    return [*loops[:-1], Loop(ceil_div(loops[-1].length, lanes), (loops[-1].strides[0] * lanes,))]


def _lanes(x: Value, kept: list[Loop], reduced: list[Loop], across: bool) -> int:
    """The vector width: a pack if all loads are aligned, else 1. Only output rows may be ragged."""
    lanes = pack_size([x])
    (*outer, inner), others = (kept, reduced) if across else (reduced, kept)
    is_aligned = not any(loop.strides[0] % lanes for loop in (*outer, *others))
    is_whole = across or (inner.strides == (1,) and not inner.length % lanes)
    return lanes if is_aligned and is_whole else 1


def reduction(
    backend: GpuBackend,
    file: str,
    name: str,
    x: Value,
    axes: Sequence[int],
    layouts: Sequence[Layout],
    *constants: Any,
    **defines: object,
) -> Kernel:
    """A kernel that reduces `axes` of tensors like `x`, which have the first of `layouts`.

    The CUDA kernel takes (Reduction, scratch, arrivals, *inputs, *outputs, *constants).
    """
    shape, strides = x.shape, element_strides(x.shape, layouts[0])

    def loops(chosen: Sequence[int]) -> list[Loop]:
        return collapse(tuple(shape[i] for i in chosen), [tuple(strides[i] for i in chosen)])

    kept = loops([axis for axis in range(len(shape)) if axis not in axes])
    reduced = loops(sorted(axes, key=lambda axis: -strides[axis]))
    rows, row_length = math.prod(loop.length for loop in kept[:-1]), kept[-1].length
    across = kept[-1].strides == (1,)
    lanes = _lanes(x, kept, reduced, across)
    spread = lanes if across else 1  # outputs per thread
    kept, reduced = _in_packs(kept, spread), _in_packs(reduced, lanes // spread)
    slots, steps = (math.prod(loop.length for loop in part) for part in (kept, reduced))

    # A block is a cache line wide if its outputs are adjacent, and wider if their sums are short.
    filling = THREADS // min(_power_of_two_from(ceil_div(steps, 4)), THREADS)
    line = (8 if lanes > 1 else 32) if across else 1
    width = min(max(filling, line), _power_of_two_from(slots))
    blocks, depth = ceil_div(slots, width), THREADS // width
    worthwhile = min(steps // (depth * MIN_STEPS), SATURATING_BLOCKS // max(blocks, 1), MAX_PARTS)
    parts = max(worthwhile, ceil_div(steps, depth * MAX_STEPS), 1)
    assert parts == 1 or blocks <= COUNTERS

    count = walk_axes(kept, reduced)
    plan = [*walk(kept, count), *walk(reduced, count), steps, width, across]
    plan += [rows, row_length, *divisor(round_up(row_length, spread))]
    function = backend.function(file, name, AXES=count, LANES=lanes, **defines)

    def bind(operands: Operands) -> list[Call]:
        shared = operands.scratch, backend.arrivals if parts > 1 else None
        arguments = *shared, *operands.inputs, *operands.outputs, *constants
        return [function.launch((blocks, parts), THREADS, plan, *arguments)]

    scratch_bytes = blocks * parts * width * spread * STATE_BYTES if parts > 1 else 0
    return Kernel(f"cuda:{name}", bind, layouts, scratch_bytes=scratch_bytes, sources=[function])

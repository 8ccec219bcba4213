"""Launch a kernel that is built on `cu/reduction.cuh`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from neonish.backends.codegen.loops import Loop, collapse
from neonish.backends.gpu.walks import element_strides, walk, walk_axes
from neonish.compiler.kernel import Call, Kernel, Operands
from neonish.core.layout import Layout, Shape, ceil_div

if TYPE_CHECKING:
    from neonish.backends.gpu.backend import GpuBackend

THREADS = 256  # as in reduction.cuh
STATE_BYTES = 16  # no reducer's state is larger
BUSY_BLOCKS = 1024  # enough to fill a large card
LEAST_PER_THREAD = 16  # elements; fewer are not worth a second launch


def _power_of_two_from(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def _width(outputs: int, length: int, adjacent: bool) -> int:
    """The outputs of a block: a warp's worth if they are adjacent, and more if they are short."""
    filling = THREADS // min(_power_of_two_from(ceil_div(length, 4)), THREADS)
    return min(max(filling, 32 if adjacent else 1), _power_of_two_from(outputs))


def reduction(
    backend: GpuBackend,
    file: str,
    name: str,
    shape: Shape,
    axes: Sequence[int],
    layouts: Sequence[Layout],
    *constants: Any,
    **defines: object,
) -> Kernel:
    """A kernel that reduces `axes` of tensors with this shape and the first of `layouts`.

    The CUDA kernel takes (Reduction, scratch, *inputs, *outputs, *constants).
    """
    strides = element_strides(shape, layouts[0])

    def loops(chosen: Sequence[int]) -> list[Loop]:
        return collapse(tuple(shape[i] for i in chosen), [tuple(strides[i] for i in chosen)])

    kept = loops([axis for axis in range(len(shape)) if axis not in axes])
    reduced = loops(sorted(axes, key=lambda axis: -strides[axis]))
    outputs, length = (math.prod(loop.length for loop in part) for part in (kept, reduced))
    adjacent = kept[-1].strides == (1,)
    width = _width(outputs, length, adjacent)
    blocks = ceil_div(outputs, width)
    worthwhile = length // (THREADS // width * LEAST_PER_THREAD)
    parts = max(min(worthwhile, BUSY_BLOCKS // max(blocks, 1)), 1)

    count = walk_axes(kept, reduced)
    walks = walk(kept, count) + walk(reduced, count)
    launches = [((blocks, parts), [*walks, outputs, length, width, adjacent, False])]
    if parts > 1:
        width = _width(outputs, parts, adjacent=True)
        launches.append(
            ((ceil_div(outputs, width), 1), [*walks, outputs, parts, width, True, True])
        )
    function = backend.function(file, name, AXES=count, **defines)

    def bind(operands: Operands) -> list[Call]:
        arguments = operands.scratch, *operands.inputs, *operands.outputs, *constants
        return [function.launch(grid, THREADS, plan, *arguments) for grid, plan in launches]

    scratch_bytes = parts * outputs * STATE_BYTES if parts > 1 else 0
    return Kernel(f"cuda:{name}", bind, layouts, scratch_bytes=scratch_bytes, sources=[function])

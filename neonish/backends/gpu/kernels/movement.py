"""Ops that rearrange elements, and changes of layout."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING

from neonish.backends.codegen.loops import collapse, dense_strides
from neonish.backends.gpu.table import kernels
from neonish.backends.gpu.walks import element_strides, in_stored_order, strided, walk, walk_axes
from neonish.backends.table import require
from neonish.compiler.kernel import Call, Kernel, Operands
from neonish.core.buffer import Buffer
from neonish.core.graph import Node, Value
from neonish.core.layout import CONTIGUOUS, Layout, Shape, ceil_div

if TYPE_CHECKING:
    from neonish.backends.gpu.backend import GpuBackend

_WORDS = {1: "unsigned char", 2: "unsigned short", 4: "unsigned int", 8: "unsigned long long"}
TILE = 32  # as in movement.cu


def word_type(value: Value) -> str:
    """A C type as wide as the elements, so that all types of a width share a kernel."""
    require(value.dtype.itemsize in _WORDS, f"no CUDA kernel takes {value.dtype}")
    return _WORDS[value.dtype.itemsize]


class StridedCopy:
    """Copies `shape` elements like those of `value`. Strides and starts count elements."""

    def __init__(
        self,
        backend: GpuBackend,
        value: Value,
        shape: Shape,
        to_strides: Shape,
        from_strides: Shape,
        to_start: int = 0,
        from_start: int = 0,
    ) -> None:
        loops = collapse(shape, [to_strides, from_strides])
        axes = walk_axes(loops)
        self.function = backend.function(
            "movement.cu", "copy_strided", T=word_type(value), AXES=axes
        )
        self._count, self._walk = math.prod(shape), walk(loops, axes)
        self._starts = to_start * value.dtype.itemsize, from_start * value.dtype.itemsize

    def bind(self, target: Buffer, source: Buffer) -> Call:
        addresses = target.address + self._starts[0], source.address + self._starts[1]
        return self.function.over(self._count, *addresses, self._count, self._walk)


def _copies(
    backend: GpuBackend,
    copies: Sequence[StridedCopy],
    layouts: Sequence[Layout] = (),
    result: Layout = CONTIGUOUS,
    zero_first: bool = False,
) -> Kernel:
    """A kernel that makes one copy from each input into the output."""

    def bind(operands: Operands) -> list[Call]:
        (y,) = operands.outputs
        calls = [copy.bind(y, x) for copy, x in zip(copies, operands.inputs, strict=True)]
        return [backend.filling(y), *calls] if zero_first else calls

    return Kernel("cuda:copy", bind, layouts, [result], sources=[c.function for c in copies])


def _tiled(
    backend: GpuBackend, x: Value, stack: Shape, pitches: Shape, given: Layout, result: Layout
) -> Kernel:
    """A kernel that transposes the last two axes of `stack`; `pitches` are those of x and y."""
    function = backend.function("movement.cu", "transpose_tiles", T=word_type(x), AXES=2)
    matrices, rows, columns = stack
    tiles = ceil_div(pitches[1], TILE), ceil_div(columns, TILE)

    def bind(operands: Operands) -> list[Call]:
        arguments = *operands.outputs, *operands.inputs, rows, columns, *pitches, *tiles
        return [function.launch(matrices * math.prod(tiles), (TILE, 8), *arguments)]

    return Kernel("cuda:transpose", bind, [given], [result], sources=[function])


def _dot(positions: Shape, strides: Shape) -> int:
    return sum(map(operator.mul, positions, strides))


@kernels.register("reshape")
def reshape(backend: GpuBackend, node: Node, offered: tuple[Layout, ...]) -> Kernel:
    """Eager mode only, where a reshape copies. In a plan it is a view."""
    nbytes = node.output.nbytes()
    return Kernel("cuda:memcpy", lambda o: [backend.copying(o.outputs[0], o.inputs[0], nbytes)])


@kernels.register("transpose")
def transpose(backend: GpuBackend, node: Node, offered: tuple[Layout, ...]) -> Kernel:
    (x,), y, layout = node.inputs, node.output, strided(offered[0])
    strides = element_strides(x.shape, layout)
    moved = tuple(strides[axis] for axis in node.attrs["axes"])
    *stack, inner = collapse(y.shape, [moved])
    if layout == CONTIGUOUS and len(stack) in (1, 2) and stack[-1].strides == (1,):
        rows, columns = inner.length, stack[-1].length
        if inner.strides == (columns,) and min(rows, columns) >= TILE // 2:
            matrices = (y.size // (rows * columns), rows, columns)
            return _tiled(backend, x, matrices, (columns, rows), CONTIGUOUS, CONTIGUOUS)
    copy = StridedCopy(backend, x, y.shape, dense_strides(y.shape), moved)
    return _copies(backend, [copy], [layout])


@kernels.register("slice")
def part(backend: GpuBackend, node: Node, offered: tuple[Layout, ...]) -> Kernel:
    (x,), y, layout = node.inputs, node.output, strided(offered[0])
    strides = element_strides(x.shape, layout)
    steps = tuple(map(operator.mul, node.attrs["step"], strides))
    start = _dot(node.attrs["start"], strides)
    copy = StridedCopy(backend, x, y.shape, dense_strides(y.shape), steps, from_start=start)
    return _copies(backend, [copy], [layout])


@kernels.register("unslice")
def unslice(backend: GpuBackend, node: Node, offered: tuple[Layout, ...]) -> Kernel:
    (x,), strides = node.inputs, dense_strides(node.output.shape)
    steps = tuple(map(operator.mul, node.attrs["step"], strides))
    start = max(_dot(node.attrs["start"], strides), 0)  # an empty slice may start at -1
    copy = StridedCopy(backend, x, x.shape, steps, dense_strides(x.shape), to_start=start)
    return _copies(backend, [copy], zero_first=True)


@kernels.register("concatenate")
def concatenate(backend: GpuBackend, node: Node, offered: tuple[Layout, ...]) -> Kernel:
    axis, strides = node.attrs["axis"], dense_strides(node.output.shape)
    copies, position = [], 0
    for x in node.inputs:
        start = position * strides[axis]
        copies.append(StridedCopy(backend, x, x.shape, strides, dense_strides(x.shape), start))
        position += x.shape[axis]
    return _copies(backend, copies)


@kernels.register("convert")
def convert(backend: GpuBackend, node: Node, offered: tuple[Layout, ...]) -> Kernel:
    (x,), (given,), wanted = node.inputs, offered, node.attrs["layout"]
    require("blocked" not in (given.kind, wanted.kind), "no CUDA kernel takes blocked channels")
    samples, channels, pixels = *x.shape[:2], math.prod(x.shape[2:])
    if {given.kind, wanted.kind} == {"contiguous", "channels_last"} and min(
        channels, pixels
    ) >= TILE // 4:
        if given == CONTIGUOUS:
            pitches = pixels, wanted.stored_shape(x.shape)[-1]
            return _tiled(backend, x, (samples, channels, pixels), pitches, given, wanted)
        pitches = given.stored_shape(x.shape)[-1], pixels
        return _tiled(backend, x, (samples, pixels, channels), pitches, given, wanted)
    per_axis = x.shape, element_strides(x.shape, wanted), element_strides(x.shape, given)
    shape, to_strides, from_strides = (in_stored_order(row, wanted) for row in per_axis)
    copy = StridedCopy(backend, x, shape, to_strides, from_strides)
    return _copies(backend, [copy], [given], wanted, zero_first=x.nbytes(wanted) > x.nbytes())

"""Transposes, slices, joins and changes of layout: strided copies, or fused a gather of rows."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence

import numpy as np

from neonish.backends import reference
from neonish.backends.codegen.expressions import C_TYPES
from neonish.backends.codegen.loops import dense_strides
from neonish.backends.mkl.backend import MklBackend
from neonish.backends.mkl.calls import NativeCall, address_of
from neonish.backends.mkl.elementwise_loop import ElementwiseLoop, strided_copy, zero_fill
from neonish.backends.mkl.kernels import KERNELS
from neonish.backends.table import require
from neonish.compiler.fuse_copies import FUSED_COPY, row_length
from neonish.compiler.kernel import Call, Kernel, Operands
from neonish.core.graph import Node, Value
from neonish.core.layout import CONTIGUOUS, Layout, Layouts, Shape, round_up

#: A loop, and for each of its operands (the node's buffer, a first element in it). The node's
#: buffers count inputs first.
Piece = tuple[ElementwiseLoop, Sequence[tuple[int, int]]]


def _kernel(name: str, node: Node, pieces: Sequence[Piece], *layouts: Layouts) -> Kernel:
    itemsize = node.output.dtype.itemsize

    def bind(o: Operands) -> list[Call]:
        buffers = [*o.inputs, *o.outputs]
        return [
            loop.bind([buffers[i].address + first * itemsize for i, first in places])
            for loop, places in pieces
        ]

    inputs, outputs = layouts or ((), ())
    return Kernel(name, bind, inputs, outputs, sources=[loop.source for loop, _ in pieces])


@KERNELS.register("reshape")
def reshape(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    """Only eager code comes here. In a plan, a reshape is a view."""
    nbytes = node.output.nbytes()
    move = address_of(ctypes.memmove)
    return Kernel(
        "copy", lambda o: [NativeCall(move, [o.outputs[0].address, o.inputs[0].address, nbytes])]
    )


@KERNELS.register("transpose")
def transpose(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    y, strides = node.output, dense_strides(node.inputs[0].shape)
    permuted = tuple(strides[axis] for axis in node.attrs["axes"])
    loop = strided_copy(backend, y.dtype, y.shape, permuted, dense_strides(y.shape))
    return _kernel("strided_copy", node, [(loop, [(0, 0), (1, 0)])])


def _window(
    backend: MklBackend, node: Node, offered: Layouts, whole: Value, part: Value
) -> tuple[Layout, int, Shape]:
    """The layout of a slice and of its `whole`, and there its first element and its strides.

    Whole blocks of an image's channels stay blocked.
    """
    start, step, layout = node.attrs["start"], node.attrs["step"], CONTIGUOUS
    if offered[0] == backend.blocked and step[1] == 1 and start[1] % backend.lanes == 0:
        end = start[1] + part.shape[1]
        if end % backend.lanes == 0 or end == whole.shape[1]:
            layout = backend.blocked
            start, step = (start[0], start[1] // backend.lanes, *start[2:], 0), (*step, 1)
    strides = dense_strides(layout.stored_shape(whole.shape))
    first = sum(position * stride for position, stride in zip(start, strides, strict=True))
    return layout, first, tuple(by * stride for by, stride in zip(step, strides, strict=True))


@KERNELS.register("slice")
def part(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    (x,), y = node.inputs, node.output
    layout, first, strides = _window(backend, node, offered, x, y)
    shape = layout.stored_shape(y.shape)
    loop = strided_copy(backend, y.dtype, shape, strides, dense_strides(shape))
    return _kernel("strided_copy", node, [(loop, [(0, first), (1, 0)])], (layout,), (layout,))


@KERNELS.register("unslice")
def unslice(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    (x,), y = node.inputs, node.output
    layout, first, strides = _window(backend, node, offered, y, x)
    shape = layout.stored_shape(x.shape)
    zeros = zero_fill(backend, y.dtype, (math.prod(layout.stored_shape(y.shape)),), (1,))
    loop = strided_copy(backend, y.dtype, shape, dense_strides(shape), strides)
    pieces = [(zeros, [(1, 0)]), (loop, [(0, 0), (1, first)])]
    return _kernel("strided_copy", node, pieces, (layout,), (layout,))


@KERNELS.register("concatenate")
def concatenate(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    y, axis = node.output, node.attrs["axis"]
    whole_blocks = axis == 1 and all(x.shape[1] % backend.lanes == 0 for x in node.inputs[:-1])
    layout = backend.blocked if whole_blocks and backend.blocked in offered else CONTIGUOUS
    strides = dense_strides(layout.stored_shape(y.shape))
    pieces, first = [], 0
    for i, x in enumerate(node.inputs):
        shape = layout.stored_shape(x.shape)
        loop = strided_copy(backend, y.dtype, shape, dense_strides(shape), strides)
        pieces.append((loop, [(i, 0), (len(node.inputs), first)]))
        first += shape[axis] * strides[axis]
    return _kernel("strided_copy", node, pieces, (layout,) * len(offered), (layout,))


@KERNELS.register(FUSED_COPY)
def gather_rows(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    """Where each row comes from is found by running the body on the rows' numbers."""
    require(offered[0] == CONTIGUOUS, "an image is moved in its own layout")
    (x,), length = node.inputs, row_length(node.body)

    def in_rows(sizes: Shape) -> Shape:
        return *sizes[:-1], sizes[-1] // length

    numbers = {x: np.arange(x.size // length).reshape(in_rows(x.shape))}
    for member in node.body:
        scaled = {
            key: in_rows(member.attrs[key]) for key in member.attrs.keys() & {"shape", "start"}
        }
        move = reference.functions()[member.op]
        numbers[member.output] = move(
            *map(numbers.get, member.inputs), **{**member.attrs, **scaled}
        )
    rows = np.ascontiguousarray(numbers[node.output], np.int64)
    source = backend.source("indexing.c", INDEX=C_TYPES["int64"])
    sizes = {"outer": 1, "length": x.size // length, "inner": length, "count": rows.size}

    def bind(o: Operands) -> list[Call]:
        memory = {"table": o.inputs[0], "picked": o.outputs[0], "indices": rows.ctypes.data}
        return [backend.call(source, "take", rows, itemsize=x.dtype.itemsize, **memory, **sizes)]

    return Kernel("gather_rows", bind, sources=[source])


def _block_strides(layout: Layout, shape: Shape, block: int) -> Shape:
    """The strides of (sample, block of channels, pixel, channel within the block)."""
    channels, pixels = round_up(shape[1], layout.block), math.prod(shape[2:])
    if layout.kind == "channels_last":
        return channels * pixels, block, channels, 1
    within = (1, pixels) if layout == CONTIGUOUS else (block, 1)
    return channels * pixels, block * pixels, *within


def _last_two_swapped(sizes: Shape) -> Shape:
    return *sizes[:-2], sizes[-1], sizes[-2]


@KERNELS.register("convert")
def convert(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    y, target = node.output, node.attrs["layout"]
    (samples, channels, *_), pixels, block = y.shape, math.prod(y.shape[2:]), backend.lanes
    sides = [_block_strides(layout, y.shape, block) for layout in (*offered, target)]
    whole, rest = divmod(channels, block)

    def copy(first_block: int, blocks: int, lanes: int) -> Piece:
        shape: Shape = samples, blocks, pixels, lanes
        strides = sides
        if target == CONTIGUOUS:  # the innermost loop follows the target
            shape, *strides = map(_last_two_swapped, (shape, *sides))
        places = [(i, first_block * side[1]) for i, side in enumerate(sides)]
        return strided_copy(backend, y.dtype, shape, *strides), places

    pieces = [copy(0, whole, block)] if whole else []
    if rest and target.kind == "blocked":
        zeros = zero_fill(backend, y.dtype, (samples, 1, pixels, block), sides[1])
        pieces.append((zeros, [(1, whole * sides[1][1])]))
    if rest:
        pieces.append(copy(whole, 1, rest))
    return _kernel(f"convert:{offered[0]}>{target}", node, pieces, offered, (target,))

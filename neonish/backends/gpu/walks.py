"""Encode layouts and strides as the index structs that kernels take.

A walk is a loop nest with a stride for each tensor, which maps a linear index to their offsets.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from neonish.backends.codegen.loops import Loop, dense_strides
from neonish.backends.gpu.source import divisor
from neonish.core.graph import Value
from neonish.core.layout import CONTIGUOUS, Layout, Shape, round_up

#: Tensor cores need the channel count to be a multiple of 8.
CHANNELS_LAST = Layout("channels_last", 8)


def strided(layout: Layout) -> Layout:
    """`layout` if strides can describe it and only its channels are padded, and else contiguous."""
    return layout if layout.kind == "channels_last" else CONTIGUOUS


def pack_size(tensors: Iterable[Value]) -> int:
    """The elements that a thread loads at once: 16 bytes or more of any float type."""
    return 8 if any(value.dtype.itemsize == 2 for value in tensors) else 4


def in_stored_order(per_axis: Sequence[int], layout: Layout) -> Shape:
    """Permute per-axis values from logical order to memory order, outermost first."""
    if layout.kind == "contiguous":
        return tuple(per_axis)
    return (per_axis[0], *per_axis[2:], per_axis[1])


def element_strides(shape: Shape, layout: Layout) -> Shape:
    """The stride of each logical axis, in elements."""
    stored = dense_strides(layout.stored_shape(shape))
    return stored if layout.kind == "contiguous" else (stored[0], stored[-1], *stored[1:-1])


def walk_axes(*walks: Sequence[Loop]) -> int:
    """The `AXES` macro for these walks, rounded up to even so that more shapes share a build."""
    return round_up(max(map(len, walks)), 2)


def walk(loops: Sequence[Loop], axes: int) -> list[int]:
    """The 32-bit words of the prelude's `Walk<axes, tensors>`."""
    unused = Loop(1, (0,) * len(loops[0].strides))
    inner_first = [*reversed(loops), *[unused] * (axes - len(loops))]
    lengths = [word for loop in inner_first for word in divisor(loop.length)]
    return lengths + [stride for loop in inner_first for stride in loop.strides]


def _three_axes(per_axis: Sequence[int], missing: int) -> list[int]:
    return [missing] * (3 - len(per_axis)) + list(per_axis)


def image(shape: Shape, layout: Layout) -> list[int]:
    """The 32-bit words of windows.cuh's `Image`."""
    full = (*shape[:2], *_three_axes(shape[2:], 1))
    stored = layout.stored_shape(full)
    return [
        *full,
        *element_strides(full, layout),
        *(word for length in stored[1:] for word in divisor(length)),
        layout.kind == "channels_last",
        stored[0] * dense_strides(stored)[0],
    ]


def window(taps: Shape, attrs: Mapping[str, Any]) -> list[int]:
    """The 32-bit words of windows.cuh's `Window`."""
    return [
        *_three_axes(taps, 1),
        *_three_axes(attrs["stride"], 1),
        *_three_axes(attrs["padding"], 0),
        *_three_axes(attrs.get("dilation", ()), 1),
    ]

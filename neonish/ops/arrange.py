"""Padding, repeating and splitting, written with the ops in `movement` and `indexing`."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from neonish.core.tensor import Tensor
from neonish.ops.elementwise import broadcast_to, where, zeros_like
from neonish.ops.indexing import take_known
from neonish.ops.movement import concatenate, expand_dims, narrow, pad_with_zeros
from neonish.ops.operands import Axes, Operand, as_tensor, one_axis, refuse, whole_sizes

#: NumPy's name for each padding mode, keyed by NumPy's and PyTorch's names.
_PAD_MODES: dict[str, Any] = {
    **{mode: mode for mode in ("constant", "reflect", "symmetric", "edge", "wrap")},
    "replicate": "edge",
    "circular": "wrap",
}


def pad(
    x: Operand,
    widths: Sequence[tuple[int, int]],
    mode: str = "constant",
    constant_values: float = 0,
) -> Tensor:
    """`x` with a border: `widths` gives how many elements come before and after, for each axis.

    The modes are NumPy's "constant", "reflect", "symmetric", "edge" and "wrap". PyTorch calls the
    last two "replicate" and "circular", and those names work too.
    """
    x = as_tensor(x)
    if len(widths) != x.ndim or any(np.shape(pair) != (2,) or min(pair) < 0 for pair in widths):
        raise refuse("pad", f"{x.shape} needs {x.ndim} pairs of widths of at least 0, not {widths}")
    if mode not in _PAD_MODES:
        raise refuse("pad", f"the mode is one of {', '.join(_PAD_MODES)}, not {mode!r}")
    pairs = [whole_sizes("pad", pair) for pair in widths]
    y = pad_with_zeros(x, pairs) if mode == "constant" else x
    for axis, pair in enumerate(pairs):
        if any(pair) and mode != "constant":
            if not x.shape[axis]:
                raise refuse("pad", f"axis {axis} of {x.shape} has no element to repeat")
            y = take_known(y, np.pad(np.arange(x.shape[axis]), pair, _PAD_MODES[mode]), axis)
        elif any(pair) and constant_values != 0:
            inside = np.pad(np.ones(x.shape[axis], bool), pair)
            y = where(inside.reshape(-1, *[1] * (x.ndim - 1 - axis)), y, constant_values)
    return y


def roll(x: Operand, shift: int | Sequence[int], axis: Axes = None) -> Tensor:
    """`x`, moved cyclically along some axes, or as a flat tensor."""
    x = as_tensor(x)
    if axis is None:
        return roll(x.reshape(x.size), shift, 0).reshape(x.shape)
    for by, along in np.broadcast(whole_sizes("roll", shift), axis):
        i = one_axis("roll", along, x.ndim)
        if moved := int(by) % max(x.shape[i], 1):
            rest = x.shape[i] - moved
            x = concatenate([narrow(x, i, rest, moved), narrow(x, i, 0, rest)], i)
    return x


def repeat(x: Operand, repeats: int | Sequence[int], axis: int | None = None) -> Tensor:
    """Each element along an axis, or of the flat tensor, `repeats` times in a row, as in NumPy."""
    x, counts = as_tensor(x), whole_sizes("repeat", repeats)
    x, axis = (x.reshape(x.size), 0) if axis is None else (x, one_axis("repeat", axis, x.ndim))
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if len(counts) not in (1, size) or min(counts, default=0) < 0:
        raise refuse("repeat", f"it takes 1 or {size} counts of at least 0, not {repeats}")
    if len(counts) != 1:
        return take_known(x, np.repeat(np.arange(size), counts), axis)
    copies = broadcast_to(expand_dims(x, axis + 1), (*before, size, *counts, *after))
    return copies.reshape(*before, size * counts[0], *after)


def tile(x: Operand, reps: int | Sequence[int]) -> Tensor:
    """The whole of `x`, `reps` times along each of the last axes, as in NumPy."""
    x, counts = as_tensor(x), whole_sizes("tile", reps)
    axes = list(itertools.zip_longest(counts[::-1], x.shape[::-1], fillvalue=1))[::-1]
    spaced = x.reshape([n for _, size in axes for n in (1, size)])
    return broadcast_to(spaced, [n for pair in axes for n in pair]).reshape([*map(math.prod, axes)])


def split(x: Operand, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """Split `x` along an axis into a number of equal parts, or before each of some positions."""
    x = as_tensor(x)
    axis, cuts = one_axis("split", axis, x.ndim), whole_sizes("split", indices_or_sections)
    size = x.shape[axis]
    if not np.ndim(indices_or_sections):
        (parts,) = cuts
        if parts < 1 or size % parts:
            raise refuse("split", f"axis {axis} of {x.shape} does not make {parts} equal parts")
        cuts = tuple(size // parts * i for i in range(1, parts))
    spans = itertools.starmap(slice, itertools.pairwise([0, *cuts, size]))
    return [x[(slice(None),) * axis + (span,)] for span in spans]


def _on_or_below(op: str, x: Tensor, diagonal: int) -> np.ndarray:
    if x.ndim < 2:
        raise refuse(op, f"it takes matrices, not the shape {x.shape}")
    return np.tri(x.shape[-2], x.shape[-1], operator.index(diagonal), dtype=bool)


def tril(x: Operand, k: int = 0) -> Tensor:
    """The matrices in the last two axes, with zeros above their `k`-th diagonal."""
    x = as_tensor(x)
    return where(_on_or_below("tril", x, k), x, zeros_like(x))


def triu(x: Operand, k: int = 0) -> Tensor:
    """The matrices in the last two axes, with zeros below their `k`-th diagonal."""
    x = as_tensor(x)
    return where(_on_or_below("triu", x, k - 1), zeros_like(x), x)


def pixel_shuffle(input: Operand, upscale_factor: int) -> Tensor:
    """(..., C * r * r, H, W) as (..., C, H * r, W * r): r * r channels make a square of pixels."""
    x, r = as_tensor(input), operator.index(upscale_factor)
    if x.ndim < 3 or r < 1 or x.shape[-3] % (r * r):
        raise refuse("pixel_shuffle", f"the channels of {x.shape} do not make squares of side {r}")
    *leading, channels, height, width = x.shape
    maps = math.prod(leading) * channels // (r * r)
    squares = x.reshape(maps, r, r, height, width).transpose(0, 3, 1, 4, 2)
    return squares.reshape(*leading, channels // (r * r), height * r, width * r)

"""Rotary position embeddings (Su et al., 2021)."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from neonish.core.dispatch import apply
from neonish.core.dtypes import is_float
from neonish.core.graph import Node, Value
from neonish.core.op import Gradient, Saved
from neonish.core.tensor import Tensor
from neonish.ops.elementwise import broadcasts, cos, sin, unbroadcast
from neonish.ops.movement import concatenate, stack
from neonish.ops.operands import Operand, as_tensor, floats, one_axis, refuse
from neonish.ops.rules import composite, first_input, require, require_floats

ROTATE_HALVES = "rotate_halves"

#: The cosine and sine tables that a trace has computed, by positions. All its layers share them.
_tables: WeakKeyDictionary[Value, dict[Hashable, tuple[Tensor, Tensor]]] = WeakKeyDictionary()


def _rotated(x: Tensor, c: Tensor, s: Tensor, interleaved: bool = False) -> Tensor:
    pairs = c.shape[-1]
    if interleaved:
        a, b = x[..., 0 : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2]
        parts = [stack([a * c - b * s, a * s + b * c], -1).reshape(*x.shape[:-1], 2 * pairs)]
    else:
        a, b = x[..., :pairs], x[..., pairs : 2 * pairs]
        parts = [a * c - b * s, a * s + b * c]
    if 2 * pairs < x.shape[-1]:
        parts.append(x[..., 2 * pairs :])
    return concatenate(parts, -1) if len(parts) > 1 else parts[0]


def _gradient(saved: Saved, dy: Tensor) -> Sequence[Gradient]:
    """The transpose of a rotation is that by the opposite angle."""
    x, c, s = saved.inputs
    a, b = np.s_[..., : c.shape[3]], np.s_[..., c.shape[3] : 2 * c.shape[3]]
    return [
        lambda: apply(ROTATE_HALVES, dy, c, -s),
        lambda: unbroadcast(dy[a] * x[a] + dy[b] * x[b], c.shape),
        lambda: unbroadcast(dy[b] * x[a] - dy[a] * x[b], c.shape),
    ]


def _axes(node: Node) -> str:
    sizes = zip("abc", node.inputs[1].shape, strict=False)
    table = "".join(letter if size > 1 else "." for letter, size in sizes)
    return f"abc.,{table}.,{table}.->abc."


@composite(ROTATE_HALVES, gradient=_gradient, keeps_steps=first_input, axes=_axes)
def _rotate_halves(x: Tensor, c: Tensor, s: Tensor) -> Tensor:
    require_floats(x.value, c.value, s.value)
    fits = x.ndim == c.ndim == 4 and c.shape == s.shape and 2 * c.shape[3] <= x.shape[3]
    require(fits and broadcasts(c.shape[:3], x.shape[:3]), f"{c.shape} cannot rotate {x.shape}")
    return _rotated(x, c, s)


def rotary(
    input: Operand,
    positions: Operand | None = None,
    base: float = 10000.0,
    axis: int = -2,
    interleaved: bool = False,
    frequencies: Operand | None = None,
) -> Tensor:
    """Rotate pair i of each step's D features by the angle position * base ** (-2 * i / D).

    The steps lie along `axis`: -2 for (N, heads, T, D), and 1 for (N, T, heads, D). `positions` is
    (T,) or (N, T), or a scalar for the first step's; it may be a tensor. By default they count from
    0. Pair i is the features i and i + D / 2, as in Llama, or if `interleaved` 2 * i and 2 * i + 1.
    `frequencies` replaces the powers of `base`; with fewer than D / 2, the rest are not rotated.
    """
    (x,) = floats(input)
    axis, backend = one_axis("rotary", axis, x.ndim), x.backend
    steps, features = x.shape[axis], x.shape[-1]
    if axis == x.ndim - 1 or (frequencies is None and features % 2):
        raise refuse("rotary", f"{x.shape} needs an even number of features, after its steps")
    if frequencies is None:
        frequencies = base ** -(np.arange(0, features, 2) / features)
    rates = as_tensor(frequencies, backend, x.dtype)
    pairs = rates.size
    if rates.ndim != 1 or 2 * pairs > features:
        raise refuse("rotary", f"{features} features do not take the frequencies {rates.shape}")

    places = as_tensor(0 if positions is None else positions, backend)
    places = places if places.ndim else places + np.arange(steps)
    if places.shape not in [(steps,), *[(rows, steps) for rows in (1, len(x)) if axis]]:
        raise refuse("rotary", f"the positions {places.shape} are not (T,) or (N, T) of {x.shape}")
    shape = [1] * x.ndim
    shape[0] = len(places) if places.ndim == 2 else 1
    shape[axis] = steps

    is_shared = places.is_placeholder and not (
        is_float(places.dtype) or isinstance(frequencies, Tensor)
    )
    tables = _tables.setdefault(places.value, {}) if is_shared else {}
    key = is_shared and (tuple(shape), x.dtype, np.asarray(frequencies, float).tobytes())
    if key not in tables:
        angles = places.astype(x.dtype).reshape(shape) * rates
        tables[key] = cos(angles), sin(angles)
    if x.ndim == 4 and not interleaved:
        return apply(ROTATE_HALVES, x, *tables[key])
    return _rotated(x, *tables[key], interleaved)

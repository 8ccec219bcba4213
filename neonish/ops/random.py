"""Noise and dropout, from counter-based random numbers.

Element i of the global batch, in row order, takes word i % 4 of Philox4x32-10 with the seed as
the key and the counter (low word of i // 4, high word of i // 4, calls, stream). Dropout keeps it
if that word is below keep * 2^32. So a draw depends on nothing else: not on the backend, the
layout, tracing, or how the batch is split over workers.

The state, (seed, stream, calls), is a tensor. A plan advances it at each replay, and a checkpoint
stores it.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from neonish.core.context import current_backend
from neonish.core.dispatch import apply
from neonish.core.dtypes import BOOL, INT64
from neonish.core.graph import Value
from neonish.core.layout import Shape
from neonish.core.op import define
from neonish.core.random_states import tracked
from neonish.core.tensor import Tensor
from neonish.ops.elementwise import as_shape, cos, define_elementwise, log, sqrt
from neonish.ops.indexing import require_all
from neonish.ops.operands import Operand, as_tensor, floats, refuse
from neonish.ops.rules import require, require_sizes

UINT32 = np.dtype(np.uint32)


def drawn_shape(state: Value, first_row: Value, shape: Shape) -> Shape:
    """The shape rule of a draw."""
    fits = (state.shape, first_row.shape, state.dtype, first_row.dtype) == ((3,), (), INT64, INT64)
    require(fits, f"the state is int64[3] and the first row int64[], not {state} and {first_row}")
    return require_sizes("the shape", shape)


# (state: int64 [seed, stream, calls], first_row: int64 scalar) -> the word of each element
define(
    "random_bits",
    lambda state, row, shape: Value(drawn_shape(state, row, shape), UINT32),
    rounding="exact",
)
# The same inputs -> whether each word is below `threshold`. It writes a quarter of the bytes.
define(
    "random_mask",
    lambda state, row, shape, threshold: Value(drawn_shape(state, row, shape), BOOL),
    rounding="exact",
)
# (x, mask) -> x * mask * scale. It multiplies, so that a dropped NaN stays NaN.
define_elementwise(
    "dropout",
    "float mask",
    lambda dy, y, x, mask, scale: apply("dropout", dy, mask, scale=scale),
    rounding="rounded",
    autocast="follows",
)


def draw(op: str, state: Tensor, shape: Shape, **attrs: Any) -> Tensor:
    """Call a random op, and advance `state`. A scalar has no rows, so all workers draw the same."""
    backend = tracked(state).backend
    first_row = backend.first_row if shape else as_tensor(0, backend, INT64)
    drawn = apply(op, state, first_row, shape=shape, **attrs)
    state.set(state + np.array([0, 0, 1]))
    return drawn


def _bits(op: str, shape: int | Sequence[int]) -> Tensor:
    return draw("random_bits", current_backend().random_state, as_shape(op, shape))


def _uniform(op: str, shape: int | Sequence[int]) -> Tensor:
    """Multiples of 2^-24, which are exact in float32 and so the same in float64."""
    top = _bits(op, shape) >> 8
    return top.astype(top.backend.dtype) * 2.0**-24


def rand(shape: int | Sequence[int]) -> Tensor:
    """Uniform noise in [0, 1), new at every call and every replay of a plan.

    Like all draws, it follows from the backend's seed and is the same on every backend. Among
    several workers, the first axis counts as that of the batch.
    """
    return _uniform("rand", shape)


def randn(shape: int | Sequence[int]) -> Tensor:
    """Standard normal noise, by the Box-Muller transform. See `rand`."""
    radius = sqrt(-2 * log(1 - _uniform("randn", shape)))
    return radius * cos(2 * math.pi * _uniform("randn", shape))


def randint(low: int, high: int, shape: int | Sequence[int]) -> Tensor:
    """Uniform int64 in [`low`, `high`). See `rand`."""
    low, high = operator.index(low), operator.index(high)
    if not -(2**63) <= low < high <= min(low + 2**48, 2**63):
        raise refuse("randint", f"[{low}, {high}) must hold from 1 to 2^48 numbers of int64")
    # Draw 63 bits, so that the modulo bias is at most 2^-15 of a number's probability.
    upper, lower = (_bits("randint", shape).astype(INT64) for _ in range(2))
    return ((upper >> 1) << 32 | lower) % (high - low) + low


def bernoulli(p: Operand, shape: int | Sequence[int] | None = None) -> Tensor:
    """Ones with the probability `p`, and else zeros, in `shape` or that of `p`. See `rand`."""
    (p,) = floats(p)
    with p.backend:
        noise = _uniform("bernoulli", p.shape if shape is None else shape)
    ones = (noise < p).astype(p.dtype)
    if ones.shape != noise.shape:
        raise refuse("bernoulli", f"p of {p.shape} does not broadcast to {noise.shape}")
    require_all("bernoulli", (p >= 0) & (p <= 1), "p is not a probability")
    return ones


def drop(x: Tensor, keep: float, scale: float, state: Tensor) -> Tensor:
    """Keep each element with probability `keep`, times `scale`, and advance the random `state`."""
    mask = draw("random_mask", state, x.shape, threshold=round(keep * 2**32))
    return apply("dropout", x, mask, scale=float(scale))


def dropout(input: Operand, p: float = 0.5, training: bool = True) -> Tensor:
    """In training, zero each element with probability `p`, and scale the rest by 1 / (1 - p)."""
    if not 0 <= p <= 1:
        raise refuse("dropout", f"p is a probability, not {p}")
    (x,) = floats(input)
    if not training or p == 0:
        return x
    return drop(x, 1 - p, 1 / (1 - p) if p < 1 else 0, x.backend.random_state)

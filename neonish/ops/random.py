"""Dropout, from counter-based random numbers.

Element i of the global batch, in row order, takes word i % 4 of Philox4x32-10 with the seed as
the key and the counter (low word of i // 4, high word of i // 4, calls, stream). It is kept if
that word is below keep * 2^32. So a mask depends on nothing else: not on the backend, the layout,
tracing, or how the batch is split over workers.
"""

from __future__ import annotations

import numpy as np

from neonish.core.dispatch import apply
from neonish.core.graph import Value
from neonish.core.op import define
from neonish.core.tensor import Tensor
from neonish.ops.elementwise import define_elementwise
from neonish.ops.operands import BOOL, Operand, floats, refuse

# (state: int64 [seed, stream, calls], first_row: int64 scalar) -> mask of `shape`
define("random_mask", lambda state, first_row, shape, threshold: Value(shape, BOOL))
# (x, mask) -> x * mask * scale; a product, so that a dropped NaN stays NaN
define_elementwise("dropout", lambda dy, y, x, mask, scale: apply("dropout", dy, mask, scale=scale))


def drop(x: Tensor, keep: float, scale: float, state: Tensor) -> Tensor:
    """Keep each element with probability `keep`, times `scale`, and advance the random `state`."""
    mask = apply(
        "random_mask", state, x.backend.first_row, shape=x.shape, threshold=round(keep * 2**32)
    )
    state.set(state + np.array([0, 0, 1]))
    return apply("dropout", x, mask, scale=float(scale))


def dropout(input: Operand, p: float = 0.5, training: bool = True) -> Tensor:
    """In training, zero each element with probability `p`, and scale the rest by 1 / (1 - p)."""
    if not 0 <= p <= 1:
        raise refuse("dropout", f"p is a probability, not {p}")
    (x,) = floats(input)
    if not training or p == 0:
        return x
    return drop(x, 1 - p, 1 / (1 - p) if p < 1 else 0, x.backend.random_state)

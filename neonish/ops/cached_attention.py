"""Causal attention to the keys and values in a KV cache, with grouped heads.

N rows of T queries, H heads of keys that serve G heads of queries each, D features to a head, and
room for S positions in each slot of the cache.
"""

from __future__ import annotations

import math

from neonish.core.dispatch import apply
from neonish.core.dtypes import INT64
from neonish.core.graph import Node
from neonish.core.tensor import Tensor
from neonish.ops.attention import attend
from neonish.ops.elementwise import broadcast_to, full, where
from neonish.ops.indexing import take_rows
from neonish.ops.rules import composite, require, require_floats
from neonish.ops.sorting import cumsum

CACHED_ATTENTION = "cached_attention"


def _axes(node: Node) -> str:
    cache = ".h.." if len(node.inputs) > 4 else "nh.."
    return f"nthg.,{cache},{cache},nt,n->nthg."


@composite(CACHED_ATTENTION, axes=_axes)
def _cached_attention(
    q: Tensor, keys: Tensor, values: Tensor, positions: Tensor, slots: Tensor | None = None
) -> Tensor:
    require_floats(q.value, keys.value, values.value)
    fits = (q.ndim, keys.ndim) == (5, 4) and keys.shape == values.shape
    fits = fits and keys.shape[1::2] == q.shape[2::2] and q.size * keys.size > 0
    require(fits, f"the queries {q.shape} do not suit the cache of {keys.shape} and {values.shape}")
    batch, steps, heads, group, size = q.shape
    fits = (positions.shape, positions.dtype) == ((batch, steps), INT64)
    require(fits, f"the queries {q.shape} need {batch, steps} positions, not {positions.value}")
    if slots is None:
        require(len(keys) == batch, f"{batch} rows need as many slots, not {len(keys)}")
    else:
        require((slots.shape, slots.dtype) == ((batch,), INT64), f"{slots.value} are not slots")
        keys, values = take_rows(keys, slots), take_rows(values, slots)

    # The queries of a group go through as one longer sequence, so no key is repeated.
    queries = q.transpose(0, 2, 1, 3, 4).reshape(batch, heads, steps * group, size)
    last = broadcast_to(positions[..., None], (batch, steps, group)).reshape(batch, 1, -1, 1)
    is_seen = cumsum(full(keys.shape[2], 1, INT64)) - 1 <= last
    mask = where(is_seen, 0.0, -math.inf).astype(q.dtype)
    y = attend(queries, keys, values, mask, is_causal=False, keep=1, state=None, heads_first=True)
    return y.reshape(batch, heads, steps, group, size).transpose(0, 2, 1, 3, 4)


def cached_attention(
    q: Tensor, keys: Tensor, values: Tensor, positions: Tensor, slots: Tensor | None = None
) -> Tensor:
    """softmax(q K^T / sqrt(D)) V, for q (N, T, H, G, D) and a cache of (slots, H, S, D).

    Each query sees the keys up to its position, of `positions` (N, T). At -1 it sees none, and
    gives zeros. Row n uses slot `slots[n]`, or by default slot n. What lies beyond the positions
    must be finite.
    """
    return apply(CACHED_ATTENTION, q, keys, values, positions, *([] if slots is None else [slots]))

"""Attention, with all its scores materialised. The formulae are in `neonish.ops.attention`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from neonish.backends.reference import reference
from neonish.backends.reference.kernels.random import random_mask
from neonish.ops.attention import ATTENTION, ATTENTION_GRAD, optional_inputs


def by_head(x: np.ndarray, heads_first: bool) -> np.ndarray:
    """To (N, H, length, size), and back."""
    return x if heads_first else x.swapaxes(1, 2)


def weights(
    q: np.ndarray,
    k: np.ndarray,
    *rest: np.ndarray,
    scale: float,
    is_causal: bool,
    keep: float,
    first_query: int = 0,
    draw: Callable[..., np.ndarray] = random_mask,
) -> tuple[np.ndarray, np.ndarray, Any]:
    """The masked scores, P, and the factor that dropout gives each element of P.

    With `first_query` and `draw`, the checker computes a block of a larger attention.
    """
    mask, state, first_row = optional_inputs(rest)
    scores = q @ k.swapaxes(2, 3) * scale + (0 if mask is None else mask)
    if is_causal:
        visible = np.tri(scores.shape[2], scores.shape[3], first_query, np.bool_)
        scores = np.where(visible, scores, -np.inf)
    top = scores.max(-1, keepdims=True, initial=-np.inf)
    p = np.exp(scores - np.where(top == -np.inf, 0, top))
    total = p.sum(-1, keepdims=True)
    p /= np.where(total == 0, 1, total)
    if state is None or first_row is None:
        return scores, p, 1
    kept = draw(state, first_row, p.shape, round(keep * 2**32))
    return scores, p, kept * p.dtype.type(1 / keep if keep else 0)


@reference(ATTENTION)
def attention(*inputs: np.ndarray, heads_first: bool, **attrs: Any) -> np.ndarray:
    q, k, v = (by_head(x, heads_first) for x in inputs[:3])
    _, p, factor = weights(q, k, *inputs[3:], **attrs)
    return by_head((p * factor) @ v, heads_first)


@reference(ATTENTION_GRAD)
def attention_grad(*inputs: np.ndarray, heads_first: bool, **attrs: Any) -> tuple[np.ndarray, ...]:
    dy, q, k, v = (by_head(x, heads_first) for x in inputs[:4])
    _, p, factor = weights(q, k, *inputs[4:], **attrs)
    dp = (dy @ v.swapaxes(2, 3)) * factor
    ds = p * (dp - (p * dp).sum(-1, keepdims=True)) * attrs["scale"]
    return tuple(
        by_head(dx, heads_first)
        for dx in (ds @ k, ds.swapaxes(2, 3) @ q, (p * factor).swapaxes(2, 3) @ dy)
    )

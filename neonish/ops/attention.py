"""Scaled dot-product attention, as one op so that no kernel need hold all the scores at once.

For each sample and head, with queries Q (T, D), keys K (S, D) and values V (S, E):

    P = softmax(scale * Q K^T + mask),    Y = dropout(P) V

With dP = dropout(dY V^T) and dS = scale * P * (dP - sum(P * dP)), the gradients are dQ = dS K,
dK = dS^T Q and dV = dropout(P)^T dY. They compute P again. Dropout draws the numbers that
`neonish.ops.random` gives to a tensor of (N, H, T, S).

The op's tensors are (N, H, length, size) if `heads_first`, and otherwise (N, length, H, size),
which is the layout of a projection's output.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from neonish.core.annotations import inherit_lengths
from neonish.core.context import context
from neonish.core.dispatch import apply, apply_many
from neonish.core.dtypes import BOOL, is_float
from neonish.core.graph import Node, Value
from neonish.core.layout import Shape
from neonish.core.op import Gradient, Saved, define
from neonish.core.tensor import Tensor
from neonish.ops.activation import softmax
from neonish.ops.arrange import repeat
from neonish.ops.elementwise import broadcast_to, broadcasts, where
from neonish.ops.indexing import as_indices, require_in_range
from neonish.ops.operands import Operand, as_tensor, floats, refuse
from neonish.ops.random import drawn_shape
from neonish.ops.rules import require, require_floats

ATTENTION, ATTENTION_GRAD = "scaled_dot_product_attention", "scaled_dot_product_attention_grad"
T = TypeVar("T")


class Sizes(NamedTuple):
    batch: int
    heads: int
    queries: int
    keys: int
    key_size: int
    value_size: int


def sizes_of(node: Node) -> Sizes:
    """The sizes of an attention node, or of its gradient's."""
    q, k, v = node.inputs[node.op == ATTENTION_GRAD :][:3]
    return _sizes(q, k, v, node.attrs["heads_first"])


def optional_inputs(rest: Sequence[T]) -> tuple[T | None, T | None, T | None]:
    """The optional inputs after q, k and v: the mask, and dropout's random state and first row."""
    mask = rest[0] if len(rest) % 2 else None
    return (mask, rest[-2], rest[-1]) if len(rest) > 1 else (mask, None, None)


def operand_names(node: Node) -> list[str]:
    """The names of a node's inputs and then of its outputs, as in the formulae above."""
    before, after = (["dy"], ["dq", "dk", "dv"]) if node.op == ATTENTION_GRAD else ([], ["y"])
    given = optional_inputs(node.inputs[len(before) + 3 :])
    optional = [name for name, x in zip(("mask", "state", "first_row"), given, strict=True) if x]
    return [*before, "q", "k", "v", *optional, *after]


def kernel_settings(node: Node) -> dict[str, Any]:
    """A node's sizes and attributes, as native kernels take them. A repeated axis has stride 0."""
    mask = dict(zip(operand_names(node), node.inputs, strict=False)).get("mask")
    shape, keep = mask.shape if mask else (1, 1, 1, 1), node.attrs["keep"]
    return {
        **sizes_of(node)._asdict(),
        **{name: node.attrs[name] for name in ("scale", "is_causal", "heads_first")},
        "mask_strides": [math.prod(shape[i + 1 :]) * (shape[i] > 1) for i in range(4)],
        "threshold": round(keep * 2**32),
        "boost": 1 / keep if keep else 0.0,
    }


def _sizes(q: Value, k: Value, v: Value, heads_first: bool) -> Sizes:
    head, length = (1, 2) if heads_first else (2, 1)
    return Sizes(
        q.shape[0], q.shape[head], q.shape[length], k.shape[length], q.shape[3], v.shape[3]
    )


def _infer(q: Value, k: Value, v: Value, *rest: Value, heads_first: bool, **attrs: Any) -> Value:
    head = 1 if heads_first else 2
    require(len(rest) <= 3, "it has too many inputs")
    if not q.ndim == k.ndim == v.ndim == 4 or k.shape[:3] != v.shape[:3]:
        raise ValueError(f"the keys {k.shape} and the values {v.shape} do not pair up")
    if any(q.shape[axis] != k.shape[axis] for axis in (0, head, 3)):
        raise ValueError(f"the queries {q.shape} do not suit the keys {k.shape}")
    scores = _sizes(q, k, v, heads_first)[:4]
    mask, state, first_row = optional_inputs(rest)
    require_floats(q, k, v, mask)
    require((state is None) == (attrs["keep"] == 1), "dropout, and only dropout, needs a state")
    if state and first_row:
        drawn_shape(state, first_row, scores)
    if mask and (mask.ndim != 4 or not broadcasts(mask.shape, scores)):
        raise ValueError(f"the mask {mask.shape} does not broadcast to the scores {scores}")
    return Value((*q.shape[:3], v.shape[3]), q.dtype)


def _infer_grad(dy: Value, *inputs: Value, **attrs: Any) -> tuple[Value, ...]:
    return tuple(Value(x.shape, x.dtype) for x in inputs[:3])


def _gradient(saved: Saved, dy: Tensor) -> Sequence[Gradient]:
    return apply_many(ATTENTION_GRAD, dy, *saved.inputs, **saved.attrs)


def _flops(node: Node) -> int:
    sizes = sizes_of(node)
    products = 2 if node.op == ATTENTION_GRAD else 1
    return 2 * products * math.prod(sizes[:4]) * (sizes.key_size + sizes.value_size)


def _formula(
    *inputs: Tensor, scale: float, is_causal: bool, keep: float, heads_first: bool
) -> Tensor:
    """The decomposition, which materialises all the scores."""
    order = (0, 1, 2, 3) if heads_first else (0, 2, 1, 3)
    q, k, v = (x.transpose(order) for x in inputs[:3])
    mask, state, first_row = optional_inputs(inputs[3:])
    scores = q @ k.transpose(0, 1, 3, 2) * scale + (0 if mask is None else mask)
    if is_causal:
        scores = where(np.tri(*scores.shape[2:], dtype=bool), scores, -math.inf)
    fully_masked = scores.max(-1, keepdims=True) == -math.inf
    weights = where(fully_masked, 0, softmax(where(fully_masked, 0, scores)))
    if state is not None and first_row is not None:
        threshold = round(keep * 2**32)
        kept = apply("random_mask", state, first_row, shape=weights.shape, threshold=threshold)
        weights = apply("dropout", weights, kept, scale=1 / keep if keep else 0.0)
    return (weights @ v).transpose(order)


# (q, k, v, [mask], [state, first_row]); attrs: scale, is_causal, keep, heads_first
define(
    ATTENTION,
    _infer,
    _gradient,
    decompose=_formula,
    flops=_flops,
    keeps_steps=lambda node: [] if node.attrs["heads_first"] else [0],
    rounding="general",
    autocast="writes",
)
# (dy, the same) -> dq, dk, dv
define(
    ATTENTION_GRAD,
    _infer_grad,
    flops=_flops,
    rounding="general",
    autocast="writes",
    in_inference=False,
)


def additive_mask(mask: Operand, like: Tensor) -> Tensor:
    """What to add to the scores. In a boolean mask, true lets a query see a key."""
    mask = as_tensor(mask, like.backend)
    if mask.dtype != BOOL and not is_float(mask.dtype):
        raise TypeError(
            f"{context.origin.describe(ATTENTION)}: the mask holds booleans, or floats to add to "
            f"the scores, not {mask.dtype}"
        )
    return (where(mask, 0.0, -math.inf) if mask.dtype == BOOL else mask).astype(like.dtype)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    *,
    is_causal: bool,
    keep: float,
    state: Tensor | None,
    heads_first: bool,
    scale: float | None = None,
) -> Tensor:
    """Attention on tensors of four axes. If `keep` < 1, dropout advances the random `state`."""
    scale = 1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else float(scale)
    rest = [] if mask is None else [mask]
    if state is not None and keep < 1:
        rest += [state + 0, q.backend.first_row]  # a copy, so that the gradient draws the same mask
        state.set(state + np.array([0, 0, 1]))
    attrs: dict[str, Any] = {"scale": scale, "is_causal": bool(is_causal), "keep": float(keep)}
    if mask is not None and mask.requires_grad and context.recording:
        # The gradient of a learned mask is as large as the scores in any case.
        return _formula(q, k, v, *rest, **attrs, heads_first=heads_first)
    return apply(ATTENTION, q, k, v, *rest, **attrs, heads_first=heads_first)


def scaled_dot_product_attention(
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Operand | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    key_length: Operand | None = None,
    offset: Operand | None = None,
) -> Tensor:
    """softmax(query @ key^T * scale + mask) @ value, for (..., T, D), (..., S, D) and (..., S, E).

    `attn_mask` broadcasts to (..., T, S): booleans that are true where a query may see a key, or
    floats to add. With `is_causal`, query i sees no key beyond i. A query that sees no key at all
    gives zeros. `scale` is 1 / sqrt(D) by default. With `enable_gqa`, the keys and values may have
    fewer heads (axis -3), each of which serves a run of the queries' heads.

    For a KV cache, the keys from `key_length` on are hidden, and with `is_causal` query i sees the
    keys up to `offset` + i. Each is an integer or one for each sample, and may be a tensor, so that
    one plan serves every position. Hidden keys and values must be finite.
    """
    if not 0 <= dropout_p <= 1:
        raise refuse(ATTENTION, f"dropout_p is a probability, not {dropout_p}")
    q, k, v = floats(query, key, value)
    shapes = f"the queries {q.shape}, keys {k.shape} and values {v.shape}"
    if min(q.ndim, k.ndim, v.ndim) < (3 if enable_gqa else 2):
        raise refuse(ATTENTION, f"{shapes} need at least {3 if enable_gqa else 2} axes each")
    if q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise refuse(ATTENTION, f"{shapes} are not (..., T, D), (..., S, D) and (..., S, E)")
    if offset is not None and not is_causal:
        raise refuse(ATTENTION, "an offset moves the causal mask, so it needs is_causal=True")
    heads = q.shape[-3] if enable_gqa else 0
    if enable_gqa and any(not x.shape[-3] or heads % x.shape[-3] for x in (k, v)):
        raise refuse(ATTENTION, f"{k.shape[-3]} heads cannot be shared among {heads} of queries")
    try:
        others = ((*x.shape[:-3], heads) if enable_gqa else x.shape[:-2] for x in (k, v))
        stack = np.broadcast_shapes(q.shape[:-2], *others)
    except ValueError:
        raise refuse(ATTENTION, f"the leading axes of {shapes} do not broadcast") from None
    scores = (*stack, q.shape[-2], k.shape[-2])
    mask = _joint_mask(q, scores, attn_mask, key_length, offset)
    is_causal = is_causal and offset is None

    if enable_gqa and k.shape[-3] == v.shape[-3] < heads and not is_causal:
        # The queries of a group go through as one longer sequence, so no key is copied.
        stack = (*stack[:-1], k.shape[-3])
        q = _grouped(q, scores, stack[-1])
        mask = None if mask is None else _grouped(mask, scores, stack[-1])
    elif enable_gqa:
        k, v = (repeat(x, heads // x.shape[-3], -3) for x in (k, v))

    def folded(x: Tensor, leading: Shape) -> Tensor:
        full = broadcast_to(x, leading + x.shape[-2:])
        return full.reshape(math.prod(leading[:1]), math.prod(leading[1:]), *x.shape[-2:])

    if mask is not None:
        leading = mask.shape[:-2]
        mask = folded(mask, leading if math.prod(leading[1:]) == 1 else leading[:1] + stack[1:])
    y = attend(
        folded(q, stack),
        folded(k, stack),
        folded(v, stack),
        mask,
        is_causal=is_causal,
        keep=1 - dropout_p,
        state=q.backend.random_state if dropout_p else None,
        heads_first=True,
        scale=scale,
    )
    y = y.reshape(*scores[:-1], v.shape[-1])
    return inherit_lengths(y, q) if y.ndim == 3 else y


def _joint_mask(
    like: Tensor,
    scores: Shape,
    given: Operand | None,
    key_length: Operand | None,
    offset: Operand | None,
) -> Tensor | None:
    """What to add to the scores, with as many axes as they have."""

    def per_sample(name: str, numbers: Operand) -> Tensor:
        tensor = as_indices(as_tensor(numbers, like.backend))
        if tensor.shape not in ((), scores[:-2][:1]):
            raise refuse(ATTENTION, f"{name} is one integer, or one per sample, not {tensor.shape}")
        require_in_range(ATTENTION, name, tensor, scores[-1] + 1)
        return tensor.reshape(tensor.size, *[1] * (len(scores) - 1))

    masks = [] if given is None else [additive_mask(given, like)]
    if masks and not broadcasts(masks[0].shape, scores):
        raise refuse(ATTENTION, f"the mask {masks[0].shape} does not broadcast to {scores}")
    keys = np.arange(scores[-1])
    if key_length is not None:
        masks.append(additive_mask(per_sample("key_length", key_length) > keys, like))
    if offset is not None:
        queries = per_sample("offset", offset) + np.arange(scores[-2])[:, None]
        masks.append(additive_mask(queries >= keys, like))
    if not masks:
        return None
    mask = sum(masks[1:], masks[0])
    return mask.reshape((1,) * (len(scores) - mask.ndim) + mask.shape)


def _grouped(x: Tensor, scores: Shape, groups: int) -> Tensor:
    """Queries or a mask, from (..., H, T, size) to (..., groups, H / groups * T, size)."""
    *leading, own_heads, own_steps, size = x.shape
    heads, steps = scores[-3:-1]
    if own_heads == own_steps == 1:
        return x
    share, groups = heads // groups, groups if own_heads > 1 else 1
    spread = broadcast_to(x, (*leading, groups * share, steps, size))
    return spread.reshape(*leading, groups, share * steps, size)

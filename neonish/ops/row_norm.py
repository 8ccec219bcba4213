"""Layer normalisation of (..., F), with statistics for each row.

With r = 1 / sqrt(var + eps) and z = (x - mean) * r, the output is y = weight * z + bias. With
g = dy * weight, dx = r * (g - mean(g) - z * mean(g * z)). A row is in cache while it is worked on,
so the gradient computes its statistics again, and the forward pass keeps nothing but x.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from neonish.core.dispatch import apply, apply_many
from neonish.core.graph import Value
from neonish.core.op import Gradient, Saved, define
from neonish.core.tensor import Tensor
from neonish.ops.axes import spelled
from neonish.ops.elementwise import full, rsqrt
from neonish.ops.operands import Operand, as_tensor, floats, refuse, whole_sizes
from neonish.ops.rules import over_features, require_floats


def _infer(x: Value, weight: Value, bias: Value, eps: float) -> Value:
    require_floats(x, weight, bias)
    if not x.ndim or not weight.shape == bias.shape == x.shape[-1:]:
        raise ValueError(f"the weight {weight.shape} and bias {bias.shape} do not suit {x.shape}")
    return Value(x.shape, x.dtype)


def _infer_grad(dy: Value, x: Value, weight: Value, eps: float) -> tuple[Value, ...]:
    return tuple(Value(like.shape, x.dtype) for like in (x, weight, weight))


def _gradient(saved: Saved, dy: Tensor) -> Sequence[Gradient]:
    return apply_many("layer_norm_grad", dy, *saved.inputs[:2], **saved.attrs)


def _formula(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return (x - x.mean(-1, keepdims=True)) * rsqrt(x.var(-1, keepdims=True) + eps) * weight + bias


define(
    "layer_norm",
    _infer,
    _gradient,
    decompose=_formula,
    keeps_steps=over_features,
    rounding="general",
    autocast="writes",
    axes=spelled("{rows}->{rows}"),
)
# (dy, x, weight) -> dx, dweight, dbias
define(
    "layer_norm_grad",
    _infer_grad,
    rounding="general",
    in_inference=False,
    axes=spelled("{rows},{rows}->{rows}"),
)


def layer_norm(
    input: Operand,
    normalized_shape: int | Sequence[int],
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """weight * (input - mean) / sqrt(var + eps) + bias, over the last axes.

    Those have the sizes `normalized_shape`, as do `weight` and `bias`. The variance is biased.
    """
    (x,) = floats(input)
    operands = as_rows("layer_norm", x, normalized_shape, weight=weight, bias=bias)
    return apply("layer_norm", *operands, eps=float(eps)).reshape(x.shape)


def as_rows(
    op: str, x: Tensor, normalized_shape: int | Sequence[int], **parameters: Operand | None
) -> list[Tensor]:
    """`x` and its parameters, with the normalised axes merged. Defaults are weight 1 and bias 0."""
    shape = whole_sizes(op, normalized_shape)
    if not shape or x.shape[-len(shape) :] != shape:
        raise refuse(op, f"the input {x.shape} does not end in the sizes {shape}")
    features = math.prod(shape)

    def vector(name: str, given: Operand | None) -> Tensor:
        if given is None:
            return full(features, 1 if name == "weight" else 0, x.dtype)
        tensor = as_tensor(given, dtype=x.dtype)
        if tensor.shape != shape:
            raise refuse(op, f"the {name} needs the shape {shape}, not {tensor.shape}")
        return tensor.reshape(features)

    with x.backend:
        vectors = [vector(name, given) for name, given in parameters.items()]
    return [x.reshape((*x.shape[: -len(shape)], features)), *vectors]

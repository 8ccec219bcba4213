"""Batch normalisation of (N, C, *spatial), with statistics for each channel.

With r = 1 / sqrt(var + eps) and z = (x - mean) * r, the output is y = weight * z + bias. So
dbias = sum(dy) and dweight = sum(dy * z). When mean and var are the batch's own, over m elements,
they depend on x as well, which gives dx = weight * r * (dy - dbias / m - z * dweight / m).

Each direction is a reduction and then an elementwise pass, and each of the four is an op. So a
kernel can fuse them with their neighbours, and workers can all-reduce the sums in between.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from neonish.core.context import scoped
from neonish.core.dispatch import apply, apply_many
from neonish.core.graph import Value
from neonish.core.op import Gradient, Saved, define
from neonish.core.tensor import Tensor
from neonish.ops.axes import spelled
from neonish.ops.elementwise import full, sqrt
from neonish.ops.operands import Operand, as_tensor, floats, refuse
from neonish.ops.rules import require, require_floats


def _per_channel_pair(x: Value, *others: Value, **attrs: Any) -> tuple[Value, Value]:
    require_floats(x, *others)
    require(x.ndim >= 2, f"the input is (N, C, ...), not {x.shape}")
    return Value(x.shape[1:2], x.dtype), Value(x.shape[1:2], x.dtype)


def _infer_batch_norm(x: Value, *vectors: Value, eps: float, training: bool) -> Value:
    _per_channel_pair(x, *vectors)
    require(len(vectors) == 4, "it takes a mean, a variance, a weight and a bias")
    for vector in vectors:
        if vector.shape != x.shape[1:2]:
            raise ValueError(
                f"the input {x.shape} has {x.shape[1]} channels, but a statistic or parameter has "
                f"the shape {vector.shape}"
            )
    return Value(x.shape, x.dtype)


def _batch_norm_gradient(saved: Saved, dy: Tensor) -> Sequence[Gradient]:
    x, mean, var, weight, _ = saved.inputs
    eps = saved.attrs["eps"]
    dweight, dbias = apply_many("batch_norm_param_grads", dy, x, mean, var, eps=eps)

    def input_gradient() -> Tensor:
        if not saved.attrs["training"]:
            return dy * (weight / sqrt(var + eps)).reshape((-1,) + (1,) * (x.ndim - 2))
        count = x.size // x.shape[1]
        inputs = dy, x, mean, var, weight, dweight / count, dbias / count
        return apply("batch_norm_input_grad", *inputs, eps=eps)

    return [input_gradient, None, None, dweight, dbias]


def _formula(x: Tensor, *vectors: Tensor, eps: float, training: bool) -> Tensor:
    mean, var, weight, bias = (v.reshape((-1,) + (1,) * (x.ndim - 2)) for v in vectors)
    if training:
        axes = (0, *range(2, x.ndim))
        mean, var = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
    return (x - mean) * (weight / sqrt(var + eps)) + bias


# (x) -> mean, biased variance
define(
    "batch_moments",
    _per_channel_pair,
    rounding="general",
    autocast="reads",
    axes=spelled(".b->b,b"),
)
# (x, mean, var, weight, bias). `training` says that mean and var are x's own.
define(
    "batch_norm",
    _infer_batch_norm,
    _batch_norm_gradient,
    decompose=_formula,
    rounding="sum",
    subtracts=(1,),
    autocast="follows",
    axes=spelled("{x},b,b,b,b->{x}"),
)
# (dy, x, mean, var) -> dweight, dbias
define(
    "batch_norm_param_grads",
    _per_channel_pair,
    rounding="sum",
    subtracts=(2,),
    autocast="reads",
    in_inference=False,
    axes=spelled("{x},{x},b,b->b,b"),
)
# (dy, x, mean, var, weight, dweight / m, dbias / m) -> dx
define(
    "batch_norm_input_grad",
    lambda dy, *others, eps: Value(dy.shape, dy.dtype),
    rounding="sum",
    subtracts=(2, 5, 6),
    autocast="follows",
    in_inference=False,
    axes=spelled("{x},{x},b,b,b,b,b->{x}"),
)


def batch_norm(
    input: Operand,
    running_mean: Operand | None,
    running_var: Operand | None,
    weight: Operand | None = None,
    bias: Operand | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """weight * (input - mean) / sqrt(var + eps) + bias, for each channel of (N, C, ...).

    In training, mean and var are the batch's, and the running tensors move towards them by the
    fraction `momentum`. Unlike in PyTorch, the running variance is the biased one.
    """
    (x,) = floats(input)
    if x.ndim < 2:
        raise refuse("batch_norm", f"the input is (N, C, ...), not {x.shape}")
    with x.backend:
        weight = (
            full(x.shape[1], 1, x.dtype) if weight is None else as_tensor(weight, dtype=x.dtype)
        )
        bias = full(x.shape[1], 0, x.dtype) if bias is None else as_tensor(bias, dtype=x.dtype)
        if training:
            mean, var = apply_many("batch_moments", x)
        elif running_mean is None or running_var is None:
            raise refuse("batch_norm", "outside training it needs running_mean and running_var")
        else:
            mean, var = (as_tensor(given, dtype=x.dtype) for given in (running_mean, running_var))
    y = apply("batch_norm", x, mean, var, weight, bias, eps=float(eps), training=bool(training))
    if training and x.size:
        track(running_mean, mean, momentum)
        track(running_var, var, momentum)
    return y


def track(running: Operand | None, latest: Tensor, momentum: float) -> None:
    """Move a running statistic towards its latest value."""
    if running is None:
        return
    if not isinstance(running, Tensor) or running.shape != latest.shape:
        raise refuse("batch_norm", f"a running statistic is a tensor of the shape {latest.shape}")
    with scoped(recording=False):
        running.set(running * (1 - momentum) + latest * momentum)

"""Activation functions, softmax and cross-entropy."""

from __future__ import annotations

import math

import numpy as np

from neonish.core.dispatch import apply
from neonish.core.dtypes import is_float
from neonish.core.graph import Value
from neonish.core.op import define
from neonish.core.tensor import Tensor
from neonish.ops.axes import spelled, whole_along_axis
from neonish.ops.elementwise import define_elementwise, erf, exp, expm1, where
from neonish.ops.indexing import as_indices, require_in_range, take
from neonish.ops.operands import Operand, as_tensor, floats, one_axis, refuse
from neonish.ops.rules import (
    first_input,
    over_features,
    require_axes,
    require_floats,
    require_indices,
)


def _gelu_formula(x: Tensor, approximate: str) -> Tensor:
    if approximate == "tanh":
        return x * sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))
    return x * (0.5 + 0.5 * erf(x * math.sqrt(0.5)))


# fmt: off
define_elementwise("relu", "float", lambda dy, y, x: apply("relu_grad", dy, y),
    rounding="exact", autocast="follows")
# (dy, y): 0 where y <= 0, and dy elsewhere
define_elementwise("relu_grad", "float float", lambda ddx, dx, dy, y: apply("relu_grad", ddx, y),
    rounding="exact", jumps=(1,), autocast="follows", in_inference=False)
define_elementwise("sigmoid", "float", lambda dy, y, x: dy * y * (1 - y), rounding="approximate")
define_elementwise("tanh", "float", lambda dy, y, x: dy * (1 - y * y), rounding="approximate")
define_elementwise("softplus", "float", lambda dy, y, x: dy * sigmoid(x), rounding="approximate")
define_elementwise("gelu", "float", lambda dy, y, x, **attrs: apply("gelu_grad", dy, x, **attrs),
    decompose=_gelu_formula, rounding="general", autocast="follows")
define_elementwise("gelu_grad", "float float",
    rounding="general", autocast="follows", in_inference=False)  # (dy, x)
# fmt: on


def relu(input: Operand) -> Tensor:
    """max(input, 0). The gradient at 0 is 0."""
    return apply("relu", *floats(input))


def leaky_relu(input: Operand, negative_slope: float = 0.01) -> Tensor:
    """Each x where it is positive, and `negative_slope` * x elsewhere."""
    (x,) = floats(input)
    return where(x > 0, x, x * negative_slope)


def elu(input: Operand, alpha: float = 1.0) -> Tensor:
    """Each x where it is positive, and `alpha` * (exp(x) - 1) elsewhere."""
    (x,) = floats(input)
    return where(x > 0, x, alpha * expm1(where(x > 0, 0, x)))


def gelu(input: Operand, approximate: str = "none") -> Tensor:
    """x * P(Z <= x) for a standard normal Z, or with "tanh" the usual approximation of that."""
    if approximate not in ("none", "tanh"):
        raise refuse("gelu", f"approximate is 'none' or 'tanh', not {approximate!r}")
    return apply("gelu", *floats(input), approximate=approximate)


def sigmoid(input: Operand) -> Tensor:
    """1 / (1 + exp(-x)). The result keeps x, so that a cross-entropy can use the stable form."""
    return apply("sigmoid", *floats(input))


def silu(input: Operand) -> Tensor:
    """x * sigmoid(x), also called swish."""
    (x,) = floats(input)
    return x * sigmoid(x)


def hardsigmoid(input: Operand) -> Tensor:
    """x / 6 + 1 / 2, clipped to [0, 1]."""
    (x,) = floats(input)
    return where(x <= -3, 0, where(x >= 3, 1, (x + 3) / 6))


def hardswish(input: Operand) -> Tensor:
    """x * hardsigmoid(x)."""
    (x,) = floats(input)
    return x * hardsigmoid(x)


def mish(input: Operand) -> Tensor:
    """x * tanh(softplus(x))."""
    (x,) = floats(input)
    return x * tanh(apply("softplus", x))


def tanh(input: Operand) -> Tensor:
    """The hyperbolic tangent."""
    return apply("tanh", *floats(input))


def softplus(input: Operand, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """log(1 + exp(beta * x)) / beta, and x itself where beta * x exceeds `threshold`."""
    (x,) = floats(input)
    scaled = x if beta == 1 else x * beta
    y = apply("softplus", scaled)
    return where(scaled > threshold, x, y if beta == 1 else y / beta)


def _infer_softmax(x: Value, axis: int) -> Value:
    require_floats(x)
    require_axes(x, axis)
    return Value(x.shape, x.dtype)


define(
    "softmax",
    _infer_softmax,
    lambda saved, dy: [
        saved.output * (dy - (dy * saved.output).sum(saved.attrs["axis"], keepdims=True))
    ],
    keeps_steps=first_input,
    rounding="general",
    axes=whole_along_axis,
)
define(
    "log_softmax",
    _infer_softmax,
    lambda saved, dy: [dy - exp(saved.output) * dy.sum(saved.attrs["axis"], keepdims=True)],
    keeps_steps=first_input,
    rounding="general",
    axes=whole_along_axis,
)


def softmax(input: Operand, axis: int = -1) -> Tensor:
    """exp(x) / sum(exp(x)) along an axis. Along the last axis, the result keeps its logits."""
    (x,) = floats(input)
    return apply("softmax", x, axis=one_axis("softmax", axis, x.ndim))


def log_softmax(input: Operand, axis: int = -1) -> Tensor:
    """x - log(sum(exp(x))) along an axis."""
    (x,) = floats(input)
    return apply("log_softmax", x, axis=one_axis("log_softmax", axis, x.ndim))


def _infer_cross_entropy(logits: Value, labels: Value, ignore_index: int | None) -> Value:
    require_floats(logits)
    require_indices(labels)
    if not logits.ndim or logits.shape[:-1] != labels.shape:
        raise ValueError(
            f"logits {logits.shape} need labels {logits.shape[:-1]}, not {labels.shape}"
        )
    return Value(labels.shape, logits.dtype)


def _cross_entropy_formula(logits: Tensor, labels: Tensor, ignore_index: int | None) -> Tensor:
    hits = labels[..., None] == np.arange(logits.shape[-1])
    losses = where(hits, -log_softmax(logits), 0).sum(-1)
    return losses if ignore_index is None else where(labels == ignore_index, 0, losses)


# (logits (..., C), labels (...)) -> a loss for each label; 0 for one outside [0, C) or ignored
define(
    "cross_entropy",
    _infer_cross_entropy,
    lambda saved, dy: [apply("cross_entropy_grad", *saved.inputs, dy, **saved.attrs)],
    decompose=_cross_entropy_formula,
    keeps_steps=over_features,
    rounding="general",
    axes=spelled("{rows},{rows}->{rows}"),
)
define(
    "cross_entropy_grad",
    lambda logits, labels, dy, **attrs: Value(logits.shape, logits.dtype),
    rounding="general",
    in_inference=False,
    axes=spelled("{rows},{rows},{rows}->{rows}"),
)


def label_losses(logits: Tensor, labels: Tensor, ignore_index: int | None = None) -> Tensor:
    """-log softmax(logits)[label], with the classes along the last axis."""
    labels = as_indices(labels)
    require_in_range("cross_entropy", "label", labels, logits.shape[-1], ignore=ignore_index)
    return apply("cross_entropy", logits, labels, ignore_index=ignore_index)


def cross_entropy(
    input: Operand,
    target: Operand,
    weight: Operand | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The cross-entropy of logits (N, C, ...) with class indices (N, ...) or probabilities.

    `weight` (C,) weighs the classes. A mean over targets that are all ignored is 0.
    """
    if reduction not in ("mean", "sum", "none"):
        raise refuse("cross_entropy", f"reduction is 'mean', 'sum' or 'none', not {reduction!r}")
    if not 0 <= label_smoothing <= 1:
        raise refuse("cross_entropy", f"label_smoothing is within [0, 1], not {label_smoothing}")
    (logits,) = floats(input)
    if not logits.ndim:
        raise refuse("cross_entropy", "the logits are a scalar, with no axis of classes")
    target = as_tensor(target, logits.backend)
    soft = is_float(target.dtype)
    if soft and target.shape != logits.shape:
        raise refuse(
            "cross_entropy",
            f"float targets are probabilities, shaped like the logits {logits.shape}, not "
            f"{target.shape}; class indices must be integers",
        )
    if logits.ndim > 2:
        classes_last = (0, *range(2, logits.ndim), 1)
        logits = logits.transpose(classes_last)
        target = target.transpose(classes_last) if soft else target
    classes = logits.shape[-1]
    weights = None if weight is None else as_tensor(weight, logits.backend, logits.dtype)
    if weights is not None and weights.shape != (classes,):
        raise refuse(
            "cross_entropy", f"{classes} classes need as many weights, not {weights.shape}"
        )

    def expected_loss(probabilities: Operand) -> Tensor:
        terms = log_softmax(logits) * probabilities
        return -(terms if weights is None else terms * weights).sum(-1)

    if soft:
        losses = expected_loss(target * (1 - label_smoothing) + label_smoothing / classes)
        total = as_tensor(losses.size, logits.backend, logits.dtype)
    else:
        losses = label_losses(logits, target, ignore_index)
        counted = target != ignore_index
        shares = counted.astype(logits.dtype)
        if weights is not None:
            shares = shares * take(weights, where(counted, target, 0), axis=0)
            losses = losses * shares
        if label_smoothing:
            smoothed = where(counted, expected_loss(label_smoothing / classes), 0)
            losses = losses * (1 - label_smoothing) + smoothed
        total = shares.sum()
    if reduction == "mean":
        return losses.sum() / where(total == 0, 1, total)
    return losses.sum() if reduction == "sum" else losses

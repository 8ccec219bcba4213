"""The ONNX forms of the ops that networks are made of."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from neonish.backends import reference
from neonish.core.layout import Shape
from neonish.formats.onnx.builder import Builder, NoForm, Wire, fixed, form
from neonish.ops.attention import ATTENTION, optional_inputs
from neonish.ops.conv import CONVOLUTIONS, TRANSPOSED_CONVOLUTIONS
from neonish.ops.pool import AVG_POOLS, MAX_POOLS, pooled_sizes


def _swapped(b: Builder, x: Any, ndim: int) -> str:
    return b("Transpose", x, perm=[*range(ndim - 2), ndim - 1, ndim - 2])


@form()
def matmul(b: Builder, x: Wire, y: Wire, transpose_a: bool, transpose_b: bool) -> str:
    ndim = len(x.shape)
    left = _swapped(b, x, ndim) if transpose_a else x
    return b("MatMul", left, _swapped(b, y, ndim) if transpose_b else y)


@form()
def linear(b: Builder, x: Wire, weight: Wire, *bias: Wire) -> str:
    if len(x.shape) == 2:
        return b("Gemm", x, weight, *bias, transB=1)
    y = b("MatMul", x, _swapped(b, weight, 2))
    y = b("Add", y, *bias) if bias else y
    b.projections[y] = x, weight, *bias
    return y


@form()
def gelu(b: Builder, x: Wire, approximate: str) -> str:
    number = x.dtype.type
    if approximate == "tanh":
        cubic = b("Mul", b("Pow", x, number(3)), number(0.044715))
        signed = b("Tanh", b("Mul", b("Add", x, cubic), number(math.sqrt(2 / math.pi))))
    else:
        signed = b("Erf", b("Div", x, number(math.sqrt(2))))
    return b("Mul", b("Mul", x, b("Add", signed, number(1))), number(0.5))


@form()
def cross_entropy(b: Builder, logits: Wire, labels: Wire, ignore_index: int | None) -> str:
    flat = b("Flatten", logits, axis=len(labels.shape)), b.reshape(labels, [-1])
    ignored = {} if ignore_index is None else {"ignore_index": ignore_index}
    return b.reshape(b("SoftmaxCrossEntropyLoss", *flat, reduction="none", **ignored), labels.shape)


def _window(stride: Shape, padding: Shape, dilation: Shape, groups: int, **more: Shape) -> Any:
    return {"strides": stride, "pads": padding * 2, "dilations": dilation, "group": groups, **more}


@form(*CONVOLUTIONS)
def conv(b: Builder, *inputs: Wire, **attrs: Any) -> str:
    return b("Conv", *inputs, **_window(**attrs))


@form(*TRANSPOSED_CONVOLUTIONS)
def conv_transpose(b: Builder, *inputs: Wire, **attrs: Any) -> str:
    return b("ConvTranspose", *inputs, **_window(**attrs))


def _pool_pads(x: Wire, attrs: dict[str, Any]) -> list[int]:
    """The padding before and after, with `ceil_mode` worked in: runtimes disagree about that."""
    sizes, before = x.shape[2:], attrs["padding"]
    fixed("a pooled axis", sizes)
    gaps = attrs.get("dilation", (1,) * len(sizes))
    axes = sizes, pooled_sizes(sizes, **attrs), attrs["kernel_size"], attrs["stride"], before, gaps
    after = [
        max((count - 1) * step + gap * (taps - 1) + 1 - size - margin, 0)
        for size, count, taps, step, margin, gap in zip(*axes, strict=True)
    ]
    return [*before, *after]


@form(*MAX_POOLS)
def max_pool(b: Builder, x: Wire, **attrs: Any) -> str:
    taps, pads = attrs["kernel_size"], _pool_pads(x, attrs)
    window = {"kernel_shape": taps, "strides": attrs["stride"], "dilations": attrs["dilation"]}
    if all(pad < size for pad, size in zip(pads, taps * 2, strict=True)):  # ONNX Runtime's limit
        return b("MaxPool", x, pads=pads, **window)
    axes = b.numbers(range(2, len(x.shape)))
    return b("MaxPool", b("Pad", x, b.numbers(pads), x.dtype.type(-math.inf), axes), **window)


@form(*AVG_POOLS)
def avg_pool(b: Builder, x: Wire, **attrs: Any) -> str:
    """The mean of each window's unpadded cells, corrected by this op's result on a map of ones."""
    window = {"kernel_shape": attrs["kernel_size"], "strides": attrs["stride"]}
    y = b("AveragePool", x, pads=_pool_pads(x, attrs), **window)
    shares = reference.functions()[AVG_POOLS[0]](np.ones((1, 1, *x.shape[2:]), x.dtype), **attrs)
    return y if (shares == 1).all() else b("Mul", y, shares)


@form()
def batch_moments(b: Builder, x: Wire) -> tuple[str, str]:
    axes = b.numbers([0, *range(2, len(x.shape))])
    centred = b("Sub", x, b("ReduceMean", x, axes))
    squares = b("Mul", centred, centred)
    return b("ReduceMean", x, axes, keepdims=0), b("ReduceMean", squares, axes, keepdims=0)


@form()
def batch_norm(b: Builder, x: Wire, *vectors: Wire, eps: float, training: bool) -> str:
    mean, var, weight, bias = vectors
    return b("BatchNormalization", x, weight, bias, mean, var, epsilon=eps)


@form()
def layer_norm(b: Builder, x: Wire, weight: Wire, bias: Wire, eps: float) -> str:
    return b("LayerNormalization", x, weight, bias, epsilon=eps)


@form(ATTENTION)
def attention(
    b: Builder, *inputs: Wire, scale: float, is_causal: bool, keep: float, heads_first: bool
) -> str:
    (q, k, v), (mask, state, _) = inputs[:3], optional_inputs(inputs[3:])
    if state is not None:
        raise NoForm("with dropout")
    number, length = q.dtype.type, 2 if heads_first else 1

    def by_head(x: Any) -> Any:
        return x if heads_first else b("Transpose", x, perm=[0, 2, 1, 3])

    def positions(x: Wire) -> str:
        return b("Range", np.int64(0), b.numbers(x.shape[length]), np.int64(1))

    scores = b("Mul", b("MatMul", by_head(q), _swapped(b, by_head(k), 4)), number(scale))
    if mask is not None:
        scores = b("Add", scores, mask)
    if is_causal:
        future = b("Less", b.reshape(positions(q), [-1, 1]), positions(k))
        scores = b("Where", future, number(-math.inf), scores)
    weights = b("Softmax", scores)
    if mask is not None:
        fully_masked = b("Equal", b("ReduceMax", scores, b.numbers([3])), number(-math.inf))
        weights = b("Where", fully_masked, number(0), weights)
    return by_head(b("MatMul", weights, by_head(v)))

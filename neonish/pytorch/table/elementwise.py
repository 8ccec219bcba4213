"""Elementwise ops."""

from __future__ import annotations

import math
from functools import reduce
from typing import Any

import numpy as np
import torch

from neonish import ops
from neonish.core.dispatch import apply
from neonish.core.dtypes import BOOL, is_float
from neonish.core.tensor import Tensor
from neonish.ops.indexing import require_all
from neonish.ops.operands import promote
from neonish.pytorch.table.entries import (
    Translation,
    add_all,
    cast,
    filled,
    replaced,
    require,
    times,
    translates,
)


def _divide(a: Any, b: Any, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return ops.divide(a, b)
    a, b = promote(a, b, at_least="int")
    if not is_float(a.dtype):
        require_all("div", b != 0, "an integer is divided by zero")
        return a // b if rounding_mode == "floor" else apply("quotient", a, b)
    # The first term makes the gradient zero instead of None.
    return ops.floor(a / b) * 0 + a // b if rounding_mode == "floor" else _truncate(a / b)


def _truncate(x: Tensor) -> Tensor:
    return ops.where(x < 0, ops.ceil(x), ops.floor(x))


def _power(a: Any, b: Any) -> Tensor:
    if isinstance(b, Tensor) or not is_float(a.dtype):
        is_whole = not is_float(promote(a, b)[0].dtype)
        require(not is_whole or (type(b) is int and b >= 0), "powers of integers")
        return ops.power(a, b)
    if b in (1, 2, 3, 4):
        return reduce(ops.multiply, [a] * int(b))
    return ops.sqrt(a) if b == 0.5 else ops.rsqrt(a) if b == -0.5 else ops.power(a, float(b))


def _whole_or(function: Translation) -> Translation:
    return lambda x: function(x) if is_float(x.dtype) else x


def _elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    below = ops.expm1(times(ops.where(x > 0, 0, x), input_scale))
    return ops.where(x > 0, times(x, scale), times(below, alpha * scale))


def _hardtanh(x: Tensor, low: float | None, high: float | None) -> Tensor:
    x = x if low is None else ops.where(x <= low, low, x)
    return x if high is None else ops.where(x >= high, high, x)


def _clamp(x: Tensor, low: Any, high: Any) -> Tensor:
    """At a bound, `x` gets all of the gradient until PyTorch 2.13, and from 2.14 half or none."""
    bounds = [bound for bound in (low, high) if bound is not None]
    require(all(isinstance(b, Tensor) or not math.isnan(b) for b in bounds), "a bound of NaN")
    if not isinstance(bounds[0], Tensor):
        return (ops.clip if torch.__version__ < "2.14" else _hardtanh)(x, low, high)
    y = x if low is None else ops.maximum(x, low)
    y = y if high is None else ops.minimum(y, high)
    if torch.__version__ < "2.14":
        return ops.where(ops.isnan(y), y, ops.clip(x, low, high))
    return y if len(bounds) == 1 else ops.where(low == high, ops.clip(x, low, high), y)


def _xlogy(x: Tensor, y: Tensor) -> Tensor:
    return x * ops.log(ops.where((x == 0) & ((y <= 0) | (y == math.inf)), 1, y))


def _prelu(x: Tensor, weight: Tensor) -> Tensor:
    return ops.where(x > 0, x, x * weight)


def _nan_to_num(x: Tensor, nan: float | None, high: float | None, low: float | None) -> Tensor:
    if not is_float(x.dtype):
        return x
    most = float(np.finfo(np.float32).max)
    x = ops.where(ops.isnan(x), nan or 0, x)
    x = ops.where(x == math.inf, most if high is None else high, x)
    return ops.where(x == -math.inf, -most if low is None else low, x)


def _to_copy(
    x: Tensor, dtype: Any, layout: Any, device: Any, pinned: Any, non_blocking: bool, order: Any
) -> Tensor:
    """Capturing has seen to it that the result is dense and on the CPU, and keeps its strides."""
    return cast(x, dtype)


_NAMESAKES = (
    "abs cos erf exp expm1 log log1p rsqrt sin sqrt isnan sign maximum minimum bitwise_not "
    "logical_not gelu hardsigmoid hardswish leaky_relu mish sigmoid silu softplus tanh"
)
add_all({name: getattr(ops, name) for name in _NAMESAKES.split()})
add_all(
    {
        "add.Tensor add.Scalar": lambda a, b, alpha: ops.add(a, times(b, alpha)),
        "sub.Tensor sub.Scalar": lambda a, b, alpha: ops.subtract(a, times(b, alpha)),
        "rsub.Tensor rsub.Scalar": lambda a, b, alpha: ops.subtract(b, times(a, alpha)),
        "mul.Tensor mul.Scalar": ops.multiply,
        "div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode": _divide,
        "floor_divide": lambda a, b: ops.detach(_divide(a, b, "floor")),
        "remainder.Tensor remainder.Scalar": ops.remainder,
        "fmod.Tensor fmod.Scalar": lambda a, b: apply("fmod", *promote(a, b, at_least="int")),
        "pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar": _power,
        "neg": ops.negative,
        "reciprocal": lambda x: 1 / x,
        "log2": lambda x: ops.log(x) / math.log(2),
        "log10": lambda x: ops.log(x) / math.log(10),
        "xlogy.Tensor": _xlogy,
        "log_sigmoid": lambda x: -ops.softplus(-x),
        "floor": _whole_or(ops.floor),
        "ceil": _whole_or(ops.ceil),
        "round": _whole_or(ops.rint),
        "trunc": _whole_or(_truncate),
        "eq.Tensor eq.Scalar": ops.equal,
        "ne.Tensor ne.Scalar": ops.not_equal,
        "lt.Tensor lt.Scalar": ops.less,
        "le.Tensor le.Scalar": ops.less_equal,
        "gt.Tensor gt.Scalar": ops.greater,
        "ge.Tensor ge.Scalar": ops.greater_equal,
        "isinf": lambda x: ops.abs(x) == math.inf,
        "logical_and": ops.logical_and,
        "logical_or": ops.logical_or,
        "logical_xor": lambda a, b: a.astype(BOOL) != b.astype(BOOL),
        "bitwise_and.Tensor bitwise_and.Scalar": ops.bitwise_and,
        "bitwise_or.Tensor bitwise_or.Scalar": ops.bitwise_or,
        "bitwise_xor.Tensor bitwise_xor.Scalar": ops.bitwise_xor,
        "where.self": ops.where,
        "masked_fill.Scalar masked_fill.Tensor": (
            lambda x, mask, value: ops.where(mask, filled(x, value), x)
        ),
        "fill.Scalar fill.Tensor": replaced,
        "zero": lambda x: replaced(x, 0),
        "copy": lambda x, source, non_blocking: replaced(x, source),
        "clamp clamp.Tensor": _clamp,
        "clamp_min clamp_min.Tensor": lambda x, low: _clamp(x, low, None),
        "clamp_max clamp_max.Tensor": lambda x, high: _clamp(x, None, high),
        "nan_to_num": _nan_to_num,
        "relu": lambda x: ops.relu(x) if is_float(x.dtype) else ops.maximum(x, 0),
        "hardtanh": _hardtanh,
        "threshold": lambda x, threshold, value: ops.where(x <= threshold, filled(x, value), x),
        "elu": _elu,
        "_prelu_kernel": _prelu,
        "_to_copy": _to_copy,
        "clone": lambda x, memory_format: x,
        "alias": lambda x: x,
        "detach": ops.detach,
    }
)


@translates("_assert_async.msg")
def _assert(holds: Tensor, message: str) -> list[Tensor]:
    require_all("assert", holds.reshape(()) != 0, message)
    return []

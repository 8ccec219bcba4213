"""Ops that work on each element alone, with NumPy's broadcasting."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from neonish.core.annotations import inherit_lengths
from neonish.core.context import context, current_backend, scoped
from neonish.core.dispatch import apply
from neonish.core.dtypes import BOOL, INT64, as_dtype, is_float
from neonish.core.graph import Node, Value
from neonish.core.layout import Shape
from neonish.core.op import Gradient, Saved, define
from neonish.core.tensor import Tensor
from neonish.ops.axes import broadcasting
from neonish.ops.operands import (
    Operand,
    as_tensor,
    backend_of,
    floats,
    promote,
    refuse,
    whole_sizes,
)
from neonish.ops.rules import require, require_one_type, require_sizes

Unary = Callable[[Operand], Tensor]
Binary = Callable[[Operand, Operand], Tensor]


def broadcast_shape(*values: Value) -> Shape:
    shapes = [value.shape for value in values]
    if all(shape == shapes[0] for shape in shapes):
        return shapes[0]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast") from None


def broadcasts(shape: Shape, target: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


def unbroadcast(gradient: Tensor, shape: Shape) -> Tensor:
    """Sum a gradient over the axes along which its tensor was repeated."""
    if gradient.shape == shape:
        return gradient
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    repeated = [axis for axis, size in enumerate(padded) if size != gradient.shape[axis]]
    return gradient.sum(repeated).reshape(shape)


def _whole_inputs(node: Node) -> list[int]:
    return [i for i, x in enumerate(node.inputs) if x.ndim == node.output.ndim]


_ELEMENTWISE: dict[str, Any] = {
    "elementwise": True,
    "keeps_steps": _whole_inputs,
    "axes": broadcasting,
}
#: The kinds of type that an input may have, as NumPy spells them. bfloat16 is of the kind V.
_KINDS = {"float": "fV", "int": "iu", "number": "iufV", "any": "biufV", "mask": "b"}
_PROMOTED = {"bool": "any", "int": "number", "float": "float"}  # by `at_least` of `promote`


def define_elementwise(
    name: str,
    takes: str,
    *partials: Callable[..., Tensor] | None,
    result: np.dtype | int = 0,
    **traits: Any,
) -> None:
    """Add an op. `partials[i](dy, y, *inputs, **attrs)` is the gradient of input i.

    `takes` names the kind of each input; all but a "mask" have one type. `result` is the output's
    type, or the position of the input whose type it takes.
    """
    kinds = [_KINDS[word] for word in takes.split()]

    def infer(*values: Value, **attrs: Any) -> Value:
        pairs = list(zip(values, kinds, strict=False))
        if len(values) != len(kinds) or any(x.dtype.kind not in kind for x, kind in pairs):
            raise TypeError(f"it takes ({takes.replace(' ', ', ')}), not {values}")
        require_one_type(*(x for x, kind in pairs if kind != "b"))
        dtype = values[result].dtype if isinstance(result, int) else result
        return Value(broadcast_shape(*values), dtype)

    def of_input(saved: Saved, dy: Tensor, rule: Callable[..., Tensor], x: Tensor) -> Tensor:
        return unbroadcast(rule(dy, saved.output, *saved.inputs, **saved.attrs), x.shape)

    def gradient(saved: Saved, dy: Tensor) -> list[Gradient]:
        pairs = zip(partials, saved.inputs, strict=False)
        return [partial(of_input, saved, dy, rule, x) if rule else None for rule, x in pairs]

    define(name, infer, gradient if partials else None, **_ELEMENTWISE, **traits)


def _unary(name: str, doc: str, at_least: str, *partials: Any, **traits: Any) -> Unary:
    """Add an op with one input, and return its public function."""
    define_elementwise(name, _PROMOTED[at_least], *partials, **traits)

    def function(x: Operand) -> Tensor:
        return apply(name, *promote(x, at_least=at_least))

    function.__name__, function.__qualname__, function.__doc__ = name, name, doc
    return function


def _binary(name: str, doc: str, at_least: str, *partials: Any, **traits: Any) -> Binary:
    """Add an op with two inputs of one type, and return its public function."""
    define_elementwise(name, f"{_PROMOTED[at_least]} {_PROMOTED[at_least]}", *partials, **traits)

    def function(a: Operand, b: Operand) -> Tensor:
        return apply(name, *promote(a, b, at_least=at_least))

    function.__name__, function.__qualname__, function.__doc__ = name, name, doc
    return function


def _share(dy: Tensor, wins: Tensor, ties: Tensor) -> Tensor:
    return dy * (wins + 0.5 * ties)


# fmt: off
add = _binary("add", "`a` + `b`.", "int",
    lambda dy, y, a, b: dy,
    lambda dy, y, a, b: dy,
    rounding="rounded", autocast="follows")
subtract = _binary("subtract", "`a` - `b`.", "int",
    lambda dy, y, a, b: dy,
    lambda dy, y, a, b: -dy,
    rounding="rounded")
multiply = _binary("multiply", "`a` * `b`.", "int",
    lambda dy, y, a, b: dy * b,
    lambda dy, y, a, b: dy * a,
    rounding="rounded")
divide = _binary("divide", "`a` / `b`.", "float",
    lambda dy, y, a, b: dy / b,
    lambda dy, y, a, b: -dy * y / b,
    rounding="rounded")
maximum = _binary("maximum", "The larger of `a` and `b`; a tie shares the gradient.", "int",
    lambda dy, y, a, b: _share(dy, a > b, a == b),
    lambda dy, y, a, b: _share(dy, b > a, a == b),
    rounding="exact")
minimum = _binary("minimum", "The smaller of `a` and `b`; a tie shares the gradient.", "int",
    lambda dy, y, a, b: _share(dy, a < b, a == b),
    lambda dy, y, a, b: _share(dy, b < a, a == b),
    rounding="exact")

negative = _unary("negative", "-`x`.", "int", lambda dy, y, x: -dy, rounding="exact")
abs = _unary("abs", "The magnitude of `x`.", "int", lambda dy, y, x: dy * sign(x), rounding="exact")
sign: Unary = _unary("sign", "-1, 0 or 1, as the sign of `x`.", "int", lambda dy, y, x: dy * 0,
    rounding="exact", jumps=(0,))
floor = _unary("floor", "`x` rounded down.", "float", lambda dy, y, x: dy * 0,
    rounding="exact", jumps=(0,))
rint = _unary("rint", "`x` rounded, halves to even.", "float", lambda dy, y, x: dy * 0,
    rounding="exact", jumps=(0,))
exp = _unary("exp", "e to the `x`.", "float", lambda dy, y, x: dy * y, rounding="approximate")
expm1 = _unary("expm1", "exp(`x`) - 1, exact near 0.", "float", lambda dy, y, x: dy * exp(x),
    rounding="approximate")
log = _unary("log", "The natural logarithm of `x`.", "float", lambda dy, y, x: dy / x,
    rounding="approximate")
log1p = _unary("log1p", "log(1 + `x`), exact near 0.", "float", lambda dy, y, x: dy / (1 + x),
    rounding="approximate")
sqrt = _unary("sqrt", "The square root of `x`.", "float", lambda dy, y, x: dy * 0.5 / y,
    rounding="rounded")
sin = _unary("sin", "The sine of `x`.", "float", lambda dy, y, x: dy * cos(x),
    rounding="approximate")
cos: Unary = _unary("cos", "The cosine of `x`.", "float", lambda dy, y, x: -dy * sin(x),
    rounding="approximate")
erf = _unary("erf", "The error function of `x`.", "float",
    lambda dy, y, x: dy * (2 / math.sqrt(math.pi)) * exp(-x * x), rounding="approximate")

equal = _binary("equal", "`a` == `b`.", "bool", result=BOOL, rounding="exact")
not_equal = _binary("not_equal", "`a` != `b`.", "bool", result=BOOL, rounding="exact")
less = _binary("less", "`a` < `b`.", "bool", result=BOOL, rounding="exact")
less_equal = _binary("less_equal", "`a` <= `b`.", "bool", result=BOOL, rounding="exact")
greater = _binary("greater", "`a` > `b`.", "bool", result=BOOL, rounding="exact")
greater_equal = _binary("greater_equal", "`a` >= `b`.", "bool", result=BOOL, rounding="exact")
logical_and = _binary("logical_and", "`a` and `b`.", "bool", result=BOOL,
    rounding="exact")
logical_or = _binary("logical_or", "`a` or `b`.", "bool", result=BOOL, rounding="exact")
logical_not = _unary("logical_not", "True where `x` is false.", "bool", result=BOOL,
    rounding="exact")
isfinite = _unary("isfinite", "True where `x` is neither NaN nor infinite.", "float", result=BOOL,
    rounding="exact")

define_elementwise("power", "float float",
    lambda dy, y, a, b: dy * where(b == 0, 0, b * a ** (b - 1)),
    lambda dy, y, a, b: dy * where(a == 0, 0, y * log(a)),
    rounding="approximate")
define_elementwise("where", "mask any any",
    None,
    lambda dy, y, condition, a, b: where(condition, dy, 0),
    lambda dy, y, condition, a, b: where(condition, 0, dy),
    result=1,
    rounding="exact")
define_elementwise("copy", "any", lambda dy, y, x: dy, rounding="exact")
# fmt: on

define(
    "cast",
    lambda x, dtype: Value(x.shape, as_dtype(dtype)),
    lambda saved, dy: [cast(dy, saved.inputs[0].dtype)],
    **_ELEMENTWISE,
    rounding="rounded",
)


def _infer_full(shape: Shape, value: float, dtype: str) -> Value:
    require(isinstance(value, (int, float)), f"the value is a number, not {value!r}")
    return Value(require_sizes("the shape", shape), as_dtype(dtype))


define("full", _infer_full, elementwise=True, rounding="exact", axes=broadcasting)


def _infer_broadcast_to(x: Value, shape: Shape) -> Value:
    if not broadcasts(x.shape, require_sizes("the shape", shape)):
        raise ValueError(f"the shape {x.shape} does not broadcast to {shape}")
    return Value(shape, x.dtype)


define(
    "broadcast_to",
    _infer_broadcast_to,
    lambda saved, dy: [unbroadcast(dy, saved.inputs[0].shape)],
    **_ELEMENTWISE,
    rounding="exact",
)


def power(a: Operand, b: Operand) -> Tensor:
    """`a` to the power of `b`."""
    if isinstance(b, int) and b >= 0:
        (base,) = promote(a, at_least="int")
        if not is_float(base.dtype):  # integers stay integers, by repeated squaring
            half = square(power(base, b // 2)) if b else base * 0 + 1
            return half * base if b % 2 else half
    if isinstance(b, (int, float)) and b == 2:
        return square(floats(a)[0])
    return apply("power", *floats(a, b))


def square(x: Operand) -> Tensor:
    """`x` * `x`."""
    x = as_tensor(x)
    return x * x


def rsqrt(x: Operand) -> Tensor:
    """1 / sqrt(`x`)."""
    return 1 / sqrt(x)


def ceil(x: Operand) -> Tensor:
    """`x` rounded up."""
    return -floor(-floats(x)[0])


def round(x: Operand, decimals: int = 0) -> Tensor:
    """`x` rounded to `decimals` places, halves to even. Integers stay integers."""
    x = as_tensor(x)
    scale = 10 ** max(decimals, -decimals)
    if is_float(x.dtype):
        if decimals < 0:
            return rint(x / scale) * scale
        return rint(x * scale) / scale if decimals else rint(x)
    if decimals >= 0:
        return x
    whole, rest = x.astype(INT64) // scale, x.astype(INT64) % scale  # floats would lose digits
    return ((whole + (2 * rest + whole % 2 > scale)) * scale).astype(x.dtype)


def isnan(x: Operand) -> Tensor:
    """True where `x` is NaN."""
    x = as_tensor(x)
    return x != x


def where(condition: Operand, a: Operand, b: Operand) -> Tensor:
    """`a` where the condition holds, and `b` elsewhere."""
    with backend_of((condition, a, b)):
        return apply("where", as_tensor(condition, dtype=BOOL), *promote(a, b))


def clip(x: Operand, low: Operand | None = None, high: Operand | None = None) -> Tensor:
    """`x`, limited to the bounds that are given. NaN stays NaN."""
    x = as_tensor(x, backend_of((x, low, high)))
    if low is not None:
        x = where(x < low, low, x)
    return x if high is None else where(x > high, high, x)


def cast(x: Operand, dtype: Any) -> Tensor:
    """`x` as another type. Floats become integers by truncation."""
    return as_tensor(x, dtype=as_dtype(dtype))


def detach(x: Operand) -> Tensor:
    """The values of `x`, through which no gradient flows."""
    x = as_tensor(x)
    if context.trace:
        return inherit_lengths(x.alias(), x)
    with scoped(recording=False):
        return copy(x)


def copy(x: Operand) -> Tensor:
    """A new tensor with the values of `x`, through which gradients flow."""
    return apply("copy", as_tensor(x))


def full(shape: int | Sequence[int], value: float, dtype: Any = None) -> Tensor:
    """A tensor of one repeated number, by default of the current backend's float type."""
    dtype = current_backend().dtype if dtype is None else as_dtype(dtype)
    number = np.asarray(value, dtype).item()
    return apply("full", shape=as_shape("full", shape), value=number, dtype=dtype.name)


def zeros_like(x: Operand) -> Tensor:
    """Zeros of the shape and type of `x`."""
    x = as_tensor(x)
    with x.backend:
        return full(x.shape, 0, x.dtype)


def ones_like(x: Operand) -> Tensor:
    """Ones of the shape and type of `x`."""
    x = as_tensor(x)
    with x.backend:
        return full(x.shape, 1, x.dtype)


def broadcast_to(x: Operand, shape: int | Sequence[int]) -> Tensor:
    """`x`, repeated along new axes and axes of size 1."""
    x, shape = as_tensor(x), as_shape("broadcast_to", shape)
    return x if x.shape == shape else apply("broadcast_to", x, shape=shape)


def as_shape(op: str, shape: int | Sequence[int]) -> Shape:
    sizes = whole_sizes(op, shape)
    if any(size < 0 for size in sizes):
        raise refuse(op, f"the shape {sizes} has a negative size")
    return sizes

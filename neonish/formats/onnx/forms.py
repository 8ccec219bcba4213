"""The ONNX forms of the ops that NumPy has too: elementwise, movement, indexing and reductions."""

from __future__ import annotations

import math
from functools import reduce
from typing import Any

import numpy as np

from neonish.core.dtypes import is_float
from neonish.formats.graph import ARANGE, PerBatch
from neonish.formats.onnx.builder import Builder, Form, NoForm, Wire, affine, form

Sizes = tuple[Any, ...]

# fmt: off
_SAME_MEANING = {
    "add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "power": "Pow",
    "maximum": "Max", "minimum": "Min", "negative": "Neg", "abs": "Abs", "sign": "Sign",
    "floor": "Floor", "rint": "Round", "exp": "Exp", "log": "Log", "sqrt": "Sqrt", "sin": "Sin",
    "cos": "Cos", "tanh": "Tanh", "sigmoid": "Sigmoid", "softplus": "Softplus", "relu": "Relu",
    "erf": "Erf",
    "copy": "Identity", "softmax": "Softmax", "log_softmax": "LogSoftmax", "concatenate": "Concat",
    "bitwise_and": "BitwiseAnd", "bitwise_or": "BitwiseOr", "bitwise_xor": "BitwiseXor",
}
_COMPARISONS = {
    "equal": "Equal", "less": "Less", "less_equal": "LessOrEqual", "greater": "Greater",
    "greater_equal": "GreaterOrEqual",
}
_LOGIC = {"logical_and": "And", "logical_or": "Or", "logical_not": "Not"}
# fmt: on


def _is_wide(x: Wire) -> bool:
    """True for floats, int32 and int64. Runtimes lack many kernels for the other types."""
    return is_float(x.dtype) or x.dtype in (np.int32, np.int64)


def _widened(b: Builder, x: Wire) -> Any:
    return x if _is_wide(x) else b.cast(x, np.int64)


def _cast_back(b: Builder, y: str, like: Wire) -> str:
    return y if _is_wide(like) else b.cast(y, like.dtype)


def _same(op: str) -> Form:
    def same(b: Builder, *x: Wire, **attrs: Any) -> str:
        return _cast_back(b, b(op, *(_widened(b, one) for one in x), **attrs), x[0])

    return same


def _comparison(op: str) -> Form:
    return lambda b, *x: b(op, *(_widened(b, one) for one in x))


def _logic(op: str) -> Form:
    return lambda b, *x: b(op, *(b.cast(one, bool) for one in x))


for _table, _make in ((_SAME_MEANING, _same), (_COMPARISONS, _comparison), (_LOGIC, _logic)):
    for _ours, _theirs in _table.items():
        form(_ours)(_make(_theirs))


@form()
def not_equal(b: Builder, x: Wire, y: Wire) -> str:
    return b("Not", _comparison("Equal")(b, x, y))


@form()
def isfinite(b: Builder, x: Wire) -> str:
    return b("Less", b("Abs", x), x.dtype.type(math.inf))


@form()
def expm1(b: Builder, x: Wire) -> str:
    """tanh(x / 2) * (exp(x) + 1), which unlike exp(x) - 1 keeps its digits near 0."""
    number = x.dtype.type
    return b("Mul", b("Tanh", b("Mul", x, number(0.5))), b("Add", b("Exp", x), number(1)))


@form()
def log1p(b: Builder, x: Wire) -> str:
    """Near 0, where log(1 + x) has lost its digits, 2 * atanh(x / (2 + x))."""
    number = x.dtype.type
    near = b("Atanh", b("Div", x, b("Add", x, number(2))))
    far = b("Log", b("Add", x, number(1)))
    return b("Where", b("Less", b("Abs", x), number(0.5)), b("Add", near, near), far)


@form()
def where(b: Builder, condition: Wire, x: Wire, y: Wire) -> str:
    return _cast_back(b, b("Where", condition, _widened(b, x), _widened(b, y)), x)


@form()
def cast(b: Builder, x: Wire, dtype: str) -> str:
    return b.cast(x.name, dtype)


@form()
def full(b: Builder, shape: Sizes, value: Any, dtype: str) -> str:
    number = b.numbers(value, dtype)
    return b("Expand", number, b.numbers(shape)) if shape else number


@form(ARANGE)
def arange(b: Builder, count: Any) -> str:
    return b("Range", np.int64(0), b.numbers(count), np.int64(1))


@form()
def broadcast_to(b: Builder, x: Wire, shape: Sizes) -> str:
    return b("Expand", x, b.numbers(shape))


@form()
def reshape(b: Builder, x: Wire, shape: Sizes) -> str:
    return b.reshape(x, shape)


@form()
def transpose(b: Builder, x: Wire, axes: Sizes) -> str:
    return b("Transpose", x, perm=axes)


@form("slice")
def part(b: Builder, x: Any, start: Sizes, step: Sizes, shape: Sizes) -> str:
    """An end of -1 would count from the back, so an axis with a negative step is flipped first."""
    first, strides = list(start), [abs(stride) for stride in step]
    flipped = [axis for axis, stride in enumerate(step) if stride < 0]
    for axis in flipped:
        first[axis] = affine(start[axis], -1, affine(x.shape[axis], plus=-1))
    if flipped:
        back, beyond = [-1] * len(flipped), [-(2**62)] * len(flipped)
        x = b("Slice", x, *map(b.numbers, (back, beyond, flipped, back)))
    ends = list(map(affine, shape, strides, first))

    def bounds(positions: list[Any]) -> str:
        """In a small batch, one that is counted from the end may lie before the start."""
        may_be_negative = any(isinstance(at, PerBatch) and at.plus < 0 for at in positions)
        numbers = b.numbers(positions)
        return b("Max", numbers, np.int64(0)) if may_be_negative else numbers

    return b("Slice", x, bounds(first), bounds(ends), *map(b.numbers, (range(len(shape)), strides)))


@form()
def unslice(b: Builder, x: Wire, start: Sizes, step: Sizes, shape: Sizes) -> str:
    """Inference meets this op only as `ops.pad`, whose steps are 1."""
    if set(step) - {1}:
        raise NoForm(f"with the steps {step}")
    after = [
        affine(affine(n, plus=at), -1, size)
        for n, at, size in zip(x.shape, start, shape, strict=True)
    ]
    return _cast_back(b, b("Pad", _widened(b, x), b.numbers([*start, *after])), x)


@form()
def take(b: Builder, x: Wire, indices: Wire, axis: int) -> str:
    return _cast_back(b, b("Gather", _widened(b, x), indices, axis=axis), x)


@form()
def embedding(b: Builder, ids: Wire, table: Wire, padding_idx: int | None) -> str:
    return b("Gather", table, ids)


@form()
def put_rows(b: Builder, table: Wire, ids: Wire, rows: Wire) -> str:
    """Ids out of range go to an extra row, which is then cut off."""
    end, first = b.numbers(table.shape[:1]), b.numbers([0])
    is_valid = b("And", b("GreaterOrEqual", ids, np.int64(0)), b("Less", ids, end))
    places = b("Unsqueeze", b("Where", is_valid, ids, end), b.numbers([-1]))
    longer = b("Pad", _widened(b, table), b.numbers([0, 1]), None, first)
    written = b("ScatterND", longer, places, _widened(b, rows))
    return _cast_back(b, b("Slice", written, first, end), table)


@form()
def take_grad(b: Builder, dy: Wire, ids: Wire, axis: int, shape: Sizes, skip: int | None) -> str:
    """Inference meets this op only as `ops.scatter_add`, on a flat tensor."""
    if len(shape) > 1 or skip is not None:
        raise NoForm(f"for the shape {shape}")
    zeros, terms = full(b, shape, 0, dy.dtype.name), b.reshape(dy, [-1])
    return b("ScatterElements", zeros, b.reshape(ids, [-1]), terms, reduction="add")


@form()
def find_invalid(b: Builder, indices: Wire, low: Any, high: Any, ignore: int | None) -> str:
    at = b.cast(indices, np.int64)
    is_bad = b("Or", b("Less", at, b.numbers(low)), b("GreaterOrEqual", at, b.numbers(high)))
    if ignore is not None:
        is_bad = b("And", is_bad, b("Not", b("Equal", at, np.int64(ignore))))
    b.fail_if(is_bad, "value_out_of_range")
    return ""


@form("sum")
def total(b: Builder, x: Wire, axis: Sizes) -> str:
    return b("ReduceSum", x, b.numbers(axis))


def _nans(b: Builder, x: Wire, axis: Sizes) -> tuple[str, str]:
    """A mask of the NaNs, and whether an axis has any. Runtimes' maxima ignore NaN."""
    marks = b.cast(b("IsNaN", x), np.float32)
    return marks, b.cast(b("ReduceMax", marks, b.numbers(axis)), bool)


@form("max")
def largest(b: Builder, x: Wire, axis: Sizes) -> str:
    y = _cast_back(b, b("ReduceMax", _widened(b, x), b.numbers(axis)), x)
    return b("Where", _nans(b, x, axis)[1], x.dtype.type(math.nan), y) if is_float(x.dtype) else y


@form()
def argmax(b: Builder, x: Wire, axis: Sizes) -> str:
    y = b("ArgMax", _widened(b, x), axis=axis[0])
    if not is_float(x.dtype):
        return y
    marks, has_nan = _nans(b, x, axis)
    return b("Where", has_nan, b("ArgMax", marks, axis=axis[0]), y)


@form()
def cumsum(b: Builder, x: Wire) -> str:
    return b("CumSum", x, np.int64(-1))


@form()
def argsort(b: Builder, x: Wire) -> str:
    """TopK is stable. It has no rule for NaN, so a second sort moves those behind infinity."""

    def order(keys: Any) -> str:
        return b.many("TopK", 2, keys, b.numbers(x.shape[-1:]), largest=0)[1]

    if not is_float(x.dtype):
        return order(_widened(b, x))
    is_nan = b("IsNaN", x)
    first = order(b("Where", is_nan, x.dtype.type(math.inf), x))
    second = order(b("GatherElements", b.cast(is_nan, np.int32), first, axis=-1))
    return b("GatherElements", first, second, axis=-1)


@form()
def all_finite(b: Builder, *tensors: Wire) -> str:
    faults = (
        b("ReduceSum", b.cast(b("Not", isfinite(b, x)), np.int64), keepdims=0) for x in tensors
    )
    return b("Equal", reduce(lambda x, y: b("Add", x, y), faults), np.int64(0))


@form()
def random_bits(b: Builder, state: Wire, first_row: Wire, shape: Sizes) -> str:
    """The same distribution, from the runtime's own generator."""
    like = b("Expand", np.float64(0), b.numbers(shape))
    return b.cast(b("RandomUniformLike", like, low=0.0, high=2.0**32), np.uint32)


def _shift(direction: str) -> Form:
    """BitShift takes unsigned types only. A negative number shifts right as its complement does."""

    def shift(b: Builder, x: Wire, count: Wire) -> str:
        wide, by = b.cast(x, np.int64), b.cast(count, np.uint64)
        is_signed = direction == "RIGHT" and x.dtype.kind == "i"
        sign = (
            b("Neg", b.cast(b("Less", wide, np.int64(0)), np.int64)) if is_signed else np.int64(0)
        )
        bits = b(
            "BitShift", b.cast(b("BitwiseXor", wide, sign), np.uint64), by, direction=direction
        )
        is_within = b.cast(b("Less", b.cast(by, np.float64), np.float64(64)), np.int64)
        return b.cast(b("BitwiseXor", b("Mul", b.cast(bits, np.int64), is_within), sign), x.dtype)

    return shift


form("left_shift")(_shift("LEFT"))
form("right_shift")(_shift("RIGHT"))


@form()
def quotient(b: Builder, x: Wire, y: Wire) -> str:
    """A runtime may trap on the divisors 0 and -1, for which x * y gives the right result."""
    top, bottom = b.cast(x, np.int64), b.cast(y, np.int64)
    may_trap = b("Or", *(b("Equal", bottom, np.int64(divisor)) for divisor in (0, -1)))
    ratio = b("Div", top, b("Where", may_trap, np.int64(1), bottom))
    return b.cast(b("Where", may_trap, b("Mul", top, bottom), ratio), x.dtype)


@form()
def fmod(b: Builder, x: Wire, y: Wire) -> str:
    """ONNX Runtime's Mod takes integers through floats, which rounds the large ones."""
    if is_float(x.dtype):
        return b("Mod", x, y, fmod=1)
    top, bottom = b.cast(x, np.int64), b.cast(y, np.int64)
    rest = b("Sub", top, b("Mul", b.cast(quotient(b, x, y), np.int64), bottom))
    return b.cast(b("Where", b("Equal", bottom, np.int64(0)), np.int64(0), rest), x.dtype)

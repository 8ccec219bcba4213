"""Matrix multiplication."""

from __future__ import annotations

import math
from collections.abc import Sequence

from neonish.core.annotations import inherit_lengths
from neonish.core.dispatch import apply
from neonish.core.dtypes import is_float
from neonish.core.graph import Node, Value
from neonish.core.op import Gradient, Saved, define
from neonish.core.tensor import Tensor
from neonish.ops.axes import letters, spelled
from neonish.ops.elementwise import broadcast_shape, broadcast_to
from neonish.ops.operands import Operand, floats, promote, refuse
from neonish.ops.rules import over_features, require, require_floats


def _matmul(a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    return apply("matmul", a, b, transpose_a=transpose_a, transpose_b=transpose_b)


def _infer_matmul(a: Value, b: Value, transpose_a: bool, transpose_b: bool) -> Value:
    """(..., M, K) x (..., K, N), with the same leading axes."""
    require_floats(a, b)
    stacked = a.ndim == b.ndim >= 2 and a.shape[:-2] == b.shape[:-2]
    require(stacked, f"{a.shape} and {b.shape} are not equal stacks of matrices")
    rows, inner_a = a.shape[:-3:-1] if transpose_a else a.shape[-2:]
    inner_b, columns = b.shape[:-3:-1] if transpose_b else b.shape[-2:]
    if inner_a != inner_b:
        raise ValueError(f"{a.shape} has {inner_a} columns but {b.shape} has {inner_b} rows")
    return Value((*a.shape[:-2], rows, columns), a.dtype)


def _matmul_gradient(saved: Saved, dy: Tensor) -> Sequence[Gradient]:
    a, b = saved.inputs
    ta, tb = saved.attrs["transpose_a"], saved.attrs["transpose_b"]
    return [
        lambda: _matmul(b, dy, tb, True) if ta else _matmul(dy, b, False, not tb),
        lambda: _matmul(dy, a, True, ta) if tb else _matmul(a, dy, not ta, False),
    ]


def _infer_linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    require_floats(x, weight, bias)
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"the weights {weight.shape} are (outputs, inputs), and do not take the input {x.shape}"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"{weight.shape[0]} outputs need as many biases, not {bias.shape}")
    return Value((*x.shape[:-1], weight.shape[0]), x.dtype)


def _rows(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _linear_gradient(saved: Saved, dy: Tensor) -> Sequence[Gradient]:
    x, weight = saved.inputs[:2]
    rows = _rows(dy)
    return [
        lambda: _matmul(rows, weight).reshape(x.shape),
        lambda: _matmul(rows, _rows(x), transpose_a=True),
        lambda: rows.sum(0),
    ]


def _flops(node: Node) -> int:
    inner = node.inputs[0].shape[-2 if node.attrs.get("transpose_a") else -1]
    return 2 * node.output.size * inner


def _matmul_axes(node: Node) -> str:
    stack = letters(node.output)[:-2]
    a, b = "KM" if node.attrs["transpose_a"] else "MK", "NK" if node.attrs["transpose_b"] else "KN"
    return f"{stack}{a},{stack}{b}->{stack}MN"


def _stacked_inputs(node: Node) -> Sequence[int]:
    if node.output.ndim > 3:
        return [0, 1]
    return [] if node.attrs["transpose_a"] else over_features(node)


define(
    "matmul",
    _infer_matmul,
    _matmul_gradient,
    flops=_flops,
    keeps_steps=_stacked_inputs,
    rounding="sum",
    autocast="gemm",
    axes=_matmul_axes,
)
define(
    "linear",
    _infer_linear,
    _linear_gradient,
    flops=_flops,
    keeps_steps=over_features,
    rounding="sum",
    autocast="gemm",
    axes=spelled("{rows}K,NK,N->{rows}N"),
)


def linear(input: Operand, weight: Operand, bias: Operand | None = None) -> Tensor:
    """input @ weight.T + bias, for input (..., I), weight (O, I) and bias (O,)."""
    return apply("linear", *floats(input, weight, bias))


def matmul(a: Operand, b: Operand) -> Tensor:
    """`a @ b`, by NumPy's rules for vectors and for stacks of matrices."""
    a, b = promote(a, b, at_least="int")
    if not a.ndim or not b.ndim:
        raise refuse("matmul", f"the shapes {a.shape} and {b.shape} need an axis each")
    if b.ndim == 1:
        column = matmul(a, b.reshape(b.size, 1))
        return column.reshape(column.shape[:-1])
    if a.ndim == 1:
        row = matmul(a.reshape(1, a.size), b)
        return row.reshape((*row.shape[:-2], row.shape[-1]))
    if a.shape[-1] != b.shape[-2]:
        raise refuse("matmul", f"{a.shape} has {a.shape[-1]} columns, {b.shape} {b.shape[-2]} rows")
    if not is_float(a.dtype):  # BLAS has no integers, and floats would round them
        terms = a[..., None] * b[..., None, :, :]
        return terms.sum(-2).astype(a.dtype)
    if b.ndim == 2:
        y = _matmul(_rows(a), b).reshape((*a.shape[:-1], b.shape[1]))
        return inherit_lengths(y, a) if a.ndim > 2 else y
    try:
        stack = broadcast_shape(*(Value(x.shape[:-2], x.dtype) for x in (a, b)))
    except ValueError:
        raise refuse("matmul", f"the stacks {a.shape} and {b.shape} do not broadcast") from None
    return _matmul(broadcast_to(a, stack + a.shape[-2:]), broadcast_to(b, stack + b.shape[-2:]))

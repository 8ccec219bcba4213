"""Helpers for defining entries of the op table.

A shape rule checks everything that a kernel assumes, since a stored graph calls ops directly.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from neonish.core.decomposition import results_of
from neonish.core.dtypes import INT32, INT64, is_float
from neonish.core.graph import Node, Value
from neonish.core.layout import Shape
from neonish.core.op import OPS, define

F = TypeVar("F", bound=Callable[..., Any])


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def require_one_type(*values: Value) -> None:
    if any(value.dtype != values[0].dtype for value in values):
        raise TypeError(f"its inputs need one type, not {', '.join(map(str, values))}")


def require_floats(*values: Value | None) -> None:
    """The values that are given have one floating-point type."""
    given = [value for value in values if value is not None]
    require_one_type(*given)
    if not is_float(given[0].dtype):
        raise TypeError(f"it takes floats, not {given[0].dtype}")


def require_indices(value: Value) -> None:
    if value.dtype not in (INT32, INT64):
        raise TypeError(f"indices are int32 or int64, not {value.dtype}")


def require_axes(x: Value, *axes: int) -> None:
    """`axes` are distinct axes of `x`, counted from the front."""
    if len(set(axes)) < len(axes) or not all(type(i) is int and 0 <= i < x.ndim for i in axes):
        raise ValueError(f"{axes} are not distinct axes of {x.shape}")


def require_sizes(name: str, sizes: Any, count: int | None = None, least: int = 0) -> Shape:
    """`sizes` is a tuple of `count` integers, none of them below `least`. Returns it."""
    fits = type(sizes) is tuple and count in (None, len(sizes))
    if not fits or not all(type(size) is int and size >= least for size in sizes):
        amount = "" if count is None else f"{count} "
        raise ValueError(f"{name} takes {amount}integers of at least {least}, not {sizes!r}")
    return sizes


def first_input(node: Node) -> Sequence[int]:
    """`Op.keeps_steps` of an op that keeps the batch and time axes of its first input."""
    return [0]


def over_features(node: Node) -> Sequence[int]:
    """`Op.keeps_steps` of an op that works along the last axis of its first input."""
    return [0] if node.inputs[0].ndim > 2 else []


def along_later_axes(node: Node) -> Sequence[int]:
    """`Op.keeps_steps` of an op that works along the `axis` of its first input."""
    axis = node.attrs["axis"]
    return [0] if min(axis if isinstance(axis, tuple) else (axis,), default=2) >= 2 else []


def composite(name: str, **traits: Any) -> Callable[[F], F]:
    """Add an op that is defined as a function of other ops, and needs nothing else.

    Its shape rule, gradient, reference, error bound and ONNX form all follow from the function,
    which takes tensors and then attributes. It may use numbers as constants, but no arrays.
    """

    def add(function: F) -> F:
        def infer(*values: Value, **attrs: Any) -> tuple[Value, ...]:
            return results_of(OPS[name], values, attrs)

        define(name, infer, decompose=function, composite=True, rounding="general", **traits)
        return function

    return add

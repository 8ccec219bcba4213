"""Turn what users pass to ops (tensors, arrays, numbers) into tensors of one type."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from neonish.core.context import context, current_backend
from neonish.core.dispatch import apply
from neonish.core.dtypes import BOOL, FLOAT32, INT64, is_float, is_integer, name_of
from neonish.core.tensor import Tensor

if TYPE_CHECKING:
    from neonish.backends.base import Backend

Operand = Tensor | np.ndarray | float | Sequence[Any]
Axes = int | Sequence[int] | None

_NUMBERS = (int, float, np.bool_, np.number)


def refuse(op: str, problem: str) -> ValueError:
    """Build the `ValueError` for a bad argument that is caught before the shape rule."""
    return ValueError(f"{context.origin.describe(op)}: {problem}")


def backend_of(operands: Iterable[Any]) -> Backend:
    return next((x.backend for x in operands if isinstance(x, Tensor)), None) or current_backend()


def as_tensor(x: Operand, backend: Backend | None = None, dtype: np.dtype | None = None) -> Tensor:
    if isinstance(x, Tensor):
        return x if dtype is None or x.dtype == dtype else apply("cast", x, dtype=name_of(dtype))
    backend = backend or current_backend()
    if not isinstance(x, _NUMBERS):
        return backend.array(x, dtype)
    number = np.asarray(x, dtype)
    dtype = dtype or backend.dtype_for(number.dtype)
    if context.trace:
        return apply("full", shape=(), value=number.item(), dtype=name_of(dtype))
    return backend.array(number, dtype)


def promote(*operands: Operand, at_least: str = "bool") -> list[Tensor]:
    """Tensors of the operands' common type, which is at least a "bool", an "int" or a "float".

    As in NumPy, a Python number adapts to the tensors beside it. Unlike in NumPy, integers that
    meet floats take the floats' type, so that nothing widens to float64 by accident.
    """
    tensors = [x for x in operands if isinstance(x, Tensor) and x.dtype is FLOAT32]
    if len(tensors) == len(operands) > 0:  # fast path for the usual case
        return tensors
    backend = backend_of(operands)
    given = [x if isinstance(x, _NUMBERS) else as_tensor(x, backend) for x in operands]
    dtypes = [x.dtype for x in given if isinstance(x, Tensor)]
    numbers = [x for x in given if not isinstance(x, Tensor)]
    common: np.dtype[Any]
    if floats := [dtype for dtype in dtypes if is_float(dtype)]:
        common = max(floats, key=lambda dtype: dtype.itemsize)
    elif at_least == "float" or any(isinstance(x, (float, np.floating)) for x in numbers):
        common = backend.dtype
    else:
        common = np.result_type(*dtypes) if dtypes else BOOL
        integers = [int(x) for x in numbers if not isinstance(x, (bool, np.bool_))]
        if common == BOOL:
            common = INT64 if at_least == "int" or integers else BOOL
        elif any(not np.iinfo(common.name).min <= x <= np.iinfo(common.name).max for x in integers):
            common = INT64
    return [as_tensor(x, backend, common) for x in given]


def floats(*operands: Operand | None) -> list[Tensor]:
    """The operands that are not None, as floating-point tensors of one type."""
    return promote(*(x for x in operands if x is not None), at_least="float")


def whole_sizes(op: str, sizes: Any) -> tuple[int, ...]:
    """A size or a sequence of them, as ints."""
    if type(sizes) in (tuple, list) and all(type(size) is int for size in sizes):
        return tuple(sizes)
    given = np.atleast_1d(sizes).tolist()
    if (whole := list(map(int, given))) != given:
        raise refuse(op, f"sizes are whole numbers, not {sizes}")
    return tuple(whole)


def one_axis(op: str, axis: int, ndim: int) -> int:
    if not -ndim <= operator.index(axis) < ndim:
        raise refuse(op, f"there is no axis {axis} in a tensor with {ndim} axes")
    return int(axis) % ndim


def sorted_axes(op: str, axes: Axes, ndim: int) -> tuple[int, ...]:
    if axes is None:
        return tuple(range(ndim))
    found = sorted(one_axis(op, axis, ndim) for axis in np.atleast_1d(axes))
    if len(set(found)) < len(found):
        raise refuse(op, f"the axes {axes} name one axis twice")
    return tuple(found)


def per_axis(op: str, name: str, value: Any, ndim: int, least: int) -> tuple[int, ...]:
    """An int or a sequence, as one int for each of `ndim` spatial axes."""
    values = np.atleast_1d(value)
    if not is_integer(values.dtype) or values.shape not in ((1,), (ndim,)) or values.min() < least:
        raise refuse(op, f"{name} takes 1 or {ndim} integers of at least {least}, not {value!r}")
    return tuple(np.broadcast_to(values, ndim).tolist())

"""The table itself, and what its translations share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from neonish import ops
from neonish.compiler.kernel import Unsupported
from neonish.core.context import current_backend
from neonish.core.tensor import Tensor

Translation = Callable[..., Any]
Ints = Sequence[int]

TABLE: dict[Any, Translation] = {}
#: Ops in terms of other ATen ops. A function may decline with `NotImplemented`.
DECOMPOSED: dict[Any, Callable[..., Any]] = {}
_EXACT_TYPES = {
    getattr(torch, name): np.dtype(name)
    for name in ("bool", "uint8", "int8", "int16", "int32", "int64")
}


def overloads(names: str) -> list[Any]:
    """ATen's ops by name, such as "relu add.Tensor"."""
    parts = (name.partition(".") for name in names.split())
    return [
        getattr(getattr(torch.ops.aten, op), overload or "default") for op, _, overload in parts
    ]


def our_dtype(dtype: torch.dtype, is_constant: bool = False) -> np.dtype:
    if dtype == torch.float32 or (is_constant and dtype == torch.float64):
        return current_backend().dtype
    require(dtype in _EXACT_TYPES, f"tensors of {dtype}")
    return _EXACT_TYPES[dtype]


def require(condition: Any, otherwise: str) -> None:
    if not condition:
        raise Unsupported(f"there is no translation for {otherwise}")


def translates(names: str) -> Callable[[Translation], Translation]:
    def add(function: Translation) -> Translation:
        TABLE.update(dict.fromkeys(overloads(names), function))
        return function

    return add


def add_all(translations: dict[str, Translation]) -> None:
    for names, function in translations.items():
        translates(names)(function)


def cast(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    return x if dtype is None else x.astype(our_dtype(dtype))


def times(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


def filled(x: Tensor, value: Any) -> Tensor:
    """`value`, in the type of `x`."""
    return value.astype(x.dtype) if isinstance(value, Tensor) else ops.full((), value, x.dtype)


def replaced(x: Tensor, value: Any) -> Tensor:
    """`value`, in the shape and type of `x`, whose gradient is then zero and not none."""
    new = filled(x, value)
    return ops.where(True, new, x) if x.requires_grad else ops.broadcast_to(new, x.shape)

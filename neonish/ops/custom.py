"""Give the result of some ops a gradient other than theirs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from neonish.core.context import context
from neonish.core.graph import Value
from neonish.core.op import Op
from neonish.core.tape import Record
from neonish.core.tensor import Tensor


def record_call(
    name: str,
    gradient: Callable[..., Sequence[Any]],
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    **attrs: Any,
) -> None:
    """Put `outputs`, made while nothing was recorded, on the tape as one call of `name`."""

    def infer(*values: Value) -> Value:
        raise AssertionError(f"{name} is on the tape only")

    if context.recording and any(tensor.requires_grad for tensor in inputs):
        Record(Op(name, infer, gradient), inputs, outputs, attrs)

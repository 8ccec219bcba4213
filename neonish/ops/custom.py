"""Attach a custom gradient to the result of some ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from neonish.core.op import tape_only
from neonish.core.tape import Record, is_recorded
from neonish.core.tensor import Tensor


def record_call(
    name: str,
    gradient: Callable[..., Sequence[Any]],
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    **attrs: Any,
) -> None:
    """Put `outputs`, made while nothing was recorded, on the tape as one call of `name`."""
    if is_recorded(inputs):
        Record(tape_only(name, gradient), inputs, outputs, attrs)

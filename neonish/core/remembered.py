"""A tensor that another was made from, such as the logits of a softmax, until it is overwritten."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING

from neonish.core.context import context

if TYPE_CHECKING:
    from neonish.core.tensor import Tensor


class Remembered:
    """`source`, with a mark of what it holds now."""

    def __init__(self, source: Tensor) -> None:
        self._source, self._mark = source, _mark(source)

    def recall(self) -> Tensor | None:
        """The source, if it is certain to hold what it did."""
        return self._source if self._mark and self._mark == _mark(self._source) else None


def _mark(tensor: Tensor) -> Hashable:
    """Something that changes when the contents do, or None if they may change without notice."""
    if tensor.is_placeholder:
        return tensor.value
    if context.trace:
        return context.trace.value_of(tensor)
    return None if tensor.buffer.is_shared else (tensor.buffer, tensor.buffer.version)

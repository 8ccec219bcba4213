"""A reference to a tensor, such as a softmax's logits, that expires when it is overwritten."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING

from neonish.core.context import context

if TYPE_CHECKING:
    from neonish.core.tensor import Tensor


class Remembered:
    """`source`, with the version of its current contents."""

    def __init__(self, source: Tensor) -> None:
        self._source, self._mark = source, _mark(source)

    def recall(self) -> Tensor | None:
        """The source, or None if it may have changed."""
        return self._source if self._mark and self._mark == _mark(self._source) else None


def _mark(tensor: Tensor) -> Hashable:
    """A token that changes when the contents do, or None if another library can write to them."""
    if tensor.is_placeholder:
        return tensor.value
    if context.trace:
        return context.trace.value_of(tensor)
    return None if tensor.buffer.is_shared else (tensor.buffer, tensor.buffer.version)

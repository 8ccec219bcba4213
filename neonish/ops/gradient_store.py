"""The storage of `grad`: memory at fixed addresses, which plans read and write."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from neonish.core import replay
from neonish.core.context import context, scoped
from neonish.core.layout import Shape
from neonish.core.tensor import Tensor
from neonish.core.trace import Trace
from neonish.ops.sparse import RowSparse, no_rows, row_sparse

if TYPE_CHECKING:
    from neonish.backends.base import Backend

KEPT_CAPACITIES = 16


class SparseGradient(RowSparse):
    """A parameter's row-sparse `grad`. It keeps a buffer for each recently used number of rows."""

    def __init__(self, shape: Shape, backend: Backend) -> None:
        self.shape = shape
        self._empty = no_rows(shape, backend)
        self._by_capacity: dict[int, RowSparse] = {}
        self._switched_in: Trace | None = None
        self._show(self._empty)

    @property
    def is_empty(self) -> bool:
        return self.ids is self._empty.ids

    def set(self, values: RowSparse | float) -> SparseGradient:
        """Overwrite it with another row-sparse tensor, or with 0."""
        if isinstance(values, RowSparse) and values.shape == self.shape:
            memory = self._memory_for(values)
            _overwrite(memory.ids, values.ids)
            _overwrite(memory.rows, values.rows)
        elif isinstance(values, (int, float)) and values == 0:
            memory = self._empty
        else:
            raise ValueError(f"{self} can be set to 0 or to a RowSparse of its shape")
        self._show(memory)
        self._switched_in = context.trace
        replay.after_replay(lambda: self._show(memory))
        return self

    fill = set

    def __setitem__(self, key: Any, values: RowSparse | float) -> None:
        if key is not Ellipsis and key != slice(None):
            raise ValueError(f"{self} can only be set as a whole")
        self.set(values)

    def pin(self) -> None:
        """Make the open trace valid only while the current buffer is in use."""
        if self._switched_in is not context.trace:
            ids = self.ids
            replay.assume(lambda: self.ids is ids)

    def move_to(self, backend: Backend) -> None:
        for memory in (self, self._empty, *self._by_capacity.values()):
            memory.ids.move_to(backend)
            memory.rows.move_to(backend)

    def _show(self, memory: RowSparse) -> None:
        self.ids, self.rows = memory.ids, memory.rows

    def _memory_for(self, values: RowSparse) -> RowSparse:
        capacity, like = values.ids.size, self.backend.empty_like
        if capacity not in self._by_capacity:
            if len(self._by_capacity) == KEPT_CAPACITIES:
                del self._by_capacity[next(iter(self._by_capacity))]
            memory = row_sparse(like(values.ids), like(values.rows), self.shape)
            self._by_capacity[capacity] = memory
        return self._by_capacity[capacity]


def held_gradient(leaf: Tensor) -> Tensor | SparseGradient | None:
    """`leaf.grad`, or None if it has not been allocated yet."""
    held = leaf._grad
    replay.assume(lambda: leaf._grad is held)
    if isinstance(held, SparseGradient):
        held.pin()
    return held


def store_gradient(leaf: Tensor, gradient: Tensor | RowSparse) -> None:
    """Overwrite `leaf.grad` or add to it, as its mode says."""
    adds = leaf.grad_mode == "add"
    turns_sparse = isinstance(gradient, RowSparse) and not isinstance(leaf._grad, SparseGradient)
    if turns_sparse and (not adds or _is_blank(leaf._grad)):
        leaf._grad = SparseGradient(leaf.shape, leaf.backend)
    if adds and isinstance(leaf._grad, SparseGradient):
        leaf._grad.pin()
        gradient = gradient if leaf._grad.is_empty else leaf._grad + gradient
    elif adds:
        gradient = gradient + leaf.grad

    if isinstance(gradient, RowSparse):
        leaf.grad.set(gradient)
    elif isinstance(leaf._grad, SparseGradient):
        leaf._grad = None
        replay.assume(lambda: not adds)  # from now on there is a dense gradient to add to
        _overwrite(leaf.grad, gradient)
    else:
        _overwrite(leaf.grad, gradient, conditional=adds)
    now = leaf._grad
    replay.assume(lambda: leaf._grad is now)


def _is_blank(held: Tensor | None) -> bool:
    """True if there is no gradient yet, or only the dense zeros that reading `grad` allocates."""
    if held is None:
        return True
    if context.trace and held in context.trace.captured:
        return False
    with scoped(trace=None):
        return not np.any(held.backend.borrow(held.buffer, held.value, held.layout))


def _overwrite(target: Tensor, source: Tensor, conditional: bool = False) -> None:
    if context.trace:
        context.trace.assign(target, source.astype(target.dtype), conditional)
    else:
        target.set(source)

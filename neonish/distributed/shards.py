"""Tensors of which each rank holds a block of rows: large tables, and the state of sharded updates.

All blocks have ceil(rows / ranks) rows, so the last ones may end in padding. A block's
`whole_shape` is the shape of the tensor that it is a part of.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from neonish import ops
from neonish.core.context import scoped
from neonish.core.layout import Shape, ceil_div
from neonish.core.optimizer_state import state_of
from neonish.core.tensor import Tensor
from neonish.ops.collective import all_reduce
from neonish.ops.sparse import RowSparse, stored_values
from neonish.workers import team, world


def block_shape(shape: Shape) -> Shape:
    return (ceil_div(shape[0], world().size), *shape[1:])


def own_rows(shape: Shape) -> range:
    """The rows of this rank's block that are not padding, by their place in the whole."""
    rows = block_shape(shape)[0]
    return range(shape[0])[world().rank * rows :][:rows]


def own_block(whole: np.ndarray) -> np.ndarray:
    rows, block = own_rows(whole.shape), np.zeros(block_shape(whole.shape), whole.dtype)
    block[: len(rows)] = whole[rows.start : rows.stop]
    return block


def whole(tensor: Tensor, root: int | None = None) -> Any:
    """A NumPy copy of all of a tensor. If it is sharded, every rank must call this.

    With a `root`, a sharded tensor is put together on that rank alone, and the others get None.
    """
    block = tensor.get()
    if tensor.whole_shape is None:
        return block
    workers = team()
    receives = root in (None, workers.rank)
    blocks = (
        np.empty((workers.size * len(block), *block.shape[1:]), block.dtype) if receives else None
    )

    def gather() -> None:
        if root is None:
            workers.comm.Allgather(block, blocks)
        else:
            workers.comm.Gather(block, blocks, root)

    workers.collective(f"gathering a sharded tensor of {tensor.whole_shape}", gather)
    return None if blocks is None else blocks[: tensor.whole_shape[0]]


def with_state(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """Each tensor, and after it its optimizer state."""
    for tensor in tensors:
        yield tensor
        yield from (state for _, state in sorted(state_of(tensor).items()))


def any_sharded(tensors: Iterable[Tensor]) -> bool:
    """True if any of these tensors or their optimizer state is sharded."""
    return any(tensor.whole_shape is not None for tensor in with_state(tensors))


def own_part(tensor: Tensor, values: np.ndarray) -> np.ndarray:
    """This rank's part of `values`, which are those of the whole `tensor`."""
    return values if tensor.whole_shape is None or not values.ndim else own_block(values)


def arranged_like(param: Tensor, state: Tensor) -> Tensor:
    """An optimizer's `state` on the backend of `param`, and sharded only if `param` is."""
    is_sharded = param.whole_shape is not None
    with scoped(trace=None):
        state.move_to(param.backend)
        if not state.ndim or is_sharded == (state.whole_shape is not None):
            return state
        arranged = param.backend.array(own_block(state.get()) if is_sharded else whole(state))
    arranged.whole_shape = state.shape if is_sharded else None
    state.revise()
    return arranged


def squared_norm(params: Sequence[Tensor], gradients: Sequence[Tensor | RowSparse]) -> Tensor:
    """The sum of the squares of all the gradients' elements, on whichever rank those are."""
    here: list[Tensor] = []
    spread: list[Tensor] = []
    for param, gradient in zip(params, gradients, strict=True):
        squares = ops.sum(stored_values(gradient) ** 2)
        (here if param.whole_shape is None else spread).append(squares)
    if spread:
        here += all_reduce(sum(spread[1:], spread[0]))
    return sum(here[1:], here[0])

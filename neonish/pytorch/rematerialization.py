"""Have PyTorch differentiate any function while it keeps only a fifth of the activations.

`torch.utils.checkpoint` would need the function in pieces. Here it runs again from its start, as
far as the tensor that the backward pass asks for, and keeps the last of those that it saves.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Generic, TypeVar

import torch
from torch.autograd.graph import saved_tensors_hooks

from neonish.pytorch.memory import trim_heap

T = TypeVar("T")

LEAST_BYTES = 8 << 20  # so much is kept in any case
_PARTS = 5
_MOST_SAVED_BY_AN_OP = 8


class _Enough(Exception):
    """Ends a run that has come far enough."""


def rematerialized(function: Callable[[], T], leaves: Sequence[torch.Tensor]) -> T:
    """`function()`, which must give the same for the same seed. Its `leaves` cost no memory."""
    return _Saved(function, leaves).run()


class _Saved(Generic[T]):
    """The tensors that a function saves for its backward pass, by the order in which it does."""

    def __init__(self, function: Callable[[], T], leaves: Sequence[torch.Tensor]) -> None:
        self._function, self._state = function, torch.get_rng_state()
        self._held = {x.untyped_storage().data_ptr() for x in leaves}
        self._kept: dict[int, tuple[torch.Tensor, int, int]] = {}  # with its version and bytes
        # Each further run costs time, and training needs room for the leaves' gradients anyway.
        self._most_bytes = max(LEAST_BYTES, sum(x.nbytes for x in leaves if x.requires_grad) // 2)
        self._bytes_since_trim = 0

    def run(self, wanted: int | None = None) -> T:
        numbers, kept, kept_bytes, all_bytes = itertools.count(), self._kept, 0, 0
        kept.clear()

        def pack(x: torch.Tensor) -> int:
            nonlocal kept_bytes, all_bytes
            is_own = x.layout == torch.strided and x.untyped_storage().data_ptr() not in self._held
            number, nbytes = next(numbers), x.nbytes if is_own else 0
            kept[number] = x.detach(), x._version, nbytes
            kept_bytes, all_bytes = kept_bytes + nbytes, all_bytes + nbytes
            self._most_bytes = max(self._most_bytes, all_bytes // _PARTS)
            while kept_bytes > self._most_bytes and next(iter(kept)) not in (wanted, number):
                kept_bytes -= kept.pop(next(iter(kept)))[2]
            if wanted is not None and number == wanted + _MOST_SAVED_BY_AN_OP:
                raise _Enough
            self._count(nbytes)
            return number

        with saved_tensors_hooks(pack, self._unpack):
            return self._function()

    def _unpack(self, number: int) -> torch.Tensor:
        if number not in self._kept:
            with torch.enable_grad(), torch.random.fork_rng(devices=[]), suppress(_Enough):
                torch.set_rng_state(self._state)
                self.run(number)
        x, version, nbytes = self._kept[number]
        self._count(nbytes)
        if x._version != version:  # autograd skips this check when there are hooks
            raise RuntimeError("a tensor that backward needs has been changed in place")
        return x

    def _count(self, nbytes: int) -> None:
        """As activations come and go, the heap grows by about as much as they take."""
        self._bytes_since_trim += nbytes
        if self._bytes_since_trim > self._most_bytes // 2:
            self._bytes_since_trim = 0
            trim_heap()

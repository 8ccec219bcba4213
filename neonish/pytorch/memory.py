"""Zero-copy exchange of tensors: PyTorch's memory as ours, and ours as PyTorch's."""

from __future__ import annotations

import ctypes
import itertools
import mmap
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from neonish.backends.base import Backend
from neonish.backends.host import ALIGNMENT_BYTES, HostBackend, view
from neonish.compiler.kernel import Call
from neonish.compiler.plan import Stage
from neonish.core.buffer import Buffer
from neonish.core.graph import Value
from neonish.core.layout import Shape
from neonish.core.tensor import Tensor
from neonish.pytorch.table import our_dtype

_POOLED_BYTES = 1 << 20  # from here on, PyTorch's allocator is likely to give fresh pages
_BYTE = np.dtype(np.uint8)


def borrowed(x: torch.Tensor, backend: Backend) -> Tensor | None:
    """`x` in place, if kernels can work on it there.

    The result does not keep that memory alive, so that a cached plan outlives no model. Such a plan
    may run only for a call that brings a tensor at this very address, and holds it.
    """
    address, nbytes = x.data_ptr(), x.nbytes
    if not (isinstance(backend, HostBackend) and x.is_contiguous() and _is_padded(address, nbytes)):
        return None
    buffer = Buffer(address, nbytes, None)
    buffer.is_shared = True  # a write through `x.data` leaves `x._version` as it was
    return Tensor(backend, Value(tuple(x.shape), our_dtype(x.dtype)), buffer)


def _is_padded(address: int, nbytes: int) -> bool:
    """Kernels need alignment, and may read 64 bytes past the end: harmless within the last page."""
    room = -(address + nbytes) % mmap.PAGESIZE
    return nbytes > 0 and address % ALIGNMENT_BYTES == 0 and room >= ALIGNMENT_BYTES


def trim_heap() -> None:
    """Return to the OS what PyTorch has freed. glibc would keep it, and can seldom reuse it."""
    with suppress(AttributeError):  # of another C library
        ctypes.CDLL(None).malloc_trim(0)


def to_torch(y: Tensor) -> torch.Tensor:
    """On the host a view of `y`, and else a copy."""
    return torch.from_numpy(y.backend.borrow(y.buffer, y.value, y.layout))


def copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    if targets:
        torch._foreach_copy_(list(targets), list(sources))


class Ports:
    """Some inputs or outputs of a plan in one arena, with PyTorch's views of them made once."""

    def __init__(self, backend: Backend, tensors: Sequence[Tensor]) -> None:
        self._backend, self._tensors = backend, tensors
        self._is_on_host = isinstance(backend, HostBackend)
        # What `lend` was last asked for, the buffers that it lent, and where in the arena they lie.
        self._lent: Sequence[bool] = ()
        self._parts: dict[int, Buffer] = {}
        self._places: list[tuple[int, Shape, np.dtype, int]] = []

    @cached_property
    def _views(self) -> list[torch.Tensor]:
        with torch.inference_mode(False):
            return list(map(to_torch, self._tensors))

    def write(self, sources: Sequence[torch.Tensor]) -> None:
        if self._is_on_host:
            return copy_all(self._views, sources)
        for target, x in zip(self._tensors, sources, strict=True):
            self._backend.feed(target.buffer, target.value, x.numpy(force=True))

    def read(self) -> list[torch.Tensor]:
        """Valid until the arena is next used."""
        return self._views if self._is_on_host else list(map(to_torch, self._tensors))

    def own_copy(self, y: torch.Tensor) -> torch.Tensor:
        """One of the tensors that `read` gave, in memory that nothing else refers to."""
        if not self._is_on_host:
            return y
        if y.nbytes < _POOLED_BYTES:
            return y.clone()
        return to_torch(self._backend.empty(y.shape, y.numpy().dtype)).copy_(y)

    def lend(self, arena: Buffer, wanted: Sequence[bool]) -> Loan:
        """The `wanted` tensors where they lie, but for those that lie outside `arena`, or twice."""
        tensors: list[torch.Tensor | None] = [None] * len(wanted)
        if not self._is_on_host:
            return Loan(tensors, None, [])
        if wanted != self._lent:
            self._lent, self._parts, self._places = wanted, {}, []
            for i, y in itertools.compress(enumerate(self._tensors), wanted):
                if y.buffer.owner is arena.owner and y.buffer.address not in self._parts:
                    self._parts[y.buffer.address] = y.buffer
                    self._places.append((i, y.shape, y.dtype, y.buffer.address - arena.address))
        whole = view(arena.part(0, arena.nbytes), Value((arena.nbytes,), _BYTE))
        for i, shape, dtype, offset in self._places:
            tensors[i] = torch.from_numpy(np.ndarray(shape, dtype, whole, offset))
        return Loan(tensors, whole, list(self._parts.values()))


class Loan(NamedTuple):
    tensors: list[torch.Tensor | None]
    token: np.ndarray | None  # which exists for as long as any of the tensors does
    parts: list[Buffer]


_ports: WeakKeyDictionary[Call, tuple[Ports, Ports]] = WeakKeyDictionary()


def ports_of(stage: Stage, backend: Backend) -> tuple[Ports, Ports]:
    """Its inputs and its outputs. They are kept for as long as the plan is bound to that arena."""
    if stage.replay not in _ports:
        _ports[stage.replay] = Ports(backend, stage.inputs), Ports(backend, stage.outputs)
    return _ports[stage.replay]

"""Tensors across the border: PyTorch's memory as ours, and ours as PyTorch's."""

from __future__ import annotations

import mmap
from collections.abc import Hashable
from weakref import WeakValueDictionary

import torch

from neonish.backends.base import Backend
from neonish.backends.host import ALIGNMENT_BYTES, HostBackend
from neonish.core.buffer import Buffer
from neonish.core.graph import Value
from neonish.core.tensor import Tensor
from neonish.pytorch.table import our_dtype


class Borrowed(Tensor):
    """A parameter's own memory, whose address plans bake in.

    It does not keep that memory alive, so that a cached plan outlives no model. Such a plan runs
    only for a call that brings a tensor at this very address, and that call holds the tensor.
    """


class Borrower:
    """Gives the same `Borrowed` for the same memory, so that the same plan is found."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._known: WeakValueDictionary[Hashable, Borrowed] = WeakValueDictionary()

    def borrow(self, x: torch.Tensor, role: Hashable) -> Borrowed | None:
        """`x` in place, if kernels can work on it there. Each `role` gets its own gradient."""
        address, nbytes = x.data_ptr(), x.nbytes
        if not x.is_contiguous():
            return None
        key = role, address, x.shape, x.dtype, x.requires_grad
        tensor = self._known.get(key)
        if tensor is None:
            if not isinstance(self._backend, HostBackend) or not _is_padded(address, nbytes):
                return None
            buffer = Buffer(address, nbytes, None)
            buffer.is_shared = True  # a write through `x.data` leaves `x._version` as it was
            value = Value(tuple(x.shape), our_dtype(x.dtype))
            tensor = self._known[key] = Borrowed(self._backend, value, buffer)
            tensor.grad_mode = "write" if x.requires_grad else None
        tensor.buffer.version = version_of(x)
        return tensor


def _is_padded(address: int, nbytes: int) -> bool:
    """Kernels need alignment, and may read 64 bytes past the end: harmless within the last page."""
    room = -(address + nbytes) % mmap.PAGESIZE
    return nbytes > 0 and address % ALIGNMENT_BYTES == 0 and room >= ALIGNMENT_BYTES


def version_of(x: torch.Tensor) -> int:
    return 0 if x.is_inference() else x._version


def to_feed(x: torch.Tensor, backend: Backend) -> Tensor:
    """`x` as an argument of a plan, which copies it. No kernel may read it directly."""
    # Autograd may give a sparse gradient, or zeros that have no memory.
    x = torch.zeros(x.shape, dtype=x.dtype, device="cpu") if x._is_zerotensor() else x.to_dense()
    if not isinstance(backend, HostBackend):
        return backend.array(x.numpy(force=True))
    x = x.resolve_neg().contiguous()
    value = Value(tuple(x.shape), our_dtype(x.dtype))
    return Tensor(backend, value, Buffer(x.data_ptr(), x.nbytes, x))


def to_torch(y: Tensor) -> torch.Tensor:
    """A result that nothing else refers to, as a tensor of PyTorch's, on the host in place."""
    return torch.from_numpy(y.backend.borrow(y.buffer, y.value, y.layout))

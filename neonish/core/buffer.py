"""A contiguous range of a backend's memory."""

from __future__ import annotations

from typing import Any


class Buffer:
    """`nbytes` at `address`, valid for as long as `owner` is referenced.

    The owner is the object that frees the memory. `version` counts writes, so that values derived
    from the contents can detect that they are stale. If `is_shared`, another library can write to
    the memory without changing `version`.
    """

    __slots__ = ("__weakref__", "address", "is_shared", "nbytes", "owner", "version", "viewed")

    def __init__(self, address: int, nbytes: int, owner: Any) -> None:
        self.address = address
        self.nbytes = nbytes
        self.owner = owner
        self.version = 0
        self.is_shared = False
        self.viewed: Any = None  # host only: the cached NumPy view, with its value and layout

    def part(self, offset_bytes: int, nbytes: int) -> Buffer:
        assert 0 <= offset_bytes <= offset_bytes + nbytes <= self.nbytes
        return Buffer(self.address + offset_bytes, nbytes, self.owner)


class ArrayInterface:
    """Exposes a buffer to `np.asarray`, and keeps its owner alive as long as that array exists."""

    __slots__ = ("__array_interface__", "_owner")

    def __init__(self, buffer: Buffer, shape: tuple[int, ...], typestr: str) -> None:
        self._owner = buffer.owner
        data = buffer.address, False
        self.__array_interface__ = {"shape": shape, "typestr": typestr, "data": data, "version": 3}

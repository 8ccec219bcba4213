"""A stretch of a backend's memory."""

from __future__ import annotations

from typing import Any


class Buffer:
    """`nbytes` at `address`, valid for as long as `owner` is referenced.

    The owner is the one object that frees the memory. `version` counts the times that the
    contents were replaced, so that whatever was derived from them can tell that it is stale.
    Once it `is_shared` with another library, the contents may also change without notice.
    """

    __slots__ = ("__weakref__", "address", "is_shared", "nbytes", "owner", "version", "viewed")

    def __init__(self, address: int, nbytes: int, owner: Any) -> None:
        self.address = address
        self.nbytes = nbytes
        self.owner = owner
        self.version = 0
        self.is_shared = False
        self.viewed: Any = None  # on the host: the latest view of it, with its value and layout

    def part(self, offset_bytes: int, nbytes: int) -> Buffer:
        assert 0 <= offset_bytes <= offset_bytes + nbytes <= self.nbytes
        return Buffer(self.address + offset_bytes, nbytes, self.owner)

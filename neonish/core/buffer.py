"""A stretch of a backend's memory."""

from __future__ import annotations

from typing import Any


class Buffer:
    """`nbytes` at `address`, valid for as long as `owner` is referenced.

    The owner is the one object that frees the memory. `version` counts the times that the
    contents were replaced, so that whatever was derived from them can tell that it is stale.
    """

    __slots__ = ("address", "nbytes", "owner", "version")

    def __init__(self, address: int, nbytes: int, owner: Any) -> None:
        self.address = address
        self.nbytes = nbytes
        self.owner = owner
        self.version = 0

    def part(self, offset_bytes: int, nbytes: int) -> Buffer:
        assert 0 <= offset_bytes <= offset_bytes + nbytes <= self.nbytes
        return Buffer(self.address + offset_bytes, nbytes, self.owner)

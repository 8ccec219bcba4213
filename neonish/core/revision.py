"""Notice when something that a trace depended on has changed.

A trace bakes in Python values: a dropout rate, a momentum, which parameters are frozen. Their
owners carry a revision number, and a traced function is traced anew once one of them moves on.
"""

from __future__ import annotations

from typing import ClassVar


class Revised:
    """An object whose changes invalidate the traces that used it."""

    latest: ClassVar[int] = 0  # of any object: while it stands still, no trace need look further
    _revision = 0

    def revise(self) -> None:
        Revised.latest += 1
        self._revision = Revised.latest

    def revised_since(self, revision: int) -> bool:
        return self._revision > revision

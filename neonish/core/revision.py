"""Cache invalidation for traces, by revision numbers.

A trace bakes in Python values: a dropout rate, a momentum, which parameters are frozen. Their
owners carry a revision number, and a function is traced again once one of them has a newer one.
State that cannot report its own changes has guards instead; see `dependencies`.
"""

from __future__ import annotations

from typing import ClassVar


class Revised:
    """An object whose changes invalidate the traces that used it."""

    #: Global revision counter. If it is unchanged since tracing, skip the per-object checks.
    latest: ClassVar[int] = 0
    _revision = 0
    _revised_attribute: str | None = None

    def revise(self, attribute: str | None = None) -> None:
        Revised.latest += 1
        vars(self).update(_revision=Revised.latest, _revised_attribute=attribute)

    def revised_since(self, revision: int) -> bool:
        return self._revision > revision

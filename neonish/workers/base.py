"""Collective operations on the host."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import TypeVar

T = TypeVar("T")


class WorkerError(RuntimeError):
    """The workers cannot go on together: one has left, is out of step, or has drifted apart."""


class World:
    """The workers of this job. This base class is a single worker, which needs no MPI."""

    rank = 0
    size = 1
    local_rank = 0  # among the ranks on this host
    local_size = 1
    ranks_sharing_cpus = 1  # ranks whose affinity overlaps this rank's, itself included
    seed: int | None = None  # random, but the same on all ranks: the default of `rng_seed`
    _ranks_under_quota: Mapping[int, int] = {}  # for each key of `cpu_quotas`

    def all_gather(self, item: T, purpose: str = "all_gather") -> list[T]:
        """Every rank's `item`, which is any small Python object, in order of rank."""
        return [item]

    def broadcast(self, item: T, root: int = 0, purpose: str = "broadcast") -> T:
        """The `item` of rank `root`."""
        return item

    def barrier(self) -> None:
        """Wait until every rank has come here."""
        self.meet("barrier")

    def meet(self, purpose: str) -> None:
        """A barrier at which all ranks must have the same `purpose`."""

    def abort(self, message: str, status: int = 1) -> None:
        """Print `message` and end every rank of the job."""
        print(message, file=sys.stderr)
        raise SystemExit(status)

    def __repr__(self) -> str:
        return f"<rank {self.rank} of {self.size}>"

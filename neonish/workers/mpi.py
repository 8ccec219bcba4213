"""The workers of a job that MPI connects.

Every collective call starts with a *rendezvous*, a non-blocking barrier at which the ranks compare
the purposes of their calls. While it waits there, a rank sleeps and polls for ranks that have
exited. So ranks that are out of step or gone cause an error where MPI alone would hang.
"""

from __future__ import annotations

import atexit
import os
import secrets
import signal
import sys
import threading
import time
import zlib
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from types import TracebackType
from typing import Any, TypeVar

import numpy as np

from neonish.workers.base import WorkerError, World
from neonish.workers.cpus import allowed_cpus, cpu_quotas
from neonish.workers.shared_memory import BUFFER_BYTES, SharedWindow

T = TypeVar("T")

_SPIN_S = 2e-4  # at a rendezvous, before the first sleep
_LONGEST_SLEEP_S = 5e-3
_SHUTDOWN_TAG = 1
_PARENT_POLL_S = 0.25


class MpiWorld(World):
    """The ranks of `MPI_COMM_WORLD`. Collectives run one at a time, in the order of the calls."""

    def __init__(self, mpi: Any) -> None:
        self.mpi = mpi
        self.comm = mpi.COMM_WORLD.Dup()  # so that the user's messages cannot match ours
        self.rank, self.size = self.comm.rank, self.comm.size
        self._rendezvous_count = 0
        self._counts_at_exit: dict[int, int] = {}
        self._background = ThreadPoolExecutor(1, "neonish-exchange")
        self._latest: Future[Any] | None = None

        host, cpus = mpi.Get_processor_name(), allowed_cpus()
        ranks = self.comm.allgather((host, cpus, list(cpu_quotas()), secrets.randbits(32)))
        local = [rank for rank, (other, *_) in enumerate(ranks) if other == host]
        self.local_rank, self.local_size = local.index(self.rank), len(local)
        self.ranks_sharing_cpus = sum(bool(ranks[rank][1] & cpus) for rank in local)
        self._ranks_under_quota = Counter(group for rank in local for group in ranks[rank][2])
        self.seed = ranks[0][3]

        self._pid = os.getpid()
        self._report_exception, sys.excepthook = sys.excepthook, self._on_exception
        atexit.register(self._shutdown_handshake)
        threading.Thread(target=_die_with, args=[os.getppid()], daemon=True).start()

    def all_gather(self, item: T, purpose: str = "all_gather") -> list[T]:
        return self.collective(purpose, lambda: self.comm.allgather(item))

    def broadcast(self, item: T, root: int = 0, purpose: str = "broadcast") -> T:
        return self.collective(purpose, lambda: self.comm.bcast(item, root))

    def meet(self, purpose: str) -> None:
        self.collective(purpose, lambda: None)

    def add_up(self, array: np.ndarray) -> None:
        """Sum a flat array over the ranks, in place. This is a `call` for `collective`."""
        if array.nbytes >= BUFFER_BYTES and self._shared_window:
            self._shared_window.all_reduce(array)
        else:
            self.comm.Allreduce(self.mpi.IN_PLACE, array)

    @cached_property
    def _shared_window(self) -> SharedWindow | None:
        local = self.comm.Split_type(self.mpi.COMM_TYPE_SHARED)
        return SharedWindow(self.mpi, local) if local.size == self.size else None

    def collective(self, purpose: str, call: Callable[[], T]) -> T:
        """Make a call on `comm`, once every rank has come with the same `purpose`."""
        latest, self._latest = self._latest, None
        if latest:
            latest.result()
        return self._run(purpose, call)

    def in_background(self, purpose: str, call: Callable[[], T]) -> Future[T]:
        """`collective` on a thread of its own, since MPI moves data only while it is called."""
        earlier = self._latest

        def run() -> T:
            if earlier:
                earlier.result()
            return self._run(purpose, call)

        if self.mpi.Query_thread() < self.mpi.THREAD_SERIALIZED:
            done: Future[T] = Future()
            done.set_result(run())
            return done
        self._latest = started = self._background.submit(run)
        return started

    def abort(self, message: str, status: int = 1) -> None:
        print(f"neonish: rank {self.rank} of {self.size}: {message}", file=sys.stderr, flush=True)
        sys.stdout.flush()
        time.sleep(0.2)  # a launcher drops the output that it has not forwarded yet
        self.mpi.COMM_WORLD.Abort(status)

    def _run(self, purpose: str, call: Callable[[], T]) -> T:
        self._rendezvous_count += 1
        code = zlib.crc32(purpose.encode())
        extremes = np.array([code, -code], np.int64)
        self._wait(self.comm.Iallreduce(self.mpi.IN_PLACE, extremes, self.mpi.MAX), purpose)
        if extremes[0] != -extremes[1]:
            purposes = self.comm.allgather(purpose)
            other = next(rank for rank, theirs in enumerate(purposes) if theirs != purposes[0])
            raise WorkerError(
                f"the workers are out of step: rank 0 is at '{purposes[0]}' and rank {other} at "
                f"'{purposes[other]}'. Every rank must make the same calls; put work that is for "
                "one rank only inside `with neonish.distributed.alone():`"
            )
        return call()

    def _wait(self, request: Any, purpose: str) -> None:
        start = time.perf_counter()
        while not request.Test():
            waited = time.perf_counter() - start
            if waited < _SPIN_S:
                continue
            time.sleep(min(waited / 20, _LONGEST_SLEEP_S))
            while message := self.comm.improbe(tag=_SHUTDOWN_TAG):
                rank, count = message.recv()
                self._counts_at_exit[rank] = count
            for rank, count in self._counts_at_exit.items():
                if count < self._rendezvous_count:
                    self.abort(f"rank {rank} has exited, but is needed for '{purpose}'")

    def _shutdown_handshake(self) -> None:
        """Tell the others that this rank is exiting, and wait for them.

        They abort if they need it.
        """
        if os.getpid() != self._pid or self.mpi.Is_finalized():
            return
        notice = self.rank, self._rendezvous_count
        others = [rank for rank in range(self.size) if rank != self.rank]
        sent = [self.comm.isend(notice, rank, _SHUTDOWN_TAG) for rank in others]
        while len(self._counts_at_exit) < len(others):
            if message := self.comm.improbe(tag=_SHUTDOWN_TAG):
                rank, count = message.recv()
                self._counts_at_exit[rank] = count
            else:
                time.sleep(_LONGEST_SLEEP_S)
        self.mpi.Request.waitall(sent)

    def _on_exception(
        self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        self._report_exception(kind, error, traceback)
        if os.getpid() == self._pid:
            self.abort(f"ending the job after {kind.__name__}: {error}")


def _die_with(parent: int) -> None:
    """Kill this process when its parent ends. Open MPI's ranks outlive a killed `mpiexec`."""
    while os.getppid() == parent:
        time.sleep(_PARENT_POLL_S)
    os.kill(os.getpid(), signal.SIGKILL)

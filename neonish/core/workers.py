"""The processes that train one model together, and how they talk on the host.

Every collective call opens with a *meeting*, at which each rank says what it has come for. While
it waits there a rank leaves the CPU to others, and watches for ranks that have exited. So ranks
that are out of step, or gone, give an error where MPI alone would hang.
"""

from __future__ import annotations

import atexit
import os
import secrets
import signal
import sys
import threading
import time
import warnings
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from types import TracebackType
from typing import Any, TypeVar

import numpy as np

from neonish.core.cpus import allowed_cpus, cpu_quotas, physical_cores
from neonish.core.launchers import find_launchers, is_cut_off

T = TypeVar("T")

#: The id of the process that joined the job. Its children inherit the launcher's variables too.
MEMBER_VARIABLE = "NEONISH_WORKER_PID"

_SPIN_S = 2e-4  # at a meeting, before the first nap
_LONGEST_NAP_S = 5e-3
_FAREWELL_TAG = 1
_PARENT_POLL_S = 0.25


class WorkerError(RuntimeError):
    """The workers cannot go on together: one has left, is out of step, or has drifted apart."""


class World:
    """The workers of this job. This class is the job of one, which needs no MPI."""

    rank = 0
    size = 1
    local_rank = 0  # among the ranks on this host
    local_size = 1
    ranks_sharing_cpus = 1  # that may run on the CPUs that this rank may, itself included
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


class MpiWorld(World):
    """The ranks of `MPI_COMM_WORLD`. Collectives run one at a time, in the order of the calls."""

    def __init__(self, mpi: Any) -> None:
        self.mpi = mpi
        self.comm = mpi.COMM_WORLD.Dup()  # so that the user's own messages cannot meet ours
        self.rank, self.size = self.comm.rank, self.comm.size
        self._meetings = 0
        self._meetings_of_the_departed: dict[int, int] = {}
        self._courier = ThreadPoolExecutor(1, "neonish-exchange")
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
        atexit.register(self._say_farewell)
        threading.Thread(target=_die_with, args=[os.getppid()], daemon=True).start()

    def all_gather(self, item: T, purpose: str = "all_gather") -> list[T]:
        return self.collective(purpose, lambda: self.comm.allgather(item))

    def broadcast(self, item: T, root: int = 0, purpose: str = "broadcast") -> T:
        return self.collective(purpose, lambda: self.comm.bcast(item, root))

    def meet(self, purpose: str) -> None:
        self.collective(purpose, lambda: None)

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
        self._latest = started = self._courier.submit(run)
        return started

    def abort(self, message: str, status: int = 1) -> None:
        print(f"neonish: rank {self.rank} of {self.size}: {message}", file=sys.stderr, flush=True)
        sys.stdout.flush()
        time.sleep(0.2)  # a launcher drops the output that it has not forwarded yet
        self.mpi.COMM_WORLD.Abort(status)

    def _run(self, purpose: str, call: Callable[[], T]) -> T:
        self._meetings += 1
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
            time.sleep(min(waited / 20, _LONGEST_NAP_S))
            while message := self.comm.improbe(tag=_FAREWELL_TAG):
                rank, meetings = message.recv()
                self._meetings_of_the_departed[rank] = meetings
            for rank, meetings in self._meetings_of_the_departed.items():
                if meetings < self._meetings:
                    self.abort(f"rank {rank} has exited, but is needed for '{purpose}'")

    def _say_farewell(self) -> None:
        """Meet the others a last time. If they still need this rank, they end the job."""
        if os.getpid() != self._pid or self.mpi.Is_finalized():
            return
        farewell = self.rank, self._meetings
        others = [rank for rank in range(self.size) if rank != self.rank]
        sent = [self.comm.isend(farewell, rank, _FAREWELL_TAG) for rank in others]
        while len(self._meetings_of_the_departed) < len(others):
            if message := self.comm.improbe(tag=_FAREWELL_TAG):
                rank, meetings = message.recv()
                self._meetings_of_the_departed[rank] = meetings
            else:
                time.sleep(_LONGEST_NAP_S)
        self.mpi.Request.waitall(sent)

    def _on_exception(
        self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        self._report_exception(kind, error, traceback)
        if os.getpid() == self._pid:
            self.abort(f"ending the job after {kind.__name__}: {error}")


def _die_with(parent: int) -> None:
    """Open MPI's ranks outlive an `mpiexec` that was killed, and would go on writing files."""
    while os.getppid() == parent:
        time.sleep(_PARENT_POLL_S)
    os.kill(os.getpid(), signal.SIGKILL)


_ONE = World()
_alone: ContextVar[bool] = ContextVar("alone", default=False)


def world() -> World:
    """The workers of this job: `.rank` and `.size`. MPI starts only under an MPI launcher."""
    return _ONE if _alone.get() else _join()


@contextmanager
def alone() -> Iterator[None]:
    """Work as if there were no other ranks, for the length of a block."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


def team() -> MpiWorld:
    """`world()`, for code that only runs where there are several workers."""
    workers = world()
    if not isinstance(workers, MpiWorld):
        raise WorkerError("this needs the other workers, so it cannot run inside `alone()`")
    return workers


def cores_of_this_rank() -> int:
    """This rank's share of the cores that its affinity and its container's CPU quota allow."""
    return _cores_of(world())


def _cores_of(workers: World) -> int:
    """Ranks that are bound to different cores still share a quota."""
    ranks = workers._ranks_under_quota
    shares = (limit / ranks.get(group, 1) for group, limit in cpu_quotas().items())
    return max(1, int(min([physical_cores(allowed_cpus()) / workers.ranks_sharing_cpus, *shares])))


@cache
def _join() -> World:
    if os.environ.get(MEMBER_VARIABLE, str(os.getpid())) != str(os.getpid()):
        return _ONE  # a rank's child
    launchers = find_launchers()
    claims = [launcher for launcher in launchers if launcher.processes > 1]
    mpi = sys.modules.get("mpi4py.MPI")  # the script may have started it, under any launcher
    if mpi and not mpi.Is_initialized():
        mpi = None
    if not mpi and (claims or any(launcher.may_be_more for launcher in launchers)):
        is_needed = any(launcher.is_connected for launcher in launchers)
        mpi = None if is_cut_off(launchers) else _load_mpi(is_needed)
    if mpi and not mpi.Is_finalized() and mpi.COMM_WORLD.size > 1:
        os.environ[MEMBER_VARIABLE] = str(os.getpid())
        workers = MpiWorld(mpi)
        _share_blas_threads(_cores_of(workers))
        return workers

    for variable, processes, _, is_connected in claims:
        if mpi and is_connected:
            library = " ".join(mpi.Get_library_version().splitlines()[0].split())
            raise WorkerError(
                f"{variable} says that {processes} processes were started, but MPI sees 1: the "
                f"launcher does not belong to the library that mpi4py loaded ({library}). Use that "
                "library's mpiexec, or name the launcher's own library in MPI4PY_LIBMPI"
            )
    if claims:
        warnings.warn(
            f"{claims[0].variable} is {claims[0].processes}, but MPI connects this process to no "
            "other, so it works alone. For one job, install mpi4py and start Python directly by "
            "mpiexec, or by srun with --mpi=pmi2 or --mpi=pmix",
            stacklevel=2,
        )
    return _ONE


def _load_mpi(is_needed: bool) -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        if not is_needed:
            return None
        raise WorkerError(
            f"this is one of several processes, but MPI cannot be loaded ({error}); in the "
            'project\'s folder run: pip install ".[dist]"'
        ) from error
    return MPI


def _share_blas_threads(cores: int) -> None:
    """NumPy's BLAS takes every core in every process, unless the user has told it otherwise."""
    if any(name.endswith("_NUM_THREADS") for name in os.environ):
        return
    try:
        from threadpoolctl import ThreadpoolController
    except ImportError:  # it comes with the `dist` extra, but not with a cluster's own mpi4py
        return
    for pool in ThreadpoolController().select(user_api="blas").lib_controllers:
        pool.set_num_threads(min(pool.num_threads, cores))

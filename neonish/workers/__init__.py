"""The processes that train one model together, and this process's rank among them."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

from neonish.workers.base import WorkerError, World
from neonish.workers.cpus import allowed_cpus, cpu_quotas, physical_cores
from neonish.workers.launchers import find_launchers, is_cut_off
from neonish.workers.mpi import MpiWorld

#: The id of the process that joined the job. Its children inherit the launcher's variables too.
MEMBER_VARIABLE = "NEONISH_WORKER_PID"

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
    """The cores for this rank. Ranks that are bound to different cores still share a quota."""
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
    """Limit NumPy's BLAS, which uses every core in every process, unless the user has done so."""
    if any(name.endswith("_NUM_THREADS") for name in os.environ):
        return
    try:
        from threadpoolctl import ThreadpoolController
    except ImportError:  # it comes with the `dist` extra, but not with a cluster's own mpi4py
        return
    for pool in ThreadpoolController().select(user_api="blas").lib_controllers:
        pool.set_num_threads(min(pool.num_threads, cores))

"""What MPI launchers leave in the environment.

The variables are inherited, and outlive the job that set them. So they only decide whether to start
MPI, and MPI says how many ranks there are.
"""

from __future__ import annotations

import os
import stat
from typing import NamedTuple


class Launcher(NamedTuple):
    variable: str  # by which it was found
    processes: int  # that it says it has started, at least
    may_be_more: bool = False
    #: Whether it offers MPI a connection. If so, a job of size 1 means that the wrong MPI library
    #: was loaded.
    is_connected: bool = True


def find_launchers() -> list[Launcher]:
    """Each launcher that may have started this process. There are several if they are nested."""
    found = []
    # PMI, of MPICH, Intel MPI and `srun --mpi=pmi2`: a socket, or with -pmi-port an address.
    if size := _number("PMI_SIZE"):
        found.append(Launcher("PMI_SIZE", size, is_connected=_has_pmi_socket()))
    if "PMI_PORT" in os.environ:
        local = max(_number("MPI_LOCALNRANKS"), _number("PMI_ID") + 1)
        found.append(Launcher("PMI_PORT", local, may_be_more=True))
    # PMIx, of Open MPI and `srun --mpi=pmix`. Only the former tells the size.
    if size := _number("OMPI_COMM_WORLD_SIZE"):
        found.append(Launcher("OMPI_COMM_WORLD_SIZE", size))
    elif "PMIX_RANK" in os.environ:
        found.append(Launcher("PMIX_RANK", _number("PMIX_RANK") + 1, may_be_more=True))
    if size := _number("SLURM_STEP_NUM_TASKS"):  # with any plugin for MPI, or with none
        found.append(Launcher("SLURM_STEP_NUM_TASKS", size, is_connected=False))
    return found


def is_cut_off(launchers: list[Launcher]) -> bool:
    """True if PMI's socket was closed, as by `subprocess`. MPICH would then abort at start-up."""
    return "PMI_FD" in os.environ and not any(launcher.is_connected for launcher in launchers)


def _number(name: str) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else 0


def _has_pmi_socket() -> bool:
    try:
        return stat.S_ISSOCK(os.fstat(int(os.environ["PMI_FD"])).st_mode)
    except (KeyError, ValueError, OSError):
        return False

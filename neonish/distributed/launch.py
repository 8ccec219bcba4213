"""Start several workers on this machine."""

from __future__ import annotations

import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from neonish.distributed import die_with_parent
from neonish.workers import MEMBER_VARIABLE
from neonish.workers.cpus import allowed_cpus

#: Open MPI 4 and 5 would bind each of two ranks to a single core, and leave the others idle.
_UNBOUND = {
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}


def find_mpiexec() -> str:
    """The launcher of this Python environment's own MPI, or else the first on the PATH."""
    folders = [sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)]
    found = shutil.which("mpiexec", path=os.pathsep.join(folders))
    if found is None or importlib.util.find_spec("mpi4py") is None:
        raise OSError(
            "several workers need mpi4py and mpiexec; in the project's folder run: "
            'pip install ".[dist]"'
        )
    return found


def launch_command(workers: int, arguments: Sequence[str]) -> list[str]:
    if workers < 1:
        raise ValueError(f"the number of workers is at least 1, not {workers}")
    # mpiexec takes an argument ":" for the start of another program, wherever it stands.
    if ":" in arguments:
        raise ValueError("with several workers an argument cannot be ':'; write --option=:")
    return [find_mpiexec(), "-n", str(workers), *_dying_with(0), sys.executable, *arguments]


def _dying_with(parent: int) -> list[str]:
    return [sys.executable, "-I", "-S", die_with_parent.__file__, str(parent)]


def launch(workers: int, arguments: Sequence[str]) -> int:
    """Run `python *arguments` as `workers` processes, and return the job's exit status.

    The workers end with this process, even if it is killed.
    """
    environment = {name: text for name, text in os.environ.items() if name != MEMBER_VARIABLE}
    if _UNBOUND.keys().isdisjoint(environment):
        environment |= _UNBOUND
    command = [*_dying_with(os.getpid()), *launch_command(workers, arguments)]
    with _on_all_allowed_cpus():
        job = subprocess.Popen(command, env=environment, start_new_session=True)
    with _forwarding_signals(job):
        status = job.wait()
    return status if status >= 0 else 128 - status


@contextmanager
def _on_all_allowed_cpus() -> Iterator[None]:
    """A child inherits this thread's affinity, which OpenMP may have narrowed to one core."""
    if not hasattr(os, "sched_setaffinity"):
        yield
        return
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, allowed_cpus())
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


@contextmanager
def _forwarding_signals(job: subprocess.Popen[bytes]) -> Iterator[None]:
    """Forward signals to the job. It has its own session, so it gets each only once."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    numbers = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
    before = {n: signal.signal(n, lambda number, _: job.send_signal(number)) for n in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)

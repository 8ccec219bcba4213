"""Start several workers on this machine."""

from __future__ import annotations

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence

from neonish.core.workers import MEMBER_VARIABLE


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
    return [find_mpiexec(), "-n", str(workers), sys.executable, *arguments]


def launch(workers: int, arguments: Sequence[str]) -> int:
    """Run `python *arguments` as so many workers, and return the job's exit status."""
    environment = {name: text for name, text in os.environ.items() if name != MEMBER_VARIABLE}
    with subprocess.Popen(launch_command(workers, arguments), env=environment) as job:
        while True:
            try:
                return job.wait()
            except KeyboardInterrupt:  # the job had it too, and may have a checkpoint to write
                continue

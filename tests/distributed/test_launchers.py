"""A process finds its job under each launcher, is alone without one, and ends with its launcher."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from neonish import workers
from neonish.distributed.launch import find_mpiexec

WHO = "from neonish.workers import world; print(world(), end='')"


@pytest.fixture
def mpiexec():
    try:
        return find_mpiexec()
    except OSError as error:
        pytest.skip(str(error))


def run(*prefix, script=WHO, **variables):
    command = ["timeout", "300", *prefix, sys.executable, "-c", script]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def test_ranks_that_are_told_no_size_ask_mpi(mpiexec):
    if "HYDRA" not in subprocess.run([mpiexec, "--version"], capture_output=True, text=True).stdout:
        pytest.skip("-pmi-port is an option of MPICH")
    done = run(mpiexec, "-pmi-port", "-n", "2", PMI_SIZE="1")  # inherited from an outer job
    assert "<rank 0 of 2>" in done.stdout and "<rank 1 of 2>" in done.stdout, done.stderr


@pytest.mark.parametrize(
    "variables", [{"SLURM_STEP_NUM_TASKS": "4"}, {"PMI_SIZE": "4", "PMI_FD": "99"}], ids=str
)
def test_a_process_that_has_only_inherited_a_size_works_alone_and_says_so(variables):
    done = run(**variables)
    assert done.stdout == "<rank 0 of 1>", done.stderr
    assert "is 4, but MPI connects this process to no other" in done.stderr


def test_the_launcher_of_another_library_is_refused(mpiexec):
    done = run(OMPI_COMM_WORLD_SIZE="2", PMI_SIZE="1")
    assert done.returncode and "2 processes were started, but MPI sees 1" in done.stderr


def test_ranks_on_their_own_cores_still_share_a_quota(monkeypatch):
    bound = workers.World()
    bound._ranks_under_quota = {1: 4, 2: 1}  # four in the container, and each in its own group
    monkeypatch.setattr(workers, "allowed_cpus", lambda: set(range(9000, 9016)))
    monkeypatch.setattr(workers, "cpu_quotas", lambda: {1: 8.0, 2: 3.0})
    assert workers._cores_of(bound) == 2


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] not in "ZX"
    except OSError:
        return False


def test_no_rank_outlives_a_launcher_that_is_killed(mpiexec):
    rank = "import os, time; os.write(1, b'%d\\n' % os.getpid()); time.sleep(300)"
    script = f"from neonish.distributed import launch; launch(2, ['-c', {rank!r}])"
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as launcher:
        pids = [int(launcher.stdout.readline()) for _ in range(2)]
        launcher.kill()
    deadline = time.monotonic() + 60
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.02)
    survivors = list(filter(is_running, pids))
    for pid in survivors:
        os.kill(pid, signal.SIGKILL)
    assert not survivors

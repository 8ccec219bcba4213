"""Real ranks under `mpiexec`. The checks that they make are in `ranks.py`."""

import json
from functools import cache

import pytest

from neonish.distributed import launch, world
from tests.conftest import start_backend
from tests.distributed.jobs import run_ranks
from tests.distributed.ranks import CHECKS

CONVNETS = "fit_with_dropout_and_shuffling", "fit_with_synchronised_batch_norm"
#: (backend, ranks) -> the checks of that launch
JOBS = {
    ("cpu", 3): tuple(CHECKS),
    ("cpu", 4): (*CONVNETS, "fit_with_a_sharded_table"),
    ("mkl", 2): (
        *CONVNETS,
        "buckets_leave_during_the_backward_pass",
        "large_tensors_are_summed_in_shared_memory",
    ),
    ("gpu", 2): (*CONVNETS, "collectives_in_a_plan", "fit_with_a_sharded_table"),
    ("emulated-own-cards", 2): ("collectives_in_a_plan",),
    ("emulated-one-card", 2): ("collectives_in_a_plan",),
}


def runs_on(name):
    return "gpu-emulated" if name.startswith("emulated") else name


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    @cache
    def outcome(backend, ranks):
        start_backend(runs_on(backend))
        folder = tmp_path_factory.mktemp("job")
        ended = run_ranks(
            ranks, "-m", "tests.distributed.ranks", backend, folder, *JOBS[backend, ranks]
        )
        passed = folder / "passed.json"
        return ended, json.loads(passed.read_text()) if passed.exists() else []

    return outcome


@pytest.mark.parametrize(
    ("name", "ranks", "check"),
    [
        pytest.param(name, ranks, check, marks=pytest.mark.backends(runs_on(name)))
        for (name, ranks), checks in JOBS.items()
        for check in checks
    ],
)
def test_on_ranks(job, name, ranks, check):
    ended, passed = job(name, ranks)
    assert check in passed and ended.returncode == 0, ended.stderr[-3000:]


@pytest.mark.parametrize(
    ("death", "message"),
    [
        ("raise ValueError('no luck')", "rank 1 of 2: ending the job after ValueError: no luck"),
        ("raise SystemExit(0)", "rank 1 has exited, but is needed for 'barrier'"),
        ("os.kill(os.getpid(), 9)", "signal 9"),
    ],
    ids=["raises", "exits", "is killed"],
)
def test_a_rank_that_goes_ends_the_job(death, message):
    script = f"import os, neonish\nworld = neonish.distributed.world()\nif world.rank: {death}\n"
    ended = run_ranks(2, "-c", script + "world.barrier()")
    assert ended.returncode not in (0, 124)
    assert message in ended.stdout + ended.stderr


def test_a_single_process_is_a_job_of_one():
    assert (world().rank, world().size, world().all_gather("x")) == (0, 1, ["x"])
    with pytest.raises(ValueError, match="at least 1"):
        launch(0, [])

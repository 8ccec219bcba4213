"""With several workers, a fault on one of them stops or cures all, at the same step."""

import json
import warnings

import numpy as np

import neonish
from neonish.backends import gen_backend
from neonish.distributed import world
from tests.consistency import planting
from tests.consistency.problems import fit, small_problem, with_batches
from tests.distributed.jobs import run_ranks


def scenario(fault=None, change=lambda batches: None, **options):
    backend = gen_backend("cpu", rng_seed=0)
    if fault and world().rank == 1:
        planting.plant(backend, "linear", "out", "fprop", fault)
    try:
        return fit(with_batches(small_problem(24), change), **options)
    except neonish.NumericalError as error:
        return [error.step, error.layer, error.blame, error.row, str(error)[:6]]


def scenarios():
    def late():
        return planting.from_launch(4, planting.scaled(np.nan))

    warnings.simplefilter("ignore", RuntimeWarning)
    return {
        "healthy": scenario(),
        "wrong": scenario(planting.scaled(1.01)),
        "cured": scenario(planting.scaled(1.01), on_fault="fallback"),
        "late": scenario(late(), audit=False),
        "cured late": scenario(late(), audit=False, on_fault="fallback"),
        "data": scenario(change=lambda batches: batches[1][0][3].put(0, np.nan)),
    }


def test_two_workers_agree_on_a_fault_of_one():
    done = run_ranks(2, "-m", "tests.consistency.test_workers")
    assert done.returncode == 0, done.stderr
    first, second = json.loads(done.stdout)
    assert first == second
    assert first["wrong"] == [0, "out", "backend", None, "rank 1"]
    assert first["late"] == [4, "out", "backend", None, "rank 1"]
    assert first["data"] == [1, "c1", "data", 3, "rank 1"]
    assert first["cured"] == first["cured late"] == first["healthy"]


if __name__ == "__main__":
    results = world().all_gather(scenarios())
    if world().rank == 0:
        print(json.dumps(results))

"""A few random programs, and proof that the comparison notices what it is meant to."""

import sys

import numpy as np
import pytest

from neonish.core.validity import Validity
from tests.programs import comparing
from tests.programs.__main__ import SOUND, outcomes, verdict_on
from tests.programs.comparing import Difference
from tests.programs.drawing import PATHS, Program

SEEDS = range(30, 50)


def test_compiled_equals_eager(mkl):
    found = list(outcomes(SEEDS, "mkl"))
    assert [seed for seed, *_ in found] == list(SEEDS)
    assert [outcome for outcome in found if outcome[1] not in SOUND] == []


def test_those_seeds_take_every_path():
    programs = [Program(seed) for seed in SEEDS]
    assert {program.path for program in programs} == set(PATHS)
    assert {program.kind for program in programs} == {"image", "vector", "sequence", "ids"}


def test_a_crash_is_reported_with_its_seed_and_the_rest_still_run():
    child = """if True:
        import os, signal, sys
        for seed in range(int(sys.argv[2]), int(sys.argv[2]) + int(sys.argv[4])):
            if seed == 6:
                os.kill(os.getpid(), signal.SIGKILL)
            print('["same", ""]', flush=True)
    """
    found = list(outcomes(range(5, 8), "cpu", (sys.executable, "-c", child)))
    assert found == [(5, "same", ""), (6, "crash", "SIGKILL"), (7, "same", "")]


def test_a_stale_plan_is_a_difference(monkeypatch):
    monkeypatch.setattr(Validity, "check", lambda self: True)
    with pytest.raises(Difference):
        verdict_on(6, "cpu")


def test_a_slightly_wrong_gradient_is_not_taken_for_a_tie(cpu, monkeypatch):
    monkeypatch.setattr(comparing, "_backend", lambda *_: cpu)
    cpu.override("relu_grad", lambda dy, y: np.where(y > 0, dy * 1.001, 0))
    with pytest.raises(Difference, match="step 0"):
        verdict_on(4, "cpu")

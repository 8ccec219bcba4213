"""Results are right however many threads OpenMP is willing to give."""

import ctypes
import os
import subprocess
import sys

import numpy as np
import pytest

from neonish import ops
from neonish.backends.known_answers import first_wrong_answer, threaded_questions
from neonish.backends.mkl import libraries
from neonish.checking.inspection import overlap
from neonish.cli import doctor
from neonish.compiler.function import CompiledFunction
from tests.mkl.support import start

ANSWERS = """
from neonish.backends import gen_backend
from neonish.backends.known_answers import first_wrong_answer, threaded_questions
backend = gen_backend("mkl", threads=7)
print(backend.threads, first_wrong_answer(backend, threaded_questions()))
"""


def run(script, **variables):
    start()
    environment = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"} | variables
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize(
    ("variables", "threads"),
    [
        ({"OMP_THREAD_LIMIT": "2"}, 2),
        ({"OMP_MAX_ACTIVE_LEVELS": "0"}, 1),
        ({"OMP_DYNAMIC": "true"}, 7),
        ({"OMP_DYNAMIC": "true", "CC": "none"}, 7),
    ],
    ids=str,
)
def test_limits_on_threads_change_no_answer(variables, threads, tmp_path):
    if "CC" in variables:  # which a warm cache would make up for
        variables = variables | {"NEONISH_CACHE": str(tmp_path)}
    done = run(ANSWERS, OMP_WAIT_POLICY="passive", **variables)
    assert done.stdout.split() == [str(threads), "None"]
    assert (f"runs on {threads} of the 7 threads" in done.stderr) == (threads < 7)


def test_a_call_from_inside_a_parallel_region_is_right():
    backend, openmp, found = start(threads=3), libraries.openmp().library, []

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def region(_):
        if openmp.omp_get_thread_num() == 1:
            found.append(first_wrong_answer(backend, threaded_questions()))

    openmp.GOMP_parallel(region, None, 2, 0)
    assert found == [None]


def test_a_team_that_stays_short_is_an_error(monkeypatch):
    backend = start(threads=3)
    monkeypatch.setattr(backend, "_replay", lambda *_: -1)
    with pytest.raises(RuntimeError, match="no longer gives mkl the 3 threads"):
        backend.array([1.0]) + 1


def test_binding_by_openmp_does_not_hide_the_other_cores():
    script = """
import ctypes
from neonish.backends.mkl.machine import default_threads
from neonish.workers.cpus import allowed_cpus
before = default_threads(), allowed_cpus()
ctypes.CDLL("libgomp.so.1")  # as `import torch` does
assert (default_threads(), allowed_cpus()) == before
"""
    run(script, OMP_PROC_BIND="true")


def test_doctor_notices_the_share_of_a_thread_that_never_came(monkeypatch):
    def half_done(x, w):
        return x @ w.T * (np.arange(len(x)) < 256)[:, None]

    backend = start(threads=2)
    backend.override("linear", half_done)
    monkeypatch.setattr(doctor, "create_backend", lambda name: backend)
    found = doctor.examine("mkl")
    assert found["status"] == "broken"
    assert "on 2 threads, linear gives" in found["details"]["why"]


def test_all_kernels_of_a_plan_have_the_same_thread_scratch_and_nothing_else_does():
    def network(x, filters, weights):
        return ops.linear(ops.flatten(ops.relu(ops.conv2d(x, filters))), weights)

    shapes = (16, 24, 6, 6), (32, 24, 3, 3), (300, 512)
    arrays = [np.ones(shape, np.float32) for shape in shapes]
    program = CompiledFunction(network, start(threads=2)).run(*arrays)
    launchers = program.plan.launchers
    assert len({one.kernel.thread_scratch_bytes for one in launchers} - {0}) == 2
    shared = launchers[0].operands.thread_scratch
    for one in launchers:
        inputs, outputs, scratch, own, packed = one.operands
        assert own.address == shared.address and own.nbytes >= one.kernel.thread_scratch_bytes
        assert not any(overlap(other, shared) for other in (*inputs, *outputs, scratch, packed))
    assert (program.results[0].get() == 24 * 9 * 512).all()

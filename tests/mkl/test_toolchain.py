"""The compilers and OpenMP runtimes that `mkl` may meet."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
import threading
import warnings

import numpy as np
import pytest

from neonish import ops
from neonish.backends import create_backend
from neonish.backends.mkl import backend as mkl_backend
from neonish.backends.mkl import toolchain
from neonish.backends.mkl.compilers import bundled_compiler
from tests.mkl.support import start

AFTER_A_NUMPY_ON_MKL = """
import mkl
mkl.get_max_threads()  # oneMKL settles on Intel's runtime

from neonish import ops
from neonish.backends import gen_backend
be = gen_backend("mkl", threads=2)
assert not be.missing, be.missing
assert "libiomp5" in be.describe()["OpenMP"]
x = be.ones((300, 300))
assert (ops.relu(x @ x).get() == 300).all()
"""


def test_it_joins_a_onemkl_that_already_runs_on_intels_runtime():
    if missing := start().missing:
        pytest.skip(f"mkl runs without {', '.join(missing)}")
    environment = os.environ | {"MKL_THREADING_LAYER": "INTEL"}
    command = [sys.executable, "-c", AFTER_A_NUMPY_ON_MKL]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr


@pytest.fixture
def nothing_said(monkeypatch, tmp_path):
    if "oneDNN" in start().missing:
        pytest.skip("without oneDNN, the compiler cannot be spared")
    monkeypatch.setattr(mkl_backend, "_said_missing", {"oneMKL"})
    monkeypatch.setenv("NEONISH_CACHE", str(tmp_path))


def test_a_missing_compiler_is_named_once_and_not_for_each_op(nothing_said, monkeypatch):
    monkeypatch.setenv("CC", "gcc-99")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with create_backend("mkl") as backend:
            ops.tanh(backend.ones(3) + 1)
    (only,) = caught
    assert "CC names 'gcc-99', which was not found" in str(only.message)


JOB = """
import json, sys, warnings
import numpy as np
if "--no-ziglang" in sys.argv:
    sys.modules["ziglang"] = None
from neonish import ops
from neonish.backends import gen_backend
warnings.simplefilter("error")
be = gen_backend("mkl", threads=2)
assert (ops.relu(be.ones((300, 300)) @ be.ones((300, 300))).get() == 300).all()
assert (ops.conv3d(be.ones((1, 4, 5, 5, 5)), be.ones((4, 4, 2, 2, 2))).get() == 32).all()
if "--new-kernel" in sys.argv:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert ops.sort(be.array([2.0, 1.0])).get().tolist() == [1, 2]
    assert "not in the cache, and there is no C compiler" in str(caught[0].message)
print(json.dumps(be.describe()))
"""


@pytest.fixture
def job(tmp_path):
    """Run `JOB` with a cache of its own. A slim machine has no program at all, and no libgomp."""
    if missing := start().missing:
        pytest.skip(f"mkl runs without {', '.join(missing)}")
    (tmp_path / "libgomp.so.1").touch()  # the loader finds this first, and gives up

    def run(*arguments, slim=False, **variables):
        if slim:
            variables |= {"PATH": str(tmp_path), "LD_LIBRARY_PATH": str(tmp_path)}
        environment = os.environ | {"CC": "", "NEONISH_CACHE": str(tmp_path / "cache")} | variables
        command = [sys.executable, "-c", JOB, *arguments]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
        assert (done.returncode, done.stderr) == (0, "")
        return json.loads(done.stdout), set(tmp_path.glob("cache/kernels/*.so"))

    return run


def test_a_slim_machine_has_all_three_parts_on_one_runtime(job):
    found, _ = job(slim=True)
    assert "bundled" in found["the C compiler"] and "libiomp5" in found["OpenMP"]


@pytest.mark.skipif(not shutil.which("gcc"), reason="there is no gcc")
def test_a_cache_that_gcc_filled_needs_no_compiler(job):
    found, by_gcc = job()
    assert "gcc" in found["the C compiler"]
    _, files = job(slim=True)
    assert [path.name[:6] for path in files - by_gcc] == ["empty-"]
    found, _ = job("--no-ziglang", "--new-kernel", slim=True)
    assert found["the C compiler"] == "none was found; only cached kernels run"


def test_a_gcc_that_cannot_link_gives_way_to_the_bundled_compiler(monkeypatch, tmp_path):
    isa, gcc = start().isa, tmp_path / "gcc"
    gcc.write_text('#!/bin/sh\n[ "$1" = --version ] || { echo cannot find crti.o >&2; exit 1; }')
    gcc.chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    replay = toolchain.source("replay.c")
    assert toolchain.start_toolchain(isa, replay).compiler == bundled_compiler()
    monkeypatch.setenv("CC", "gcc")  # a choice is never replaced
    with pytest.raises(toolchain.CompileError, match=r"cannot find crti\.o"):
        toolchain.start_toolchain(isa, replay)


CONSTRUCTS = """
#include "openmp.h"
#define VISIT(row, i) __atomic_fetch_add(visits + (row) * n + (i), 1, __ATOMIC_RELAXED)

/* The loops visit each element of `visits`, [6][n], once, and the last row once a thread. */
long visit(int *visits, int *owner, int n, int threads) {
    long total = 0;
#pragma omp parallel num_threads(threads) reduction(+ : total)
    {
#pragma omp for schedule(static)
        for (int i = 0; i < n; i++) VISIT(0, i), owner[i] = omp_get_thread_num();
#pragma omp for schedule(static, 2) nowait
        for (long i = 0; i < n; i++) VISIT(1, i), total += visits[n - 1 - i] * i;
#pragma omp for schedule(dynamic) collapse(2) nowait
        for (long row = 2; row < 4; row++)
            for (long i = 0; i < n; i++) VISIT(row, i);
#pragma omp for schedule(dynamic, 3)
        for (unsigned i = 0; i < n; i++) VISIT(4, i);
#pragma omp parallel for schedule(static) if (n < 0)
        for (int i = 0; i < n; i++) VISIT(5, i + omp_get_thread_num());
    }
    return total;
}
"""


def test_clangs_openmp_calls_are_translated(tmp_path):
    start()
    flags = *toolchain.FLAGS, f"-I{toolchain.C_FOLDER}"
    bundled_compiler().build(CONSTRUCTS, flags, tmp_path / "constructs.so")
    visit = ctypes.CDLL(str(tmp_path / "constructs.so")).visit
    for n in (0, 1, 2, 7, 1000):
        for threads in (1, 2, 5):
            visits, owner = np.zeros((6, n), np.int32), np.zeros(n, np.int32)
            assert visit(visits.ctypes, owner.ctypes, n, threads) == sum(range(n))
            assert (visits[:5] == 1).all() and (visits[5] == threads).all()
            shares = np.array_split(owner, threads)
            assert all((share == thread).all() for thread, share in enumerate(shares))


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_user_at_a_terminal_is_told_once_of_compilation(
    is_terminal, monkeypatch, tmp_path, caplog
):
    isa = start().isa
    monkeypatch.setenv("NEONISH_CACHE", str(tmp_path))
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    for expected in (is_terminal, 0):  # from a cold cache, and from a warm one
        caplog.clear()
        monkeypatch.setattr(toolchain, "LOADED", {})
        monkeypatch.setattr(toolchain, "_announced", threading.Lock())
        for variant in range(2):
            toolchain.start_toolchain(isa, toolchain.source("peak.c", VARIANT=variant))
        assert caplog.text.count("Compiling kernels") == expected

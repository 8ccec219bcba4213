"""The compilers and OpenMP runtimes that `mkl` may meet."""

import os
import subprocess
import sys
import warnings

import pytest

from neonish import SlowPathWarning, ops
from neonish.backends import create_backend
from neonish.backends.mkl import backend as mkl_backend
from neonish.backends.mkl import libraries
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
def nothing_said(monkeypatch):
    if "oneDNN" in start().missing:
        pytest.skip("without oneDNN, the compiler cannot be spared")
    monkeypatch.setattr(mkl_backend, "_said_missing", {"oneMKL"})


def test_a_missing_compiler_is_named_once_and_not_for_each_op(nothing_said, monkeypatch):
    monkeypatch.setenv("CC", "gcc-99")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with create_backend("mkl") as backend:
            ops.tanh(backend.ones(3) + 1)
    (only,) = caught
    assert "CC names 'gcc-99', which was not found" in str(only.message)


def test_clangs_kernels_are_kept_off_gnus_runtime(nothing_said, monkeypatch):
    monkeypatch.setattr(mkl_backend, "compiler_is_clang", lambda: True)
    monkeypatch.setattr(libraries.openmp(), "is_gnu", True)
    with pytest.warns(SlowPathWarning, match="without the C compiler.*LLVM's OpenMP runtime"):
        create_backend("mkl")

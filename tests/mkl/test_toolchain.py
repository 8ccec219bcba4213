"""The compilers and OpenMP runtimes that `mkl` may meet, and the cache of what it builds."""

import os
import shutil
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import pytest

from neonish import SlowPathWarning, ops
from neonish.backends import create_backend
from neonish.backends.codegen.cache import cached_file, user_cache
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


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NEONISH_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def cached(text):
    return cached_file("kernel.txt", text, lambda path: path.write_text(text))


def test_builders_that_race_never_show_half_a_file(cache):
    halfway = Barrier(2, timeout=60)

    def make(path):
        with path.open("w") as file:
            file.write("first half, ")
            file.flush()
            assert not list(cache.glob("kernels/*.txt"))
            halfway.wait()
            file.write("second half")

    with ThreadPoolExecutor(2) as pool:
        paths = set(pool.map(lambda _: cached_file("kernel.txt", "same", make), range(2)))
    assert paths == set(cache.glob("kernels/*"))
    assert [path.read_text() for path in paths] == ["first half, second half"]


def test_the_cache_can_be_deleted_under_a_running_process(cache):
    cached("one")
    shutil.rmtree(cache)
    assert cached("two").read_text() == "two"


def test_a_cache_that_cannot_be_written_is_replaced_with_one_warning(cache):
    cache.write_text("a file, in which not even root can make a folder")
    with pytest.warns(UserWarning, match="cannot be cached.*set NEONISH_CACHE") as caught:
        assert [cached(text).read_text() for text in ("one", "two")] == ["one", "two"]
    assert len(caught) == 1


def test_a_user_without_a_home_has_no_cache_in_the_working_directory(monkeypatch):
    for name in ("NEONISH_CACHE", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)  # as under `docker run --user 12345`
    assert user_cache() == Path("/.cache/neonish")

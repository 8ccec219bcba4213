"""The cache of compiled kernels: shared by processes, proof against damage, and private."""

import os
import shutil
import signal
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import pytest

from neonish.backends.codegen.cache import any_variant, cached_file, user_cache
from neonish.backends.mkl import libraries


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
        (path,) = set(pool.map(lambda _: cached_file("kernel.txt", "same", make), range(2)))
    assert sorted(os.listdir(cache / "kernels")) == [path.name, f"{path.name}.sha256"]
    assert cached_file("kernel.txt", "same", None).read_text() == "first half, second half"


def test_the_cache_can_be_deleted_under_a_running_process(cache):
    cached("one")
    shutil.rmtree(cache)
    assert cached("two").read_text() == "two"


@pytest.mark.parametrize("damaged", [b"", b"co", b"c\0\0e", b"code and more"])
def test_a_damaged_file_is_made_again(cache, damaged):
    cached("code").write_bytes(damaged)
    assert cached("code").read_text() == "code"


def test_any_variant_is_an_intact_and_private_file_of_the_same_identity(cache):
    first, second = (
        cached_file("kernel.txt", "code", lambda path: path.write_text("code"), variant)
        for variant in ("gcc", "clang")
    )
    assert first != second and any_variant("kernel.txt", "other code") is None
    first.write_text("damaged")
    assert any_variant("kernel.txt", "code") == second
    (cache / "kernels").chmod(0o777)
    assert any_variant("kernel.txt", "code") is None


def test_all_that_is_created_is_private_whatever_the_umask(cache):
    before = os.umask(0)
    try:
        cached("code")
    finally:
        os.umask(before)
    assert not any(path.stat().st_mode & 0o077 for path in (cache, *cache.rglob("*")))


def test_a_file_that_others_can_write_is_made_again(cache):
    cached("code").chmod(0o666)
    path = cached_file("kernel.txt", "code", lambda path: path.write_text("anew"))
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("anew", 0o600)


@pytest.mark.parametrize(("folder", "mode"), [("kernels", 0o777), ("kernels", 0o1777), ("", 0o777)])
def test_a_folder_that_others_can_write_or_swap_is_not_used(cache, folder, mode):
    cached("code")
    (cache / folder).chmod(mode)
    with pytest.warns(UserWarning, match=f"other users can write to {cache / folder}"):
        assert cache not in cached("code").parents


def test_a_private_folder_in_a_sticky_one_is_used(cache):
    path = cached("code")
    cache.chmod(0o1777)
    assert cached_file("kernel.txt", "code", None) == path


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


def test_drafts_that_were_abandoned_are_removed(cache):
    (cache / "kernels").mkdir(parents=True, mode=0o700)
    old, in_progress = cache / "kernels/building-old", cache / "kernels/building-new"
    old.touch(), in_progress.touch(), os.utime(old, (0, 0))
    cached("code")
    assert list(cache.glob("kernels/building-*")) == [in_progress]


COMPILE = """
import signal, sys
from neonish.backends.mkl import compilers, machine, toolchain
signal.signal(signal.SIGTERM, lambda *_: None)
compiler = compilers.Compiler(("/bin/sh", *sys.argv[1:]))
toolchain.Toolchain(compiler, machine.choose_isa()).library(toolchain.source("sparse.c"))
"""
#: Compiles, signals the process group of the Python above its shell, and says when it has ended.
SIGNALLING_COMPILER = """
"$@" || exit; case "$*" in *--version) exit;; esac
kill -{signal} -$(cut -d' ' -f4 /proc/$PPID/stat); echo $PPID > {shell}
"""


@pytest.mark.parametrize(("number", "status", "files"), [(signal.SIGTERM, 0, 2), (9, -9, 0)])
def test_a_signal_to_the_group_spares_the_compiler_and_leaves_no_draft(
    cache, tmp_path, number, status, files
):
    if not shutil.which("gcc"):
        pytest.skip("there is no gcc")
    script, shell = tmp_path / "cc", tmp_path / "shell"
    script.write_text(SIGNALLING_COMPILER.format(signal=int(number), shell=shell))
    command = [sys.executable, "-c", COMPILE, script, "gcc"]
    assert subprocess.run(command, start_new_session=True, timeout=300).returncode == status
    deadline = time.monotonic() + 60
    while (not shell.exists() or list(cache.glob("*/building-*"))) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert shell.exists() and len(os.listdir(cache / "kernels")) == files


@pytest.mark.parametrize("entry", ["lib/python3.12/site-packages", "."])
def test_onednn_is_found_beside_a_folder_on_pythonpath(tmp_path, monkeypatch, entry):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libdnnl.so.3").touch()
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / entry)])
    assert str(tmp_path / "lib/libdnnl.so.3") in libraries._installed("libdnnl.so.3")


def test_a_home_that_cannot_be_entered_hides_no_library(monkeypatch):
    found, real_stat = libraries._installed("libdnnl.so.3"), os.stat

    def refusing_stat(path, **options):  # root enters any folder, so permissions would not do
        if str(path).startswith("/locked"):
            raise PermissionError(13, "Permission denied", str(path))
        return real_stat(path, **options)

    monkeypatch.setattr("site.USER_BASE", "/locked/.local")
    monkeypatch.setattr(os, "stat", refusing_stat)
    assert libraries._installed("libdnnl.so.3") == found

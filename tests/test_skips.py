"""What the suite leaves out, and which skips CI accepts."""

import subprocess
import sys

from tests.conftest import ROOT

TESTS = """
import pytest

def test_allowed():
    pytest.skip("the hub cannot be reached: no route")

def test_not_allowed():
    pytest.skip("no time")

@pytest.mark.skipif(True, reason="no wish")
def test_marked():
    pass

@pytest.mark.xfail(strict=True)
def test_known_fault():
    assert False
"""


def test_a_skip_that_is_not_listed_fails(tmp_path):
    (tmp_path / "test_cases.py").write_text(TESTS)
    (tmp_path / "test_module.py").write_text("import pytest; pytest.importorskip('no_such_one')")
    options = "-p", "tests.skips", "--strict-skips", "--continue-on-collection-errors"
    command = [sys.executable, "-m", "pytest", "-q", *options, tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 1 and "1 failed, 1 skipped, 1 xfailed, 2 errors" in done.stdout


def test_a_module_that_imports_a_skipped_one_is_skipped_too(tmp_path):
    (tmp_path / "test_first.py").write_text("import pytest; x = pytest.importorskip('no_such_one')")
    (tmp_path / "test_second.py").write_text("from test_first import x")
    options = "-p", "tests.skips", "--import-mode=importlib", "-o", f"pythonpath={tmp_path}"
    command = [sys.executable, "-m", "pytest", "-q", *options, tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert "2 skipped in" in done.stdout, done.stdout

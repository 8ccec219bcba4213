"""The page on the architecture lists today's passes, and its new op works as it is printed."""

import os
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

from neonish.backends.gpu.passes import in_order
from tests.conftest import ROOT
from tests.docs import manual

PAGE = "docs/architecture.md"
RUN_THE_CASES = """
from runpy import run_path
from tests.ops.harness import check, run_as_plan
from tests.ops.test_reference import assert_finite_differences_agree

for case in run_path("cases/discounted.py")["CASES"]:
    check(function.backend, case, run_as_plan)
    assert_finite_differences_agree(case)
"""


def passes_listed_for(backend):
    text = (ROOT / PAGE).read_text(encoding="utf-8")
    table = text.partition(f"The passes of `{backend}`")[2].split("\n\n")[1]
    return [name for row in table.splitlines() for name in re.findall("`(.+?)`", row.split("|")[1])]


def test_the_passes_are_listed_in_order(mkl):
    gpu = SimpleNamespace(precision="bf16", overrides={})
    assert passes_listed_for("mkl") == [one.__name__ for one in mkl.passes()]
    assert passes_listed_for("gpu") == [one.__name__ for one in in_order(gpu)]


def test_the_new_op_runs_on_its_kernel_and_passes_its_cases(mkl, tmp_path):
    shutil.copytree(ROOT / "neonish", tmp_path / "neonish")
    (tmp_path / "cases").mkdir()
    blocks = [block.text for language in ("py", "c") for block in manual.blocks(PAGE, language)]
    for text in blocks:
        if file := re.match(r"(?:#|/\*) (?:tests/ops/)?(\S+)", text):
            with open(tmp_path / file[1], "a", encoding="utf-8") as opened:
                opened.write(text)
    (script,) = (text for text in blocks if "print(" in text)
    done = subprocess.run(
        [sys.executable, "-c", script + RUN_THE_CASES],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert [done.stdout] == [block.text for block in manual.blocks(PAGE, "text")]

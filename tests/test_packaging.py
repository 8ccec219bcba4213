"""What a user gets who installs the project rather than clones it."""

import re
import shutil
import subprocess
import sys
from importlib.metadata import PathDistribution

import pytest
from packaging.requirements import Requirement

from neonish.cli.doctor import EXTRAS
from tests.conftest import ROOT
from tests.installs import JOBS


def files(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(folder).as_posix() for path in found}


def requirements(distribution, extra=""):
    """By name: what an extra adds on Linux x86-64, or without one, what is always installed."""
    platform = {"sys_platform": "linux", "platform_machine": "x86_64", "extra": extra}
    listed = (
        Requirement(line) for line in distribution.requires if ("extra" in line) == bool(extra)
    )
    return {r.name: r.specifier for r in listed if not r.marker or r.marker.evaluate(platform)}


def test_the_wheel_is_whole_and_agrees_with_the_scripts(tmp_path):
    pytest.importorskip("setuptools", minversion="77")
    source, installed = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(ROOT / "neonish", source / "neonish", ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True)
    (wheel,) = source.glob("dist/neonish-*-py3-none-any.whl")
    shutil.unpack_archive(wheel, installed, "zip")

    shipped = files(installed / "neonish")
    assert shipped == files(source / "neonish")
    assert {"py.typed", "data/digits/digits.csv.gz", "backends/mkl/c/replay.c"} <= shipped

    distribution = PathDistribution(*installed.glob("*.dist-info"))
    assert {e.group: (e.name, e.value) for e in distribution.entry_points} == {
        "console_scripts": ("neonish", "neonish.cli:main"),
        "torch_dynamo_backends": ("neonish", "neonish.pytorch:compile_graph"),
    }
    for extra, packages in EXTRAS.items():
        wanted = requirements(distribution, extra)
        assert set(packages) <= set(wanted)
        tested = requirements(distribution, "test")
        assert wanted.items() <= tested.items() or extra == "torch"  # which `peers` pins

    offered = set(distribution.metadata.get_all("Provides-Extra"))
    assert set(JOBS) == {*EXTRAS, "gpu"} == offered - {"test", "peers", "lint"}

    script, needed = (ROOT / "prepare_mkl.sh").read_text(), requirements(distribution)
    assert set(needed) <= set(re.findall(r"[\w-]+", script))
    pins = dict(re.findall(r"^(\w+)=([\d.]+)", script, re.MULTILINE))
    pinned = re.findall(r'"([\w-]+)==\$(\w+)"', script)
    assert len(pinned) == 3 and all(pins[variable] in needed[name] for name, variable in pinned)

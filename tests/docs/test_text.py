"""What the pages point to exists: links, anchors, commands, flags, scripts and extras."""

import contextlib
import functools
import io
import os
import re
import shlex
from pathlib import Path

import pytest

from tests.conftest import ROOT
from tests.docs import manual, public

pytestmark = pytest.mark.parametrize("page", manual.PAGES)

_OURS = re.compile(r"(?:^| )(?:neonish|(?P<train>train\.py)) (?=[-a-z])")
_FLAG = re.compile(r"(?<![\w-])--\w[\w-]*")
_PLACEHOLDER = re.compile(r"[A-Z]+")


def shell_lines(page):
    return [line for block in manual.blocks(page, "sh") for line in block.text.splitlines()]


def all_code(page):
    return "\n".join(shell_lines(page) + manual.code_spans(page))


def complaint_about(line):
    """What the parser says to a line that runs `neonish` or `train.py`. Nothing is started."""
    if not (program := _OURS.search(line)):
        return ""
    words = shlex.split(line[program.end() :], comments=True)
    words = ["1" if _PLACEHOLDER.fullmatch(word) else word for word in words]
    with contextlib.redirect_stderr(io.StringIO()) as said, contextlib.suppress(SystemExit):
        public.parsers()["neonish"].parse_args(["train", *words] if program["train"] else words)
    return said.getvalue()


@functools.cache
def known_flags():
    scripts = (
        *ROOT.glob("benchmarks/**/*.py"),
        *ROOT.glob("examples/*.py"),
        *ROOT.glob("tests/**/__main__.py"),
    )
    sources = "".join(script.read_text(encoding="utf-8") for script in scripts)
    return {flag.rpartition(" ")[2] for flag in public.flags()} | set(_FLAG.findall(sources))


def test_links_and_anchors_resolve(page):
    def resolves(link):
        file, _, anchor = link.partition("#")
        target = os.path.normpath(os.path.join(os.path.dirname(page), file)) if file else page
        return (ROOT / target).exists() and (not anchor or anchor in manual.anchors(target))

    local = [link for link in manual.links(page) if not link.startswith("https://")]
    assert [link for link in local if not resolves(link)] == []


def test_command_lines_parse(page):
    assert {line: said for line in shell_lines(page) if (said := complaint_about(line))} == {}


def test_commands_in_sentences_parse_but_for_their_files(page):
    complaints = {span: complaint_about(span) for span in manual.code_spans(page)}
    assert {
        span: said for span, said in complaints.items() if said and "required" not in said
    } == {}


def test_each_flag_belongs_to_a_command_or_a_script(page):
    scripts = r"(?:-|.*(?:benchmarks\.\w+|examples/\w+\.py) ).*"
    lines = [line for line in all_code(page).splitlines() if re.fullmatch(scripts, line)]
    assert set(_FLAG.findall(" ".join(lines))) - known_flags() == set()


def test_scripts_and_tests_exist(page):
    code = all_code(page)
    files = re.findall(r"(?<![\w/])(?:benchmarks|examples|tests|neonish)/[\w/.-]+", code)
    modules = re.findall(r"\b(?:benchmarks|tests)(?:\.\w+)+", code)
    files += [module.replace(".", "/") for module in modules]
    real = [ROOT / file for file in files if not _PLACEHOLDER.fullmatch(Path(file).stem)]
    assert [file for file in real if not (file.exists() or file.with_suffix(".py").exists())] == []


def test_extras_exist(page):
    project = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
    named = ",".join(re.findall(r'pip install "\.\[(.+?)\]"', all_code(page))).split(",")
    assert [extra for extra in named if extra and f"\n{extra} = [" not in project] == []

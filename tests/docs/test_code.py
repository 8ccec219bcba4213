"""Each page's Python runs as it is printed, from top to bottom."""

import doctest
import re
import runpy
import sys

import numpy as np
import pytest

from tests.conftest import ROOT
from tests.docs import manual, scenes
from tests.docs.scenes import SCENES, SUBSTITUTES


def learns_the_digits(names, printed):
    assert float(re.search(r"([\d.]+)% wrong", printed)[1]) < 10


def exports_what_it_computes(names, printed):
    np.testing.assert_allclose(names["outputs"], names["model"].get_outputs(names["x"]), 1e-5)


def finds_no_fault(names, printed):
    assert names["report"].ok


def has_a_sparse_gradient(names, printed):
    assert names["table"].W.grad.indices.tolist() == [3, 7]


#: What a page's code claims, beyond running.
CLAIMS = {
    "README.md": learns_the_digits,
    "docs/guide.md": learns_the_digits,
    "docs/checking.md": finds_no_fault,
    "docs/export.md": exports_what_it_computes,
    "docs/imperative.md": has_a_sparse_gradient,
}


def label(page):
    return f"{page}, with {SUBSTITUTES[page]}" if SUBSTITUTES.get(page) else page


@pytest.mark.filterwarnings("error:fit has nothing to do")
@pytest.mark.parametrize("page", [p for p in manual.PAGES if manual.blocks(p, "python")], ids=label)
def test_the_code_runs(page, mkl, cpu, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = SCENES[page](monkeypatch) if page in SCENES else {}
    for block in manual.blocks(page, "python"):
        in_place = "\n" * (block.first_line - 1) + block.text  # so that a traceback shows the page
        exec(compile(in_place, ROOT / page, "exec"), names)
        if page in SCENES and "model" in names:
            names["model"].epoch_index = 0  # each fragment counts its own epochs
    if page in CLAIMS:
        CLAIMS[page](names, capsys.readouterr().out)


def test_the_examples_of_the_reference_run_and_give_what_they_show(cpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, examples = scenes.reference(monkeypatch), manual.blocks("docs/api.md", "pycon")
    assert examples
    for block in examples:
        own = dict(names)
        for example in doctest.DocTestParser().get_examples(block.text):
            if example.want:
                assert repr(eval(example.source, own)) == example.want.rstrip()
            else:
                exec(example.source, own)


def test_the_readme_shows_a_real_report(mkl, monkeypatch, capsys):
    """Its command gives its report, but for the numbers, which depend on the CPU."""
    (command,) = (span for span in manual.code_spans("README.md") if "catch_a_wrong" in span)
    _, script, *flags = command.split()
    monkeypatch.setattr(sys, "argv", [script, *flags, "--steps", "1", "--batch-size", "2"])
    runpy.run_path(str(ROOT / script), run_name="__main__")
    (shown,) = manual.blocks("README.md", "text")

    def form(text):
        return re.sub(r"\d([\d,.]*\d)?(e-\d+)?", "0", text)

    assert form(shown.text) in form(capsys.readouterr().out)

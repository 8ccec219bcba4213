"""What a notebook shows, in a real kernel."""

import re
from html import escape

import nbclient
import nbformat
import pytest

from neonish.display import MOST_ROWS
from tests.conftest import ROOT

NAME = "<img src=x onerror=alert(1)>\x1b[2J"
SETUP = f"""
import numpy as np, neonish
from neonish.backends import gen_backend
from neonish.callbacks import Callback, Callbacks
from neonish.data import load
from neonish.layers import Affine, GeneralizedCost
from neonish.models import Model, train
from neonish.optimizers import Adam
from neonish.transforms import CrossEntropyMulti, DatasetMetric, Softmax

gen_backend("cpu", rng_seed=0, batch_size=8)
data = np.random.RandomState(0).randn(64, 3).astype("f"), np.arange(64) % 32
cost, adam = GeneralizedCost(CrossEntropyMulti()), Adam()
model = Model([Affine(32, activation=Softmax(), name={NAME!r})])
metric = DatasetMetric(lambda y, t: 0.5, {NAME!r})
"""
CELLS = {
    "setup": SETUP,
    "new model": "model",
    "fit": "model.fit(data, cost, adam, 30)",
    "fit with callbacks": (
        "model.fit(data, cost, adam, 32, Callbacks(model, eval_set=data, metric=metric))"
    ),
    "model": "model",
    "summary": "model.summary()",
    "classes": f"model.classification_report(data, [{NAME!r}, *range(31)])",
    "benchmark": "model.benchmark(data, niterations=1, nskip=0, layers=True)",
    "check": "neonish.check(model, data, backends=['cpu'], steps=1)",
    "recipe": "train(load({'x': data[0][:, 0], 'y': data[1] % 2}), epochs=1)",
}


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS.values())))
    with pytest.MonkeyPatch.context() as patch:
        for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
            patch.setenv(name, str(tmp_path_factory.mktemp("jupyter")))
        nbclient.NotebookClient(notebook, kernel_name="python3").execute(cwd=str(ROOT))
    return {name: cell.outputs for name, cell in zip(CELLS, notebook.cells, strict=True)}


def shown(outputs):
    (result,) = (output.data for output in outputs if output.output_type == "execute_result")
    return result["text/plain"], result["text/html"]


def printed(outputs):
    """All that was written, and the lines that are left once each has been redrawn."""
    assert not any(output.get("name") == "stderr" for output in outputs)
    text = "".join(output.get("text", "") for output in outputs)
    return text, [line.split("\r")[-1] for line in text.split("\n")]


@pytest.mark.parametrize(
    "cell, title, has_name",
    [
        ("new model", "not initialized", True),
        ("fit", "Cost", False),
        ("fit with callbacks", "Validation loss", True),
        ("model", "epochs done: 32", True),
        ("summary", "FLOPs", True),
        ("classes", "Precision", True),
        ("benchmark", "Median ms", True),
        ("check", "float64", False),
    ],
)
def test_a_result_is_a_short_table_with_names_escaped(outputs, cell, title, has_name):
    plain, html = shown(outputs[cell])
    assert title in plain and title in html and "<table>" in html
    assert len(plain) < 2000 and html.count("<tr>") <= MOST_ROWS + 3
    assert "\x1b" not in plain + html and "<img" not in html
    assert (escape(NAME[:28]) in html and NAME[:28] in plain) == has_name


def test_a_long_table_keeps_its_start_and_its_end(outputs):
    epochs = [line.split()[0] for line in shown(outputs["fit"])[0].splitlines()[1:]]
    assert epochs == [*map(str, range(10)), "...", *map(str, range(20, 30))]


def test_a_bar_is_drawn_during_an_epoch_and_then_erased(outputs):
    text, left = printed(outputs["fit"])
    assert re.search(r"\rEpoch 0 +\[Train \|██ {18}\| +1/8 +batches", text)
    assert left == [""]


def test_the_default_recipe_draws_it_too(outputs):
    text, left = printed(outputs["recipe"])
    assert re.search(r"\rEpoch 0 +\[Train ", text)
    assert left == [""]


def test_each_epoch_leaves_its_line_in_place_of_the_bar(outputs):
    text, left = printed(outputs["fit with callbacks"])
    assert len(re.findall(r"\rEpoch 3[01] .{30} +1/8 ", text)) == 2
    assert [(line[:8], "8/8" in line) for line in left[:-1]] == [("Epoch 30", 1), ("Epoch 31", 1)]

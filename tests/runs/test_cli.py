import csv
import io
import json
import re
import signal
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout

import numpy as np
import pytest
from PIL import Image

from neonish.backends import cleanup_backend, create_backend
from neonish.cli import main
from neonish.cli.characters import load_characters
from neonish.data import load
from neonish.files.spreadsheet import csv_line
from neonish.models import Model, recipes
from neonish.transforms import Misclassification
from tests.conftest import ROOT, start_backend
from tests.runs import small

CLASSES = ("=1+1", "grün", "light, blue")


def neonish(*argv):
    """The exit status, the output and the error output of a command."""
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        try:
            status = main([str(arg) for arg in argv])
        except SystemExit as stop:
            status = stop.code
    cleanup_backend()
    return status, out.getvalue(), err.getvalue()


def train(*argv):
    status, out, err = neonish("train", "-b", "cpu", "--no-audit", "--json", *argv)
    assert status == 0, err
    return json.loads(out)


def state(path):
    with create_backend("cpu"):
        return small.everything(Model(path))


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """A folder for each class, of noisy images in that class's colour."""
    folder, rng = tmp_path_factory.mktemp("photos"), np.random.RandomState(0)
    for channel, name in enumerate(CLASSES):
        (folder / name).mkdir()
        for number in range(10):
            pixels = rng.randint(0, 200, (4, 4, 3), np.uint8)
            pixels[..., channel] += 55
            Image.fromarray(pixels).save(folder / name / f"{number}.png")
    return folder


@pytest.fixture(scope="module")
def run(photos, tmp_path_factory):
    path = tmp_path_factory.mktemp("run") / "run.h5"
    train("--data", photos, "--model", "mlp", "-e", 2, "-r", 0, "-s", path)
    return path


@pytest.fixture
def table(tmp_path):
    rows = [
        f"{a:.3f},{b:.3f},{3 * a - b + 100:.3f}" for a, b in np.random.RandomState(0).randn(60, 2)
    ]
    (tmp_path / "table.csv").write_text("\n".join(["a,b,target", *rows]))
    return tmp_path / "table.csv"


def test_the_default_run_reaches_97_percent():
    start_backend("mkl")
    status, out, _ = neonish("train", "-r", 0)
    assert status == 0
    assert "--optimizer adam --lr 0.003" in out and "\r" not in out
    assert len(re.findall(r"^Epoch .* Loss \d\.\d+, .* samples/s", out, re.M)) == 12
    errors = [re.fullmatch(r"Top-(\d) error ([\d.]+)%", line) for line in out.splitlines()[-3:]]
    assert [error[1] for error in errors] == ["1", "3", "5"]
    assert float(errors[0][2]) <= 3


def test_a_resumed_run_needs_no_flags_and_equals_an_unbroken_one(photos, tmp_path):
    flags = "--data", photos, "--model", "mlp", "-r", 5, "-z", 7, "--lr", 0.01, "--augment", "flip"
    train(*flags, "-e", 3, "-s", tmp_path / "unbroken.h5")
    train(*flags, "-e", 1, "-s", tmp_path / "run.h5", "--resume")
    train("--model_file", tmp_path / "run.h5", "-e", 3, "-s", tmp_path / "copy.h5")
    results = train("-s", tmp_path / "run.h5", "--resume", "-e", 3)
    assert [epoch["epoch"] for epoch in results["epochs"]] == [0, 1, 2]
    assert (
        state(tmp_path / "run.h5") == state(tmp_path / "unbroken.h5") == state(tmp_path / "copy.h5")
    )


def test_sigterm_saves_and_says_how_to_go_on(photos, tmp_path):
    flags = "-b", "cpu", "--data", photos, "--model", "mlp", "-e", "9999", "--serialize", "9999"
    command = [sys.executable, ROOT / "train.py", *flags, "-s", tmp_path / "run.h5"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as job:
        try:
            next(line for line in job.stdout if line.startswith("Epoch"))
            job.terminate()
            rest = job.stdout.read()
        finally:
            job.kill()
    assert job.returncode == -signal.SIGTERM
    assert rest.rstrip().endswith("run.h5 --resume") and "Traceback" not in rest
    with create_backend("cpu"):
        assert Model(tmp_path / "run.h5").epoch_index >= 1


def test_keep_best_ends_with_the_lowest_validation_loss(photos, tmp_path):
    flags = "--data", photos, "--model", "mlp", "-r", 0, "--lr", 0.3, "--schedule", "constant"
    results = train(*flags, "-e", 30, "--keep-best", "--patience", 2, "-s", tmp_path / "run.h5")
    best = int(np.argmin([epoch["loss"] for epoch in results["epochs"]]))
    assert (results["best_epoch"], len(results["epochs"])) == (best, best + 3)
    assert results["results"]["top1_error"] == pytest.approx(
        results["epochs"][best]["Top1Misclass"]
    )
    with create_backend("cpu"):
        assert Model(tmp_path / "run.h5").epoch_index == best + 1
        assert Model(tmp_path / "run.last.h5").epoch_index == best + 3
    assert train("-s", tmp_path / "run.h5", "--resume")["costs"] == []


def test_predict_agrees_with_eval(run, photos):
    status, out, _ = neonish("predict", "-b", "cpu", run, photos, "--json", "--all")
    rows = json.loads(out)
    assert status == 0 and len(rows) == 30
    assert all(row["probability"] == max(row["probabilities"].values()) for row in rows)
    wrong = np.mean([f"/{row['label']}/" not in row["file"] for row in rows])
    with create_backend("cpu"):
        model = Model(run)
        known = {key: model.metadata[key] for key in ("preprocessing", "classes")}
        assert wrong == pytest.approx(
            model.eval(load(photos, validation=0, **known).train, Misclassification())[0]
        )
    assert wrong < 0.5


def test_names_and_labels_stay_text_in_a_spreadsheet(run, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(photos)
    assert (
        neonish("predict", "-b", "cpu", run, "=1+1/0.png", "--top", 3, "-o", tmp_path / "p.csv")[0]
        == 0
    )
    with open(tmp_path / "p.csv", encoding="utf-8-sig", newline="") as file:
        (row,) = csv.DictReader(file)
    assert row["file"] == "'=1+1/0.png"
    assert {row["label"], row["label_2"], row["label_3"]} == {"'=1+1", "grün", "light, blue"}


def test_a_table_of_real_targets_trains_and_predicts(table, tmp_path):
    results = train("--data", table, "--regression", "-e", 15, "-r", 0, "-s", tmp_path / "run.h5")
    assert results["model"] == "mlp" and results["results"]["rmse"] < 1  # their deviation is 3
    (tmp_path / "new.csv").write_text("b,a\n0,1\n")
    _, out, _ = neonish("predict", "-b", "cpu", tmp_path / "run.h5", tmp_path / "new.csv", "--json")
    assert json.loads(out)[0]["output"] == pytest.approx(103, abs=1.5)


def test_a_model_from_a_script_predicts_arrays(cpu, tmp_path):
    model, (X, _) = small.model(), small.arrays()
    small.fit(model, 1)
    model.save_params(tmp_path / "m.h5")
    np.save(tmp_path / "x.npy", X)
    _, out, _ = neonish("predict", "-b", "cpu", tmp_path / "m.h5", tmp_path / "x.npy", "--json")
    assert [int(row["label"]) for row in json.loads(out)] == model.get_outputs(X).argmax(1).tolist()


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((5,), "mlp"),
        ((7, 2), "gru"),
        ((1, 2, 2), "mlp"),
        ((3, 4, 4), "digits-cnn"),
        ((1, 16, 16), "mnist-cnn"),
        ((3, 16, 20), "cifar-cnn"),
    ],
)
def test_the_chosen_model_fits_the_data(cpu, tmp_path, shape, expected):
    np.savez(tmp_path / "d.npz", X=np.random.RandomState(0).rand(10, *shape), y=np.arange(10) % 2)
    data = load(tmp_path / "d.npz")
    assert recipes.choose_model(data) == expected
    assert recipes.build_model(expected, data).out_shape == (2,)


def test_another_optimizer_brings_its_own_rate():
    recipe = recipes.RECIPES["resnet20"].overridden(optimizer="adam", lr=None)
    assert (recipe.lr, recipe.weight_decay) == (0.001, 0)


@pytest.mark.parametrize("name", recipes.OPTIMIZERS)
@pytest.mark.parametrize("schedule", recipes.SCHEDULES)
def test_every_recipe_starts_at_its_rate(name, schedule):
    assert recipes.Recipe(name, 0.25, schedule, warmup=0).make_optimizer(5).current_rate == 0.25


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("train -b tpu", "no backend 'tpu'"),
        ("train -b cpu -z 0", "at least 1, not '0'"),
        ("train -b cpu --model vgg", "no model 'vgg'"),
        ("train -b cpu --data nowhere", "no file or folder 'nowhere'"),
        ("train -b cpu --model_file gone.h5", "gone.h5: No such file"),
        ("train -b cpu --resume", "needs that flag"),
        ("train -b cpu --data {photos} --model idsia", "layer '.*--image-size 48"),
        ("train -b cpu --data {photos} --model gru", "not for image samples"),
        ("train -b cpu --data {photos} --weight-decay 1", "adam has no weight decay"),
        ("train -b cpu --data {photos} --patience 1 --validation 0", "validation loss"),
        ("train -b cpu --model_file {run} --model idsia", "holds the model mlp"),
        ("train -b cpu --model_file {run} --image-size 9", "--image-size cannot be changed"),
        ("train -b cpu -s {run} -o {run}", "would overwrite"),
        ("check -b cpu {run} --steps 1 --reproducer {run}", "would overwrite"),
        ("predict -b cpu {run} gone.png", "gone.png"),
        ("predict -b cpu {run} {photos} -o {run}", "would overwrite"),
        ("plot {run} -o chart.gif", r"ends in \.png"),
        ("plot {photos}/grün/0.png", "is not a checkpoint, a callback file or a CSV log"),
    ],
)
def test_a_mistake_is_one_line(argv, message, run, photos):
    status, _, err = neonish(*(arg.format(run=run, photos=photos) for arg in argv.split()))
    assert status != 0
    assert re.fullmatch(rf"neonish \w+: error: .*{message}.*\n", err)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], ["Training cost", "Validation error", "run"]),
        (["--confusion"], ["True class", *CLASSES]),
        (["--timing"], ["fc1", "bprop", "run on cpu"]),
    ],
)
def test_plot_draws_what_was_asked_for(run, tmp_path, flags, words):
    pytest.importorskip("matplotlib")
    status, _, err = neonish("plot", run, "-b", "cpu", "-o", tmp_path / "chart.svg", *flags)
    assert status == 0, err
    chart = (tmp_path / "chart.svg").read_text(encoding="utf-8")
    assert [word for word in words if f"<!-- {word}" not in chart] == []


@pytest.mark.parametrize(
    ("cell", "written"),
    [("-1", "-1"), ("-1+A1", "'-1+A1"), (" @x", "' @x"), ("a;=B1", '"a;=B1"'), ('a\r"', '"a\r"""')],
)
def test_no_cell_can_become_a_formula(cell, written):
    assert csv_line([cell, -0.5]) == f"{written},-0.5"


def test_a_language_model_gets_passages_and_their_next_characters(cpu, tmp_path):
    (tmp_path / "text.txt").write_text("abcdefghij" * 30)
    data = load_characters(str(tmp_path / "text.txt"), 128, {}, {})
    ((x, t),) = data.train.batches()
    assert x.shape == (2, 128) and ((x + 1) % 10 == t).all() and data.validation.ndata == 1
    assert recipes.build_model("gpt-mini", data).out_shape == (128, 10)


def test_labelled_texts_train_and_predict(tmp_path):
    rows = [
        f"it was {word} {'indeed ' * (n % 3)}to me,{word}"
        for n in range(6)
        for word in ("good", "bad")
    ]
    (tmp_path / "texts.csv").write_text("\n".join(["text,label", *rows]))
    flags = "-e", 5, "--lr", 0.01, "-r", 0, "-s", tmp_path / "run.h5"
    assert train("--data", tmp_path / "texts.csv", *flags)["model"] == "gru"
    (tmp_path / "new.txt").write_text("it was bad to me\nit was good to me\n")
    _, out, _ = neonish("predict", "-b", "cpu", tmp_path / "run.h5", tmp_path / "new.txt")
    assert [row["label"] for row in csv.DictReader(io.StringIO(out))] == ["bad", "good"]


def test_larger_batches_do_not_put_a_resumed_run_past_its_schedule(photos, tmp_path):
    path = tmp_path / "run.h5"
    train("--data", photos, "--model", "mlp", "--schedule", "cosine", "-z", 6, "-e", 1, "-s", path)
    before = state(path)
    train("-s", path, "--resume", "-z", 24, "-e", 2)
    assert state(path)["out.W"] != before["out.W"]

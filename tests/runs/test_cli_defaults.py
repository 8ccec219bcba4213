"""Without options, the commands drop nothing, change no label, and show names as text."""

import json
from pathlib import Path

import numpy as np
import pytest

from neonish.cli import session
from neonish.data import load
from neonish.layers import Affine, Layer
from neonish.models import Model, recipes
from neonish.terminal import printable
from neonish.training.classification import ClassificationReport
from neonish.transforms import Softmax
from tests.runs.test_cli import neonish, train

RED = "\x1b[31m"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(path, rows=40, seed=0, classes=("no", "yes")):
    x = np.random.RandomState(seed).randn(rows, 2)
    with open(path, "w") as file:
        file.write("a,b,label\n")
        file.writelines(f"{a:.3f},{b:.3f},{classes[int(a > 0)]}\n" for a, b in x)
    return path


def test_no_name_sends_an_escape_code():
    data = table(f"{RED}.csv", classes=("plain", f"{RED}red"))
    shown = [
        neonish("train", "-b", "cpu", "--data", data, "-e", 1, "--per-class", "-s", "run.h5"),
        neonish("predict", "-b", "cpu", "run.h5", data, "--all"),
        neonish("train", "-b", "cpu", "--data", data, "--label", RED),
        neonish("train", RED, RED),
    ]
    for _, out, err in shown:
        assert "\x1b" not in out + err and r"\x1b[31m" in out + err
    rows = json.loads(neonish("predict", "-b", "cpu", "run.h5", data, "--json")[1])
    assert rows[0]["file"].startswith(RED)


def test_text_of_any_script_stays_as_it_is():
    assert printable("grün 猫 می\u200cرود \\") == "grün 猫 می\u200cرود \\"
    assert printable("a\nb\x9b\u202e\udcff") == r"a\nb\x9b\u202e\udcff"


def test_the_report_of_many_classes_needs_no_square_matrix():
    outputs = np.zeros((4, 100_000), np.float32)
    outputs[range(4), [7, 99_999, 3, 99_999]] = 1
    names = [*map(str, range(99_999)), f"{RED}\n"]
    report = ClassificationReport.of([(outputs, np.full(4, 7))], names)
    assert (report.error(), report.recall[7], report.precision[7]) == (0.75, 0.25, 1)
    assert report.rows()[7]["mistaken_for"] == names[-1]
    assert report.confusion_among([7, 99_999]).tolist() == [[1, 2], [0, 0]]
    assert len(str(report).splitlines()) == 100_001


@pytest.mark.parametrize("flag", ["--time", "--data", "--group", "--text-column"])
def test_a_repeated_data_flag_is_not_dropped(flag):
    status, _, err = neonish("train", flag, "a", flag, "b")
    assert status == 2 and f"{flag}: takes one value" in err


def test_repeated_lists_are_joined():
    _, _, err = neonish("train", "--data", table("t.csv"), "--ignore", "gone", "--ignore", "b")
    assert "gone" in err
    _, out, _ = neonish("train", "-b", "cpu", "-e", 0, "--augment", "flip", "--augment", "shift=1")
    assert "--augment flip,shift=1" in out


@pytest.mark.parametrize("targets", [np.linspace(0, 1, 10), np.arange(10) % 2])
def test_images_of_unknown_meaning_are_not_augmented(cpu, targets):
    np.savez("cifar10_spots.npz", x=np.random.RandomState(0).rand(10, 3, 32, 32), y=targets)
    assert recipes.augmentation_for("cifar-cnn", load("cifar10_spots.npz")) is None


def test_the_confusion_matrix_counts_all_new_data_but_only_the_held_out_part_of_the_old():
    pytest.importorskip("matplotlib")
    train("--data", table("old.csv"), "-e", 1, "-s", "run.h5")
    for data, count in ((table("new.csv", 30, seed=1), 30), ("old.csv", 8)):
        flags = "--confusion", "-b", "cpu", "--data", data, "-o", f"{count}.svg"
        assert neonish("plot", "run.h5", *flags)[0] == 0
        with open(f"{count}.svg") as chart:
            assert f" of {count} right" in chart.read()


def test_timing_does_not_leave_out_bprop_unasked(cpu):
    pytest.importorskip("matplotlib")

    class Double(Layer):
        def forward(self, x):
            return 2 * x

    Model([Affine(3), Double()], (4,)).save_params("own.h5")
    status, _, err = neonish("plot", "own.h5", "--timing", "-b", "cpu")
    assert status == 1 and "bprop" in err and "--inference" in err
    assert neonish("plot", "own.h5", "--timing", "-b", "cpu", "--inference")[0] == 0


NET = """
import numpy as np
from neonish.layers import Affine, Layer
from neonish.optimizers import Adam
from neonish.transforms import Softmax

class Double(Layer):
    def forward(self, x):
        return 2 * x

def build():
    return [Double(), Affine(2, activation=Softmax())]

def with_data():
    x = np.random.RandomState(0).randn(50, 2).astype("f")
    return build(), (x, (x[:, 0] > 0).astype(int)), None, Adam(learning_rate=0.3)
"""


@pytest.mark.parametrize(
    "flags",
    [
        ("net.py:build", "--data", "t.csv", "--lr", 0.3, "--schedule", "constant"),
        ("net.py:with_data",),
    ],
)
def test_train_takes_a_function_and_resumes_only_if_it_is_named_again(tmp_path, flags):
    table("t.csv"), (tmp_path / "net.py").write_text(NET)
    unbroken = train(*flags, "-r", 0, "-e", 8)
    assert unbroken["costs"][-1] < unbroken["costs"][0] / 2
    first = train(*flags, "-r", 0, "-e", 3, "-s", "run.h5")
    status, _, err = neonish("train", "-b", "cpu", "-s", "run.h5", "--resume", "-e", 8)
    assert status == 1 and f"name {flags[0]} again" in err
    rest = train(flags[0], "-s", "run.h5", "--resume", "-e", 8)
    assert first["costs"] + rest["costs"] == unbroken["costs"]


def test_train_takes_a_checkpoint():
    train("--data", table("t.csv"), "-e", 1, "-s", "run.h5")
    assert [epoch["epoch"] for epoch in train("run.h5", "-e", 2)["epochs"]] == [0, 1]


def test_a_resumed_run_keeps_float64():
    train("--data", table("t.csv"), "-e", 1, "-d", "f64", "-s", "run.h5")
    _, out, _ = neonish("train", "-b", "cpu", "-s", "run.h5", "--resume", "-e", 2)
    assert "Backend  cpu, float64" in out


def test_other_data_starts_a_new_run_from_the_weights():
    old = train("--data", table("old.csv"), "-e", 6, "--lr", 0.05, "-r", 0, "-s", "old.h5")
    new = train("old.h5", "--data", table("new.csv", seed=1), "-e", 2, "-s", "new.h5")
    assert [epoch["epoch"] for epoch in new["epochs"]] == [0, 1]
    assert new["costs"][0] < old["costs"][0] / 2


@pytest.mark.parametrize(
    ("rows", "flags"), [(40, ("run.h5", "-s", "new.h5")), (50, ("-s", "run.h5", "--resume"))]
)
def test_a_finished_model_is_not_passed_off_as_newly_trained(rows, flags):
    train("--data", table("t.csv"), "-e", 2, "-s", "run.h5")
    table("t.csv", rows)
    status, _, err = neonish("train", "-b", "cpu", *flags)
    assert status == 1 and "nothing would be trained" in err
    assert len(train(*flags, "-e", 3)["epochs"]) == 3


def test_predict_reads_a_table_as_training_did():
    rows = [
        f"{n // 1000}.{n % 1000:03};{'groß' if n > 5000 else 'klein'}"
        for n in range(1100, 9000, 200)
    ]
    with open("t.csv", "w", encoding="cp1252") as file:
        file.write("\n".join(["Größe;label", *rows]))
    with open("new.csv", "w", encoding="cp1252") as file:
        file.write("Größe\n8.500\n1.200\n")
    train(
        "--data",
        "t.csv",
        "--encoding",
        "cp1252",
        "--decimal",
        ",",
        "-e",
        20,
        "-r",
        0,
        "-s",
        "run.h5",
    )
    found = json.loads(neonish("predict", "-b", "cpu", "run.h5", "new.csv", "--json")[1])
    assert [row["label"] for row in found] == ["groß", "klein"]


def test_a_pretrained_model_gets_300_steps_and_no_augmentation(monkeypatch):
    def pretrained(name, classes, softmax, input_shape):
        return Model([Affine(classes, activation=Softmax())], input_shape)

    inputs = {"input_size": [1, 8, 8], "mean": [0], "std": [1]}
    Path("config.json").write_text(json.dumps({"architecture": "resnet18", **inputs}))
    monkeypatch.setattr(session.finetune, "pretrained", pretrained)
    status, out, _ = neonish("train", "-b", "cpu", "--pretrained", ".", "--no-audit")
    assert status == 0 and "-e 7 -z 32" in out and "--augment none" in out  # 45 steps an epoch


def test_accumulated_batches_train_as_one_large_one_also_after_a_resume():
    flags = "--data", table("t.csv"), "-r", 0, "--schedule", "decay", "--warmup", 3
    large = train(*flags, "-z", 16, "-e", 3)
    first = train(*flags, "-z", 4, "--accumulate", 4, "-e", 1, "-s", "run.h5")
    rest = train("-s", "run.h5", "--resume", "-e", 3)
    assert first["costs"] + rest["costs"] == pytest.approx(large["costs"], rel=1e-4)

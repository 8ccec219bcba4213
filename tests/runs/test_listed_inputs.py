"""`--overwrite` spares the files of the data, also those that no flag names."""

import numpy as np
import pytest

from tests.data.samples import pixels, save
from tests.runs.test_cli import neonish


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in range(8):
        save(tmp_path / "images" / f"{number}.png", pixels(number))
    rows = "".join(f"images/{number}.png,{'ab'[number % 2]}\n" for number in range(8))
    (tmp_path / "list.csv").write_text(f"file,label\n{rows}")


TRAIN = ("train", "-b", "cpu", "-e", 1, "--model", "mlp")


@pytest.mark.parametrize(
    "command",
    [
        (*TRAIN, "--data", "list.csv", "--csv"),
        ("pack", "list.csv"),
        ("predict", "-b", "cpu", "run.h5", "list.csv", "-o"),
        ("check", "-b", "cpu", "run.h5", "--data", "list.csv", "--reproducer"),
        ("plot", "-b", "cpu", "run.h5", "--confusion", "-o"),
    ],
    ids=lambda command: command[0],
)
def test_an_image_of_a_list(tmp_path, command):
    if "run.h5" in command:
        assert neonish(*TRAIN, "--data", "list.csv", "-s", "run.h5")[0] == 0
    before = (tmp_path / "images/3.png").read_bytes()
    assert "would overwrite" in neonish(*command, "images/3.png", "--overwrite")[2]
    assert (tmp_path / "images/3.png").read_bytes() == before


def test_a_file_of_a_named_set(tmp_path):
    records = np.random.RandomState(0).randint(2, size=(8, 3073)).astype(np.uint8).tobytes()
    (tmp_path / "train-8.bin").write_bytes(records)
    named = "--data", "cifar10-subset", "-w", ".", "--overwrite"
    assert "would overwrite" in neonish(*TRAIN, *named, "-s", "train-8.bin")[2]
    assert (tmp_path / "train-8.bin").read_bytes() == records
    assert neonish(*TRAIN, *named, "-s", "run.h5")[0] == 0

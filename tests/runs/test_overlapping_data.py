"""Fine-tuning on a file that has some of a model's own samples."""

import numpy as np

from neonish.cli import main
from neonish.models import Model


def test_it_is_a_new_run(cpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [f"{a},{b},{'xy'[int(a > b)]}" for a, b in np.random.default_rng(0).random((60, 2))]
    for name, count in {"all.csv": 60, "some.csv": 40}.items():
        (tmp_path / name).write_text("\n".join(["a,b,label", *rows[:count]]))
    assert main(["train", "-b", "cpu", "--data", "all.csv", "-e", "2", "-s", "a.h5"]) == 0
    assert (
        main(
            [
                "train",
                "-b",
                "cpu",
                "--data",
                "some.csv",
                "-e",
                "1",
                "-s",
                "b.h5",
                "--model_file",
                "a.h5",
            ]
        )
        == 0
    )
    assert Model("b.h5").epoch_index == 1

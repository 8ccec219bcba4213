"""What `neonish train` says about its files is true."""

import shlex
import signal

import pytest

from neonish.callbacks import SpeedometerCallback
from tests.runs.test_cli import neonish


@pytest.fixture
def run(tmp_path):
    rows = "".join(f"{i % 2},{i % 3},{'ab'[i % 2]}\n" for i in range(20))
    (tmp_path / "rows.csv").write_text(f"x,y,label\n{rows}")

    def train(*flags):
        data, saved = tmp_path / "rows.csv", tmp_path / "run.h5"
        status, out, err = neonish("train", "-b", "cpu", "--data", data, "-s", saved, *flags)
        assert status == 0, err
        return out

    return train


def test_an_older_run_in_the_file_is_not_passed_off_as_this_one(run, tmp_path):
    saved = tmp_path / "run.h5"
    assert f"The model is in {saved}." in run("-e", 1)
    assert f"The model is in {saved}." in run("--resume")
    assert f"{saved} is left as it was" in run("-e", 0, "--overwrite")


def test_the_command_to_go_on_keeps_the_flags_that_a_checkpoint_forgets(tmp_path, monkeypatch):
    def interrupt(*_):
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(SpeedometerCallback, "on_minibatch_end", interrupt)
    argv = ["train", "-b", "cpu", "-d", "f64", "--model", "mlp", "--log-every", "1"]
    argv += ["-s", str(tmp_path / "my run.h5")]
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        status, out, _ = neonish(*argv)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert status == 130
    assert shlex.split(out.split("To go on: ")[1]) == ["neonish", *argv, "--resume"]

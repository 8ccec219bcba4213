"""Commands and callbacks replace only what their own run has written, and never an input."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from neonish.callbacks import Callbacks, CSVLogCallback, SaveBestStateCallback
from neonish.models import Model
from neonish.outputs import Output, claim
from tests.conftest import ROOT
from tests.runs import small
from tests.runs.test_cli import neonish

TRAIN = "train -b cpu --no-audit --data data"


def command(line):
    return neonish(*line.split())


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    (folder / "data").mkdir()
    rows = "".join(f"{i % 2 + i / 50},{i % 3},{'ab'[i % 2]}\n" for i in range(20))
    (folder / "data/train.csv").write_text(f"x,y,label\n{rows}")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert command(f"{TRAIN} -e 2 -r 0 -s a.h5 -o a.log.h5 --csv a.csv")[0] == 0
        assert command(f"{TRAIN} -e 2 -r 1 -s b.h5 -o b.log.h5 --csv b.csv")[0] == 0
    return folder


@pytest.fixture
def folder(trained, tmp_path, monkeypatch):
    """The current folder, with the files of two runs."""
    monkeypatch.chdir(shutil.copytree(trained, tmp_path / "moved"))
    for name in ("new_1.h5", "new.last.h5", "curves.png"):
        shutil.copy("b.h5", name)
    os.symlink("data/train.csv", "link.csv")
    os.link("data/train.csv", "hard.csv")


@pytest.mark.parametrize(
    ("line", "file"),
    [
        (f"{TRAIN} -e 1 -s a.h5", "a.h5"),
        (f"{TRAIN} -e 1 -o a.h5", "a.h5"),
        (f"{TRAIN} -e 1 --csv a.csv", "a.csv"),
        (f"{TRAIN} -e 2 -s new.h5 -H 2", "new_1.h5"),
        (f"{TRAIN} -e 1 -s new.h5 --keep-best", "new.last.h5"),
        (f"{TRAIN} -e 3 --model_file a.h5 -s b.h5", "b.h5"),
        (f"{TRAIN} -e 3 -s a.h5 --resume --csv b.csv", "b.csv"),
        (f"{TRAIN} -e 3 -s a.h5 --resume -o b.log.h5", "b.log.h5"),
        ("predict -b cpu a.h5 data/train.csv -o a.csv", "a.csv"),
        ("export a.h5 b.h5", "b.h5"),
        ("plot a.h5", "curves.png"),
        ("pack digits a.h5", "a.h5"),
    ],
)
def test_another_runs_file_is_replaced_only_with_overwrite(folder, line, file):
    if extra := {"export": "onnx", "plot": "matplotlib"}.get(line.split()[0]):
        pytest.importorskip(extra)
    before = contents()
    status, _, err = command(line)
    assert status == 1 and file in err and "--overwrite" in err
    assert contents() == before
    assert command(f"{line} --overwrite")[0] == 0
    assert Path(file).read_bytes() != before[Path(file)]


@pytest.mark.parametrize(
    "line",
    [
        f"{TRAIN} --csv data/train.csv",
        f"{TRAIN} --csv link.csv",
        f"{TRAIN} -s hard.csv",
        f"{TRAIN} -s new.h5 -o ./new.h5",
        f"{TRAIN} -s other.h5 -H 2 -o other_1.h5",
        f"{TRAIN} -s other.h5 --keep-best -o other.last.h5",
        f"{TRAIN} -e 3 --model_file a.h5 -o a.h5",
        "train -b cpu -e 3 -s a.h5 --resume --csv data/train.csv",
        "predict -b cpu a.h5 data/train.csv -o link.csv",
        "export a.h5 a.h5",
        "pack data data/train.csv",
    ],
)
def test_an_input_is_never_an_output_and_two_outputs_are_never_one(folder, line):
    before = contents()
    status, _, err = command(f"{line} --overwrite")
    assert status == 1 and "would overwrite" in err and "--overwrite" not in err
    assert contents() == before


def test_a_moved_run_resumes_with_logs_that_are_ahead_of_its_checkpoint(folder):
    resume = "train -b cpu -s a.h5 --resume -o a.log.h5 --csv a.csv -e"
    saved = Path("a.h5").read_bytes()
    assert command(f"{resume} 4")[0] == 0
    Path("a.h5").write_bytes(saved)  # as a kill would leave it
    assert command(f"{resume} 3")[0] == 0
    assert len(Path("a.csv").read_text().splitlines()) == 1 + 3


def test_a_fork_does_not_replace_an_earlier_fork(folder):
    fork = f"{TRAIN} --model_file a.h5 -s fork.h5 -e"
    assert [command(f"{fork} {epochs}")[0] for epochs in (4, 3)] == [0, 1]


def test_a_checkpoint_does_not_say_where_its_folder_is(trained):
    assert trained.name.encode() not in (trained / "a.h5").read_bytes()


@pytest.mark.parametrize("kind", [CSVLogCallback, SaveBestStateCallback])
def test_a_callback_replaces_a_foreign_file_only_if_told_to(cpu, tmp_path, kind):
    def fit(path, **options):
        callbacks = Callbacks(model, eval_set=small.data())
        callbacks.add_callback(kind(path, **options))
        small.fit(model, 1, callbacks)

    model, file = small.linear(), tmp_path / "mine"
    file.write_text("mine")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        fit(file)
    assert (model.step_index, file.read_text()) == (0, "mine")
    fit(file, overwrite=True)
    assert file.read_bytes() != b"mine"


def test_history_deletes_only_the_runs_own_checkpoints(cpu, tmp_path):
    model, path = small.linear(), tmp_path / "m.h5"
    small.fit(model, 2, Callbacks(model, save_path=path, history=2))
    (tmp_path / "m_0.h5").write_text("mine")
    model = Model(path)
    small.fit(model, 4, Callbacks(model, save_path=path, history=2))
    assert sorted(os.listdir(tmp_path)) == ["m.h5", "m_0.h5", "m_2.h5", "m_3.h5"]


def test_two_processes_cannot_claim_one_file(tmp_path):
    line = [sys.executable, "-m", "neonish", *TRAIN.split(), "-s", tmp_path / "run.h5"]
    with claim([Output("-s", tmp_path / "run.h5")]):
        done = subprocess.run(line, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1 and "another process is writing" in done.stderr
    assert not os.listdir(tmp_path)


def test_a_full_disk_under_the_output_file_loses_no_training(cpu, tmp_path, monkeypatch):
    def full(path, content):
        kept = memoryview(content)  # noqa: F841  as the traceback of a real write keeps it
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(Path, "write_bytes", full)
    model, files = small.linear(), {"save_path": tmp_path / "m.h5", "output_file": tmp_path / "o"}
    with pytest.raises(OSError, match="No space left") as error:
        small.fit(model, 9, Callbacks(model, serialize=9, **files))
    assert error.value.filename == str(tmp_path / "o")
    assert Model(tmp_path / "m.h5").epoch_index == 1

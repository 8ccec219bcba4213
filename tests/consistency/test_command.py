"""`neonish check`, and the reproducer that it writes."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest

from neonish import cli
from neonish.consistency import check
from neonish.consistency.reproducer import ATTRIBUTE, _read, replay, save_reproducer
from neonish.core.layout import CONTIGUOUS
from tests.conftest import start_backend
from tests.consistency import planting
from tests.consistency.problems import small_problem

SCRIPT = """
import numpy as np
from neonish.backends import current_backend
from tests.consistency.problems import small_problem

def broken():
    current_backend().override("relu", lambda x: np.maximum(x, 0.01))
    return small_problem()

def bare():
    return small_problem()[0]
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(SCRIPT)

    def run(*arguments):
        status = cli.main(["check", *arguments])
        printed = capsys.readouterr()
        return status, printed.out + printed.err

    return run


@pytest.mark.parametrize("data", [(), ("--data", "digits")])
def test_a_workload_passes(run, data):
    status, printed = run("mlp", "-b", "cpu", "-z", "4", "--steps", "2", "--json", *data)
    told = json.loads(printed)
    assert (status, told["ok"], len(told["steps"])) == (0, True, 2)


def test_a_checkpoint_is_checked_on_random_data(run, cpu):
    model, data, cost, optimizer = small_problem()
    model.fit(data, cost, optimizer, 1)
    model.save_params("model.h5")
    status, printed = run("model.h5", "-b", "cpu", "--steps", "1")
    assert status == 0 and "OK" in printed


def test_a_fault_gives_status_1_and_a_reproducer_that_replaces_no_file(run):
    for name in ("neonish-reproducer.h5", "neonish-reproducer-2.h5"):
        status, printed = run("net.py:broken", "-b", "cpu")
        assert status == 1 and "layer 'c1_Rectlin', fprop, relu" in printed and name in printed
    status, printed = run("neonish-reproducer.h5")
    assert status == 1 and "no kernel override:<lambda> here" in printed and "c1_Rectlin" in printed
    assert run("neonish-reproducer.h5", "-b", "cpu")[0] == 1


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("nothing", "neither a file nor"),
        ("net.py", "name the function"),
        ("net.py:missing", "no function 'missing'"),
        ("net.py:bare", "needs data"),
    ],
)
def test_a_bad_source_is_one_line(run, source, message):
    status, printed = run(source, "-b", "cpu")
    assert status == 1 and message in printed and printed.count("\n") == 1


@pytest.mark.parametrize(
    ("op", "layer"), [("conv2d", "c1"), ("convert", "out"), ("subtract", "out")]
)
def test_a_reproducer_shows_its_fault_only_where_the_kernel_has_it(mkl, tmp_path, op, layer):
    phase = "update" if op == "subtract" else "fprop"
    planting.plant(mkl, op, layer, phase, planting.scaled(1.01))
    fault = check(*small_problem(), backends=[mkl]).first
    save_reproducer(fault, tmp_path / "fault.h5")
    assert replay(tmp_path / "fault.h5", mkl).first == fault

    healthy = start_backend("mkl")
    planting.plant(healthy, op, layer, phase)
    report = replay(tmp_path / "fault.h5", healthy)
    assert report.ok and "does not show here" in str(report) and "numpy" in str(report)


def test_a_reproducer_names_no_folder(cpu, tmp_path, monkeypatch):
    monkeypatch.setattr(cpu, "describe", lambda: {"oneDNN": "3.2 (/home/a b/lib/libdnnl.so)"})
    planting.plant(cpu, "conv2d", "c1", "fprop", planting.scaled(2))
    save_reproducer(check(*small_problem(), backends=[cpu]).first, tmp_path / "fault.h5")
    with h5py.File(tmp_path / "fault.h5") as file:
        assert json.loads(file.attrs[ATTRIBUTE])["versions"]["oneDNN"] == "3.2 (libdnnl.so)"


def test_a_reproducer_of_version_1_replays(cpu):
    fault = replay(Path(__file__).parent / "files" / "reproducer-v1.h5").first
    assert (fault.step, fault.layer, fault.op) == (0, "c1_Rectlin", "relu")
    assert (fault.mismatch.got, fault.mismatch.expected) == (np.float32(0.01), 0)


def test_a_reproducer_up_to_version_3_calls_the_contiguous_layout_plain():
    path = Path(__file__).parent / "files" / "reproducer-v1.h5"
    with h5py.File(path) as file:
        assert json.loads(file.attrs[ATTRIBUTE])["kernel"]["layouts"] == [["plain", 1]]
    assert _read(path).layouts == (CONTIGUOUS,)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("blocked_product", "blocked_gemm"),
        ("convert:plain>blocked8", "convert:contiguous>blocked8"),
    ],
)
def test_a_reproducer_finds_a_kernel_that_was_renamed(old, new, tmp_path):
    path = shutil.copy(Path(__file__).parent / "files" / "reproducer-v1.h5", tmp_path)
    with h5py.File(path, "r+") as file:
        told = json.loads(file.attrs[ATTRIBUTE])
        told["kernel"]["name"] = old
        file.attrs[ATTRIBUTE] = json.dumps(told)
    assert _read(path).kernel == new


def test_a_reproducer_keeps_a_step_that_is_a_name(cpu, tmp_path):
    planting.plant(cpu, "conv_weight_grad", "c1", "bprop", lambda y: y.astype(np.float16))
    fault = check(*small_problem(), backends=[cpu]).first
    save_reproducer(replace(fault, step="eval"), tmp_path / "fault.h5")
    assert replay(tmp_path / "fault.h5").first.step == "eval"


@pytest.mark.parametrize(
    ("old", "new"), [('"groups": 1', '"groups": "1;}"'), ("[4, 4, 4, 4]", "[4, 4, 9, 9]")]
)
def test_a_damaged_reproducer_is_refused(cpu, tmp_path, old, new):
    planting.plant(cpu, "conv2d", "c1", "fprop", planting.scaled(2))
    save_reproducer(check(*small_problem(), backends=[cpu]).first, tmp_path / "fault.h5")
    with h5py.File(tmp_path / "fault.h5", "r+") as file:
        file.attrs[ATTRIBUTE] = file.attrs[ATTRIBUTE].replace(old, new)
    with pytest.raises(ValueError, match="not a usable reproducer"):
        replay(tmp_path / "fault.h5")

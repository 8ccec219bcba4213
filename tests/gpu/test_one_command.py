"""`python -m benchmarks.gpu`: how it spends its minutes, and what it reports."""

import json
import math
import sys
from types import SimpleNamespace

import pytest

from benchmarks import gpu
from benchmarks.gpu import NO_TIME, Outcome


@pytest.fixture
def finished(monkeypatch):
    """The names that get an outcome, in order. Here a task is the seconds that it takes."""
    now = [0.0]

    def attempt(needed, allowed):
        now[0] += min(needed, allowed)
        return Outcome("ok") if needed <= allowed else NO_TIME

    def run(parts, seconds):
        now[0] = 0
        outcomes = list(gpu.within_budget(parts, seconds))
        assert now[0] <= seconds
        return "".join(name for name, outcome in outcomes if outcome is not NO_TIME)

    monkeypatch.setattr(gpu, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(gpu, "attempt", attempt)
    return run


def test_a_budget_reaches_every_part_before_it_finishes_one(finished):
    parts = [({"a": 10, "b": 10, "c": 10, "d": 10}, 1), ({"x": 5}, 1), ({"y": 5}, 1)]
    assert finished(parts, math.inf) == "abcdxy"
    assert finished(parts, 45) == "abxyc"
    assert finished(parts, 0) == ""


def test_an_item_that_hangs_leaves_time_for_the_others(finished):
    assert finished([({"a": math.inf}, 1), ({"x": 5}, 2), ({"y": 5}, 1)], 60) == "xy"


def test_a_command_is_stopped_when_its_time_is_up(tmp_path):
    endless = sys.executable, "-c", "import signal; signal.pause()"
    assert gpu.attempt(lambda: gpu.run(tmp_path / "endless.log", *endless), 0.05) is NO_TIME


@pytest.mark.parametrize(
    ("code", "minutes", "row", "status"),
    [("print(1)", 5, "ok       1", 0), ("exit('no')", 5, "FAILED   no", 1), ("", 0, "no time", 2)],
)
def test_the_table_and_the_status(monkeypatch, tmp_path, capsys, code, minutes, row, status):
    def part(args):
        yield gpu.command(args, "one", sys.executable, "-c", code)

    card, saved = SimpleNamespace(describe=lambda: {"card": "none"}), tmp_path / "rows.json"
    monkeypatch.setattr(gpu, "create_backend", lambda name: card)
    monkeypatch.setattr(gpu, "PARTS", {"part": (part, 1)})
    words = "gpu", "--minutes", minutes, "--logs", tmp_path, "--json", saved
    monkeypatch.setattr(sys, "argv", list(map(str, words)))
    assert gpu.main() == status
    assert f"one  {row}" in capsys.readouterr().out
    assert status == 2 or json.loads(saved.read_text())["rows"][0]["what"] == "one"


def test_every_part_has_items_with_names_of_their_own(tmp_path):
    workloads = list(gpu.networks.WORKLOADS)
    args = SimpleNamespace(logs=tmp_path, data_dir=None, workloads=workloads)
    names = [[name for name, _ in part(args)] for part, _ in gpu.PARTS.values()]
    assert all(names) and len(set().union(*names)) == sum(map(len, names))

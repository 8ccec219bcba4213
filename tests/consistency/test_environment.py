"""Reports say what a bug report needs, and `bench` takes the models that `check` takes."""

import json
import pickle

import pytest

import neonish
from neonish import NumericalError, cli
from neonish.backends import gen_backend
from neonish.backends.mkl.machine import cpu_field
from neonish.consistency import Environment, Fault
from tests.consistency.problems import fit, small_problem

SCRIPT = """
from neonish.backends import gen_backend
from tests.consistency.problems import small_problem as build

def on_cpu():
    gen_backend("cpu")
    return build()
"""
FLAGS = "-b", "mkl", "--threads", "3", "-r", "7"
QUICKLY = {"check": ("--steps", "1"), "bench": ("--iterations", "1", "--skip", "0")}


@pytest.fixture
def run(mkl, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(SCRIPT)

    def run(command, *arguments):
        assert cli.main([command, *arguments, *QUICKLY[command]]) == 0
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("command", ["check", "bench"])
def test_the_commands_name_their_environment(run, mkl, command):
    expected = {
        "version": neonish.__version__,
        "backend": "mkl",
        "precision": "fp32",
        "device": cpu_field("model name") or Environment.of(mkl).device,
        "instruction_set": f"{mkl.isa.name} ({mkl.lanes} lanes)",
        "threads": 3,
        "batch_size": 4,
        "seed": 7,
    }
    told = json.loads(run(command, "net.py:build", *FLAGS, "--json"))
    if command == "check":
        assert told["environments"] == {"mkl": expected}
    else:
        assert told["backends"]["mkl"]["environment"] == expected
    assert str(Environment(**expected)) in run(command, "net.py:build", *FLAGS).splitlines()


def test_benchmark_shows_its_environment(caplog):
    gen_backend("cpu", rng_seed=5, datatype="float64")
    model, data, cost, optimizer = small_problem()
    model.benchmark(data, cost=cost, optimizer=optimizer, niterations=1)
    assert caplog.messages[-1].startswith(f"neonish {neonish.__version__}, backend cpu, fp64, ")
    assert caplog.messages[-1].endswith("batch 4, seed 5")


def test_bench_times_a_checkpoint_on_each_backend(run):
    problem = small_problem()
    fit(problem)
    problem[0].save_params("model.h5")
    told = json.loads(run("bench", "model.h5", "-b", "cpu,mkl", "-z", "4", "--json"))
    assert told["batch_size"] == 4
    assert [one["environment"]["backend"] for one in told["backends"].values()] == ["cpu", "mkl"]


def test_bench_times_the_backend_that_it_was_asked_for(run):
    told = json.loads(run("bench", "net.py:on_cpu", *FLAGS, "--json"))
    assert told["backends"]["mkl"]["environment"]["backend"] == "mkl"


def test_an_error_carries_its_environment_to_other_workers(cpu):
    error = NumericalError("wrong", "eval", environment=Environment.of(cpu, 8))
    received = pickle.loads(pickle.dumps(error))
    assert str(received) == f"wrong\n{Environment.of(cpu, 8)}" and received.step == "eval"


@pytest.mark.parametrize(("step", "start"), [(0, "step 0, "), ("eval", "eval, "), (None, "")])
def test_a_fault_is_placed_by_step_or_by_call(step, start):
    fault = Fault("mkl", step, "c1", "fprop", "conv2d", "direct", "conv2d", "kernel", "wrong")
    assert fault.place == f"{start}layer 'c1', fprop, conv2d on mkl"

"""The audit of `fit`, which sees the faults that leave every number finite."""

import itertools

import numpy as np
import pytest

from neonish import NumericalError
from neonish.checking import audit as audits
from tests.consistency import planting
from tests.consistency.problems import failure, fit, small_problem
from tests.runs.small import everything


def test_the_audit_catches_what_is_wrong_from_the_start(backend):
    problem = small_problem()
    problem[0].initialize(problem[1])
    weights = [param.get() for param in problem[0].parameters()]
    backend.override("relu", lambda x: np.maximum(x, 0) * 1.001)
    assert failure(problem)[1] == (0, "c1_Rectlin", "fprop", "backend")
    assert all(map(np.array_equal, weights, (param.get() for param in problem[0].parameters())))
    assert len(fit(problem, audit=False)) == 3


@pytest.mark.parametrize("inference", [False, True])
def test_a_benchmark_is_audited_too(cpu, inference):
    model, data, cost, optimizer = small_problem()
    cpu.override("relu", lambda x: np.maximum(x, 0) * 1.001)
    with pytest.raises(NumericalError, match="c1_Rectlin"):
        model.benchmark(data, inference, cost, optimizer, niterations=1)


def test_the_audit_changes_no_bit(make_backend):
    runs = []
    for audit in (False, True, 0.99, 1):
        make_backend()
        problem = small_problem(10)
        runs.append((fit(problem, audit=audit), everything(problem[0])))
    assert all(run == runs[0] for run in runs)


def test_audit_1_sees_a_small_fault_on_the_step_that_it_starts(cpu):
    problem, broken = small_problem(8), []
    cpu.override("relu", lambda x: np.maximum(x, 0) * (1.001 if broken else 1))
    fit(problem)
    broken.append(True)
    assert failure(problem, epochs=2, audit=1)[1] == (2, "c1_Rectlin", "fprop", "backend")


def test_the_rotation_reaches_a_late_fault_within_its_share_of_time(cpu, monkeypatch):
    """On a clock of its own, on which a step takes 100 ms and the look at a node 1 ms."""
    now, looks = [0.0], []
    fault, launches = audits.Inspection.fault, itertools.count()

    def timed_fault(*args):
        now[0] += 1e-3
        looks.append(now[0])
        return fault(*args)

    def timed_step(y):
        now[0] += 0.1
        return y * (1.001 if next(launches) >= 20 else 1)

    for module in ("checking.audit", "checking.inspection", "training.guard"):
        monkeypatch.setattr(f"neonish.{module}.perf_counter", lambda: now[0])
    monkeypatch.setattr(audits.Inspection, "fault", timed_fault)
    planting.plant(cpu, "matmul", "fc1", "bprop", timed_step)
    problem = planting.workload(cpu, "mlp", batches=200)
    problem[3].learning_rate = 1e-3
    error, facts = failure(problem)
    assert facts[1:] == ("fc1", "bprop", "backend") and 20 <= error.step < 100
    in_rotation = sum(moment > 0.6 for moment in looks) * 1e-3
    assert 0.005 < in_rotation / now[0] < 0.02


def test_many_short_fits_add_up_to_a_turn_of_the_rotation(cpu, monkeypatch):
    """A step takes 10 ms on the clock, so that a turn is due after some 70 of them."""
    now = [0.0]

    def timed_step(y):
        now[0] += 0.01
        return y * (1.001 if now[0] > 0.2 else 1)

    for module in ("checking.audit", "checking.inspection", "training.guard"):
        monkeypatch.setattr(f"neonish.{module}.perf_counter", lambda: now[0])
    planting.plant(cpu, "matmul", "fc1", "bprop", timed_step)
    problem = planting.workload(cpu, "mlp", batches=10)
    problem[3].learning_rate = 1e-3
    with pytest.raises(NumericalError, match="fc1") as caught:
        for epochs in range(1, 10):
            fit(problem, epochs)
    assert caught.value.blame == "backend" and caught.value.step > 60


def test_the_audit_keeps_its_copies_in_spent_memory_and_restores_from_there(mkl, monkeypatch):
    problem = planting.workload(mkl, "mnist-cnn")
    monkeypatch.setattr(audits, "_LATE_BYTES", 1024)
    snapshots, run = [], audits.Audit.run

    def recording(audit, plan, step, before, suspects):
        snapshots.append((before, plan.stages[0].outputs[0].buffer.owner))
        return run(audit, plan, step, before, suspects)

    monkeypatch.setattr(audits.Audit, "run", recording)
    layer = problem[0].parameters()[0].layer
    planting.plant(mkl, "multiply", layer, "update", planting.scaled(1.5))
    weights = [param.get() for param in problem[0].parameters()]
    assert failure(problem)[1] == (0, layer, "update", "backend")
    for param, old in zip(problem[0].parameters(), weights, strict=True):
        np.testing.assert_array_equal(param.get(), old)
    before, arena = snapshots[0]
    assert any(copy.owner is arena for copy in before.buffers.values())

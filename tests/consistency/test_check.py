"""`neonish.check`: it passes what is right, names what is wrong, and changes nothing."""

import numpy as np
import pytest

from neonish.consistency import check
from neonish.testing import assert_consistent
from tests.conftest import start_backend
from tests.consistency import planted_faults, planting
from tests.consistency.problems import small_problem
from tests.consistency.random_models import AWKWARD, alarm, awkward_alarm
from tests.mkl.support import start
from tests.runs.small import everything


def test_backends_run_in_lock_step_with_the_costs_of_training(cpu):
    model, data, cost, optimizer = small_problem()
    report = check(model, data, cost, optimizer, backends=["cpu", start_backend("mkl")])
    assert report.ok and report.first is None
    trained = model.fit(data, cost, optimizer, 1).costs
    assert [step.costs["cpu"] for step in report.steps] == trained
    assert [step.costs["mkl"] for step in report.steps] == pytest.approx(trained, rel=1e-5)
    assert [step.float64 for step in report.steps] == pytest.approx(trained, rel=1e-5)
    assert str(report).split("\n\n")[1].split()[:4] == ["step", "float64", "cpu", "mkl"]


def test_a_trained_model_is_left_as_it_was(cpu):
    model, data, cost, optimizer = small_problem()
    model.fit(data, cost, optimizer, 1)
    model.hybridize()(next(data.batches())[0])
    model.get_outputs(data)
    before = everything(model)
    report = check(model, data, backends=["cpu"], steps=4)
    assert [step.step for step in report.steps] == [3, 4, 5, 6]
    assert everything(model) == before and model.be is cpu and model.step_index == 3


def test_a_users_kernel_is_checked_like_any_other(backend):
    backend.override("relu", lambda x: np.maximum(x, 0))
    assert_consistent(*small_problem(), backends=[backend], steps=1)

    backend.override("relu", lambda x: np.maximum(x, 0) * 1.001)
    fault = check(*small_problem(), backends=[backend]).first
    assert (fault.step, fault.layer, fault.phase, fault.op) == (0, "c1_Rectlin", "fprop", "relu")
    assert fault.kernel == "override:<lambda>"
    assert fault.mismatch.got == pytest.approx(fault.mismatch.expected * 1.001, rel=1e-6)
    with pytest.raises(AssertionError, match=r"(?s)c1_Rectlin.*worst element.*should be.*within"):
        assert_consistent(*small_problem(), backends=[backend])


def test_a_step_that_is_not_finite_ends_the_check_without_a_fault(backend):
    model, data, cost, optimizer = small_problem()
    x, labels = next(data.batches())
    x = np.where(x > 2, np.nan, x)
    report = check(model, [(x, labels)], cost, optimizer, [backend])
    assert report.ok and len(report.steps) == 1 and "not finite" in str(report)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "steps must be"),
        ({"backends": []}, "is empty"),
        ({"backends": ["tpu"]}, "no backend 'tpu'"),
        ({"cost": None}, "no cost"),
    ],
)
def test_bad_arguments_are_named(cpu, options, message):
    model, data, cost, _ = small_problem()
    with pytest.raises(ValueError, match=message):
        check(model, data, **{"cost": cost, "backends": ["cpu"], **options})


QUICK = [f for f in planted_faults.FAULTS if f.workload == "mlp"]


@pytest.mark.parametrize("planted", QUICK, ids=lambda planted: planted.what)
def test_a_planted_fault_is_caught_in_its_layer_and_phase(mkl, planted):
    fault, is_right = planted_faults.try_out(planted, mkl)
    assert is_right, fault


def test_a_kernel_that_is_wrong_only_in_a_replay_is_found(cpu):
    planting.plant_race(cpu, "conv2d", "c1", "fprop")
    fault = check(*small_problem(), backends=[cpu]).first
    assert (fault.kind, fault.layer, fault.phase) == ("replay", "c1", "fprop")


def test_a_wrong_pass_is_named(cpu):
    planting.plant_pass(cpu, "batch_norm", "c1_bnorm", planting.with_attrs(eps=0.0))
    fault = check(*small_problem(), backends=[cpu]).first
    assert (fault.kind, fault.kernel, fault.layer) == ("rewrite", "planted_rewrite", "c1_bnorm")


@pytest.mark.parametrize("seed", range(3))
def test_a_random_model_raises_no_alarm(make_backend, seed):
    assert alarm(make_backend(rng_seed=seed), seed) is None


def test_winograds_error_in_a_tap_that_sees_mostly_padding_is_no_alarm(monkeypatch):
    assert alarm(start("avx2", monkeypatch, rng_seed=367, threads=2), 367) is None


@pytest.mark.parametrize("seed", [*range(len(AWKWARD)), 91])
def test_a_healthy_but_awkward_run_raises_no_alarm(seed):
    assert awkward_alarm(start_backend("mkl", rng_seed=seed), seed) is None

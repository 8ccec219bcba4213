"""The guard of `fit`: a bad step changes nothing, and is blamed on what caused it."""

import warnings

import numpy as np
import pytest

import neonish
from neonish.backends.cpu import CpuBackend
from neonish.core.context import set_default_backend
from neonish.data import ArrayIterator
from neonish.optimizers.schedules import Progress
from tests.consistency import planting
from tests.consistency.problems import failure, fit, small_problem, with_batches
from tests.runs.small import everything


def first_steps(count, samples=12):
    """The state of a healthy run after so many steps."""
    model, data, cost, optimizer = small_problem(samples)
    model.fit(list(data.batches())[:count], cost, optimizer, 1)
    return everything(model)


class SlowToReport(CpuBackend):
    """Like a GPU, it is several steps ahead of its reports."""

    is_synchronous = False

    def read_later(self, tensor):
        pending = super().read_later(tensor)
        pending.ready = lambda: False
        return pending


def lagging():
    backend = SlowToReport(rng_seed=0)
    set_default_backend(backend)
    return backend


def test_a_step_long_after_the_audited_ones_is_guarded_too(make_backend):
    make_backend()
    problem = with_batches(small_problem(40), lambda batches: batches[8][0][3].fill(np.nan))
    error, facts = failure(problem, audit=1e-6)
    assert (facts[0], facts[3], error.row) == (8, "data", 3)
    make_backend()
    assert everything(problem[0]) == first_steps(8, samples=40)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_bad_data_is_blamed_by_row_and_changes_nothing(make_backend, bad):
    make_backend()
    problem = with_batches(small_problem(), lambda batches: batches[2][0][3, 1, 2].put(4, bad))
    error, facts = failure(problem)
    assert (facts[0], facts[3], error.row) == (2, "data", 3) and "c1" in error.layer
    assert "row 3" in str(error) and "[1, 2, 4]" in str(error)
    make_backend()
    assert everything(problem[0]) == first_steps(2)


def test_a_bad_sample_is_found_in_shuffled_data(cpu):
    model, data, cost, optimizer = small_problem()
    x, labels = (np.concatenate(part) for part in zip(*data.batches(), strict=True))
    x[9, 0, 0, 0] = np.nan
    data = ArrayIterator(x, labels, nclass=3, batch_size=5, shuffle=True)
    assert "row 9 of the data" in str(failure((model, data, cost, optimizer))[0])


def test_a_model_that_blows_up_is_blamed_with_its_learning_rate(backend):
    problem = planting.workload(backend, "mlp")
    problem[3].learning_rate = 1e12
    error, facts = failure(problem, epochs=5)
    assert facts[3] == "model" and "learning rate" in str(error) and error.layer
    assert all(np.isfinite(param.get()).all() for param in problem[0].parameters())


def test_a_wrong_update_is_not_taken_for_a_wrong_model(backend):
    problem = planting.workload(backend, "mlp")
    # This is wrong only in committed steps, and by the first cancelled one, all is infinite.
    planting.plant(backend, "multiply", "fc1", "update", lambda y: np.where(y != 0, np.inf, y))
    _, facts = failure(problem, audit=False)
    assert facts[1:] == ("fc1", "update", "backend")


@pytest.mark.parametrize("factor", [np.nan, 300])
def test_a_nan_or_a_jump_is_traced_to_its_kernel(backend, factor):
    problem = small_problem(40)
    planting.plant(
        backend, "linear", "out", "fprop", planting.from_launch(7, planting.scaled(factor))
    )
    error, facts = failure(problem, audit=False)
    layers = "out+out_bias" if backend.name == "mkl" else "out"  # which fuses the bias
    assert facts == (7, layers, "fprop", "backend") and error.fault.op == "linear"


def test_a_fault_that_does_not_repeat_is_the_backends(cpu):
    planting.plant(cpu, "linear", "out", "fprop", planting.only_launch(1, planting.scaled(np.nan)))
    error, _ = failure(small_problem(), audit=False)
    assert (error.step, error.blame) == (1, "backend") and "does not repeat" in str(error)


def test_an_innocent_spike_is_kept_with_the_steps_behind_it(monkeypatch):
    def spike(batches):
        batches[12][0][...] *= 100

    def run():
        problem = planting.workload(lagging(), "mlp", batches=24)
        return fit(with_batches(problem, spike), audit=False)

    replays, diagnose = [], neonish.training.guard.diagnose
    monkeypatch.setattr(
        "neonish.training.guard.diagnose", lambda *a: replays.append(a[2]) or diagnose(*a)
    )
    guarded = run()
    assert replays[0] == 12 and guarded[12] > 20
    monkeypatch.setattr("neonish.training.guard.SPIKE_FACTOR", 1e30)
    assert guarded == run()


def test_a_spike_is_judged_by_the_limit_that_it_ran_under():
    """While step 14 waits for its turn, the report of step 12 raises the limit above its cost."""
    problem = planting.workload(lagging(), "mlp", batches=16)
    problem[3].learning_rate = 0

    def harder(batches):
        batches[12:15] = [(batches[0][0] * factor, batches[0][1]) for factor in (10, 1, 22)]

    costs = fit(with_batches(problem, harder), audit=False)
    assert costs[12] < 3.25 * max(costs[:12]) < costs[14] < 3 * costs[12]


def test_steps_that_ran_ahead_of_a_refused_one_change_nothing():
    lagging()
    problem = with_batches(small_problem(40), lambda batches: batches[4][0].put(0, np.nan))
    assert failure(problem)[0].step == problem[0].step_index == 4
    lagging()
    assert everything(problem[0]) == first_steps(4, samples=40)


def test_a_label_out_of_range_is_named(backend):
    with pytest.raises(ValueError, match="label 7 in row 2"):
        fit(with_batches(small_problem(), lambda batches: batches[1][1].put(2, 7)))


@pytest.mark.parametrize("fault", ["kernel", "late", "pass"])
def test_fallback_ends_with_the_costs_of_a_healthy_run(make_backend, fault):
    make_backend()
    healthy = fit(small_problem(18))
    backend, audit = make_backend(), 1 if fault == "pass" else True
    if fault == "kernel":
        backend.override("relu", lambda x: np.maximum(x, 0.1))
    elif fault == "late":
        planting.plant(
            backend, "conv2d", "c1", "fprop", planting.from_launch(3, lambda y: y * np.nan)
        )
    else:
        planting.plant_pass(backend, "batch_norm", "c1_bnorm", planting.with_attrs(eps=1.0))
    with pytest.warns(RuntimeWarning, match=r"(?s)layer 'c1.*goes on without"):
        costs = fit(small_problem(18), audit=audit, on_fault="fallback")
    assert costs == pytest.approx(healthy, rel=1e-5)


def test_fallback_does_not_excuse_the_data(cpu):
    problem = with_batches(small_problem(), lambda batches: batches[1][0].put(0, np.nan))
    assert failure(problem, on_fault="fallback")[0].blame == "data"


@pytest.mark.parametrize("options", [{"audit": 2}, {"audit": "yes"}, {"on_fault": "ignore"}])
def test_bad_options_are_refused(cpu, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        fit(small_problem(), **options)


@pytest.mark.parametrize(("conversion_ms", "warns"), [(1000.0, True), (1.1, False)])
def test_conversions_over_a_fifth_of_a_step_are_a_slow_path(mkl, conversion_ms, warns):
    problem, time_ms = small_problem(32), mkl.time_ms
    problem[0].initialize(problem[1])

    def timed(groups):
        time_ms(groups)
        plan = (
            problem[0]
            .training_step(*problem[2:])
            .prepare(next(problem[1].batches()), Progress())[0]
            .plan
        )
        converts = [list(one.calls) for one in plan.launchers if one.node.op == "convert"]
        return [conversion_ms if calls in converts else 50.0 for calls in groups]

    mkl.time_ms = timed
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(problem, audit=False)
    assert ["layout conversions take" in str(w.message) for w in caught] == [True] * warns

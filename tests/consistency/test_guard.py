"""The guard and the audit of `fit`."""

import warnings
from dataclasses import replace

import numpy as np
import pytest

import neonish
from neonish import NumericalError
from neonish.backends.cpu import CpuBackend
from neonish.backends.known_answers import require_known_answers
from neonish.backends.mkl import machine
from neonish.consistency import audit as audits
from neonish.core.context import set_default_backend
from neonish.data import ArrayIterator
from tests.consistency import planting
from tests.consistency.test_check import small_problem, state_of


def fit(problem, epochs=1, **options):
    model, data, cost, optimizer = problem
    return model.fit(data, cost, optimizer, epochs, **options).costs


def failure(problem, epochs=1, **options):
    with pytest.raises(NumericalError) as caught:
        fit(problem, epochs, **options)
    error = caught.value
    return error, (error.step, error.layer, error.phase, error.blame)


def with_batches(problem, change):
    model, data, cost, optimizer = problem
    batches = [(np.array(x), np.array(t)) for x, t in data.batches()]
    change(batches)
    return model, batches, cost, optimizer


def first_steps(count, samples=12):
    """The state of a healthy run after so many steps."""
    problem = with_batches(
        small_problem(samples), lambda batches: batches.__delitem__(slice(count, None))
    )
    fit(problem)
    return state_of(problem[0])


class SlowToReport(CpuBackend):
    """Like a GPU, it is several steps ahead of its reports."""

    def read_later(self, tensor):
        pending = super().read_later(tensor)
        pending.ready = lambda: False
        return pending


def lagging():
    backend = SlowToReport(rng_seed=0)
    set_default_backend(backend)
    return backend


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_bad_data_is_blamed_by_row_and_changes_nothing(make_backend, bad):
    make_backend()
    problem = with_batches(small_problem(), lambda batches: batches[2][0][3, 1, 2].put(4, bad))
    error, facts = failure(problem)
    assert (facts[0], facts[3], error.row) == (2, "data", 3) and "c1" in error.layer
    assert "row 3" in str(error) and "[1, 2, 4]" in str(error)
    make_backend()
    assert state_of(problem[0]) == first_steps(2)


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
    # This is wrong only when the gate is open, and by the time it closes, all is infinite.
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
    def run():
        backend = lagging()
        problem = planting.workload(backend, "mlp", batches=24)
        return fit(with_batches(problem, lambda b: b[12][0].__imul__(100)), audit=False)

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
    assert state_of(problem[0]) == first_steps(4, samples=40)


def test_a_label_out_of_range_is_named(backend):
    with pytest.raises(ValueError, match="label 7 in row 2"):
        fit(with_batches(small_problem(), lambda batches: batches[1][1].put(2, 7)))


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
        runs.append((fit(problem, audit=audit), state_of(problem[0])))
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
    fault, launches = audits.Inspection.fault, iter(range(10**6))

    def timed_fault(*args):
        now[0] += 1e-3
        looks.append(now[0])
        return fault(*args)

    def timed_step(y):
        now[0] += 0.1
        return y * (1.001 if next(launches) >= 20 else 1)

    for module in ("consistency.audit", "consistency.inspection"):
        monkeypatch.setattr(f"neonish.{module}.perf_counter", lambda: now[0])
    monkeypatch.setattr(audits.Inspection, "fault", timed_fault)
    planting.plant(cpu, "matmul", "fc1", "bprop", timed_step)
    problem = planting.workload(cpu, "mlp", batches=200)
    problem[3].learning_rate = 1e-3
    error, facts = failure(problem)
    assert facts[1:] == ("fc1", "bprop", "backend") and 20 <= error.step < 100
    in_rotation = sum(moment > 0.6 for moment in looks) * 1e-3
    assert 0.005 < in_rotation / now[0] < 0.02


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
        planting.plant_pass(backend, "batch_norm", "c1_bnorm", planted_eps)
    with pytest.warns(RuntimeWarning, match=r"(?s)layer 'c1.*goes on without"):
        costs = fit(small_problem(18), audit=audit, on_fault="fallback")
    assert costs == pytest.approx(healthy, rel=1e-5)


def planted_eps(node):
    return replace(node, attrs={**node.attrs, "eps": 1.0})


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
            problem[0].training_step(*problem[2:]).prepare(next(problem[1].batches()), None)[0].plan
        )
        converts = [list(one.calls) for one in plan.launchers if one.node.op == "convert"]
        return [conversion_ms if calls in converts else 50.0 for calls in groups]

    mkl.time_ms = timed
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(problem, audit=False)
    assert ["layout conversions take" in str(w.message) for w in caught] == [True] * warns


def test_a_broken_install_is_refused():
    class Broken(CpuBackend):
        def describe(self):
            return {"libfoo": "0.9"}

    backend = Broken()
    backend.override("relu", np.nan_to_num)
    with pytest.raises(neonish.BackendUnavailable, match=r"known-answer test: relu.*libfoo 0\.9"):
        require_known_answers(backend)
    backend.override("relu", None)
    assert require_known_answers(backend) is backend


@pytest.mark.parametrize(("library", "kernel"), [("oneMKL", "mkl:"), ("oneDNN", "onednn:")])
def test_the_known_answers_ask_each_of_mkls_libraries(mkl, library, kernel, monkeypatch):
    if library in mkl.missing:
        pytest.skip(f"mkl runs without {library}")
    monkeypatch.setattr("neonish.backends.known_answers._passed", set())
    monkeypatch.setattr(machine, "cpu_field", lambda name: "Intel")  # on others, oneDNN does all
    chosen, choose = [], mkl.kernel_for
    mkl.kernel_for = lambda *given: chosen.append(choose(*given)) or chosen[-1]
    mkl._chosen.clear()
    require_known_answers(mkl)
    assert any(one.name.startswith(kernel) for one in chosen)


def test_the_audit_keeps_its_copies_in_spent_memory_and_restores_from_there(mkl, monkeypatch):
    problem = planting.workload(mkl, "mnist-cnn")
    monkeypatch.setattr(audits, "_LATE_BYTES", 1024)
    snapshots, run = [], audits.Audit.run

    def recording(audit, program, step, share, before, suspects):
        snapshots.append((before, program.results[0].buffer.owner))
        return run(audit, program, step, share, before, suspects)

    monkeypatch.setattr(audits.Audit, "run", recording)
    layer = problem[0].parameters()[0].layer
    planting.plant(mkl, "multiply", layer, "update", planting.scaled(1.5))
    weights = [param.get() for param in problem[0].parameters()]
    assert failure(problem)[1] == (0, layer, "update", "backend")
    for param, old in zip(problem[0].parameters(), weights, strict=True):
        np.testing.assert_array_equal(param.get(), old)
    before, arena = snapshots[0]
    assert any(copy.owner is arena for copy in before.buffers.values())

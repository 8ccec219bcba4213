"""`Model.benchmark`, `Benchmark` and `neonish bench`. No test depends on how fast anything is."""

import json

import numpy as np
import pytest

from neonish.benchmark import Benchmark, benchmark, format_profile, measure
from neonish.cli import main
from neonish.data import ArrayIterator
from neonish.layers import Affine, Conv, Dropout, GeneralizedCost, Pooling
from neonish.models import Model
from neonish.optimizers import Adam
from neonish.transforms import CrossEntropyMulti, Rectlin, Softmax
from tests.runs.small import everything


def setup(labels=(0, 1, 2, 0, 1, 2, 0, 1, 2, 0)):
    images = np.random.default_rng(0).normal(size=(10, 3, 6, 6))
    model = Model(
        [
            Conv((3, 3, 8), batch_norm=True, activation=Rectlin(), name="c1"),
            Pooling(2, name="p1"),
            Dropout(0.5, name="drop"),
            Affine(3, activation=Softmax(), name="out"),
        ]
    )
    data = ArrayIterator(
        images, np.array(labels), nclass=max(labels) + 1, batch_size=4, shuffle=True
    )
    return model, data, {"cost": GeneralizedCost(CrossEntropyMulti()), "optimizer": Adam()}


def test_training_goes_on_as_if_there_had_been_no_benchmark(make_backend):
    def train(interlude):
        make_backend(deterministic=True)
        model, data, recipe = setup()
        costs = []
        for epochs in (1, 2):
            interlude(model, data, **recipe)
            costs += model.fit(data, **recipe, num_epochs=epochs).costs
        return costs, everything(model)

    timed = train(lambda *args, **recipe: benchmark(*args, **recipe, niterations=2, layers=True))
    np.testing.assert_equal(timed, train(lambda *args, **recipe: None))


def test_nothing_is_left_behind_after_an_error(cpu):
    model, data, recipe = setup(labels=(0, 1, 2, 0, 1, 2, 0, 3, 2, 0))
    model.initialize(data)
    before = everything(model)
    with pytest.raises(ValueError, match="label 3"):
        benchmark(model, data, **recipe)
    np.testing.assert_equal(everything(model), before)


def test_the_table_is_neons(cpu, caplog):
    model, data, recipe = setup()
    table = model.benchmark(data, **recipe, niterations=3)
    assert list(table) == ["fprop", "bprop", "iteration"]
    assert list(table["fprop"]) == ["mean", "median", "min", "max"]
    assert table["iteration"]["mean"] == pytest.approx(
        table["fprop"]["mean"] + table["bprop"]["mean"]
    )
    rule, header, _, first = caplog.messages[:4]
    assert rule == "-" * 85 and len(first) == 85 and first.startswith("| fprop       |  ")
    assert header.startswith("|    Func     |    Mean     |   Median    |     Min     |")
    assert list(model.benchmark(data, inference=True, niterations=1)) == ["fprop"]


def test_the_profile_accounts_for_every_call_and_flop(backend, monkeypatch):
    """With a clock that takes 1 ms for each call."""
    monkeypatch.setattr(backend, "time_ms", lambda groups: [len(calls) for calls in groups])
    model, data, recipe = setup()
    timings = measure(model, data, **recipe, niterations=3, layers=True)
    profile = timings.profile()
    assert timings.batch_size == 4
    assert [sum(row["ms"] for row in profile)] * 3 == timings.steps["iteration"]
    convolution, product = 2 * 4 * 8 * 16 * 27, 2 * 4 * 32 * 3
    flops = sum((row["gflops"] or 0) * row["ms"] * 1e6 for row in profile)
    assert flops == pytest.approx(2 * convolution + 3 * product)  # the images need no gradient
    assert profile[0]["layer"].startswith("c1")


def test_the_profile_gives_each_rate_as_a_share_of_the_fma_peak(mkl, monkeypatch):
    """With a clock that takes 2 ms for each call."""
    monkeypatch.setattr(mkl, "time_ms", lambda groups: [2 * len(calls) for calls in groups])
    model, data, recipe = setup()
    timings = measure(model, data, **recipe, niterations=1, layers=True)
    fmas = mkl.threads * 2**20 * {16: 12, 32: 24}[mkl.isa.registers] * mkl.lanes
    assert timings.peak_gflops == pytest.approx(fmas / 1e6)
    first = timings.profile()[0]
    assert first["share_of_peak"] == pytest.approx(first["gflops"] / timings.peak_gflops)
    assert f"The FMA peak is {fmas / 1e6:.0f} GFLOP/s." in format_profile(timings)


def test_benchmark_objects_give_each_steps_times(cpu):
    model, data, recipe = setup()
    with pytest.raises(ValueError, match="give a cost and an optimizer"):
        Benchmark(model).time(data)
    model.cost, model.optimizer = recipe.values()
    stats = Benchmark(model).time(data, niterations=5)
    assert {"data_loading", "fprop", "bprop", "iteration", "fprop c1", "bprop p1"} <= set(stats)
    assert {len(times) for times in stats.values()} == {5}
    lines = []
    summary = Benchmark.print_stats(stats, [np.median], lines.append, nskip=2)
    assert summary["fprop"] == {"median": np.median(stats["fprop"][2:])}
    assert len(lines) == len(stats) + 4 and len(set(map(len, lines))) == 1
    with pytest.raises(ValueError, match="leaves no step"):
        Benchmark.print_stats(stats, nskip=5)


def test_the_command(backend, capsys):
    command = ["bench", "--model", "mlp", "-b", backend.name, "-z", "4", "--iterations", "2"]
    assert main([*command, "--layers"]) == 0
    text = capsys.readouterr().out
    assert (
        f"mlp on {backend.name}, batch 4" in text and "| iteration " in text and "GFLOP/s" in text
    )
    assert main([*command, "--layers", "--inference", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)["backends"][backend.name]
    assert list(found["times_ms"]) == ["fprop"]
    assert {row["phase"] for row in found["layers"]} == {"fprop"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["-b", "cpu,tpu"], "no backend 'tpu'"), (["--model", "vgg"], "'vgg' is neither a file")],
)
def test_the_command_refuses_before_it_times(capsys, flags, message):
    assert main(["bench", *flags]) == 1
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out

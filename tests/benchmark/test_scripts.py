"""The scripts of benchmarks/ run, and their peers do the same work as we do."""

import json
import os
import re
import sys

import numpy as np
import pytest

from benchmarks import exchange, harness, networks, scaling, sparse, train_step
from benchmarks.runners import ours
from neonish.core.trace import trace
from neonish.initializers import Initializer

FOLDER = harness.ROOT / "benchmarks"
SCRIPTS = sorted(path.stem for path in FOLDER.glob("*.py") if "def main(" in path.read_text())


@pytest.mark.parametrize("name", SCRIPTS)
def test_each_script_is_listed_and_has_help(monkeypatch, capsys, name):
    assert re.search(rf"^\| `{name}\b", (FOLDER / "README.md").read_text("utf-8"), re.MULTILINE)
    monkeypatch.setattr(sys, "argv", [name, "--help"])
    script = pytest.importorskip(f"benchmarks.{name}")  # some import their peers
    with pytest.raises(SystemExit):
        script.main()
    assert capsys.readouterr().out.startswith("usage: ")


@pytest.mark.parametrize("script", [exchange, sparse])
def test_a_script_without_contenders_does_what_its_header_says(monkeypatch, script):
    def stop(name, threads=None, **options):
        raise SystemExit(f"{threads} threads, {os.environ.get('NEONISH_ISA')}")

    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(script, "gen_backend", stop)
    monkeypatch.setattr(sys, "argv", ["script", "--threads=7", "--avx2"])
    with pytest.raises(SystemExit, match="7 threads, avx2"):
        script.main()


def test_scaling_refuses_threads_that_it_would_not_use(monkeypatch, capsys):
    monkeypatch.setattr(scaling, "step_ms", lambda *arguments: 1.0)
    monkeypatch.setattr(sys, "argv", ["scaling", "--threads=2"])
    with pytest.raises(SystemExit):
        scaling.main()
    assert "one thread" in capsys.readouterr().err


@pytest.mark.parametrize("name", networks.NETWORKS)
def test_the_peers_networks_are_ours(cpu, monkeypatch, name):
    torch = pytest.importorskip("torch")
    from benchmarks.runners import pytorch

    monkeypatch.setattr(Initializer, "fill", lambda self, tensor: None)  # only the sizes matter
    monkeypatch.setattr(torch.nn.init, "kaiming_normal_", lambda tensor: None)
    network = networks.find(name, batch_size=1, pixels=64 if name == "resnet50" else None)
    x = network.random_batches()[0][0]
    model, _ = ours.build(name)
    nodes = trace(cpu, model, x).graph.nodes
    peer = pytorch.build(network, torch.from_numpy(x))
    spare = 200 if name == "gru" else 0  # PyTorch gives each of the two gates a second bias
    sizes = sum(p.numel() for p in peer.parameters()), sum(p.size for p in model.parameters())
    assert sizes[0] == sizes[1] + spare

    shapes = []
    for module in peer.modules():
        if isinstance(module, (torch.nn.Conv2d, torch.nn.MaxPool2d)):
            module.register_forward_hook(lambda module, x, y: shapes.append(tuple(y.shape)))
    with torch.no_grad():
        peer.eval()(torch.from_numpy(x))
    assert shapes == [node.output.shape for node in nodes if node.op in ("conv2d", "max_pool2d")]
    if name in networks.WORKLOADS:
        workload = ours.WORKLOADS[name]
        listed = networks.WORKLOADS[name]
        assert (listed.in_shape, listed.batch_size) == (workload.in_shape, workload.batch_size)
        rules = {"GradientDescentMomentum": "sgd", "Adam": "adam", "AdamW": "adamw"}
        assert listed.optimizer == rules[type(workload.optimizer()).__name__]


@pytest.mark.parametrize("name", ["resnet20", "gru"])
def test_jax_has_pytorchs_parameters(name):
    torch = pytest.importorskip("torch")
    pytest.importorskip("jax")
    from benchmarks.runners import pytorch, xla

    network = networks.find(name, batch_size=2)
    x = network.random_batches()[0][0]
    sizes = [p.size for p in xla.initial_parameters(network, xla.channels_last(network, x))]
    peer = pytorch.build(network, torch.from_numpy(x))
    assert sorted(sizes) == sorted(p.numel() for p in peer.parameters())


def test_the_ratio_is_to_the_best_peer():
    times = {"neonish": {"ms": 2}, "slow": {"ms": 9}, "quick": {"ms": 3}}
    assert harness.versus(times) == ("quick", 1.5)


def test_a_short_race_is_reported(mkl, monkeypatch, tmp_path, capsys):
    pytest.importorskip("torch")
    pytest.importorskip("matplotlib")
    flags = ["--workloads=mlp", "--peers=torch", "--threads=1", "--seconds=0.02", "--turns=2"]
    files = ["--json", str(tmp_path / "out.json"), "--chart", str(tmp_path / "out.png")]
    monkeypatch.setattr(sys, "argv", ["train_step", *flags, *files])
    monkeypatch.setattr(train_step, "gemm_peak_gflops", lambda args: 100)
    train_step.main()
    results = json.loads((tmp_path / "out.json").read_text())
    mlp = results["workloads"]["mlp"]
    times = [np.median(mlp["contenders"][name]["turns_ms"]) for name in ("torch", "neonish")]
    assert results["geometric_mean"]["speedup"] == pytest.approx(times[0] / times[1])
    assert mlp["gflop"] == pytest.approx(0.041, abs=5e-4)
    assert (tmp_path / "out.png").stat().st_size and "Geometric mean" in capsys.readouterr().out

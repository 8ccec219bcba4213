"""Run each example briefly, on a few made-up samples."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from neonish.util.persist import save_obj

EXAMPLES = Path(__file__).parents[2] / "examples"
PERCENT = r"\d+\.\d\d%"

#: Each script's flags, and what it must print.
RUNS = {
    "mnist_mlp": ("", f"Test accuracy: {PERCENT}"),
    "cifar10_convnet": ("--data pictures", f"Test accuracy: {PERCENT}"),
    "cifar10_resnet": ("--data pictures --blocks 1", f"Test accuracy: {PERCENT}"),
    "gtsrb_backends": (
        "--data pictures --backends cpu cpu --iterations 1",
        rf"(?s)\| bprop .*cpu +[\d.]+ +([\d.]+ +{PERCENT})\ncpu +[\d.]+ +\1",
    ),
    "conv_autoencoder": ("--picture copies.png", r"(?s)72 numbers.*copies: 0\.\d+"),
    "char_lstm": ("--units 8 --characters 9 --prompt to", r"nats a character\n\nto[a-z ]{9}\n"),
    "sentiment_gru": ("--data reviews.csv", f"accuracy: {PERCENT}"),
    "seq2seq": ("--samples 8", f"without a mistake: {PERCENT}"),
    "branched": ("-z 256", rf"(?s)\) costs.*odd or even: {PERCENT}"),
    "custom_layer": ("-z 256", f"accuracy: {PERCENT}"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("examples"), np.random.RandomState(0)
    digits = rng.randint(256, size=(8, 28, 28)).astype(np.uint8), np.arange(8)
    save_obj((digits, digits), root / "mnist.pkl.gz")
    (root / "shakespeare_input.txt").write_text("to be or not to be " * 100)
    reviews = [f"film {n} is a {word} one,{word}" for n in range(10) for word in ("fine", "poor")]
    (root / "reviews.csv").write_text("\n".join(["text,label", *reviews]))
    for part in ("train", "test"):
        for i in range(8):
            path = root / "pictures" / part / "ab"[i % 2] / f"{i}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(rng.randint(256, size=(32, 32, 3)).astype(np.uint8)).save(path)
    return root


@pytest.fixture
def run(folder, monkeypatch, capsys):
    """Runs an example on `cpu`, and returns all that it printed."""

    def run(name, flags=""):
        monkeypatch.chdir(folder)
        monkeypatch.setattr(sys, "argv", f"{name}.py -b cpu {flags}".split())
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        printed = capsys.readouterr()
        return printed.err + printed.out

    return run


@pytest.mark.parametrize("name", RUNS)
def test_runs_and_reports(run, name):
    flags, report = RUNS[name]
    assert re.search(report, run(name, f"-r 0 -e 1 -z 4 -w . {flags}"))


def test_the_four_imperative_loops_have_the_same_costs(run):
    printed = run("imperative", "-z 1 --steps 2")
    assert float(re.search(r"difference from fit is (\S+)", printed)[1]) < 1e-5


def test_the_vae_and_the_gan_have_the_costs_of_eager_mode(run):
    differences = re.findall(r"by at most (\S+)", run("generative", "--steps 3"))
    assert len(differences) == 2 and max(map(float, differences)) < 1e-4


def test_the_data_parallel_script_learns_on_one_worker(run):
    assert float(re.search(r"test accuracy ([\d.]+)%", run("data_parallel"))[1]) > 90


def test_every_example_is_listed():
    listed = (EXAMPLES / "README.md").read_text(encoding="utf-8")
    scripts = [path.name for path in EXAMPLES.glob("*.py")]
    assert scripts and [name for name in scripts if name not in listed] == []

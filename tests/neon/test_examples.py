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
    reviews = [f"it is a {word} film,{word}" for word in ("fine", "poor")] * 10
    (root / "reviews.csv").write_text("\n".join(["text,label", *reviews]))
    for part in ("train", "test"):
        for i in range(8):
            path = root / "pictures" / part / "ab"[i % 2] / f"{i}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(rng.randint(256, size=(32, 32, 3)).astype(np.uint8)).save(path)
    return root


@pytest.mark.parametrize("name", RUNS)
def test_runs_and_reports(name, folder, monkeypatch, capsys):
    flags, report = RUNS[name]
    argv = f"{name}.py -b cpu -r 0 -e 1 -z 4 -w . {flags}".split()
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "argv", argv)
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    printed = capsys.readouterr()
    assert re.search(report, printed.err + printed.out), printed


def test_every_example_is_listed():
    listed = (EXAMPLES / "README.md").read_text(encoding="utf-8")
    scripts = [path.name for path in EXAMPLES.glob("*.py")]
    assert scripts and [name for name in scripts if name not in listed] == []

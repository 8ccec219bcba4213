import json
import re
import runpy
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from neonish.models import Model, pretrained
from neonish.models.hub import fetch

torch = pytest.importorskip("torch", reason="PyTorch is the referee")
safetensors = pytest.importorskip("safetensors.torch", reason='pip install ".[pretrained]"')
referee = pytest.importorskip("tests.pretrained.referee")


@cache
def published(name):
    """The path of a model's weights, or why there is none."""
    try:
        return fetch(name, "config.json") and fetch(name, "model.safetensors")
    except FileNotFoundError:  # the name was not even sent to the hub
        raise
    except (OSError, ImportError) as error:
        return str(error)


def weights_of(name):
    if isinstance(path := published(name), str):
        pytest.skip(f"the hub cannot be reached: {path}")
    return safetensors.load_file(path)


def assert_logits_match(got, wanted):
    np.testing.assert_allclose(got, wanted, 0, 1e-4 * wanted.abs().max().item())


@cache
def resnet_case(name):
    """Images, and PyTorch's logits for them."""
    x = np.random.RandomState(0).randn(2, 3, 64, 64).astype(np.float32)
    return x, referee.resnet(weights_of(name), torch.tensor(x))


@cache
def gpt2_case():
    ids = np.array([[464, 3139, 286, 4881, 318, 6342, 13]])
    return ids, referee.gpt2(weights_of("distilgpt2"), torch.tensor(ids), heads=12)


@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"])
def test_resnets_give_pytorchs_logits(backend, name):
    x, wanted = resnet_case(name)
    assert_logits_match(pretrained(name).get_outputs(x), wanted)


def test_distilgpt2_gives_pytorchs_logits(backend):
    ids, wanted = gpt2_case()
    assert_logits_match(pretrained("distilbert/distilgpt2").get_outputs(ids), wanted)


@pytest.fixture
def folder(tmp_path):
    """A tiny GPT-2 in bfloat16."""
    shapes = {"wte.weight": (11, 8), "wpe.weight": (64, 8)}
    matrices = {
        "attn.c_attn": (8, 24),
        "attn.c_proj": (8, 8),
        "mlp.c_fc": (8, 32),
        "mlp.c_proj": (32, 8),
    }
    for name, shape in (matrices | {"ln_1": (8,), "ln_2": (8,)}).items():
        shapes |= {f"h.0.{name}.weight": shape, f"h.0.{name}.bias": shape[-1:]}
    shapes |= {"ln_f.weight": (8,), "ln_f.bias": (8,)}
    torch.manual_seed(0)
    weights = {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}
    safetensors.save_file(weights, tmp_path / "model.safetensors")
    sizes = {"vocab_size": 11, "n_embd": 8, "n_head": 2, "n_layer": 1, "n_positions": 64}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", **sizes}))
    return tmp_path


def reconfigure(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def test_a_local_folder_needs_no_hub_and_its_model_can_be_saved(cpu, folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    weights = {k: w.float() for k, w in safetensors.load_file(folder / "model.safetensors").items()}
    ids = np.array([[3, 1, 4, 1], [5, 9, 2, 6]])
    wanted = referee.gpt2(weights, torch.tensor(ids), heads=2)
    model = pretrained(folder)
    assert_logits_match(model.get_outputs(ids), wanted)
    model.save_params(folder / "run.h5")
    assert_logits_match(Model(folder / "run.h5").get_outputs(ids), wanted)
    with pytest.raises(ImportError, match=r'pip install "\.\[pretrained\]"'):
        pretrained("resnet18")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: reconfigure(f, model_type="bert"), "architecture 'bert'"),
        (lambda f: reconfigure(f, activation_function="swish"), "activation_function='swish'"),
        (
            lambda f: reconfigure(f, vocab_size=12),
            r"gpt.W: the model has \(12, 8\), the state \(11",
        ),
        (lambda f: (f / "config.json").write_text('{"model_type": "gpt2"}'), "lacks the entry"),
        (lambda f: (f / "config.json").write_text("{"), "is not JSON"),
        (lambda f: (f / "model.safetensors").write_bytes(b"version"), "not a whole safetensors"),
        (lambda f: (f / "model.safetensors").unlink(), "has no model.safetensors"),
    ],
)
def test_a_bad_folder_is_explained(cpu, folder, damage, message):
    damage(folder)
    with pytest.raises((ValueError, OSError), match=message):
        pretrained(folder)


def test_a_path_that_is_no_folder_is_not_sent_to_the_hub(cpu, tmp_path):
    with pytest.raises(FileNotFoundError, match="is not a folder, nor an owner/name"):
        pretrained(str(tmp_path / "missing"))


@pytest.fixture
def run_example(cpu, tmp_path, monkeypatch, capsys):
    """Runs an example on a text that is easy to learn, and returns what it printed."""
    examples = Path(__file__).parents[2] / "examples"
    monkeypatch.syspath_prepend(examples)
    (tmp_path / "text.txt").write_text("a b c d " * 200)

    def run(name, *flags):
        given = ["-b", "cpu", "--text", str(tmp_path / "text.txt"), "--prompt", "a b", *flags]
        monkeypatch.setattr(sys, "argv", [name, *given])
        runpy.run_path(str(examples / name))
        return capsys.readouterr().out

    return run


def test_the_character_example_trains_and_writes(run_example, mkl):
    printed = run_example("char_gpt.py", "--steps", "3", "--characters", "5", "-b", "mkl")
    assert re.search(r"Held-out cost: \d\.\d+ nats a character\n\na b[a-d ]{5}\n$", printed)


def test_the_gpt2_example_lowers_the_cost_and_writes(run_example, folder):
    tokenizers = pytest.importorskip("tokenizers", reason='pip install ".[pretrained]"')
    words = {word: i for i, word in enumerate("abcdefghijk")}
    description = {
        "version": "1.0",
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": words, "unk_token": "k"},
    }
    tokenizers.Tokenizer.from_str(json.dumps(description)).save(str(folder / "tokenizer.json"))
    printed = run_example(
        "finetune_gpt2.py", "--model", str(folder), "--steps", "9", "--tokens", "3"
    )
    before, after = map(float, re.findall(r"(\d+\.\d+) nats", printed))
    assert after < before
    assert re.search(r"\na b( [a-k]){3}\n$", printed)

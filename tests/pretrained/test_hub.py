import json
import re
import runpy
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from neonish.models import Model, image_options, pretrained
from tests.pretrained.published import published

torch = pytest.importorskip("torch", reason="PyTorch is the oracle")
safetensors = pytest.importorskip("safetensors.torch", reason='pip install ".[pretrained]"')
oracle = pytest.importorskip("tests.pretrained.oracle")


def weights_of(name):
    return safetensors.load_file(published(name))


def assert_logits_match(got, wanted):
    np.testing.assert_allclose(got, wanted, 0, 1e-4 * wanted.abs().max().item())


@cache
def resnet_case(name):
    """Images, and PyTorch's logits for them."""
    x = np.random.RandomState(0).randn(2, 3, 64, 64).astype(np.float32)
    return x, oracle.resnet(weights_of(name), torch.tensor(x))


@cache
def gpt2_case():
    ids = np.array([[464, 3139, 286, 4881, 318, 6342, 13]])
    return ids, oracle.gpt2(weights_of("distilgpt2"), torch.tensor(ids), heads=12)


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
    wanted = oracle.gpt2(weights, torch.tensor(ids), heads=2)
    model = pretrained(folder)
    assert_logits_match(model.get_outputs(ids), wanted)
    model.save_params(folder / "run.h5")
    assert_logits_match(Model(folder / "run.h5").get_outputs(ids), wanted)
    with pytest.raises(ImportError, match=r'pip install "\.\[pretrained\]"'):
        pretrained("resnet18")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: reconfigure(f, model_type="t5"), "architecture 't5'"),
        (lambda f: reconfigure(f, activation_function="mish"), "activation_function='mish'"),
        (lambda f: reconfigure(f, scale_attn_weights=False), "scale_attn_weights=False"),
        (lambda f: reconfigure(f, tie_word_embeddings=False), "missing:\n  lm_head.weight"),
        (
            lambda f: reconfigure(f, vocab_size=12),
            r"wte.weight: the config implies \(12, 8\), the file has \(11",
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


@pytest.mark.parametrize("stored", ["head alone", "head twice", "own head"])
def test_a_stored_head_is_used(cpu, folder, stored):
    weights = {k: w.float() for k, w in safetensors.load_file(folder / "model.safetensors").items()}
    embedding = weights["wte.weight"]
    weights["lm_head.weight"] = -embedding if stored == "own head" else embedding.clone()
    ids = np.array([[3, 1, 4, 1]])
    wanted = oracle.gpt2(weights, torch.tensor(ids), heads=2)
    if stored == "head alone":  # as safetensors.torch.save_model writes tied weights
        del weights["wte.weight"]
    safetensors.save_file(weights, folder / "model.safetensors")
    reconfigure(folder, attn_pdrop=0.25, embd_pdrop=0.5)
    pretrained(folder).save_params(folder / "run.h5")
    model = Model(folder / "run.h5")
    assert_logits_match(model.get_outputs(ids), wanted)
    gpt = model.layers.layers[0]
    assert gpt.tied == (stored != "own head")
    assert (gpt.blocks[0].attention.dropout, gpt.positions.dropout) == (0.25, 0.5)


def timm_folder(folder, features=512, recipe=None, **model_args):
    """Writes a ResNet-18 with random weights, and returns them."""
    shapes, norms, channels = {"conv1": (64, 3, 7, 7), "fc": (5, features)}, {"bn1": 64}, 64
    for stage, i in np.ndindex(4, 2):
        at, width = f"layer{stage + 1}.{i}.", 64 << stage
        shapes |= {f"{at}conv1": (width, channels, 3, 3), f"{at}conv2": (width, width, 3, 3)}
        norms |= {f"{at}bn1": width, f"{at}bn2": width}
        if width != channels:
            shapes[f"{at}downsample.0"], norms[f"{at}downsample.1"] = (width, channels, 1, 1), width
        channels = width
    torch.manual_seed(0)
    weights = {f"{k}.weight": torch.randn(s) / np.prod(s[1:]) ** 0.5 for k, s in shapes.items()}
    weights["fc.bias"] = torch.randn(5)
    for attribute in ("weight", "bias", "running_mean", "running_var"):
        weights |= {f"{k}.{attribute}": 0.5 + torch.rand(n) for k, n in norms.items()}
    safetensors.save_file(weights, folder / "model.safetensors")
    images = {"input_size": [3, 40, 40], "mean": [0.5] * 3, "std": [0.25] * 3} | (recipe or {})
    config = {"architecture": "resnet18", "num_classes": 5, "pretrained_cfg": images}
    (folder / "config.json").write_text(json.dumps(config | {"model_args": model_args}))
    return weights


POOLS = {
    "max": lambda x: x.amax((2, 3)),
    "avgmax": lambda x: (x.mean((2, 3)) + x.amax((2, 3))) / 2,
    "catavgmax": lambda x: torch.cat([x.mean((2, 3)), x.amax((2, 3))], 1),
}


@pytest.mark.parametrize(
    "pool, act, stride, dilated",
    [("max", "silu", 8, (3, 4)), ("avgmax", "gelu", 16, (4,)), ("catavgmax", "elu", 32, ())],
)
def test_timms_model_args_are_applied(cpu, tmp_path, pool, act, stride, dilated):
    settings = {"global_pool": pool, "act_layer": act, "output_stride": stride, "drop_rate": 0.5}
    weights = timm_folder(tmp_path, 1024 if pool == "catavgmax" else 512, **settings)
    x, function = torch.randn(1, 3, 40, 40), getattr(torch.nn.functional, act)
    wanted = oracle.resnet(weights, x, act=function, pool=POOLS[pool], dilated=dilated)
    assert_logits_match(pretrained(tmp_path).get_outputs(x.numpy()), wanted)


def test_other_model_args_are_refused_and_the_crop_mode_is_passed_on(cpu, tmp_path):
    timm_folder(tmp_path, recipe={"crop_mode": "squash"}, aa_layer="avg", cardinality=1, novel=2)
    with pytest.raises(ValueError, match="has aa_layer='avg', novel=2, which"):
        pretrained(tmp_path)
    options = image_options(tmp_path)
    assert (options["crop_mode"], options["resize"]) == ("squash", 45)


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

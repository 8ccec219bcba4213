"""Adapters go to PEFT and come back, and merged models go to transformers."""

import json

import numpy as np
import pytest

from neonish.files.safetensors import read_safetensors, write_safetensors
from neonish.layers import Rescale
from neonish.models import (
    Model,
    add_lora,
    load_lora,
    merge_lora,
    pretrained,
    save_lora,
    save_pretrained,
)
from tests.pretrained import tiny
from tests.pretrained.tiny import assert_agrees, torch, transformers

peft = pytest.importorskip("peft", reason="PEFT is the reference")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def perturb(model):
    """As training would."""
    rng = np.random.RandomState(0)
    for param in model.parameters():
        if not param.frozen:
            param.set(0.3 * rng.randn(*param.shape))
    return model


def loaded(kind, folder, **options):
    """By transformers, which must find every weight and no other."""
    model, report = getattr(transformers, kind).from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return model.eval()


def peft_adapters(folder, base, **options):
    model = peft.get_peft_model(base, peft.LoraConfig(**{"r": 2, "lora_alpha": 5} | options))
    with torch.no_grad():
        for param in model.parameters():
            if param.requires_grad:
                param.normal_(0, 0.3)
    model.save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize(
    "kind, options",
    [
        ("LlamaForCausalLM", {"rslora": True, "dropout": 0.1}),
        ("Qwen2ForCausalLM", {"targets": ["lm_head", "q_proj"]}),
        ("Qwen2ForCausalLM", {"targets": "embed_tokens"}),
        ("GPT2LMHeadModel", {"rslora": True}),
        ("GPT2LMHeadModel", {"targets": ["W_value", "wpe"]}),
        ("BertForSequenceClassification", {"targets": ["query", "pooler", "W_type"]}),
        ("RobertaModel", {}),
        ("ViTForImageClassification", {"targets": ["*block*", "projection"]}),
    ],
)
def test_our_adapters_load_in_peft_and_merged_in_transformers(cpu, tmp_path, kind, options):
    base = tiny.write(tmp_path / "base", kind)
    model = perturb(add_lora(pretrained(tmp_path / "base"), 2, **options))
    save_lora(model, tmp_path / "ours")
    theirs = peft.PeftModel.from_pretrained(base, tmp_path / "ours").eval()
    assert_agrees(model, theirs)
    theirs.save_pretrained(tmp_path / "theirs")
    assert_agrees(load_lora(pretrained(tmp_path / "base"), tmp_path / "theirs"), theirs)

    save_pretrained(merge_lora(model), tmp_path / "merged")
    assert_agrees(model, theirs)
    extra = {"add_pooling_layer": False} if kind == "RobertaModel" else {}
    assert_agrees(model, loaded(kind, tmp_path / "merged", **extra))
    assert_agrees(pretrained(tmp_path / "merged"), theirs)


@pytest.mark.parametrize(
    "kind, options",
    [
        ("GPT2LMHeadModel", {"target_modules": "all-linear", "bias": "all"}),
        ("LlamaForCausalLM", {"rank_pattern": {"1.self_attn.q_proj": 3}, "use_rslora": True}),
        ("Qwen2ForCausalLM", {"alpha_pattern": {"v_proj": 1}, "modules_to_save": ["lm_head"]}),
        ("BertModel", {"layers_to_transform": [1], "modules_to_save": ["LayerNorm"]}),
        (
            "ViTForImageClassification",
            {"target_modules": ["fc1"], "modules_to_save": ["classifier"]},
        ),
    ],
)
def test_pefts_adapters_load_and_are_saved_again(cpu, tmp_path, kind, options):
    theirs = peft_adapters(tmp_path / "theirs", tiny.write(tmp_path / "base", kind), **options)
    model = load_lora(pretrained(tmp_path / "base"), tmp_path / "theirs")
    assert_agrees(model, theirs)
    model.save_params(tmp_path / "run.h5")
    save_lora(Model(tmp_path / "run.h5"), tmp_path / "ours")
    again = peft.PeftModel.from_pretrained(loaded(kind, tmp_path / "base"), tmp_path / "ours")
    assert_agrees(model, again.eval())


@pytest.mark.parametrize("family", ["Bert", "DistilBert", "Roberta", "Llama"])
def test_a_new_head_trains_and_travels_with_the_adapters(cpu, tmp_path, family):
    tiny.write(tmp_path / "base", family + ("ForCausalLM" if family == "Llama" else "ForMaskedLM"))
    model = perturb(add_lora(pretrained(tmp_path / "base", 3, softmax=False), 2))
    assert not model.named_tensors()["classifier.W"].frozen
    save_lora(model, tmp_path / "ours")
    kind = getattr(transformers, f"{family}ForSequenceClassification")
    base = kind.from_pretrained(tmp_path / "base", num_labels=3)
    theirs = peft.PeftModel.from_pretrained(base, tmp_path / "ours").eval()
    assert_agrees(model, theirs)
    assert_agrees(load_lora(pretrained(tmp_path / "base", 3, False), tmp_path / "ours"), theirs)
    with pytest.raises(ValueError, match=r"(?s)no such weight.*load the model with classes="):
        load_lora(pretrained(tmp_path / "base"), tmp_path / "ours")


@pytest.fixture
def saved(cpu, tmp_path):
    tiny.write(tmp_path / "base", "LlamaForCausalLM")
    save_lora(add_lora(pretrained(tmp_path / "base"), 2), tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"use_dora": True}, "use_dora=True, which load_lora"),
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"something_new": 1}, "something_new=1"),
        ({"r": 3}, r"lora_A.weight: the model needs \(3, 16\), the file has float32 \(2, 16\)"),
        ({"lora_alpha": "8"}, "lora_alpha='8', which is not a positive number"),
        ({"alpha_pattern": {"(": 1}}, "not a mapping of regular expressions"),
    ],
)
def test_what_load_lora_does_not_honour_is_refused(saved, changes, message):
    path, model = saved / "adapter_config.json", pretrained(saved / "base")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(ValueError, match=message):
        load_lora(model, saved)
    assert not any(tensor.frozen or "lora" in key for key, tensor in model.named_tensors().items())


def test_half_an_adapter_is_refused(saved):
    arrays = read_safetensors(path := saved / "adapter_model.safetensors")
    del arrays[name := "base_model.model.model.layers.1.mlp.up_proj.lora_B.weight"]
    write_safetensors(path, arrays)
    with pytest.raises(ValueError, match=f"{name[17:]}: .* the file has none"):
        load_lora(pretrained(saved / "base"), saved)


def test_adapters_and_models_are_not_mistaken_for_each_other(saved):
    with pytest.raises(FileNotFoundError, match="it holds adapters: load their base model"):
        pretrained(saved)
    with pytest.raises(FileExistsError, match="holds adapters, which transformers would add"):
        save_pretrained(pretrained(saved / "base"), saved)
    with pytest.raises(ValueError, match="call merge_lora"):
        save_pretrained(add_lora(pretrained(saved / "base")), saved / "out")


def test_a_saved_classifier_has_its_classes_and_its_tokenizer(cpu, tmp_path):
    tiny.write(tmp_path / "base", "BertForMaskedLM")
    (tmp_path / "base/tokenizer.json").write_text('{"é": 1}', "utf-8")
    model = perturb(pretrained(tmp_path / "base", classes=2))
    model.metadata["classes"] = ["schlecht", "schön"]
    model.metadata["pretrained"]["files"]["../outside"] = "text"
    model.save_params(tmp_path / "run.h5")
    save_pretrained(Model(tmp_path / "run.h5"), tmp_path / "out")
    theirs = loaded("AutoModelForSequenceClassification", tmp_path / "out")
    assert theirs.config.id2label == {0: "schlecht", 1: "schön"}
    x, inputs = tiny.batch(theirs.config)
    tiny.assert_close(model.get_outputs(x), theirs(**inputs).logits.softmax(-1))
    assert (tmp_path / "out/tokenizer.json").read_text("utf-8") == '{"é": 1}'
    assert not (tmp_path / "outside").exists()
    assert pretrained(tmp_path / "out").metadata["classes"] == ["schlecht", "schön"]


def test_a_regressors_units_go_into_its_head_and_other_layers_are_refused(cpu, tmp_path):
    tiny.write(tmp_path / "base", "DistilBertModel")
    model = perturb(pretrained(tmp_path / "base", classes=2, softmax=False))
    model.layers.layers.append(Rescale([100, -5], [20, 3]))
    model.get_outputs(tiny.IDS)
    save_pretrained(model, tmp_path / "out")
    assert_agrees(model, loaded("AutoModelForSequenceClassification", tmp_path / "out"))
    model.layers.layers.insert(-1, Rescale([1], [2], name="between"))
    with pytest.raises(ValueError, match="has no place for 'between'"):
        save_pretrained(model, tmp_path / "out")


def test_bfloat16_is_saved_as_such_until_an_adapter_is_merged(cpu, tmp_path):
    reference = tiny.write(tmp_path / "base", "LlamaForCausalLM", torch.bfloat16)
    save_pretrained(model := pretrained(tmp_path / "base"), tmp_path / "same")
    same = loaded("AutoModelForCausalLM", tmp_path / "same")
    assert same.dtype == torch.bfloat16
    assert all(map(torch.equal, same.float().parameters(), reference.parameters()))
    apart = perturb(add_lora(model, 2, alpha=0.01)).get_outputs(tiny.IDS)
    save_pretrained(merge_lora(model), tmp_path / "merged")
    merged = loaded("AutoModelForCausalLM", tmp_path / "merged")
    assert merged.dtype == torch.float32
    tiny.assert_close(apart, merged(torch.tensor(tiny.IDS)).logits)


def test_adapters_of_int8_weights_stay_apart_or_merge_into_floats(cpu, tmp_path):
    tiny.write(tmp_path / "base", "Qwen2ForCausalLM", hidden_size=32, intermediate_size=32)
    model = pretrained(tmp_path / "base", weights="int8")
    before = model.get_outputs(tiny.IDS)
    perturb(add_lora(model, 2, alpha=0.002, targets=["up_proj", "lm_head"]))  # far below a step
    save_lora(model, tmp_path / "ours")
    again = load_lora(pretrained(tmp_path / "base", weights="int8"), tmp_path / "ours")
    assert again.named_tensors()["decoder_block0.W_up"].dtype == np.int8
    apart = model.get_outputs(tiny.IDS)
    np.testing.assert_array_equal(again.get_outputs(tiny.IDS), apart)
    save_pretrained(merge_lora(model), tmp_path / "merged")
    merged = loaded("AutoModelForCausalLM", tmp_path / "merged")(torch.tensor(tiny.IDS)).logits
    assert np.abs(merged.detach().numpy() - apart).max() < 0.01 * np.abs(apart - before).max()

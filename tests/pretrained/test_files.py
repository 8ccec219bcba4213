"""A transformer's folder as it is published, and as it can be wrong."""

import json
import shutil
import tracemalloc

import numpy as np
import pytest

from neonish import Trainer, autograd
from neonish.files.safetensors import open_safetensors, read_safetensors, write_safetensors
from neonish.layers import GeneralizedCost
from neonish.models import add_lora, pretrained, save_pretrained, text_options
from neonish.models.hub import PretrainedInfo
from neonish.optimizers import Adam
from neonish.transforms import MeanSquared
from tests.pretrained import tiny
from tests.pretrained.tiny import assert_agrees, reconfigure, torch, transformers


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return tmp_path_factory.mktemp("written")


@pytest.fixture
def folder_of(cpu, written, tmp_path):
    """A fresh copy of a class's folder, which transformers writes once."""

    def copy(kind):
        if not (written / kind).exists():
            tiny.write(written / kind, kind)
        return shutil.copytree(written / kind, tmp_path / kind)

    return copy


@pytest.mark.parametrize(
    "kind, key, value",
    [
        ("BertModel", "position_embedding_type", "relative_key"),
        ("BertModel", "is_decoder", True),
        ("BertModel", "add_cross_attention", True),
        ("BertModel", "hidden_act", "quick_gelu"),
        ("BertModel", "pruned_heads", {"0": [1]}),
        ("BertModel", "auto_map", {"AutoModel": "mine.Model"}),
        ("BertModel", "architectures", ["BertForMultipleChoice"]),
        ("BertModel", "hidden_size", "16"),
        ("BertModel", "layer_norm_eps", None),
        ("BertModel", "hidden_dropout_prob", 1.0),
        ("BertModel", "pad_token_id", 23),
        ("BertModel", "num_hidden_layers", 10**9),
        ("BertForTokenClassification", "id2label", {"1": "a", "2": "b"}),
        ("DistilBertModel", "activation", "mish"),
        ("DistilBertModel", "n_heads", 0),
        ("ViTModel", "patch_size", [4]),
        ("GPT2LMHeadModel", "scale_attn_by_inverse_layer_idx", True),
        ("LlamaForCausalLM", "quantization_config", {"bits": 4}),
        ("LlamaForCausalLM", "rope_interleaved", True),
        ("LlamaForCausalLM", "partial_rotary_factor", 0.5),
        ("LlamaForCausalLM", "sliding_window", 4),
        ("LlamaForCausalLM", "is_causal", False),
        ("LlamaForCausalLM", "rope_scaling", "yarn"),
        ("Qwen2ForCausalLM", "use_sliding_window", True),
        ("Qwen2ForCausalLM", "layer_types", ["full_attention", "sliding_attention"]),
    ],
)
def test_a_value_that_is_not_honoured_is_refused_by_name(folder_of, kind, key, value):
    reconfigure(folder := folder_of(kind), **{key: value})
    with pytest.raises(ValueError) as refusal:
        pretrained(folder)
    assert f"{key}={value!r}" in str(refusal.value)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_scaling.rope_type='dynamic'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_parameters.rope_type='yarn'"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor=0.5"),
        ({"rope_parameters": {"rope_type": "linear"}}, "lacks the entry 'factor'"),
        ({"num_hidden_layers": 1}, r"unexpected:\n  model.layers.1.input_layernorm.weight \(16,\)"),
        ({"num_hidden_layers": 3}, r"missing:\n  model.layers.2.input_layernorm.weight \(16,\)"),
        ({"num_key_value_heads": 4}, r"k_proj.weight: the config implies \(16, 16\), the file"),
        ({"num_key_value_heads": 3}, "4 heads cannot share 3 kv_heads"),
        ({"vocab_size": 2**30}, "more than the file holds"),
        ({"intermediate_size": ...}, "lacks the entry 'intermediate_size'"),
    ],
)
def test_a_config_that_does_not_fit_is_explained(folder_of, changes, message):
    reconfigure(folder := folder_of("LlamaForCausalLM"), **changes)
    with pytest.raises(ValueError, match=message):
        pretrained(folder)


def test_the_names_and_buffers_of_early_checkpoints_are_read(cpu, tmp_path):
    reference = tiny.write(tmp_path, "BertForPreTraining")
    arrays = {
        key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): values
        for key, values in read_safetensors(tmp_path / "model.safetensors").items()
    }
    arrays["bert.embeddings.position_ids"] = np.arange(20)[None]
    write_safetensors(tmp_path / "model.safetensors", arrays)
    assert_agrees(pretrained(tmp_path), reference.bert)


def test_a_config_as_windows_saves_it_is_read(folder_of):
    path = folder_of("BertModel") / "config.json"
    wanted = pretrained(path.parent).get_outputs(tiny.IDS)
    path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    np.testing.assert_array_equal(pretrained(path.parent).get_outputs(tiny.IDS), wanted)


def test_a_bad_index_of_shards_is_explained(cpu, tmp_path):
    tiny.write(tmp_path, "BertModel", shard_size="8KB")
    index = tmp_path / "model.safetensors.index.json"
    (shard := sorted(tmp_path.glob("*.safetensors"))[1]).unlink()
    with pytest.raises(FileNotFoundError, match=f"has no {shard.name}"):
        pretrained(tmp_path)
    index.write_text(json.dumps({"weight_map": {"a": "../other.safetensors"}}))
    with pytest.raises(ValueError, match="not the name of a file beside it"):
        pretrained(tmp_path)
    index.unlink()
    with pytest.raises(FileNotFoundError, match=r"nor an index of its shards\. A pytorch_model"):
        pretrained(tmp_path)


def test_what_generation_needs_is_kept(folder_of):
    folder = folder_of("LlamaForCausalLM")
    (folder / "generation_config.json").write_text('{"eos_token_id": [4, 5]}')
    named = [{"name": "tools", "template": "a"}, {"name": "default", "template": "b"}]
    given = {"chat_template": named, "eos_token": {"content": "</s>"}, "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(given))
    info = PretrainedInfo.of(model := pretrained(folder))
    assert (info.chat_template, info.special_tokens) == ("b", {"eos_token": "</s>"})
    assert model.layers.layers[0].end_tokens == (4, 5)
    (folder / "chat_template.jinja").write_text("c")
    (folder / "generation_config.json").unlink()
    info = PretrainedInfo.read(folder)
    assert (info.chat_template, info.end_tokens) == ("c", (2,))


@pytest.mark.parametrize("given", [{}, {"do_lower_case": False}, {"strip_accents": False}])
def test_a_vocab_txt_tokenizes_as_in_transformers(folder_of, given):
    words = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        "cafe",
        "café",
        "Café",
        "##s",
        ",",
        "中",
        "\u2028",
    ]
    folder = folder_of("BertModel")
    (folder / "vocab.txt").write_text("\n".join([*words, "end\n"]), "utf-8", newline="\r\n")
    (folder / "tokenizer_config.json").write_text(json.dumps(given))
    pair = "Cafés, cafe中 [MASK]", "what END end"
    wanted = transformers.AutoTokenizer.from_pretrained(folder)(*pair)
    got = PretrainedInfo.read(folder).tokenizer().encode(*pair)
    assert (got.ids, got.type_ids) == (wanted["input_ids"], wanted["token_type_ids"])


def test_adapters_beside_a_model_are_not_left_out_silently(folder_of):
    folder = folder_of("BertModel")
    (folder / "adapter_config.json").write_text("{}")
    with pytest.warns(UserWarning, match="also holds adapters, which are left out"):
        pretrained(folder)


GENERIC = "PreTrainedTokenizerFast"


@pytest.mark.filterwarnings("ignore:1 of 1 texts were cut")
@pytest.mark.parametrize(
    ("kind", "given"),
    [
        ("Bert", {"do_lower_case": False}),
        ("Bert", {"strip_accents": False, "tokenize_chinese_chars": False}),
        ("Bert", {"added_tokens_decoder": {"11": {"content": "cafe中", "special": False}}}),
        ("Bert", {"truncation_side": "left"}),
        ("Bert", {"truncation_side": "left", "do_lower_case": False, "tokenizer_class": GENERIC}),
        ("GPT2", {"add_prefix_space": True}),
    ],
)
def test_a_tokenizer_config_overrides_tokenizer_json_as_in_transformers(folder_of, kind, given):
    folder, text = folder_of(f"{kind}Model"), "Cafés, cafe中 café , , cafe"
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "cafe", "café", "Café", "##s", ",", "中"]
    words = words if kind == "Bert" else ["Ġ", *"Cafesc,"]
    vocabulary = {word: i for i, word in enumerate(words)}
    getattr(transformers, f"{kind}Tokenizer")(vocabulary).save_pretrained(folder)
    path, found = folder / "tokenizer_config.json", []
    for changes in ({}, given):
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
        theirs = transformers.AutoTokenizer.from_pretrained(folder)
        (ids,) = text_options(folder)["tokenizer"].limited_to(9).encode([text])[np.arange(1)]
        assert ids.tolist() == theirs(text, truncation=True, max_length=9)["input_ids"]
        found.append(ids.tolist())
    assert found[0] != found[1]


def matrix_types(model):
    found = model.named_tensors().items()
    return {tensor.dtype.name for key, tensor in found if tensor.ndim == 2 and "lora" not in key}


@pytest.mark.parametrize("kind", ["LlamaForCausalLM", "BertModel"])
def test_bfloat16_stays_so_and_float16_is_widened(backend, tmp_path, kind):
    for dtype, kept in ((torch.float16, "float32"), (torch.bfloat16, "bfloat16")):
        reference = tiny.write(tmp_path, kind, dtype)
        assert_agrees(model := pretrained(tmp_path), reference)
        assert matrix_types(model) == {kept}
    assert matrix_types(pretrained(tmp_path, weights="float32")) == {"float32"}


def fit(model):
    cost = GeneralizedCost(MeanSquared())
    model.fit((tiny.IDS, np.ones((3, 7, 23))), cost, Adam(learning_rate=1e-5), 2, audit=False)


def step_by_hand(model):
    trainer = Trainer(model.parameters(), Adam(learning_rate=1e-5))
    for _ in range(2):
        with autograd.record():
            cost = (model(tiny.IDS) ** 2).mean()
        cost.backward()
        trainer.step(1)


@pytest.mark.parametrize("train", [fit, step_by_hand, lambda m: step_by_hand(m.hybridize())])
def test_bfloat16_trains_as_float32(cpu, tmp_path, train):
    tiny.write(tmp_path, "Qwen2ForCausalLM", torch.bfloat16)
    model, wide = pretrained(tmp_path), pretrained(tmp_path, weights="float32")
    before = model.get_outputs(tiny.IDS)
    train(model), train(wide)
    np.testing.assert_equal(model.state_dict(), wide.state_dict())
    assert not np.array_equal(model.get_outputs(tiny.IDS), before)
    train(adapted := add_lora(pretrained(tmp_path)))
    assert matrix_types(adapted) == {"bfloat16"}


def test_float32_weights_are_not_rounded_by_a_bfloat16_model(cpu, tmp_path):
    tiny.write(tmp_path, "LlamaForCausalLM", torch.bfloat16)
    fit(trained := pretrained(tmp_path))
    trained.save_params(tmp_path / "run.h5")
    (first := pretrained(tmp_path)).load_params(tmp_path / "run.h5")
    (second := pretrained(tmp_path)).load_state_dict(trained.state_dict())
    for model in (first, second):
        np.testing.assert_equal(model.state_dict(), trained.state_dict())


@pytest.mark.parametrize("kind, dtype", [("GPT2LMHeadModel", None), ("LlamaModel", torch.bfloat16)])
def test_neither_loading_nor_saving_holds_a_second_copy(cpu, tmp_path, monkeypatch, kind, dtype):
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "vocab_size": 8000}
    reference = tiny.write(tmp_path, kind, dtype, **sizes)
    weights = (tmp_path / "model.safetensors").stat().st_size
    monkeypatch.setattr("neonish.files.safetensors._BLOCK_BYTES", 200_000)
    state = cpu.rng.get_state()
    tracemalloc.start()
    try:
        save_pretrained(model := pretrained(tmp_path), tmp_path / "out")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert weights < peak < 1.3 * weights
    np.testing.assert_equal(cpu.rng.get_state(), state)  # no initial values were drawn
    assert_agrees(model, reference)


def test_the_library_reads_what_we_write(tmp_path):
    from safetensors.torch import load_file

    arrays = {
        "odd": np.arange(3, dtype=np.uint8),
        "transposed": np.arange(6.0).reshape(2, 3).T,
        "scalar": np.array(2, np.float32),
        "empty": np.zeros((0, 2), np.int32),
        "größe": np.array([True]),
    }
    write_safetensors(path := tmp_path / "a.safetensors", arrays)
    for found in (load_file(path), open_safetensors(path)):
        for key, values in arrays.items():
            np.testing.assert_array_equal(np.asarray(found[key]), values, strict=True)


def test_the_names_of_classes_go_with_their_head(folder_of):
    reconfigure(folder := folder_of("BertForTokenClassification"), id2label={"1": "b", "0": "a"})
    assert pretrained(folder).metadata["classes"] == ["a", "b"]
    for classes in (2, 3):
        assert "classes" not in pretrained(folder, classes).metadata

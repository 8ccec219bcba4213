"""Each family of transformers gives what transformers gives, from files that it wrote."""

import numpy as np
import onnxruntime
import pytest

from neonish import autograd
from neonish.data import Sequences
from neonish.layers import transformer
from neonish.models import Model, add_lora, freeze, pretrained
from neonish.models.hub import PretrainedInfo
from tests.pretrained import tiny
from tests.pretrained.published import published
from tests.pretrained.tiny import assert_agrees, assert_close, torch, transformers

MAIN = [
    "BertForSequenceClassification",
    "DistilBertForSequenceClassification",
    "RobertaForSequenceClassification",
    "ViTForImageClassification",
    "GPT2LMHeadModel",
    "LlamaForCausalLM",
    "Qwen2ForCausalLM",
]
OTHERS = [
    "BertModel",
    "BertForTokenClassification",
    "DistilBertModel",
    "DistilBertForQuestionAnswering",
    "RobertaForTokenClassification",
    "XLMRobertaModel",
    "XLMRobertaForSequenceClassification",
    "ViTModel",
    "GPT2ForSequenceClassification",
    "GPT2ForTokenClassification",
    "LlamaModel",
    "LlamaForSequenceClassification",
    "Qwen2ForTokenClassification",
]


@pytest.mark.parametrize("kind", MAIN)
def test_each_family_agrees_on_each_backend(backend, tmp_path, kind):
    reference = tiny.write(tmp_path, kind)
    assert_agrees(pretrained(tmp_path), reference)


@pytest.mark.parametrize("kind", OTHERS)
def test_each_head_agrees(cpu, tmp_path, kind):
    reference = tiny.write(tmp_path, kind)
    assert_agrees(pretrained(tmp_path), reference)


@pytest.mark.parametrize("family", ["Bert", "DistilBert", "Roberta"])
def test_a_head_of_pretraining_is_left_out(cpu, tmp_path, family):
    reference = tiny.write(tmp_path, f"{family}ForMaskedLM")
    assert_agrees(pretrained(tmp_path), reference.base_model)


@pytest.mark.parametrize("kind", MAIN)
def test_the_gradients_agree(cpu, tmp_path, kind):
    reference, model = tiny.write(tmp_path, kind), pretrained(tmp_path)
    ours, theirs = tiny.batch(reference.config)
    wanted = tiny.outputs_of(reference, theirs)
    head = torch.randn(wanted.shape)
    head *= theirs["attention_mask"][..., None] if head.ndim == 3 else 1
    wanted.backward(head)
    with autograd.record(train_mode=False):
        y = model(ours)
    y.backward(head.numpy())
    with torch.no_grad():  # so that transformers names the gradients as it names weights
        for param in reference.parameters():
            param.copy_(param.grad)
    reference.save_pretrained(tmp_path / "gradients")
    gradients = pretrained(tmp_path / "gradients").state_dict()
    largest = max(np.abs(values).max() for values in gradients.values())
    for key, values in gradients.items():
        got = model.named_tensors()[key].grad.get()
        np.testing.assert_allclose(got, values, 1e-3, 1e-5 * largest, err_msg=key)


USUAL = "hidden_dropout_prob attention_probs_dropout_prob"
RATES = {
    "BertForSequenceClassification": f"{USUAL} classifier_dropout",
    "RobertaForSequenceClassification": USUAL,
    "DistilBertForSequenceClassification": "dropout attention_dropout seq_classif_dropout",
    "DistilBertForTokenClassification": "dropout attention_dropout",
    "ViTForImageClassification": USUAL,
    "GPT2LMHeadModel": "resid_pdrop embd_pdrop attn_pdrop",
    "LlamaForTokenClassification": "attention_dropout",
}


@pytest.mark.parametrize("kind", RATES)
def test_dropout_has_the_same_places_and_rates(cpu, tmp_path, monkeypatch, kind):
    rates = dict(zip(RATES[kind].split(), (0.15, 0.25, 0.35), strict=False))
    reference = tiny.write(tmp_path, kind, attn_implementation="eager", **rates).train()
    (ours, theirs), got, wanted = tiny.batch(reference.config), [], []
    monkeypatch.setattr("torch.nn.functional.dropout", lambda x, p, *_, **__: wanted.append(p) or x)
    reference(**theirs)
    model, attend = pretrained(tmp_path), transformer.attend
    for module in ("transformer", "simple"):
        noted = lambda x, keep, *_: got.append(1 - keep) or x  # noqa: E731
        monkeypatch.setattr(f"neonish.layers.{module}.drop", noted)
    monkeypatch.setattr(
        transformer, "attend", lambda *x, **kw: got.append(1 - kw["keep"]) or attend(*x, **kw)
    )
    model.fprop(ours)
    assert got == pytest.approx(wanted)


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3["original_max_position_embeddings"] = 18


@pytest.mark.parametrize(
    "kind, settings",
    [
        ("BertModel", {"layer_norm_eps": 0.3, "hidden_act": "gelu_new"}),
        ("DistilBertModel", {"activation": "relu", "sinusoidal_pos_embds": True}),
        ("RobertaModel", {"pad_token_id": 2, "layer_norm_eps": 0.3}),
        ("ViTModel", {"qkv_bias": False, "layer_norm_eps": 0.3, "image_size": 9, "head_dim": 6}),
        (
            "GPT2LMHeadModel",
            {"n_inner": 20, "layer_norm_epsilon": 0.3, "tie_word_embeddings": False},
        ),
        ("LlamaForCausalLM", {"attention_bias": True, "head_dim": 6, "rms_norm_eps": 0.3}),
        ("LlamaForCausalLM", {"mlp_bias": True, "num_key_value_heads": 1, "hidden_act": "gelu"}),
        ("LlamaForCausalLM", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
        ("LlamaForCausalLM", {"rope_parameters": {**LLAMA3, "rope_theta": 9.0}, "head_dim": 8}),
    ],
)
def test_settings_are_applied(cpu, tmp_path, kind, settings):
    reference = tiny.write(tmp_path, kind, **settings)
    assert_agrees(pretrained(tmp_path), reference)


def test_gelu_is_the_exact_one(cpu, tmp_path):
    tiny.write(tmp_path, "BertModel")
    x = np.array([-2.7, 2.7], np.float32)  # where the approximation with tanh is off by 5e-4
    got = pretrained(tmp_path).layers.layers[0].blocks[0].activation(cpu.array(x))
    np.testing.assert_allclose(got.get(), torch.nn.functional.gelu(torch.tensor(x)), 0, 1e-6)


@pytest.mark.parametrize("scaling", [None, LLAMA3, {"type": "linear", "factor": 2.0}])
def test_rope_is_read_as_transformers_4_wrote_it(cpu, tmp_path, scaling):
    tiny.write(tmp_path, "LlamaForCausalLM")
    tiny.reconfigure(tmp_path, rope_parameters=..., rope_theta=7, rope_scaling=scaling)
    reference = transformers.LlamaForCausalLM.from_pretrained(tmp_path)
    assert reference.config.rope_parameters["rope_theta"] == 7
    assert_agrees(pretrained(tmp_path), reference)


@pytest.mark.parametrize("kind", ["RobertaModel", "LlamaForSequenceClassification"])
@pytest.mark.filterwarnings("ignore:some rows end in the pad id")
def test_the_pad_id_among_the_tokens_counts_as_in_transformers(cpu, tmp_path, kind):
    reference, ids = tiny.write(tmp_path, kind), tiny.IDS.copy()
    ids[0, 2] = ids[1, -2:] = reference.config.pad_token_id
    wanted = tiny.outputs_of(reference, {"input_ids": torch.tensor(ids)})
    assert_close(pretrained(tmp_path).get_outputs(ids), wanted)


@pytest.mark.parametrize(
    "kind, most", [("BertModel", 20), ("RobertaModel", 18), ("LlamaModel", 20)]
)
def test_a_sequence_that_is_too_long_is_refused(cpu, tmp_path, kind, most):
    reference, model = tiny.write(tmp_path, kind), pretrained(tmp_path)
    ids = np.full((1, PretrainedInfo.of(model).max_length), 5)
    assert_close(model.get_outputs(ids), reference(torch.tensor(ids)).last_hidden_state)
    with pytest.raises(
        ValueError, match=f"knows {most} positions, and the sequences have {most + 1}"
    ):
        model.get_outputs(np.full((1, most + 1), 5))


@pytest.mark.parametrize(
    "kind, new",
    [
        ("BertModel", {"classifier"}),
        ("BertForMaskedLM", {"pooler", "classifier"}),
        ("DistilBertForSequenceClassification", {"classifier"}),
        ("RobertaForTokenClassification", {"pooler", "classifier"}),
        ("ViTForImageClassification", {"classifier"}),
        ("Qwen2ForCausalLM", {"classifier"}),
    ],
)
def test_a_new_head_replaces_the_classifier_alone(cpu, tmp_path, kind, new):
    reference, model = tiny.write(tmp_path, kind), pretrained(tmp_path, classes=5)
    probabilities = model.get_outputs(tiny.batch(reference.config)[0])
    np.testing.assert_allclose(probabilities, np.full((3, 5), 0.2), 0, 0.07)
    deviations = {key: values.std() for key, values in model.state_dict().items()}
    assert {key[:-2] for key, found in deviations.items() if 0.01 < found < 0.03} == new
    assert "classes" not in model.metadata
    assert {layer.name.removesuffix("_bias") for layer in freeze(model)} == new


@pytest.mark.parametrize("kind", [*MAIN, "GPT2ForSequenceClassification"])
def test_a_checkpoint_reloads_and_exports(cpu, tmp_path, kind):
    reference = tiny.write(tmp_path, kind, torch.bfloat16 if "Qwen" in kind else None)
    ours, _ = tiny.batch(reference.config)
    shape = [(7,), (7,)] if isinstance(ours, list) else (7,) if "ViT" not in kind else None
    model = add_lora(pretrained(tmp_path, input_shape=shape), 2, dropout=0.1)
    for key, tensor in model.named_tensors().items():
        tensor.set(0.1) if key.endswith(".B") else None
    model.save_params(tmp_path / "run.h5")
    again, wanted = Model(tmp_path / "run.h5"), model.get_outputs(ours)
    np.testing.assert_array_equal(again.get_outputs(ours), wanted)
    assert again.metadata == model.metadata
    for one, twin in zip(model.walk(), again.walk(), strict=True):
        assert repr(one) == repr(twin)
        assert [t.dtype for t in one.tensors().values()] == [
            t.dtype for t in twin.tensors().values()
        ]

    exported = again.export_onnx(tmp_path / "model.onnx")
    assert str(tmp_path) not in str(exported.metadata_props)
    feed = {"input": ours}
    if isinstance(ours, list):
        feed = {"input_0": ours[0].values, "input_1": ours[1], "lengths": ours[0].lengths}
    elif isinstance(ours, Sequences):
        feed = {"input": ours.values} | ({"lengths": ours.lengths} if wanted.ndim == 2 else {})
    feed = {name: x.astype(np.int32) if name == "lengths" else x for name, x in feed.items()}
    (got,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, feed)
    assert_close(got, wanted, tiny.LENGTHS)


def test_minilm_gives_transformers_hidden_states_for_pairs(mkl):
    published(name := "sentence-transformers/all-MiniLM-L6-v2")
    model, tokenizer = pretrained(name), transformers.AutoTokenizer.from_pretrained(name)
    texts = ["Who wrote it?", "The film was long, and nobody stayed to see how it ended."]
    theirs = tokenizer(texts, ["Nobody knows.", "A café"], padding=True, return_tensors="pt")
    with torch.no_grad():
        wanted = transformers.AutoModel.from_pretrained(name)(**theirs).last_hidden_state
    ids, lengths = theirs["input_ids"].numpy(), theirs["attention_mask"].sum(1).numpy()
    got = model.get_outputs([Sequences(ids, lengths), theirs["token_type_ids"].numpy()])
    assert_close(got, wanted, lengths)
    pair = PretrainedInfo.of(model).tokenizer().encode(texts[1], "A café")
    assert (pair.ids, pair.type_ids) == (ids[1].tolist(), theirs["token_type_ids"][1].tolist())

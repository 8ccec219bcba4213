"""From a transformer's config to its layers, with their weights."""

from __future__ import annotations

from typing import Any

import numpy as np

from neonish.core.dtypes import bfloat16, is_bfloat16
from neonish.files.damage import most_values, reported_as
from neonish.initializers import Gaussian
from neonish.layers import Affine, Dropout, Layer, LayerNorm, RMSNorm, TransformerBlock
from neonish.layers.initial_values import left_unwritten, parameters_within
from neonish.layers.transformer_stacks import (
    GPT,
    PatchEmbedding,
    TextEmbedding,
    TransformerDecoder,
    TransformerEncoder,
)
from neonish.models.hub.families import BERT, DISTILBERT, GPT2, LLAMA, QWEN2, Family
from neonish.models.hub.info import PretrainedInfo
from neonish.models.hub.naming import entries, head_of
from neonish.models.hub.repository import Repository
from neonish.models.hub.rope import rotary_frequencies
from neonish.models.hub.settings import Settings, refuse_unsupported
from neonish.models.hub.stored_weights import StoredWeights
from neonish.models.model import Model
from neonish.transforms import Rectlin, Tanh

#: The heads that give one row for each sample, and those that give logits of the next token.
_OF_SAMPLES = ("ForSequenceClassification", "ForImageClassification")
_OF_TOKENS = ("ForCausalLM", "LMHeadModel")
#: These served in pretraining, and are left out.
_OF_PRETRAINING = ("ForMaskedLM", "ForPreTraining", "ForMaskedImageModeling")
_SAMPLE_STEPS = 128  # of the default `input_shape`, where positions are not learned


def load_transformer(
    repository: Repository, classes: int | None, ending: list[Any], shape: Any, keeps_bf16: bool
) -> Model:
    """See `pretrained`."""
    info = PretrainedInfo.read(repository)
    head = _choose_head(info, classes)
    family, settings = info.family, info.settings
    outputs = 2 if head == "ForQuestionAnswering" else _count_labels(settings)
    depth = settings.size("num_hidden_layers")
    _layers(info, head, outputs, depth=1)  # refuses a setting before any weights are downloaded

    stored = StoredWeights(repository, family)
    settings.checked("num_hidden_layers", lambda n: n < len(stored.arrays), "what its file has")
    if head in _OF_TOKENS:
        _settle_tie(info, stored)
    matrices = (array for array in stored.arrays.values() if array.is_float and array.ndim > 1)
    is_bf16 = keeps_bf16 and all(is_bfloat16(array.dtype) for array in matrices)
    model = Model([_layers(info, head, outputs, depth), ending])
    with (
        reported_as(f"the config.json of {info.name} describes no model that takes this input"),
        parameters_within(max(most_values(stored.arrays.values()), outputs << 16)),
        left_unwritten(bfloat16() if is_bf16 else None),
    ):
        model.initialize(_input_shape(info, shape))

    wanted, discarded, new = entries(model, info), [], []
    assert {t for entry in wanted for t in entry.tensors} == set(model.parameters())
    if classes is not None:
        # A stored pooler is kept. Any classifier is replaced.
        discarded = [module for modules in family.heads.values() for module in modules]
        new = [e for e in wanted if e.keys[0].startswith("classifier")]
        new += [e for e in wanted if e.keys[0].startswith("pooler") and not stored.find(e.name)]
    stored.fill([entry for entry in wanted if entry not in new], discarded)
    for (tensor,) in (entry.tensors for entry in new):
        init = Gaussian(0, settings.positive("initializer_range")) if tensor.ndim == 2 else 0
        tensor.set(model.initial_values(tensor.shape, init))
    if settings["sinusoidal_pos_embds"]:  # they are stored, but are not to be learned
        model.named_tensors()["encoder_stem.W_position"].frozen = True

    info.new_weights = [entry.keys[0] for entry in new]
    info.attach(model)
    if head.endswith("Classification") and settings["id2label"] and outputs > 1:
        model.metadata["classes"] = [str(settings["id2label"][str(i)]) for i in range(outputs)]
    return model


def _choose_head(info: PretrainedInfo, classes: int | None) -> str:
    """Choose the head, and make the config describe the model that has it."""
    family, head = info.family, head_of(info)
    if classes is not None:
        head = next(kind for kind in _OF_SAMPLES if kind in family.heads)
        for key in ("id2label", "label2id", "_num_labels", "problem_type"):
            info.config.pop(key, None)
        info.config["num_labels"] = int(classes)
    elif family is GPT2 and head in ("Model", "DoubleHeadsModel"):
        head = "LMHeadModel"
    elif head in _OF_PRETRAINING:
        head = "Model"
    elif head != "Model" and head not in family.heads:
        raise ValueError(
            f"{info.name} has architectures={info.config['architectures']!r}, whose head "
            "pretrained() does not support; classes= gives the model a new one"
        )
    info.config["architectures"] = [family.class_prefix + head]
    return head


def _count_labels(settings: Settings) -> int:
    if not (names := settings["id2label"]):
        return settings.optional_size("num_labels") or 2
    is_counted = isinstance(names, dict) and names.keys() == set(map(str, range(len(names))))
    return len(settings.checked("id2label", lambda _: is_counted, "numbered from 0"))


def _settle_tie(info: PretrainedInfo, stored: StoredWeights) -> None:
    """Of two tied weights a file may hold either or both. A head that differs unties them."""
    name = f"{info.family.base}.{next(iter(info.family.trunk))}.weight"
    head, embedding = stored.find("lm_head.weight"), stored.find(name)
    if head and info.settings.flag("tie_word_embeddings"):
        if embedding is None:
            stored.arrays[name] = stored.arrays[head]
        elif not stored.are_equal(head, embedding):
            info.config["tie_word_embeddings"] = False


def _input_shape(info: PretrainedInfo, given: Any) -> Any:
    settings = info.settings
    if info.kind == "vision":
        own = (settings.size("num_channels"), *settings.sides("image_size"))
        if given is not None and tuple(given) != own:
            raise ValueError(f"{info.name} takes images of {own}, not the input_shape {given}")
        return own
    if given is None:
        is_rotary = info.family in (LLAMA, QWEN2)
        return (min(info.max_length, _SAMPLE_STEPS) if is_rotary else info.max_length,)
    is_pair = isinstance(given, list) and not np.isscalar(given[0])
    return [tuple(part) for part in given] if is_pair else tuple(given)


def _layers(info: PretrainedInfo, head: str, outputs: int, depth: int) -> list[Any]:
    if info.kind != "decoder":
        trunk: Layer = _encoder(info, depth, first_only=head in _OF_SAMPLES)
    else:
        output = "logits" if head in _OF_TOKENS else "last" if head in _OF_SAMPLES else "hidden"
        trunk = (_gpt2 if info.family is GPT2 else _llama)(info, depth, output)
    has_classifier = head != "Model" and head not in _OF_TOKENS
    return [trunk, _head(info.family, info.settings, head, outputs) if has_classifier else []]


def _encoder(info: PretrainedInfo, depth: int, first_only: bool) -> TransformerEncoder:
    family, settings, is_vit = info.family, info.settings, info.kind == "vision"
    width, eps = settings.size("hidden_size"), settings.positive("layer_norm_eps")
    dropout = settings.rate("hidden_dropout_prob")
    stem: Layer
    if is_vit:
        stem = PatchEmbedding(width, settings.sides("patch_size"), dropout, name="encoder_stem")
    else:
        stem = TextEmbedding(
            settings.size("vocab_size"),
            width,
            info.max_length,
            token_types=0 if family is DISTILBERT else settings.size("type_vocab_size"),
            pad_id=settings.token("pad_token_id"),
            positions_after_pad=family.offset_positions,
            dropout=dropout,
            eps=eps,
            name="encoder_stem",
        )
    blocks = [
        TransformerBlock(
            settings.size("num_attention_heads"),
            settings.size("intermediate_size"),
            dropout=dropout,
            activation=settings.activation("hidden_act"),
            norm_first=is_vit,
            eps=eps,
            name=f"encoder_block{i}",
            bias=not is_vit or settings.flag("qkv_bias") or ("out", "up", "down"),
            attention_dropout=settings.rate("attention_probs_dropout_prob"),
            drop_attention_output=family is not DISTILBERT,
            head_size=settings.optional_size("head_dim") if is_vit else None,
        )
        for i in range(depth)
    ]
    norm = LayerNorm(eps, "encoder_norm") if is_vit else None
    return TransformerEncoder(stem, blocks, norm, first_only, "encoder")


def _gpt2(info: PretrainedInfo, depth: int, output: str) -> GPT:
    settings = info.settings
    gpt = GPT(
        settings.size("vocab_size"),
        width=settings.size("hidden_size"),
        heads=settings.size("num_attention_heads"),
        depth=depth,
        max_length=info.max_length,
        hidden=settings.optional_size("n_inner"),
        dropout=settings.rate("resid_pdrop"),
        activation=settings.activation("activation_function"),
        eps=settings.positive("layer_norm_epsilon"),
        name="gpt",
        tied=settings.flag("tie_word_embeddings"),
        pad_id=settings.token("pad_token_id") if output == "last" else None,
        output=output,
        end_tokens=info.end_tokens,
    )
    assert gpt.positions
    gpt.positions.dropout = settings.rate("embd_pdrop")
    for block in gpt.blocks:
        block.attention.dropout = settings.rate("attn_pdrop")
    return gpt


def _llama(info: PretrainedInfo, depth: int, output: str) -> TransformerDecoder:
    settings = info.settings
    width, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
    head_size, eps = settings.optional_size("head_dim"), settings.positive("rms_norm_eps")
    if kinds := settings["layer_types"]:
        full = ["full_attention"] * settings.size("num_hidden_layers")
        refuse_unsupported(info.name, {"layer_types": kinds}, {"layer_types": [full]})
    bias = ("query", "key", "value", "out") * settings.flag("attention_bias")
    bias += ("gate", "up", "down") * settings.flag("mlp_bias")
    frequencies = rotary_frequencies(settings, head_size or width // heads)
    blocks = [
        TransformerBlock(
            heads,
            settings.size("intermediate_size"),
            causal=True,
            activation=settings.activation("hidden_act"),
            eps=eps,
            name=f"decoder_block{i}",
            norm="rms",
            gated=True,
            bias=("query", "key", "value") if info.family is QWEN2 else bias,
            attention_dropout=settings.rate("attention_dropout"),
            kv_heads=settings.optional_size("num_key_value_heads"),
            head_size=head_size,
            rotary=frequencies,
        )
        for i in range(depth)
    ]
    return TransformerDecoder(
        settings.size("vocab_size"),
        width,
        blocks,
        RMSNorm(eps, "decoder_norm"),
        info.max_length,
        tied=settings.flag("tie_word_embeddings"),
        pad_id=settings.token("pad_token_id"),
        output=output,
        end_tokens=info.end_tokens,
        name="decoder",
    )


def _head(family: Family, settings: Settings, head: str, outputs: int) -> list[Any]:
    """The layers that transformers puts behind the trunk, with its dropout."""

    def dropout(name: str, *keys: str, default: float = 0.0) -> list[Layer]:
        rate = next((settings.rate(key) for key in keys if settings[key] is not None), default)
        return [Dropout(1 - rate, name, compat_mode="caffe")] if rate else []

    def pooler(activation: Any) -> Affine:
        width = settings.size("hidden_size")
        return Affine(width, bias=True, activation=activation, name="pooler")

    is_bare = family.kind == "decoder" and head in _OF_SAMPLES
    classifier = Affine(outputs, bias=not is_bare, name="classifier")
    usual = "classifier_dropout", "hidden_dropout", "hidden_dropout_prob"
    if head == "ForTokenClassification":
        return [dropout("dropout", *usual, default=0.1), classifier]
    if head != "ForSequenceClassification" or is_bare:
        return [dropout("dropout", "qa_dropout"), classifier]
    if family is DISTILBERT:
        return [pooler(Rectlin()), dropout("dropout", "seq_classif_dropout"), classifier]
    before = [] if family is BERT else dropout("pooler_dropout", *usual)
    return [before, pooler(Tanh()), dropout("dropout", *usual), classifier]

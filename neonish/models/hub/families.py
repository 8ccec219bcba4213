"""What tells the families of transformers apart: their config keys and the names of their weights.

Config keys go by BERT's names. The defaults are those of transformers.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from neonish.models.hub.settings import Settings, refuse_unsupported

#: The keys that would change what a model computes, each with the values that leave it as it is.
_NEUTRAL: dict[str, Sequence[Any]] = {
    "auto_map": [None],  # the repository's own code
    "quantization_config": [None],
    "pruned_heads": [None, {}],
    "add_cross_attention": [None, False],
    "is_encoder_decoder": [None, False],
    "position_embedding_type": [None, "absolute"],
}
_NEUTRAL_IN_ENCODERS = {"is_decoder": [None, False], "is_causal": [None, False]}


@dataclass(frozen=True, eq=False)
class Family:
    kind: str  # "encoder", "decoder" or "vision"
    class_prefix: str  # of its classes in transformers
    base: str  # what the names of the trunk's weights begin with, in a model that has a head
    defaults: Mapping[str, Any]
    #: The modules of the trunk and of block i, each with our weight or weights that it holds.
    trunk: Mapping[str, str]
    block_prefix: str
    block: Mapping[str, str]
    #: For each kind of head, as the class names in transformers end: its modules.
    heads: Mapping[str, Mapping[str, str]]
    #: A pattern for what a file may also hold: buffers, and the heads that served in pretraining.
    unused: str
    aliases: Mapping[str, str] = field(default_factory=dict)
    neutral: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    #: How transformers 5 respells the names of a file in memory, and so in PEFT's adapters.
    respellings: Sequence[tuple[str, str]] = ()
    offset_positions: bool = False  # they begin after the id of the padding

    def settings(self, name: str, config: Mapping[str, Any]) -> Settings:
        neutral = {**_NEUTRAL, **self.neutral}
        refuse_unsupported(name, {k: v for k, v in config.items() if k in neutral}, neutral)
        return Settings(name, {"initializer_range": 0.02, **self.defaults, **config}, self.aliases)


_CLASSIFIER = {"classifier": "classifier.W"}
_HEADS_OF_STEPS = {
    "ForTokenClassification": _CLASSIFIER,
    "ForQuestionAnswering": {"qa_outputs": "classifier.W"},
}
_TEXT_STEM = {
    "embeddings.word_embeddings": "stem.W",
    "embeddings.position_embeddings": "stem.W_position",
    "embeddings.token_type_embeddings": "stem.W_type",
    "embeddings.LayerNorm": "stem_norm.gamma",
}

BERT = Family(
    kind="encoder",
    class_prefix="Bert",
    base="bert",
    defaults={
        "hidden_act": "gelu",
        "hidden_dropout_prob": 0.1,
        "attention_probs_dropout_prob": 0.1,
        "max_position_embeddings": 512,
        "type_vocab_size": 2,
        "layer_norm_eps": 1e-12,
        "pad_token_id": 0,
    },
    neutral=_NEUTRAL_IN_ENCODERS,
    trunk=_TEXT_STEM,
    block_prefix="encoder.layer",
    block={
        "attention.self.query": "_attention.W_query",
        "attention.self.key": "_attention.W_key",
        "attention.self.value": "_attention.W_value",
        "attention.output.dense": "_attention.W_out",
        "attention.output.LayerNorm": "_norm1.gamma",
        "intermediate.dense": ".W_up",
        "output.dense": ".W_down",
        "output.LayerNorm": "_norm2.gamma",
    },
    heads={
        "ForSequenceClassification": {"bert.pooler.dense": "pooler.W", **_CLASSIFIER},
        **_HEADS_OF_STEPS,
    },
    unused=r"(cls|pooler|lm_head)\..*|embeddings\.(position_ids|token_type_ids)",
)
ROBERTA = replace(
    BERT,
    class_prefix="Roberta",
    base="roberta",
    defaults={**BERT.defaults, "pad_token_id": 1},
    heads={
        "ForSequenceClassification": {
            "classifier.dense": "pooler.W",
            "classifier.out_proj": "classifier.W",
        },
        **_HEADS_OF_STEPS,
    },
    offset_positions=True,
)
DISTILBERT = Family(
    kind="encoder",
    class_prefix="DistilBert",
    base="distilbert",
    defaults={
        "activation": "gelu",
        "dropout": 0.1,
        "attention_dropout": 0.1,
        "seq_classif_dropout": 0.2,
        "qa_dropout": 0.1,
        "max_position_embeddings": 512,
        "layer_norm_eps": 1e-12,
        "pad_token_id": 0,
    },
    aliases={
        "hidden_size": "dim",
        "num_attention_heads": "n_heads",
        "num_hidden_layers": "n_layers",
        "intermediate_size": "hidden_dim",
        "hidden_act": "activation",
        "hidden_dropout_prob": "dropout",
        "attention_probs_dropout_prob": "attention_dropout",
    },
    neutral={**_NEUTRAL_IN_ENCODERS, "layer_norm_eps": [1e-12]},  # transformers has no other
    trunk=_TEXT_STEM,
    block_prefix="transformer.layer",
    block={
        "attention.q_lin": "_attention.W_query",
        "attention.k_lin": "_attention.W_key",
        "attention.v_lin": "_attention.W_value",
        "attention.out_lin": "_attention.W_out",
        "sa_layer_norm": "_norm1.gamma",
        "ffn.lin1": ".W_up",
        "ffn.lin2": ".W_down",
        "output_layer_norm": "_norm2.gamma",
    },
    heads={
        "ForSequenceClassification": {"pre_classifier": "pooler.W", **_CLASSIFIER},
        **_HEADS_OF_STEPS,
    },
    unused=r"vocab_(transform|layer_norm|projector)\..*|embeddings\.position_ids",
)
VIT = Family(
    kind="vision",
    class_prefix="ViT",
    base="vit",
    defaults={
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-12,
        "image_size": 224,
        "patch_size": 16,
        "num_channels": 3,
        "qkv_bias": True,
    },
    neutral=_NEUTRAL_IN_ENCODERS,
    trunk={
        "embeddings.cls_token": "stem.token",
        "embeddings.position_embeddings": "stem.W_position",
        "embeddings.patch_embeddings.projection": "stem.W",
        "layernorm": "norm.gamma",
    },
    block_prefix="encoder.layer",
    block={
        "layernorm_before": "_norm1.gamma",
        "attention.attention.query": "_attention.W_query",
        "attention.attention.key": "_attention.W_key",
        "attention.attention.value": "_attention.W_value",
        "attention.output.dense": "_attention.W_out",
        "layernorm_after": "_norm2.gamma",
        "intermediate.dense": ".W_up",
        "output.dense": ".W_down",
    },
    heads={"ForImageClassification": _CLASSIFIER},
    unused=r"(pooler|decoder)\..*|embeddings\.mask_token",
    respellings=[
        ("encoder.layer.", "layers."),
        ("attention.query", "q_proj"),
        ("attention.key", "k_proj"),
        ("attention.value", "v_proj"),
        ("attention.output.dense", "attention.o_proj"),
        ("intermediate.dense", "mlp.fc1"),
        ("output.dense", "mlp.fc2"),
    ],
)
GPT2 = Family(
    kind="decoder",
    class_prefix="GPT2",
    base="transformer",
    defaults={
        "activation_function": "gelu_new",
        "resid_pdrop": 0.1,
        "embd_pdrop": 0.1,
        "attn_pdrop": 0.1,
        "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": True,
        "eos_token_id": 50256,
    },
    aliases={
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    },
    neutral={
        "scale_attn_weights": [True],
        "scale_attn_by_inverse_layer_idx": [False],
        "is_causal": [None, True],
    },
    trunk={"wte": ".W", "wpe": "positions.W", "ln_f": "norm.gamma"},
    block_prefix="h",
    block={
        "ln_1": "_norm1.gamma",
        "attn.c_attn": "_attention.W_query _attention.W_key _attention.W_value",
        "attn.c_proj": "_attention.W_out",
        "ln_2": "_norm2.gamma",
        "mlp.c_fc": ".W_up",
        "mlp.c_proj": ".W_down",
    },
    heads={
        "LMHeadModel": {"lm_head": "gpt.W_head"},
        "ForSequenceClassification": {"score": "classifier.W"},
        **_HEADS_OF_STEPS,
    },
    unused=r"h\.\d+\.attn\.(masked_)?bias|lm_head\.weight|multiple_choice_head\..*",
)
LLAMA = Family(
    kind="decoder",
    class_prefix="Llama",
    base="model",
    defaults={
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "attention_bias": False,
        "mlp_bias": False,
        "eos_token_id": 2,
    },
    neutral={
        "rope_interleaved": [None, False],
        "partial_rotary_factor": [None, 1],
        "sliding_window": [None],
        "is_causal": [None, True],
    },
    trunk={"embed_tokens": ".W", "norm": "norm.gamma"},
    block_prefix="layers",
    block={
        "input_layernorm": "_norm1.gamma",
        "self_attn.q_proj": "_attention.W_query",
        "self_attn.k_proj": "_attention.W_key",
        "self_attn.v_proj": "_attention.W_value",
        "self_attn.o_proj": "_attention.W_out",
        "post_attention_layernorm": "_norm2.gamma",
        "mlp.gate_proj": ".W_gate",
        "mlp.up_proj": ".W_up",
        "mlp.down_proj": ".W_down",
    },
    heads={
        "ForCausalLM": {"lm_head": "decoder.W_head"},
        "ForSequenceClassification": {"score": "classifier.W"},
        "ForTokenClassification": {"score": "classifier.W"},
    },
    unused=r".*\.rotary_emb\.inv_freq|lm_head\.weight",
)
QWEN2 = replace(
    LLAMA,
    class_prefix="Qwen2",
    defaults={**LLAMA.defaults, "max_position_embeddings": 32768, "eos_token_id": None},
    # Its `sliding_window` counts only with `use_sliding_window`.
    neutral={
        **{key: values for key, values in LLAMA.neutral.items() if key != "sliding_window"},
        "use_sliding_window": [None, False],
        "use_mrope": [None, False],
        "dual_chunk_attention_config": [None],
    },
)

#: By `model_type`.
FAMILIES = {
    "bert": BERT,
    "distilbert": DISTILBERT,
    "roberta": ROBERTA,
    "xlm-roberta": replace(ROBERTA, class_prefix="XLMRoberta"),
    "vit": VIT,
    "gpt2": GPT2,
    "llama": LLAMA,
    "qwen2": QWEN2,
}

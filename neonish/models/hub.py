"""Pretrained models, from the Hugging Face hub or from a folder laid out like one of its own.

A model is two files, `config.json` and `model.safetensors`, and neither holds code.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from neonish.core.layout import Shape
from neonish.extras import require_extra
from neonish.files.safetensors import read_safetensors
from neonish.initializers import Constant, Gaussian
from neonish.layers import Activation, Affine, Dropout
from neonish.layers.transformer import GPT
from neonish.models.model import Model
from neonish.models.resnet import GLOBAL_POOLS, OUTPUT_STRIDES, RESNETS, resnet_trunk
from neonish.models.state import load_state_dict, state_dict
from neonish.transforms import Explin, Identity, Logistic, Rectlin, Rectlinclip, SiLU, Softmax, Tanh
from neonish.transforms.gelu import GELU

Source = str | os.PathLike[str]
Arrays = dict[str, np.ndarray]

SHORT_NAMES = {
    **{name: f"timm/{name}.a1_in1k" for name in RESNETS},
    "distilgpt2": "distilbert/distilgpt2",
    "gpt2": "openai-community/gpt2",
}
_RESNET_ATTRIBUTES = {
    "weight": "gamma",
    "bias": "beta",
    "running_mean": "gmean",
    "running_var": "gvar",
}
#: By their names in timm and in transformers.
_ACTIVATIONS: dict[str, Callable[[], Any]] = {
    "relu": Rectlin,
    "relu6": partial(Rectlinclip, xcut=6),
    "leaky_relu": partial(Rectlin, 0.01),
    "gelu": GELU,
    "sigmoid": Logistic,
    "tanh": Tanh,
    "identity": Identity,
    **dict.fromkeys(("elu", "celu"), Explin),
    **dict.fromkeys(("silu", "swish"), SiLU),
    **dict.fromkeys(
        ("gelu_tanh", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"), partial(GELU, "tanh")
    ),
}
#: The values that each setting may have. Of timm's `model_args`, any other key is refused too.
_RESNET_CHOICES: dict[str, Sequence[Any]] = {
    "act_layer": list(_ACTIVATIONS),
    "global_pool": [*GLOBAL_POOLS, "fast", *(f"fast{kind}" for kind in GLOBAL_POOLS)],
    "output_stride": OUTPUT_STRIDES,
    "norm_layer": ["batchnorm", "batchnorm2d"],
    "channels": [[64, 128, 256, 512]],
    "stem_type": [""],
    **{key: [1] for key in ("cardinality", "block_reduce_first", "down_kernel_size")},
    **{key: [64] for key in ("base_width", "stem_width")},
    **{
        key: [None, False, {}]
        for key in ("avg_down", "replace_stem_pool", "aa_layer", "block_args")
    },
}
#: Those that may have any value. The last three concern only how timm trains.
_RESNET_FREE = (
    "num_classes",
    "in_chans",
    "drop_rate",
    "drop_path_rate",
    "drop_block_rate",
    "zero_init_last",
)
_GPT2_CHOICES: dict[str, Sequence[Any]] = {
    "activation_function": list(_ACTIVATIONS),
    "scale_attn_weights": [True],
    "scale_attn_by_inverse_layer_idx": [False],
    "add_cross_attention": [False],
    "pruned_heads": [None, {}],
    "quantization_config": [None],
    "auto_map": [None],  # the repository's own code
}
_GPT2_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


def pretrained(
    name: Source,
    classes: int | None = None,
    softmax: bool | None = None,
    input_shape: Shape | None = None,
) -> Model:
    """A timm ResNet or a GPT-2 with its weights, on the current backend. It returns logits.

    `name` is a repository on the hub, such as "timm/resnet18.a1_in1k", or a local folder.
    `classes` gives a ResNet a new, untrained head. `softmax` ends the model in the `Softmax` that
    `CrossEntropyMulti` expects, which by default only a new head has. The model takes images and
    sequences of any size; `input_shape` is the one that checkpoints and exports are made for.

    >>> pretrained("timm/resnet18.a1_in1k").get_outputs(images)
    """
    config = read_config(name)
    if softmax is None:
        softmax = classes is not None
    ending = [Activation(Softmax(), name="softmax")] if softmax else []
    try:
        if config.get("architecture") in RESNETS:
            return _resnet(name, config, classes, ending, input_shape)
        if config.get("model_type") == "gpt2":
            if classes is not None:
                raise ValueError(f"{name} predicts tokens, and has no head of classes to replace")
            return _gpt2(name, config, ending, input_shape)
    except KeyError as error:
        raise ValueError(f"the config.json of {name} lacks the entry {error}") from None
    kind = config.get("architecture") or config.get("model_type")
    raise ValueError(
        f"{name} is of the architecture {kind!r}; pretrained() knows gpt2, and timm's "
        + ", ".join(RESNETS)
    )


def fetch(name: Source, file: str) -> Path:
    """The path of one of a model's files. From the hub, it is downloaded once and then cached."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        if not (folder / file).is_file():
            raise FileNotFoundError(f"the folder {name} has no {file}")
        return folder / file
    repository = SHORT_NAMES.get(name, name) if isinstance(name, str) else ""
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repository):
        raise FileNotFoundError(
            f"{name} is not a folder, nor an owner/name on the Hugging Face hub, nor one of "
            + ", ".join(SHORT_NAMES)
        )
    hub = require_extra("huggingface_hub", "pretrained", f"downloading {repository}")
    try:
        return Path(hub.hf_hub_download(repository, file))
    except Exception as error:  # the client passes on those of its HTTP library, among others
        raise OSError(f"{name} is not a folder, and {_why(error, repository, file)}") from error


def _why(error: Exception, repository: str, file: str) -> str:
    from huggingface_hub import utils

    if isinstance(error, utils.GatedRepoError):
        return (
            f"the repository {repository} is gated: ask for access at "
            f"https://huggingface.co/{repository}, and set HF_TOKEN to a token of that account"
        )
    if isinstance(error, utils.RepositoryNotFoundError):
        return (
            f"the Hugging Face hub shows no repository {repository}: check its spelling, or if it "
            "is private, set HF_TOKEN"
        )
    if isinstance(error, utils.LocalEntryNotFoundError):
        cause = " ".join(str(error.__cause__ or error).split())
        return f"the Hugging Face hub cannot be reached for {file} of {repository} ({cause})"
    if isinstance(error, utils.EntryNotFoundError):
        return f"the repository {repository} has no {file}"
    return (
        f"the Hugging Face hub did not give {file} of {repository}: {' '.join(str(error).split())}"
    )


def read_config(name: Source) -> dict[str, Any]:
    path = fetch(name, "config.json")
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(config, dict):
        raise ValueError(f"{path} does not describe a model")
    return config


def timm_recipe(config: dict[str, Any]) -> dict[str, Any]:
    """What a timm model says about its inputs. Early versions wrote that at the top level."""
    recipe = config.get("pretrained_cfg", config)
    channels, *size = recipe["input_size"]
    channels = (config.get("model_args") or {}).get("in_chans") or channels
    return recipe | {"input_size": (channels, *size)}


def _check_settings(name: Source, settings: dict[str, Any], choices: dict[str, Any]) -> None:
    if unusual := [f"{k}={v!r}" for k, v in settings.items() if v not in choices.get(k, ())]:
        raise ValueError(f"{name} has {', '.join(unusual)}, which pretrained() does not support")


def _resnet(
    name: Source,
    config: dict[str, Any],
    classes: int | None,
    ending: list[Any],
    shape: Shape | None,
) -> Model:
    given = config.get("model_args") or {}
    if not isinstance(given, dict):
        raise ValueError(f"the model_args of {name} are not a mapping, but {given!r}")
    given = {"global_pool": config.get("global_pool", "avg")} | given
    _check_settings(
        name, {k: v for k, v in given.items() if k not in _RESNET_FREE}, _RESNET_CHOICES
    )
    arrays = {}
    for key, array in read_safetensors(fetch(name, "model.safetensors")).items():
        layer, _, attribute = key.rpartition(".")
        if key == "fc.bias":
            arrays["fc_bias.W"] = array
        elif array.ndim > 1:
            arrays[f"{layer}.W"] = array
        elif attribute != "num_batches_tracked":
            arrays[f"{layer}.{_RESNET_ATTRIBUTES.get(attribute, attribute)}"] = array

    outputs = config["num_classes"] if classes is None else classes
    head = Affine(outputs, Gaussian(0, 0.01), bias=Constant(0), name="fc")
    trunk = resnet_trunk(
        config["architecture"],
        Constant(0),
        _ACTIVATIONS[given.get("act_layer", "relu")],
        given.get("output_stride", 32),
        given["global_pool"].removeprefix("fast") or "avg",
    )
    if rate := given.get("drop_rate"):
        trunk.append(Dropout(1 - rate, name="drop", compat_mode="caffe"))
    model = Model([trunk, head, ending])
    model.initialize(tuple(shape or timm_recipe(config)["input_size"]))
    if classes is not None:
        arrays.update((key, a) for key, a in state_dict(model).items() if key.startswith("fc"))
    load_state_dict(model, arrays)
    return model


def _gpt2(name: Source, config: dict[str, Any], ending: list[Any], shape: Shape | None) -> Model:
    config = config | {
        key: config[alias] for alias, key in _GPT2_ALIASES.items() if alias in config
    }
    _check_settings(name, {k: v for k, v in config.items() if k in _GPT2_CHOICES}, _GPT2_CHOICES)
    arrays = _gpt2_arrays(read_safetensors(fetch(name, "model.safetensors")))
    # Of two tied weights a file may hold either or both. A head that differs overrules the config.
    if (tied := config.get("tie_word_embeddings", True)) and "gpt.W_head" in arrays:
        head = arrays["gpt.W_head"]
        if tied := np.array_equal(arrays.setdefault("gpt.W", head), head):
            del arrays["gpt.W_head"]
    gpt = GPT(
        config["vocab_size"],
        width=config["n_embd"],
        heads=config["n_head"],
        depth=config["n_layer"],
        max_length=config["n_positions"],
        hidden=config.get("n_inner"),
        dropout=config.get("resid_pdrop", 0.1),
        activation=_ACTIVATIONS[config.get("activation_function", "gelu_new")](),
        eps=config.get("layer_norm_epsilon", 1e-5),
        init=Constant(0),
        name="gpt",
        tied=bool(tied),
    )
    gpt.positions.dropout = config.get("embd_pdrop", 0.1)
    for block in gpt.blocks:
        block.attention.dropout = config.get("attn_pdrop", 0.1)
    model = Model([gpt, ending])
    model.initialize(tuple(shape or (config["n_positions"],)))
    load_state_dict(model, arrays)
    return model


def _gpt2_arrays(stored: Arrays) -> Arrays:
    """GPT-2 keeps its matrices as (inputs, outputs), and its queries, keys and values in one."""
    norms = {"ln_f": "gpt_norm", "ln_1": "_norm1", "ln_2": "_norm2"}
    projections = {
        "attn.c_attn": ("_attention", "query", "key", "value"),
        "attn.c_proj": ("_attention", "out"),
        "mlp.c_fc": ("", "up"),
        "mlp.c_proj": ("", "down"),
    }
    embeddings = {"wte": "gpt.W", "wpe": "gpt_positions.W", "lm_head": "gpt.W_head"}
    arrays = {}
    for key, array in stored.items():
        module, _, attribute = key.removeprefix("transformer.").rpartition(".")
        block = ""
        if found := re.fullmatch(r"h\.(\d+)\.(.*)", module):
            block, module = f"gpt_block{found[1]}", found[2]
        if module in embeddings and attribute == "weight":
            arrays[embeddings[module]] = array
        elif module in norms:
            arrays[f"{block}{norms[module]}.{'gamma' if attribute == 'weight' else 'beta'}"] = array
        elif module in projections:
            layer, *parts = projections[module]
            for part, rows in zip(parts, np.array_split(array.T, len(parts)), strict=True):
                arrays[f"{block}{layer}.{'W' if attribute == 'weight' else 'b'}_{part}"] = rows
        elif module != "attn":  # the causal mask
            arrays[key] = array
    return arrays

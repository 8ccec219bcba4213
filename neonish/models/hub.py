"""Pretrained models, from the Hugging Face hub or from a folder laid out like one of its own.

A model is two files, `config.json` and `model.safetensors`, and neither holds code.
"""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from neonish.core.layout import Shape
from neonish.extras import require_extra
from neonish.formats.safetensors import read_safetensors
from neonish.initializers import Constant, Gaussian
from neonish.layers import Activation, Affine
from neonish.layers.transformer import GPT
from neonish.models.model import Model
from neonish.models.resnet import RESNETS, resnet_trunk
from neonish.models.state import load_state_dict, state_dict
from neonish.transforms import Softmax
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
_GPT2_ACTIVATIONS = {"gelu_new": "tanh", "gelu_pytorch_tanh": "tanh", "gelu": "none"}
_GPT2_FIXED = {
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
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
        cause = str(error).strip().partition("\n")[0]
        raise OSError(
            f"{name} is not a folder, and the Hugging Face hub did not give {file} of "
            f"{repository}: {cause}"
        ) from error


def read_config(name: Source) -> dict[str, Any]:
    path = fetch(name, "config.json")
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(config, dict):
        raise ValueError(f"{path} does not describe a model")
    return config


def _resnet(
    name: Source,
    config: dict[str, Any],
    classes: int | None,
    ending: list[Any],
    shape: Shape | None,
) -> Model:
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
    model = Model([resnet_trunk(config["architecture"], Constant(0)), head, ending])
    model.initialize(tuple(shape or config["pretrained_cfg"]["input_size"]))
    if classes is not None:
        arrays.update((key, a) for key, a in state_dict(model).items() if key.startswith("fc"))
    load_state_dict(model, arrays)
    return model


def _gpt2(name: Source, config: dict[str, Any], ending: list[Any], shape: Shape | None) -> Model:
    activation = config.get("activation_function", "gelu_new")
    unusual = [key for key, usual in _GPT2_FIXED.items() if config.get(key, usual) != usual]
    if activation not in _GPT2_ACTIVATIONS:
        unusual.append("activation_function")
    if unusual:
        settings = ", ".join(f"{key}={config[key]!r}" for key in unusual)
        raise ValueError(f"{name} has {settings}, which pretrained() does not support")
    arrays = _gpt2_arrays(read_safetensors(fetch(name, "model.safetensors")))
    gpt = GPT(
        config["vocab_size"],
        width=config["n_embd"],
        heads=config["n_head"],
        depth=config["n_layer"],
        max_length=config["n_positions"],
        hidden=config.get("n_inner"),
        dropout=config.get("resid_pdrop", 0.1),
        activation=GELU(_GPT2_ACTIVATIONS[activation]),
        eps=config.get("layer_norm_epsilon", 1e-5),
        init=Constant(0),
        name="gpt",
    )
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
    embeddings = {"wte": "gpt.W", "wpe": "gpt_positions.W"}
    arrays = {}
    for key, array in stored.items():
        module, _, attribute = key.removeprefix("transformer.").rpartition(".")
        block = ""
        if found := re.fullmatch(r"h\.(\d+)\.(.*)", module):
            block, module = f"gpt_block{found[1]}", found[2]
        if module in embeddings:
            arrays[embeddings[module]] = array
        elif module in norms:
            arrays[f"{block}{norms[module]}.{'gamma' if attribute == 'weight' else 'beta'}"] = array
        elif module in projections:
            layer, *parts = projections[module]
            for part, rows in zip(parts, np.array_split(array.T, len(parts)), strict=True):
                arrays[f"{block}{layer}.{'W' if attribute == 'weight' else 'b'}_{part}"] = rows
        elif module not in ("attn", "lm_head"):  # the causal mask, and the embedding once more
            arrays[key] = array
    return arrays

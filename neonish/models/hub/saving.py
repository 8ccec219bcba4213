"""Writing a pretrained transformer back in the form that transformers loads."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from neonish.core.dtypes import bfloat16, is_bfloat16, name_of
from neonish.core.layout import Shape
from neonish.files.atomic import replacing
from neonish.files.safetensors import write_safetensors
from neonish.layers import Activation, Dropout, Rescale, TransformerDecoder
from neonish.layers.lora import LoRA
from neonish.layers.weights import values_of
from neonish.models.hub.info import SMALL_FILES, PretrainedInfo
from neonish.models.hub.naming import Entry, entries, trunk_of
from neonish.models.hub.repository import ADAPTER_CONFIG, Location, read_json, write_json
from neonish.models.hub.stored_weights import WEIGHTS
from neonish.models.model import Model
from neonish.transforms import Logistic, Softmax


@dataclass
class PublishedArray:
    """An entry's values, times `scale` plus `shift`. They are made when NumPy asks for them."""

    entry: Entry
    dtype: np.dtype
    scale: np.ndarray | None = None
    shift: np.ndarray | float = 0.0

    @property
    def shape(self) -> Shape:
        return self.entry.shape

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        parts = list(map(values_of, self.entry.tensors))
        values = parts[0] if len(parts) == 1 else np.concatenate(parts)
        if self.scale is not None:
            values = (values.T * self.scale + self.shift).T
        values = values.T if self.entry.transposed else values.reshape(self.shape)
        return np.asarray(values, dtype or self.dtype)


def transformer_info(model: Model, caller: str) -> PretrainedInfo:
    info = PretrainedInfo.of(model)
    if info is None or info.kind == "resnet":
        raise ValueError(
            f"{caller}: only a transformer from pretrained() has the names of transformers; "
            "save_params and load_params serve any model"
        )
    return info


def published_arrays(
    model: Model, listing: list[Entry], caller: str
) -> dict[Entry, PublishedArray]:
    """The values of a model's entries. A closing `Rescale` is folded into the classifier."""
    held = {tensor for entry in listing for tensor in entry.tensors}
    arrays = {entry: PublishedArray(entry, model.be.dtype) for entry in listing}
    head = [array for entry, array in arrays.items() if entry.keys[0].startswith("classifier")]
    chain, trunk = getattr(model.layers, "layers", []), trunk_of(model)
    for layer in model.walk():
        own = {tensor for tensor in layer.tensors().values() if tensor.grad_mode}
        if isinstance(layer, Rescale) and layer is chain[-1] and len(head) == 2:
            weight, bias = head
            weight.scale = bias.scale = layer.scale.get()
            bias.shift = layer.shift.get()
        elif (own - held and not isinstance(layer, LoRA)) or (
            layer in chain and layer is not trunk and not own and not _is_implied(layer)
        ):
            raise ValueError(f"{caller}: transformers' model has no place for '{layer.label}'")
    return arrays


def _is_implied(layer: Any) -> bool:
    """True for a layer without weights that transformers has too, or leaves to its caller."""
    if isinstance(layer, Activation):
        return layer.label.startswith("pooler") or isinstance(layer.transform, (Softmax, Logistic))
    return isinstance(layer, Dropout)


def save_pretrained(model: Model, folder: Location) -> None:
    """Write a transformer from `pretrained` as a folder that transformers and `pretrained` load.

    It has config.json with the names of the classes, model.safetensors, and the files of the
    tokenizer or the image processor. The model there returns logits.
    """
    info, folder = transformer_info(model, "save_pretrained"), Path(folder).expanduser()
    if any(layer.lora_adapters for layer in model.walk()):
        raise ValueError(
            "save_pretrained: the model has adapters; call merge_lora(model) first, or save them "
            "alone with save_lora"
        )
    if (folder / ADAPTER_CONFIG).exists():
        raise FileExistsError(
            f"save_pretrained: {folder} holds adapters, which transformers would add to the model"
        )
    files = _small_files(model, info)
    _refuse_files_of_another_model(folder, info, files)
    listing = entries(model, info)
    arrays = published_arrays(model, listing, "save_pretrained")
    dtype = bfloat16() if _is_all_bfloat16(arrays) else model.be.dtype
    for array in arrays.values():
        array.dtype = dtype
    config = _config(model, info, listing) | {"dtype": name_of(dtype)}
    config |= {"torch_dtype": name_of(dtype)} if "torch_dtype" in config else {}
    write_safetensors(folder / WEIGHTS, {e.name: a for e, a in arrays.items()}, {"format": "pt"})
    for file, text in files.items():
        with replacing(folder / file) as temporary:
            temporary.write_bytes(text.encode())
    write_json(folder / "config.json", config)


def _small_files(model: Model, info: PretrainedInfo) -> dict[str, str]:
    """Those that were published. The tokenizer cuts texts where training did."""
    files, name = info.published_files(), "tokenizer_config.json"
    match model.metadata.get("preprocessing"):
        case {"kind": "text", "tokenizer": {"max_length": int(limit)}}:
            if info.json(name).get("model_max_length") != limit:
                files[name] = json.dumps(info.json(name) | {"model_max_length": limit}, indent=2)
    return files


def _refuse_files_of_another_model(folder: Path, info: PretrainedInfo, own: Iterable[str]) -> None:
    """A tokenizer or a chat template that stayed behind would be loaded with the new weights."""
    left = sorted(file for file in SMALL_FILES.difference(own) if (folder / file).exists())
    if left and (folder / "config.json").exists():
        old = read_json(folder / "config.json")
        if any(old.get(key) != info.config.get(key) for key in ("model_type", "vocab_size")):
            raise FileExistsError(
                f"save_pretrained: {folder} holds another model, whose {', '.join(left)} would be "
                "loaded with this one; empty the folder, or name a new one"
            )


def _is_all_bfloat16(arrays: dict[Entry, PublishedArray]) -> bool:
    """True if the matrices are still bfloat16, and bfloat16 holds the vectors exactly."""
    if not all(is_bfloat16(t.dtype) for entry in arrays for t in entry.tensors if t.ndim > 1):
        return False
    vectors = (np.asarray(array) for entry, array in arrays.items() if entry.tensors[0].ndim == 1)
    return all(np.array_equal(values.astype(bfloat16()), values) for values in vectors)


def _config(model: Model, info: PretrainedInfo, listing: list[Entry]) -> dict[str, Any]:
    config, trunk = dict(info.config), trunk_of(model)
    config[info.settings.own_key("num_hidden_layers")] = len(trunk.blocks)
    if isinstance(trunk, TransformerDecoder):
        config["tie_word_embeddings"] = bool(trunk.tied)
    outputs = next((entry.shape[0] for entry in listing if entry.keys == ["classifier.W"]), None)
    names = model.metadata.get("classes") or ()
    if outputs and (len(names) == outputs or "num_labels" in config):
        names = map(str, names) if len(names) == outputs else (f"LABEL_{i}" for i in range(outputs))
        config.pop("num_labels", None)
        config["id2label"] = dict(enumerate(names))
        config["label2id"] = {name: i for i, name in config["id2label"].items()}
    if any(isinstance(layer, Rescale) for layer in model.walk()):
        config["problem_type"] = "regression"
    return config

"""Which of a model's tensors each module of transformers holds, and in what shape."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np

from neonish.core.layout import Shape
from neonish.core.tensor import Tensor
from neonish.layers.transformer_stacks import PatchEmbedding, TransformerDecoder, TransformerEncoder
from neonish.models.hub.families import GPT2, Family
from neonish.models.hub.info import PretrainedInfo
from neonish.models.model import Model

_BIASES = {"gamma": "beta", "W": "b"}


@dataclass(eq=False)
class Entry:
    """An array of a file. It is `tensors` one below the other, `transposed` and then reshaped."""

    module: str
    attribute: str | None  # "weight" or "bias"; None if `module` names the array itself
    keys: list[str]  # in our `state_dict`
    tensors: list[Tensor]
    shape: Shape  # in the file
    transposed: bool = False

    @property
    def name(self) -> str:
        return f"{self.module}.{self.attribute}" if self.attribute else self.module

    def split(self, array: np.ndarray) -> list[np.ndarray]:
        """The values of each of the `tensors`, from those of the file."""
        parts = np.split(array.T if self.transposed else array, len(self.tensors))
        return [part.reshape(t.shape) for part, t in zip(parts, self.tensors, strict=True)]


def head_of(info: PretrainedInfo) -> str:
    """How the name of the model's class in transformers ends: "Model", "ForCausalLM", ..."""
    family, names = info.family, info.config.get("architectures")
    if not names:
        return next(iter(family.heads)) if family.kind == "decoder" else "Model"
    name = str(names[0] if isinstance(names, list) else names)
    # A RoBERTa may be published under XLM-R's class, which is the same, and the other way round.
    return name.removeprefix("XLM").removeprefix(family.class_prefix.removeprefix("XLM"))


def trunk_of(model: Model) -> TransformerEncoder | TransformerDecoder:
    for layer in model.walk():
        if isinstance(layer, (TransformerEncoder, TransformerDecoder)):
            return layer
    raise ValueError("the model no longer holds the transformer that pretrained() gave it")


def spellings(family: Family, name: str) -> list[str]:
    """The names under which a file may have an array, with transformers' current one first."""
    current = reduce(lambda text, pair: text.replace(*pair), family.respellings, name)
    tensorflow = name.replace("LayerNorm.weight", "LayerNorm.gamma")
    tensorflow = tensorflow.replace("LayerNorm.bias", "LayerNorm.beta")
    bare = [one.removeprefix(f"{family.base}.") for one in (current, name, tensorflow)]
    return list(dict.fromkeys([current, *bare, *(f"{family.base}.{one}" for one in bare)]))


def entries(model: Model, info: PretrainedInfo, with_tied_head: bool = False) -> list[Entry]:
    """All that the file of `model` holds, under the names that transformers would write.

    Such a file leaves out a head that is tied to the embedding.
    """
    tensors, trunk = model.named_tensors(), trunk_of(model)
    stem = getattr(trunk, "stem", None)
    if with_tied_head and isinstance(trunk, TransformerDecoder):
        tensors.setdefault(f"{trunk.label}.W_head", trunk.W)
    found = []
    for module, keys, is_in_block in modules(model, info):
        for attribute, own in (("weight", keys), ("bias", [_bias(key, tensors) for key in keys])):
            if own[0] not in tensors:
                continue
            parts = [tensors[key] for key in own]
            shape = (sum(map(len, parts)), *parts[0].shape[1:])
            entry = Entry(module, attribute, own, parts, shape)
            if info.family is GPT2 and is_in_block and len(shape) == 2:
                entry.shape, entry.transposed = shape[::-1], True
            elif isinstance(stem, PatchEmbedding) and parts[0] is stem.W:
                entry.shape = stem.width, stem.in_shape[0], *stem.patch_size
            elif isinstance(stem, PatchEmbedding) and parts[0] in {stem.token, stem.W_position}:
                entry.attribute, entry.shape = None, (1, 1, *shape)[-3:]
            found.append(entry)
    return found


def modules(model: Model, info: PretrainedInfo) -> Iterator[tuple[str, list[str], bool]]:
    """Each module of transformers' model, the keys of our weights in it, and if it is a block's."""
    family, head, trunk = info.family, head_of(info), trunk_of(model)
    base = "" if head == "Model" else f"{family.base}."
    for module, key in family.trunk.items():
        yield base + module, [trunk.label + "_" * (key[0] != ".") + key], False
    for i, block in enumerate(trunk.blocks):
        for module, keys in family.block.items():
            own = [block.label + key for key in keys.split()]
            yield f"{base}{family.block_prefix}.{i}.{module}", own, True
    for module, key in family.heads.get(head, {}).items():
        yield module, [key], False


def _bias(key: str, tensors: dict[str, Tensor]) -> str:
    """The key of the bias that goes with a weight, if there is one."""
    layer, _, attribute = key.rpartition(".")
    kind, underscore, projection = attribute.partition("_")
    own = f"{layer}.{_BIASES.get(kind)}{underscore}{projection}"
    return own if own in tensors else f"{layer}_bias.{attribute}"

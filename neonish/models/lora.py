"""Giving a model LoRA adapters, and merging them into its weights."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from neonish.core.context import scoped
from neonish.core.tensor import Tensor
from neonish.data.files import some
from neonish.layers import (
    Layer,
    LookupTable,
    MultiHeadAttention,
    PositionEmbedding,
    TextEmbedding,
    TransformerBlock,
    TransformerDecoder,
)
from neonish.layers.base import name_layers
from neonish.layers.lora import LoRA
from neonish.layers.weights import reads_adapters, values_of
from neonish.models.hub.info import PretrainedInfo
from neonish.models.hub.naming import modules, spellings
from neonish.models.model import Model


class Matrix(NamedTuple):
    """Where a layer reads a weight. A tied decoder reads its embedding as W_head too."""

    layer: Layer
    attribute: str

    @property
    def tied_decoder(self) -> TransformerDecoder | None:
        layer = self.layer
        is_tied = isinstance(layer, TransformerDecoder) and layer.tied and layer.output == "logits"
        return layer if is_tied else None  # type: ignore[return-value]

    @property
    def weight(self) -> Tensor:
        return getattr(self.layer, "W" if self.tied_decoder else self.attribute)

    @property
    def adapter(self) -> LoRA | None:
        return self.layer.lora_adapters.get(self.attribute)

    @property
    def is_table(self) -> bool:
        """True if its rows are looked up, as in an embedding, rather than multiplied."""
        if isinstance(self.layer, TransformerDecoder):
            return self.attribute == "W"
        tables = LookupTable, PositionEmbedding, TextEmbedding
        return isinstance(self.layer, tables) or self.attribute == "W_position"

    def new_adapter(self, rank: int, alpha: float, dropout: float, rslora: bool) -> LoRA:
        """One that suits this matrix. It has no weights yet, and is not attached."""
        weight, key = self.weight, f"{self.layer.label}.{self.attribute}"
        if self.adapter:
            raise ValueError(f"{key} has an adapter already; merge_lora(model) makes room for more")
        if weight.whole_shape is not None:
            raise ValueError(f"{key} is divided among the workers, and cannot have an adapter")
        if dropout and not self.is_table and not reads_adapters(self.layer):
            raise ValueError(
                f"the adapter of {key} is added to the weight itself, so it can have no dropout"
            )
        rows, name = len(weight), f"{self.layer.label}_{self.attribute}_lora"
        dropout = 0.0 if self.is_table else dropout
        return LoRA(rows, weight.size // rows, rank, alpha, dropout, rslora, self.is_table, name)

    def untie(self) -> None:
        """Give a tied decoder a head of its own, so that only one of the two uses changes."""
        if decoder := self.tied_decoder:
            decoder.W_head, decoder.tied = copy.copy(decoder.W), False
            decoder.label_tensors()


def matrices_of(model: Model) -> dict[str, Matrix]:
    """The weights that can have an adapter, by their keys in `state_dict`."""
    if not model.is_built:
        raise ValueError("the model has no weights yet; call model.initialize(shape) first")
    found: dict[str, Matrix] = {}
    for position, layer in enumerate(model.walk()):
        own = [
            name
            for name, tensor in layer.tensors().items()
            if tensor.grad_mode and tensor.ndim > 1 and name in vars(layer)
        ]
        own += ["W_head"] if Matrix(layer, "W").tied_decoder else []
        for name in () if isinstance(layer, LoRA) else own:
            key = f"{layer.label}.{name}"
            found[f"{layer.label}#{position}.{name}" if key in found else key] = Matrix(layer, name)
    return found


def add_lora(
    model: Model,
    rank: int = 8,
    alpha: float | None = None,
    targets: str | Iterable[str] | None = None,
    dropout: float = 0.0,
    rslora: bool = False,
) -> Model:
    """Add (alpha / rank) * B @ A to weight matrices, and freeze all else but a new head.

    B starts at zero, so the outputs stay as they are. Returns `model`, which it changes.

    Args:
        alpha: by default twice the rank.
        targets: attributes ("W_query"), layers, patterns of the keys in `state_dict`
            ("*block5*.W_up"), or transformers' modules ("q_proj"). By default the matrices of all
            transformer blocks, or if there are none, all matrices and filters but embeddings.
        dropout: the probability of dropping an input of an adapter.
        rslora: scale by alpha / sqrt(rank) instead.
    """
    info, matrices = PretrainedInfo.of(model), matrices_of(model)
    new = set(info.new_weights if info else ())
    if targets is None:
        blocks = MultiHeadAttention, TransformerBlock
        keys = [key for key, matrix in matrices.items() if isinstance(matrix.layer, blocks)]
        keys = keys or [key for key, one in matrices.items() if not (one.is_table or key in new)]
    else:
        keys = _targeted(model, matrices, [targets] if isinstance(targets, str) else list(targets))
    if not keys:
        raise ValueError("add_lora: there is no matrix to adapt")
    alpha = 2 * rank if alpha is None else alpha
    adapters = {matrices[k]: matrices[k].new_adapter(rank, alpha, dropout, rslora) for k in keys}
    attach(model, adapters, trainable=new - set(keys))
    return model


def _targeted(model: Model, matrices: Mapping[str, Matrix], targets: list[str]) -> list[str]:
    names = {key: [key, one.attribute, one.layer.label] for key, one in matrices.items()}
    if (info := PretrainedInfo.of(model)) and info.kind != "resnet":
        for module, keys, _ in modules(model, info):
            for key in names.keys() & keys:
                names[key] += spellings(info.family, module)
    chosen: set[str] = set()
    for target in targets:
        found = {
            key
            for key, own in names.items()
            if any(fnmatchcase(name, target) or name.endswith(f".{target}") for name in own)
        }
        if not found:
            raise ValueError(
                f"add_lora: no matrix matches {target!r}; the model has {some(list(matrices), 12)}"
            )
        chosen |= found
    return [key for key in matrices if key in chosen]


def attach(model: Model, adapters: Mapping[Matrix, LoRA], trainable: Iterable[str]) -> None:
    """Of the model's own weights, only those with the keys `trainable` go on training."""
    for matrix, adapter in adapters.items():
        matrix.untie()
        matrix.layer.lora_adapters = {**matrix.layer.lora_adapters, matrix.attribute: adapter}
    name_layers(model)
    kept = set(trainable)
    for key, tensor in model.named_tensors().items():
        if tensor.grad_mode and tensor.layer_class != "LoRA" and key not in kept:
            tensor.frozen = True
    with model.be:
        for adapter in adapters.values():
            adapter.build_for(())


def merge_lora(model: Model) -> Model:
    """Add each adapter to its matrix, and remove it. Returns `model`, whose outputs stay the same.

    A matrix in bfloat16 or int8 becomes float32, since those would round the adapter away. The
    weights stay frozen until `model.frozen = False`.
    """
    adapted = [matrix for matrix in matrices_of(model).values() if matrix.adapter]
    if not adapted:
        raise ValueError("merge_lora: the model has no adapters")
    holders = Counter(model.named_tensors().values())
    for matrix in adapted:
        assert matrix.adapter
        if holders[matrix.weight] > 1:  # its other users do not have this adapter
            setattr(matrix.layer, matrix.attribute, copy.copy(matrix.weight))
        weight, backend = matrix.weight, matrix.weight.backend
        with backend, scoped(recording=False):
            merged = matrix.adapter.added_to(backend.array(values_of(weight)))
        merged.make_contiguous()
        weight.take_storage(merged)
    for layer in {matrix.layer for matrix in adapted}:
        layer.lora_adapters = {}
    name_layers(model)
    return model

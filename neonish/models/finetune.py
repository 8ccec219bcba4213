"""Training a pretrained model further."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from neonish.callbacks import Callback
from neonish.data import LoadedData, load
from neonish.layers import BatchNorm, Bias, Layer, TransformerDecoder
from neonish.models import recipes
from neonish.models.hub import Location, PretrainedInfo, Repository, pretrained
from neonish.models.hub.naming import trunk_of
from neonish.models.input_options import options_for
from neonish.models.lora import add_lora
from neonish.models.model import Model

_TRAINING_OPTIONS = (
    *(field.name for field in fields(recipes.Recipe)),
    *("batch_size", "patience", "class_weight", "audit"),
)


def fine_tune(
    name: Location,
    data: Any,
    *,
    lora: int | None = None,
    freeze: bool | str = False,
    revision: str | None = None,
    callbacks: Sequence[Callback] = (),
    **options: Any,
) -> Model:
    """Train a pretrained model on new data, and return it at its lowest validation loss.

    Texts, pairs of texts and images get a new head for their classes or real targets. Chats train
    a language model on their answers. The model keeps the tokenizer or the image preparation.

    Args:
        name: a repository on the hub, or a folder, as for `pretrained`.
        data: a path or a frame, as for `load`.
        lora: train only low-rank adapters of this rank, and the new head.
        freeze: train only the head, or what follows the layer of this name.
        options: those of `train`, such as `epochs` and `lr`, and those of `load`, such as `label`.
    """
    if isinstance(data, LoadedData):
        raise TypeError("fine_tune reads the data itself: give it the path or the frame")
    training = {key: options.pop(key) for key in _TRAINING_OPTIONS if key in options}
    repository = Repository(name, revision)
    loaded = load(data, **data_options(PretrainedInfo.read(repository), options))
    model = model_for(repository, loaded, lora, "" if freeze is True else freeze or None)
    return recipes.train(loaded, model, callbacks=callbacks, **training)


def data_options(info: PretrainedInfo, given: dict[str, Any]) -> dict[str, Any]:
    """The keywords of `load` that the model expects, and over them the `given` ones."""
    given = {key: value for key, value in given.items() if value is not None}
    return {"augment": "none"} | options_for(info, given.get("image_size")) | given


def model_for(
    source: Location | Repository,
    data: LoadedData,
    lora: int | None = None,
    frozen_up_to: str | None = None,
) -> Model:
    """The pretrained model with a head for the data. `frozen_up_to=""` trains only the head."""
    repository = Repository.of(source)
    name = repository.name
    if data.has_masks:
        raise ValueError(f"{name} gives one label for an image, and {data.name} has masks")
    if lora is not None and frozen_up_to is not None:
        raise ValueError("LoRA freezes all pretrained weights already: give --lora or --freeze")
    if data.kind == "chat":
        if frozen_up_to == "":
            raise ValueError("a language model gets no new head: give --lora, or --freeze LAYER")
        outputs = None
    else:
        outputs = len(data.classes or ()) or next(data.train.batches())[1][0].size
    softmax = data.kind == "chat" or bool(data.classes)
    model = pretrained(repository, outputs, softmax, data.shape)
    if data.kind == "chat":
        decoder = trunk_of(model)
        if not isinstance(decoder, TransformerDecoder) or decoder.output != "logits":
            raise ValueError(f"{name} has no head that predicts tokens, which chats need")
        _stop_where_answers_end(model, decoder, data)
    model.initialize(data.train)  # adds a `Rescale` for real targets
    if lora is not None:
        add_lora(model, lora)
    if frozen_up_to is not None:
        freeze(model, frozen_up_to or None)
    return model


def _stop_where_answers_end(model: Model, decoder: TransformerDecoder, data: LoadedData) -> None:
    """A base model's template may end a turn with a token at which its config does not stop."""
    info, (_, answers) = PretrainedInfo.of(model), next(data.train.batches())
    assert info
    added = info.tokenizer().get_added_tokens_decoder()
    learned = answers.targets[answers.weights > 0].tolist()
    special = [token for token in learned if token in added and added[token].special]
    if special and set(special).isdisjoint(info.end_tokens):
        info.add_end_token(special[-1])
        info.attach(model)
        decoder.end_tokens = info.end_tokens


def freeze(model: Model, layer: str | None = None) -> list[Layer]:
    """Train only what follows the named layer, or by default only the head. Returns those layers.

    The head is the last layer with weights, and any other that `pretrained` has made anew. A
    layer's sublayers, and its bias or batch norm, are frozen with it. A frozen batch norm keeps
    to its running statistics, and the backward pass stops at the first layer that trains.
    """
    if not model.is_built:
        raise ValueError("freeze: the model has no weights yet; call model.initialize(shape) first")
    layers = model.walk()
    if layer is None:
        mains = (i for i, one in enumerate(layers) if one.has_params and not _is_bias_or_norm(one))
        new = (i for i, one in enumerate(layers) if one.label in recipes.new_layers(model))
        boundary = min([max(mains, default=0), *new])
    else:
        own = [one for one in layers if one.name in (layer, f"{layer}_bias", f"{layer}_bnorm")]
        if not own:
            names = ", ".join(one.label for one in getattr(model.layers, "layers", ()))
            raise ValueError(f"freeze: there is no layer {layer!r}; the outermost are {names}")
        boundary = 1 + max(layers.index(low) for one in own for low in one.walk())
    training = [one for one in layers[boundary:] if one.has_params]
    if not training:
        raise ValueError(f"freeze: no layer with parameters follows {layer!r}")
    for position, one in enumerate(layers):
        for tensor in one.tensors().values():
            tensor.frozen = bool(tensor.grad_mode) and position < boundary
        if isinstance(one, TransformerDecoder) and hasattr(one, "W_head"):  # it follows the norm
            one.W_head.frozen = layers.index(one.norm) < boundary
    return training


def _is_bias_or_norm(layer: Layer) -> bool:
    return isinstance(layer, (Bias, BatchNorm))

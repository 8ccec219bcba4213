"""Training a pretrained model further."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from neonish.callbacks import Callback
from neonish.data import LoadedData, load
from neonish.layers import BatchNorm, Bias, Layer
from neonish.models import recipes
from neonish.models.hub import Location, PretrainedInfo, pretrained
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
    info = PretrainedInfo.read(name, revision)
    loaded = load(data, **data_options(info, options))
    model = model_for(name, loaded, info.revision, lora, "" if freeze is True else freeze or None)
    return recipes.train(loaded, model, callbacks=callbacks, **training)


def data_options(info: PretrainedInfo, given: dict[str, Any]) -> dict[str, Any]:
    """The keywords of `load` that the model expects, and over them the `given` ones."""
    given = {key: value for key, value in given.items() if value is not None}
    return {"augment": "none"} | options_for(info, given.get("image_size")) | given


def model_for(
    name: Location,
    data: LoadedData,
    revision: str | None = None,
    lora: int | None = None,
    frozen_up_to: str | None = None,
) -> Model:
    """The pretrained model with a head for the data. `frozen_up_to=""` trains only the head."""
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
    model = pretrained(name, outputs, softmax, data.shape, revision=revision)
    if data.kind == "chat" and len(model.out_shape) != 2:
        raise ValueError(f"{name} has a head of classes, and chats need one that predicts tokens")
    model.initialize(data.train)  # adds a `Rescale` for real targets
    if lora is not None:
        add_lora(model, lora)
    if frozen_up_to is not None:
        freeze(model, frozen_up_to or None)
    return model


def freeze(model: Model, layer: str | None = None) -> list[Layer]:
    """Train only what follows the named layer, or by default only the head. Returns those layers.

    A layer's sublayers, and its bias or batch norm, are frozen with it. A frozen batch norm keeps
    to its running statistics, and the backward pass stops at the first layer that trains.
    """
    if not model.is_built:
        raise ValueError("freeze: the model has no weights yet; call model.initialize(shape) first")
    layers = model.walk()
    if layer is None:
        mains = (i for i, one in enumerate(layers) if one.has_params and not _is_bias_or_norm(one))
        boundary = max(mains, default=0)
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
    return training


def _is_bias_or_norm(layer: Layer) -> bool:
    return isinstance(layer, (Bias, BatchNorm))

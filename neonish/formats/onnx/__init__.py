"""Export to ONNX. It starts from the graph of ops, so custom layers need do nothing for it."""

from __future__ import annotations

import json
import os
import warnings
from typing import TYPE_CHECKING, Any

from neonish.data.matching import exportable
from neonish.extras import require_extra
from neonish.files.atomic import replacing
from neonish.formats.graph_capture import capture
from neonish.layers import Layer, TextEmbedding, TransformerDecoder
from neonish.layers.recurrent import Recurrent, asked_to_carry

if TYPE_CHECKING:
    from neonish.models.model import Model

__all__ = ["export_onnx"]


def export_onnx(
    model: Model,
    path: str | os.PathLike[str],
    input_shape: Any = None,
    lengths: bool | None = None,
    state: bool | None = None,
) -> Any:
    """Write what a model computes in inference mode, for any batch size. Returns the ModelProto.

    `input_shape` is that of one sample, by default the one that the model was built for. With
    `lengths`, padded sequences come with a second input that holds their lengths. That is the
    default for a model that was trained on texts, and for a text encoder or classifier from the
    hub. With `state`, recurrent layers take their state as an input and return the next. By default
    those with `reset_cells=False` do.
    """
    onnx = require_extra("onnx", "onnx", "exporting to ONNX")
    from neonish.formats.onnx.convert import to_onnx

    if lengths is None:
        lengths = (model.metadata.get("preprocessing") or {}).get("kind") == "text"
        lengths |= any(map(_reads_padded_texts, model.walk()))
    carrying = _carrying(model, state)
    proto = to_onnx(capture(model, input_shape, lengths, carrying), model.label, len(carrying))
    metadata = {
        key: json.dumps(value) for key, value in _without_folder(exportable(model.metadata)).items()
    }
    onnx.helper.set_model_props(proto, metadata)
    onnx.checker.check_model(proto)
    with replacing(path) as temporary:
        temporary.write_bytes(proto.SerializeToString())
    return proto


def _reads_padded_texts(layer: Layer) -> bool:
    """True if padding affects the layer's result. In a causal language model it does not."""
    is_classifier = isinstance(layer, TransformerDecoder) and layer.output == "last"
    return is_classifier or isinstance(layer, TextEmbedding)


def _without_folder(metadata: dict[str, Any]) -> dict[str, Any]:
    """Remove the local path from the name of a pretrained model that has no revision."""
    match metadata.get("pretrained"):
        case {"name": str(path), "revision": None}:
            info = metadata["pretrained"] | {"name": os.path.basename(path)}
            return metadata | {"pretrained": info}
    return metadata


def _carrying(model: Model, state: bool | None) -> list[Recurrent]:
    """The layers whose state is exported."""
    layers = list(dict.fromkeys(layer for layer in model.walk() if isinstance(layer, Recurrent)))
    if state and not layers:
        raise ValueError("the model has no recurrent layer whose state could be exported")
    if state is not None:
        return layers if state else []
    asked = asked_to_carry(model)
    if unasked := [one.label for one in layers if one._always_carries and one not in asked]:
        warnings.warn(
            f"in the export, {', '.join(unasked)} start each batch from zeros, as suits separate "
            "samples. If batches continue each other, give --state (in Python, state=True)",
            stacklevel=3,
        )
    return asked

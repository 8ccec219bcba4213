"""Export to ONNX. It starts from the graph of ops, so custom layers need do nothing for it."""

from __future__ import annotations

import json
import os
from typing import TYPE_CHECKING, Any

from neonish.data.matching import exportable
from neonish.extras import require_extra
from neonish.formats.atomic import replacing
from neonish.formats.graph_capture import capture

if TYPE_CHECKING:
    from neonish.models.model import Model

__all__ = ["export_onnx"]


def export_onnx(
    model: Model, path: str | os.PathLike[str], input_shape: Any = None, lengths: bool | None = None
) -> Any:
    """Write what a model computes in inference mode, for any batch size. Returns the ModelProto.

    `input_shape` is that of one sample, by default the one that the model was built for. With
    `lengths`, padded sequences come with a second input that holds their lengths. That is the
    default for a model that was trained on texts, whose metadata says so.
    """
    onnx = require_extra("onnx", "onnx", "exporting to ONNX")
    from neonish.formats.onnx.convert import to_onnx

    if lengths is None:
        lengths = (model.metadata.get("preprocessing") or {}).get("kind") == "text"
    proto = to_onnx(capture(model, input_shape, lengths), model.label)
    metadata = {key: json.dumps(value) for key, value in exportable(model.metadata).items()}
    onnx.helper.set_model_props(proto, metadata)
    onnx.checker.check_model(proto)
    with replacing(path) as temporary:
        temporary.write_bytes(proto.SerializeToString())
    return proto

"""The text of `print(model)`, in neon's format."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from neonish.layers.base import Layer
from neonish.layers.conv import Convolution
from neonish.layers.dense import Bias, Linear
from neonish.layers.embedding import LookupTable
from neonish.layers.recurrent import Recurrent
from neonish.layers.simple import Activation, Dropout
from neonish.terminal import printable


def describe(model: Any) -> str:
    """A line for each layer, indented below its container. Sizes appear once they are known."""
    return "\n".join(["Network Layers:", *_lines(model.layers, "")])


def _lines(layer: Layer, indent: str) -> Iterator[str]:
    kind = type(layer).__name__
    if isinstance(vars(layer).get("layers"), list):
        yield indent + kind
    else:
        details = ", ".join(_details(layer))
        yield f"{indent}{kind} Layer '{printable(layer.label)}'" + (
            f": {details}" if details else ""
        )
    for sublayer in layer.sublayers():
        yield from _lines(sublayer, indent + "\t")


def _details(layer: Layer) -> Iterator[str]:
    if isinstance(layer, Activation):
        yield getattr(layer.transform, "__name__", type(layer.transform).__name__)
    elif isinstance(layer, Dropout):
        yield f"keep {layer.keep:.0%}"
    elif layer.out_shape is None:
        return
    elif isinstance(layer, Bias):
        yield f"size {layer.W.size}"
    elif isinstance(layer, Linear):
        yield f"{layer.W.shape[1]} inputs, {layer.nout} outputs"
    elif isinstance(layer, LookupTable):
        yield f"{math.prod(layer.in_shape)} inputs, {layer.embedding_dim} outputs each"
    elif isinstance(layer, Recurrent) and len(layer.in_shape) == 2:
        steps, features = layer.in_shape
        yield f"{features} inputs, {layer.out_shape[-1]} outputs, {steps} steps"
    else:
        yield f"{_size(layer.in_shape)} inputs, {_size(layer.out_shape)} outputs"
        if isinstance(layer, Convolution):
            geometry = layer.geometry(layer.W.ndim - 2)[2]
            for key in ("padding", "stride", "dilation"):
                sizes = geometry[key]
                yield f"{sizes if isinstance(sizes, str) else ','.join(map(str, sizes))} {key}"


def _size(shape: Any) -> str:
    if isinstance(shape, list):
        return " and ".join(map(_size, shape))
    if len(shape) > 2:
        return f"{shape[0]} x ({'x'.join(map(str, shape[1:]))})"
    return f"{shape[0]} steps of {shape[1]}" if len(shape) == 2 else str(math.prod(shape))

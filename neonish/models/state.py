"""A model's weights as plain arrays, and as safetensors files."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from neonish.core.dtypes import storable
from neonish.core.layout import Shape
from neonish.core.tensor import Tensor
from neonish.distributed.shards import own_part, whole
from neonish.files.safetensors import read_safetensors, write_safetensors
from neonish.formats.checkpoint.saving import is_weight
from neonish.layers.weights import set_values, stored_type, values_of

if TYPE_CHECKING:
    from neonish.models.model import Model

_MOST_LISTED = 20


def _weights(model: Model) -> dict[str, Tensor]:
    if not model.is_built:
        raise ValueError(
            "the model has no weights yet, since their shapes follow from the input: call "
            "model.initialize(shape) first"
        )
    transient = {
        tensor
        for layer in model.walk()
        for name, tensor in layer.tensors().items()
        if not is_weight(layer, name)
    }
    return {
        name: tensor for name, tensor in model.named_tensors().items() if tensor not in transient
    }


def _shape(tensor: Tensor) -> Shape:
    return tensor.whole_shape or tensor.shape


def _type(tensor: Tensor) -> np.dtype:
    """The tensor's dtype after loading."""
    return tensor.backend.dtype if stored_type(tensor) else tensor.dtype


def state_dict(model: Model) -> dict[str, np.ndarray]:
    """Copies of the parameters and running statistics, by `layer.attribute`."""
    return {
        name: storable(whole(tensor)) if tensor.scales is None else values_of(tensor)
        for name, tensor in _weights(model).items()
    }


def load_state_dict(
    model: Model, state: Mapping[str, Any] | str | os.PathLike[str], strict: bool = True
) -> tuple[list[str], list[str]]:
    """Take the weights from a dict of arrays or a safetensors file: all of them, or none.

    Returns the names that `state` lacks, and those that the model lacks. Either kind is an error
    if `strict`. Another shape always is.
    """
    weights = _weights(model)
    given = state if isinstance(state, Mapping) else read_safetensors(state)
    arrays = {name: np.asarray(array) for name, array in given.items()}
    missing = [name for name in weights if name not in arrays]
    unexpected = [name for name in arrays if name not in weights]
    shared = [(name, weights[name], arrays[name]) for name in weights if name in arrays]
    problems = {
        "other shapes": [
            f"{name}: the model has {_shape(tensor)}, the state {array.shape}"
            for name, tensor, array in shared
            if _shape(tensor) != array.shape
        ],
        "other types": [
            f"{name}: the model has {tensor.dtype}, the state {array.dtype}"
            for name, tensor, array in shared
            if not np.can_cast(array.dtype, _type(tensor), "same_kind")
        ],
        "too large": [
            f"{name}: {tensor.dtype} cannot hold {lost[0]}"
            for name, tensor, array in shared
            if (lost := _out_of_range(array, _type(tensor))).size
        ],
        "missing": [f"{name} {_shape(weights[name])}" for name in missing if strict],
        "unexpected": [f"{name} {arrays[name].shape}" for name in unexpected if strict],
    }
    if any(problems.values()):
        report = "".join(listed(title, lines) for title, lines in problems.items() if lines)
        raise ValueError(f"the weights do not fit the model, which is unchanged{report}")
    for _, tensor, array in shared:
        set_values(tensor, own_part(tensor, array))
    return missing, unexpected


def save_safetensors(model: Model, path: str | os.PathLike[str]) -> None:
    """Write the `state_dict` to a safetensors file. Weights in host memory are not copied."""

    def values(tensor: Tensor) -> np.ndarray:
        return values_of(tensor) if tensor.whole_shape is None else whole(tensor)

    write_safetensors(path, {name: values(tensor) for name, tensor in _weights(model).items()})


def _out_of_range(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The floats that would become infinite."""
    if array.dtype.kind != "f" or dtype.kind != "f" or array.itemsize <= dtype.itemsize:
        return np.empty(0)
    return array[np.isfinite(array) & (np.abs(array) > np.finfo(dtype).max)]


def listed(title: str, lines: list[str]) -> str:
    if len(lines) > _MOST_LISTED:
        lines = [*lines[:_MOST_LISTED], f"and {len(lines) - _MOST_LISTED} more"]
    return f"\n{title}:" + "".join(f"\n  {line}" for line in lines)

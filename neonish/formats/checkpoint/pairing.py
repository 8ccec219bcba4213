"""Match the layers of a checkpoint to those of a model."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from neonish.core.tensor import Tensor
from neonish.data.files import some
from neonish.layers import Layer
from neonish.layers.members import flattened

if TYPE_CHECKING:
    from neonish.formats.checkpoint.loading import SavedLayer

Pairs = list[tuple[Layer, "SavedLayer"]]


def paths_of(root: Layer) -> dict[Layer, str]:
    """For each layer, the attributes and keys that first lead to it: `layers.0.heads.price`."""
    paths = {root: ""}
    for layer in root.walk():
        for path, held in layer._sublayers().items():
            paths.setdefault(held, f"{paths[layer]}.{path}".removeprefix("."))
    return paths


def pair_layers(saved: list[SavedLayer], root: Layer, source: str) -> Pairs:
    """Match layers with parameters by name or else position, and those with only state by class."""
    is_version_1 = any(entry.path is None for entry in saved)
    layers = _found_by_version_1(root) if is_version_1 else root.walk()
    own = [layer for layer in layers if _has_params(layer, is_version_1)]
    weighted = [entry for entry in saved if entry.has_params]
    if len(own) != len(weighted):
        raise ValueError(
            f"{source} has {len(weighted)} layers with weights "
            f"({some([entry.name for entry in weighted], 8) or 'none'}), but this model has "
            f"{len(own)} ({some([layer.label for layer in own], 8) or 'none'})"
        )
    pairs = _matched(own, weighted, paths_of(root))
    for layer, entry in pairs:
        if not entry.fits(layer):
            raise ValueError(
                f"{source} does not fit layer '{layer.label}', which has "
                f"{_shapes(layer.tensors())}: its '{entry.name}' has {_shapes(entry.values)}"
            )
    others = [entry for entry in saved if not entry.has_params]
    for layer in layers:
        kind = type(layer).__name__
        twins = [entry for entry in others if entry.kind == kind and entry.fits(layer)]
        if twins and layer not in own:
            twin = next((entry for entry in twins if entry.name == layer.name), twins[0])
            others.remove(twin)
            pairs.append((layer, twin))
    return pairs


def _matched(layers: list[Layer], entries: list[SavedLayer], paths: dict[Layer, str]) -> Pairs:
    """Match by explicit names, and the rest by path if all paths agree, or else in order."""
    names = _given_names((layer.label, type(layer).__name__) for layer in layers)
    names &= _given_names((entry.name, entry.kind) for entry in entries)
    named = {entry.name: entry for entry in entries if entry.name in names}
    pairs = [(layer, named[layer.label]) for layer in layers if layer.label in names]
    layers = [layer for layer in layers if layer.label not in names]
    entries = [entry for entry in entries if entry.name not in names]
    placed = {entry.path: entry for entry in entries}
    if len(placed) == len(layers) and placed.keys() == {paths.get(layer) for layer in layers}:
        entries = [placed[paths.get(layer)] for layer in layers]
    return pairs + list(zip(layers, entries, strict=True))


def _given_names(layers: Iterable[tuple[str, str]]) -> set[str]:
    """Of (name, class): the names that occur once, and are not numbered as `Linear_0` is."""
    listed = list(layers)
    counts = Counter(name for name, _ in listed)
    return {
        name
        for name, kind in listed
        if counts[name] == 1 and not re.fullmatch(rf"{re.escape(kind)}(_\d+)?", name)
    }


def findable(layer: Layer, is_version_1: bool) -> dict[str, Tensor]:
    """The tensors of `layer` that a file can have. Version 1 knew only of public attributes."""
    return {
        name: tensor
        for name, tensor in layer.tensors().items()
        if not is_version_1 or (name in vars(layer) and not name.startswith("_"))
    }


def _has_params(layer: Layer, is_version_1: bool) -> bool:
    return any(tensor.grad_mode for tensor in findable(layer, is_version_1).values())


def _found_by_version_1(layer: Layer) -> list[Layer]:
    """The layers that format version 1 saved: those in public attributes and in lists."""
    public = [value for name, value in vars(layer).items() if not name.startswith("_")]
    below = (_found_by_version_1(item) for item in flattened(public) if isinstance(item, Layer))
    return list(dict.fromkeys([layer, *(low for found in below for low in found)]))


def require_same_ties(pairs: Pairs, source: str) -> None:
    """Raise if the file has different values for weights that are tied in the model."""
    first: dict[Tensor, tuple[str, Any]] = {}
    for layer, entry in pairs:
        for name, tensor in entry.weights_of(layer).items():
            label, values = f"{layer.label}.{name}", entry.values[name]
            other, theirs = first.setdefault(tensor, (label, values))
            if theirs is not values and not np.array_equal(theirs, values, equal_nan=True):
                raise ValueError(
                    f"{source} has different weights for {other} and {label}, which are one "
                    "tensor in this model"
                )


def tie_as_saved(pairs: Pairs) -> None:
    """Tie the weights that the file stores as one array."""
    first: dict[str, Tensor] = {}
    for layer, entry in pairs:
        for name, tensor in entry.weights_of(layer).items():
            if (shared := first.setdefault(entry.keys[name], tensor)) is not tensor:
                attribute = name.partition(".")[0]
                setattr(layer, attribute, _swapped(getattr(layer, attribute), tensor, shared))


def _swapped(holder: Any, old: Tensor, new: Tensor) -> Any:
    """`holder` with `new` in the place of `old`, at any depth."""
    if isinstance(holder, tuple):
        parts = [_swapped(part, old, new) for part in holder]
        return getattr(holder, "_make", tuple)(parts)
    if isinstance(holder, (list, dict)):
        for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
            holder[key] = _swapped(holder[key], old, new)
    return new if holder is old else holder


def _shapes(tensors: dict[str, Any]) -> str:
    return ", ".join(f"{name} {tuple(value.shape)}" for name, value in tensors.items())

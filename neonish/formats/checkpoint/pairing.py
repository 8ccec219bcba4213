"""Which layer of a model gets which layer's tensors from a checkpoint."""

from __future__ import annotations

import re
import warnings
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from neonish.core.tensor import Tensor
from neonish.data.files import some
from neonish.formats.structure import held_layers
from neonish.layers import Layer
from neonish.layers.base import flattened

if TYPE_CHECKING:
    from neonish.formats.checkpoint.loading import SavedLayer

Pairs = list[tuple[Layer, "SavedLayer"]]


def paths_of(root: Layer) -> dict[Layer, str]:
    """For each layer, the attributes and keys that first lead to it: `layers/0/heads/price`."""
    paths = {root: ""}
    for layer in root.walk():
        for keys, held in held_layers(vars(layer)):
            paths.setdefault(held, "/".join([paths.get(layer, layer.label), *keys]))
    return paths


def pair_layers(saved: list[SavedLayer], root: Layer, source: str) -> Pairs:
    """Layers with parameters go by name, and else by place. Those with state alone go by class."""
    is_version_1 = any(entry.path is None for entry in saved)
    layers = _found_by_version_1(root) if is_version_1 else root.walk()
    own = [layer for layer in layers if layer.has_params]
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
        if twins and not layer.has_params:
            twin = next((entry for entry in twins if entry.name == layer.name), twins[0])
            others.remove(twin)
            pairs.append((layer, twin))
    if lacking := [one.label for one in set(root.walk()) - set(layers) if one.has_params]:
        warnings.warn(
            f"{source} has no weights for {some(sorted(lacking), 8)}, which keep their initial "
            "values: format version 1 left out sublayers in dicts and under private names",
            stacklevel=4,
        )
    return pairs


def _matched(layers: list[Layer], entries: list[SavedLayer], paths: dict[Layer, str]) -> Pairs:
    """By the names that both sides were given. The rest by path if all agree, or else in order."""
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


def _found_by_version_1(layer: Layer) -> list[Layer]:
    """It looked for sublayers only in public attributes, and in lists."""
    public = [value for name, value in vars(layer).items() if not name.startswith("_")]
    below = (_found_by_version_1(item) for item in flattened(public) if isinstance(item, Layer))
    return list(dict.fromkeys([layer, *(low for found in below for low in found)]))


def require_same_ties(pairs: Pairs, source: str) -> None:
    """One tensor of the model cannot take two different ones of the file."""
    first: dict[Tensor, tuple[str, Any]] = {}
    for layer, entry in pairs:
        for name, tensor in layer.tensors().items():
            if name not in layer.per_row_state:
                label, values = f"{layer.label}.{name}", entry.values[name]
                other, theirs = first.setdefault(tensor, (label, values))
                if theirs is not values and not np.array_equal(theirs, values, equal_nan=True):
                    raise ValueError(
                        f"{source} has different weights for {other} and {label}, which are one "
                        "tensor in this model"
                    )


def tie_as_saved(pairs: Pairs) -> None:
    """Make one tensor of those that the file stores as one."""
    first: dict[str, Tensor] = {}
    for layer, entry in pairs:
        for name, tensor in layer.tensors().items():
            if name not in layer.per_row_state:
                setattr(layer, name, first.setdefault(entry.keys[name], tensor))


def _shapes(tensors: dict[str, Any]) -> str:
    return ", ".join(f"{name} {tuple(value.shape)}" for name, value in tensors.items())

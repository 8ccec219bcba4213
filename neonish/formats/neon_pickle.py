"""neon's saved models (`.prm`, `.pkl`, `.p`): their structure, weights and optimizer state.

In a file, an object is {"type": its class's path, "config": its arguments}. The path is never
imported: its last part is looked up among the stock classes, and those that the caller supplies.
"""

from __future__ import annotations

import inspect
import lzma
import math
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import neonish
from neonish import initializers, layers, transforms
from neonish.aliases import unsupported
from neonish.files import pickles
from neonish.files.compressed import open_bytes
from neonish.files.damage import most_values
from neonish.layers import Dropout, Layer, LookupTable, Pooling, Sequential, neon_weights
from neonish.layers.initial_values import parameters_within

Entry = Mapping[str, Any]

#: Arguments that were only performance hints to neon, and that some classes here lack.
_HINTS = {"name", "parallelism", "bsum", "is_unique"}


def is_neon_file(path: str | os.PathLike[str]) -> bool:
    """True if the file, compressed or not, begins like a pickle."""
    with open_bytes(path) as file:
        try:
            start = file.read(2)
        except (OSError, EOFError, zlib.error, lzma.LZMAError):
            return False
    return start[:1] in (b"\x80", b"}", b"c") or start == b"(d"


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The description in a file: plain containers and arrays."""
    description = pickles.load(path)
    _model_entry(description, str(path))
    return description


def _is_object(item: Any) -> bool:
    return isinstance(item, Mapping) and isinstance(item.get("type"), str)


def _kind(entry: Entry) -> str:
    if not _is_object(entry):
        raise ValueError(f"{entry!r:.60} stands where a class and its config belong")
    return entry["type"].rpartition(".")[2]


def _config(entry: Entry) -> dict[str, Any]:
    kind, config = _kind(entry), entry.get("config") or {}
    if not isinstance(config, Mapping):
        raise ValueError(f"the config of a {kind} is damaged: it is not a dict")
    return dict(config)


def _model_entry(description: Any, source: str = "the description") -> Entry:
    if not isinstance(description, Mapping) or not _is_object(description.get("model")):
        raise ValueError(f"{source} is not a model saved by neon 1.2 or later: it has no 'model'")
    return description["model"]


def build_layers(description: Entry, classes: Iterable[type] = ()) -> Layer:
    """The container that a file describes, without weights. `classes` are the user's own."""
    stock = (getattr(p, name) for p in (layers, transforms, initializers) for name in p.__all__)
    known: dict[str, Any] = {cls.__name__: cls for cls in (*stock, *classes)}

    def build(item: Any) -> Any:
        if isinstance(item, list):
            return [build(part) for part in item]
        if not isinstance(item, Mapping) or not item.keys() & {"type", "config"}:
            return item
        kind, config = _kind(item), _config(item)
        if kind not in known:
            raise ValueError(
                unsupported(kind)
                or f"the file uses {item['type']}, which is not a stock class: port it and pass "
                "classes=[...], or build the model yourself and call load_params"
            )
        if not isinstance(config.get("name"), (str, type(None))):
            raise ValueError(f"the name of a {kind} is not text")
        accepted = inspect.signature(known[kind].__init__).parameters
        arguments = {
            # The weights come from the file, so a user's initializer is not needed.
            key: 0.0 if _is_foreign_initializer(key, value, known) else build(value)
            for key, value in config.items()
            if key in accepted or key not in _HINTS
        }
        if kind == "Seq2Seq" and "num_encoder_layers" in arguments:  # neon writes one flat list
            count, flat = arguments.pop("num_encoder_layers"), arguments.get("layers")
            if type(count) is not int or not isinstance(flat, list) or not 0 < count < len(flat):
                raise ValueError("the file's Seq2Seq does not divide into an encoder and a decoder")
            arguments["layers"] = [flat[:count], flat[count:]]
        if "reset_cells" in accepted:  # neon leaves out an argument that has its default there
            arguments.setdefault("reset_cells", False)
        try:
            return known[kind](**arguments)
        except TypeError as error:
            raise ValueError(f"the file's {kind} cannot be made: {error}") from error

    container = build(_model_entry(description))
    if not isinstance(container, Layer):
        raise ValueError(f"the file's model is a {type(container).__name__}, not a container")
    _take_compat_mode(container, description)
    return container


def _is_foreign_initializer(key: str, value: Any, known: Mapping[str, type]) -> bool:
    if key not in ("init", "init_inner", "bias") or not _is_object(value):
        return False
    return _kind(value) not in known or (_kind(value) == "Array" and "val" not in _config(value))


def _take_compat_mode(root: Layer, description: Entry) -> None:
    """Set Caffe's conventions on the layers that they affect, and not on the backend."""
    if (description.get("backend") or {}).get("compat_mode") == "caffe":
        for layer in root.walk():
            if isinstance(layer, (Pooling, Dropout)):
                layer.compat_mode = "caffe"


def load_weights(model: Any, description: Entry, load_states: bool = True) -> None:
    """Fill a model's layers, by position, now or once they are built.

    Every built layer is checked before the first is changed. With `load_states`, the optimizer's
    state and the count of epochs are restored too.
    """
    entries = [_attributed(entry, description) for entry in _weighted(_model_entry(description))]
    # neon counts one epoch even for a model that never had an optimizer.
    epochs = int(description.get("epoch_index", 0)) if "optimizer" in description else 0
    _take_compat_mode(model, description)
    if not model.is_built and description.get("train_input_shape") is not None:
        matrices = (matrix for entry in entries for matrix in entry["params"].values())
        with parameters_within(most_values(matrices)):
            model.initialize(_sample_shape(description["train_input_shape"], model.layers))
    pairs = list(_paired([layer for layer in model.walk() if _has_weights(layer)], entries))
    loaders = [neon_weights.prepare(*pair, load_states) for pair in pairs if pair[0].is_built]
    for load in loaders:
        load()
    for layer, entry in pairs:
        if not layer.is_built:
            layer.load_weights(entry, load_states)
    if load_states:
        model.epoch_index = epochs


def _weighted(entry: Entry) -> Iterator[Entry]:
    """The entries that have parameters, depth first."""
    config = _config(entry)
    for key, form in (("params", Mapping), ("states", Sequence)):
        if entry.get(key) is not None and not isinstance(entry[key], form):
            raise ValueError(f"the {key} of a {_kind(entry)} are damaged: {entry[key]!r:.60}")
    if entry.get("params"):
        yield entry
    for sub in entry.get("sublayers") or config.get("layers", ()):
        yield from _weighted(sub)


def _has_weights(layer: Layer) -> bool:
    """True if it has parameters, or will have once it is built."""
    if layer.is_built:
        return layer.has_params
    if type(layer).__module__.startswith("neonish."):
        return hasattr(layer, "init") or isinstance(layer, layers.BatchNorm)
    return type(layer).build is not Layer.build


def _attributed(entry: Entry, description: Entry) -> Entry:
    """A layer's entry, with the class of the optimizer that made its states."""
    optimizer: Any = description.get("optimizer")
    if _is_object(optimizer) and _kind(optimizer) == "MultiOptimizer":
        mapping = _config(optimizer).get("optimizer_mapping", {})
        keys = _config(entry).get("name"), _kind(entry), "default"
        optimizer = next((mapping[key] for key in keys if key in mapping), None)
    return {**entry, "optimizer": _kind(optimizer) if optimizer else None}


def _paired(targets: list[Layer], entries: list[Entry]) -> Iterator[tuple[Layer, Entry]]:
    waiting = entries[::-1]
    for layer in targets:
        if not waiting:
            raise ValueError(f"the file's weights end before layer '{layer.label}'")
        entry = waiting.pop()
        is_split = _kind(entry) == "Convolution" and waiting and _kind(waiting[-1]) == "Bias"
        if is_split and isinstance(layer, layers.Convolution_bias):  # as older files have it
            bias = waiting.pop()
            entry = {
                **entry,
                "params": {**entry["params"], "weight_bias": bias["params"].get("W")},
                "states": [entry.get("states") or [], bias.get("states") or []],
            }
        elif _is_other_stock_layer(layer, _kind(entry)):
            raise ValueError(
                f"layer '{layer.label}' is a {type(layer).__name__}, but in its place the file has "
                f"a {_kind(entry)}"
            )
        yield layer, entry
    if waiting:
        raise ValueError(f"the file has weights for {len(waiting)} more layers than the model")


def _is_other_stock_layer(layer: Layer, kind: str) -> bool:
    own = type(layer).__name__
    return own != kind and {own, kind} <= set(layers.__all__)


def _sample_shape(shape: Any, first: Any) -> Any:
    """neon's shape of an input, as it is here. `first` is the layer that reads it."""
    while isinstance(first, Sequential) and first.layers:
        first = first.layers[0]
    branches = getattr(first, "layers", None)
    if isinstance(first, layers.Seq2Seq) and isinstance(shape, tuple) and len(shape) == 4:
        shape = [shape[:2], shape[2:]]  # the encoder's and the decoder's
    if isinstance(shape, list):
        readers = branches if branches and len(branches) == len(shape) else [first] * len(shape)
        return [_sample_shape(*pair) for pair in zip(shape, readers, strict=True)]
    if branches:
        return _sample_shape(shape, branches[0])
    sizes = tuple(map(int, shape)) if isinstance(shape, tuple) else (int(shape),)
    if len(sizes) == 2 and (sizes[1] == 1 or isinstance(first, LookupTable)):
        return (math.prod(sizes),)
    return sizes[::-1] if len(sizes) == 2 else sizes


def description_of(
    model: Any, get_weights: bool = False, keep_states: bool = False
) -> dict[str, Any]:
    """A model as the dict that neon's files hold: what `build_layers` and `load_weights` read."""

    described = partial(neon_weights.described, keep_states=keep_states)
    description = {
        "neon_version": f"neonish {neonish.__version__}",
        "backend": {"type": model.be.name, "compat_mode": model.be.compat_mode or "neon"},
        "model": described(model.layers, get_weights),
        "epoch_index": model.epoch_index,
        **{key: described(vars(model)[key]) for key in ("cost", "optimizer") if vars(model)[key]},
    }
    if model.is_built:
        description["train_input_shape"] = _neon_shape(model.in_shape)
    return description


def _neon_shape(shape: Any) -> Any:
    if isinstance(shape, list):
        return [_neon_shape(part) for part in shape]
    return shape[0] if len(shape) == 1 else shape[::-1] if len(shape) == 2 else shape

"""The entries of a checkpoint's manifest, checked and then put into a model."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from neonish.backends.base import Backend
from neonish.core.tensor import Tensor
from neonish.core.workers import world
from neonish.data.files import some
from neonish.data.iterator import shard_rows
from neonish.distributed.shards import own_part
from neonish.formats.checkpoint.saving import caffe_flags, modal_layers
from neonish.layers import Layer
from neonish.training.history import Epoch, Journal

if TYPE_CHECKING:
    from neonish.models.model import Model


def read_journal(training: dict[str, Any], costs: np.ndarray) -> Journal:
    epochs, first = [], 0
    for entry in training["epochs"]:
        steps = as_count(entry["steps"])
        epochs.append(
            Epoch(
                as_count(entry["index"]),
                [float(cost) for cost in costs[first : first + steps].tolist()],
                as_count(entry["samples"]),
                float(entry["cost_sum"]),
                float(entry["seconds"]),
                float(entry["data_seconds"]),
                {str(name): float(score) for name, score in entry["scores"].items()},
                bool(entry["is_complete"]),
            )
        )
        first += steps
    seed = None if training["seed"] is None else as_count(training["seed"])
    return Journal(epochs, as_count(training["ndata"]), as_count(training["batch_size"]), seed)


def pair_layers(
    saved: list[SavedLayer], model: Model, source: str
) -> list[tuple[Layer, SavedLayer]]:
    """Layers with parameters go by position. Those with state alone go by their class."""
    own = [layer for layer in model.walk() if layer.has_params]
    weighted = [entry for entry in saved if entry.has_params]
    if len(own) != len(weighted):
        raise ValueError(
            f"{source} has {len(weighted)} layers with weights "
            f"({some([entry.name for entry in weighted], 8) or 'none'}), but this model has "
            f"{len(own)} ({some([layer.label for layer in own], 8) or 'none'})"
        )
    pairs = list(zip(own, weighted, strict=True))
    for layer, entry in pairs:
        if not entry.fits(layer):
            raise ValueError(
                f"{source} does not fit layer '{layer.label}', which has "
                f"{_shapes(layer.tensors())}: its '{entry.name}' has {_shapes(entry.values)}"
            )
    others = [entry for entry in saved if not entry.has_params]
    for layer in model.walk():
        kind = type(layer).__name__
        twin = next((e for e in others if e.kind == kind and e.fits(layer)), None)
        if twin and not layer.has_params:
            others.remove(twin)
            pairs.append((layer, twin))
    return pairs


class SavedLayer:
    def __init__(self, entry: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        self.name, self.kind = str(entry["name"]), str(entry["class"])
        self.has_params = bool(entry["has_params"])
        self.values = {name: arrays[item["array"]] for name, item in entry["of"].items()}
        self.frozen = {name: bool(item["frozen"]) for name, item in entry["of"].items()}
        self.states = {
            name: {key: arrays[state] for key, state in item["optimizer"].items()}
            for name, item in entry["of"].items()
        }

    def fits(self, layer: Layer) -> bool:
        own, saved = (
            {
                name: getattr(value, "whole_shape", None) or value.shape
                for name, value in side.items()
                if name not in layer.per_row_state
            }
            for side in (layer.tensors(), self.values)
        )
        return own == saved

    def load_into(self, layer: Layer, with_states: bool) -> None:
        tensors = layer.tensors()
        backend = next(iter(tensors.values())).backend if tensors else layer.be
        for name, tensor in tensors.items():
            if name not in layer.per_row_state:
                tensor.set(own_part(tensor, self.values[name]))
                if with_states:
                    tensor.frozen = self.frozen[name]
                    _load_optimizer_state(tensor, self.states[name])
        for name in layer.per_row_state if with_states else ():
            if name in self.values:
                rows = shard_rows(len(self.values[name]), world().rank, world().size)
                setattr(layer, name, backend.array(self.values[name][rows]))
            elif name in tensors:
                tensors[name].set(0)


def _load_optimizer_state(param: Tensor, saved: dict[str, np.ndarray]) -> None:
    """In place where that can be, since a compiled step may be holding these tensors."""
    states = param.optimizer_state
    for key in states.keys() - saved.keys():
        states[key].set(0)
    for key, all_values in saved.items():
        values = own_part(param, all_values)
        if key in states and states[key].shape == values.shape:
            states[key].set(values)
        else:
            states[key] = param.backend.array(values)
            states[key].whole_shape = param.whole_shape if values.ndim else None
            param.revise()


class States:
    """The random states and the loss scale."""

    def __init__(self, entry: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        keys, position, has_gauss, gauss = entry["rng"]
        if as_count(position) > len(arrays[keys]):
            raise ValueError("its random state is out of range")
        self.rng = np.random.RandomState()
        self.rng.set_state(("MT19937", arrays[keys], position, has_gauss, gauss))
        self.dropout = arrays[entry["dropout"]].reshape(3)
        self.loss_scale = {key: float(value) for key, value in entry["loss_scale"].items()}

    def load_into(self, backend: Backend, journal: Journal) -> None:
        backend.rng.set_state(self.rng.get_state())
        backend.random_state.set(self.dropout)
        journal.loss_scale, journal.is_resuming = self.loss_scale, True


def take_caffe_flags(model: Model, flags: list[bool]) -> None:
    """They decide what the weights mean, so the layers keep them whatever the backend's mode."""
    layers = modal_layers(model)
    flags = flags if len(flags) == len(layers) else [any(flags)] * len(layers)
    for layer, own, saved in zip(layers, caffe_flags(model), flags, strict=True):
        if saved or own:
            layer.compat_mode = "caffe" if saved else "neon"


def as_count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError(f"{value!r} is not a count")
    return value


def _shapes(tensors: dict[str, Any]) -> str:
    return ", ".join(f"{name} {tuple(value.shape)}" for name, value in tensors.items())

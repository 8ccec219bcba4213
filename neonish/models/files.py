"""Tell the kinds of saved model apart by their contents, and give them one interface."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from neonish.files.damage import reported_as
from neonish.formats import checksummed, neon_pickle
from neonish.formats.checkpoint import Checkpoint
from neonish.layers import Layer
from neonish.layers.recurrent import note_carrying_by_default
from neonish.models.adapters import adapted_to_file
from neonish.training.history import Journal

if TYPE_CHECKING:
    from neonish.models.model import Model


@dataclass
class NeonModel:
    """One of neon's descriptions, with the methods of a `Checkpoint`."""

    description: Mapping[str, Any]
    source: str = "the description"  # what messages call it
    has_weights = False  # unknown, since a description may come without them
    matrix_type = None

    def build(self, classes: Iterable[Any], has_own_forward: bool) -> tuple[Layer, None, None]:
        with reported_as(f"{self.source} cannot be loaded"):
            layers = neon_pickle.build_layers(self.description, classes)
        note_carrying_by_default(layers)
        return layers, None, None

    def restore(self, model: Model, load_states: bool, is_new: bool = False) -> None:
        with reported_as(f"{self.source} cannot be loaded"):
            neon_pickle.load_weights(model, self.description, load_states)
        model.journal = Journal()


def open_saved(source: str | os.PathLike[str] | Mapping[str, Any]) -> Checkpoint | NeonModel:
    if isinstance(source, Mapping):
        return NeonModel(source)
    path = os.path.expanduser(source)
    if not checksummed.has_header(path) and neon_pickle.is_neon_file(path):
        return NeonModel(neon_pickle.read(path), path)
    return Checkpoint.read(path)


def restore(model: Model, saved: Checkpoint | NeonModel, load_states: bool) -> None:
    """Load what was saved into a model that exists. A `fit` that is running keeps its position."""
    position = model.epoch_index, model.step_index, model.journal
    with adapted_to_file(model, saved):
        saved.restore(model, load_states)
    if model._loop:  # a callback restores earlier weights, and the run continues
        model.epoch_index, model.step_index, model.journal = position
        optimizer = model._loop.step.optimizer
        steps = optimizer.steps
        optimizer.adopt(model.parameters().existing())
        optimizer.steps = steps

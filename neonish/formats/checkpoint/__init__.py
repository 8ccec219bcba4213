"""A model and the state of its training, as the contents of a checkpoint."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

import neonish as neonish
from neonish.core.tensor import Tensor as Tensor
from neonish.core.workers import world as world
from neonish.data.iterator import shard_rows as shard_rows
from neonish.distributed.shards import own_part as own_part
from neonish.distributed.shards import whole as whole
from neonish.formats import sealed
from neonish.formats.checkpoint.loading import (
    SavedLayer,
    States,
    as_count,
    pair_layers,
    read_journal,
    take_caffe_flags,
)
from neonish.formats.checkpoint.saving import Snapshot, plain_metadata
from neonish.formats.damage import most_values, reported_as
from neonish.formats.graph import GraphLayer, PortableGraph
from neonish.formats.graph_capture import BatchDependence as BatchDependence
from neonish.formats.graph_capture import capture as capture
from neonish.formats.structure import Decoder, NeedsCode
from neonish.formats.structure import Encoder as Encoder
from neonish.layers import Dropout as Dropout
from neonish.layers import Layer, Sequential
from neonish.layers import Pooling as Pooling
from neonish.layers.base import parameters_within
from neonish.training.history import Epoch as Epoch
from neonish.training.history import Journal
from neonish.training.history import all_costs as all_costs

if TYPE_CHECKING:
    from neonish.models.model import Model


@dataclass(eq=False)
class Checkpoint:
    """A manifest of plain data, and the arrays that it names."""

    manifest: dict[str, Any]
    arrays: dict[str, np.ndarray]
    source: str = "the checkpoint"  # what messages call it

    @classmethod
    def read(cls, path: sealed.Path) -> Checkpoint:
        return cls(*sealed.read(path), str(path))

    def write(self, path: sealed.Path) -> None:
        sealed.write(path, self.manifest, self.arrays)

    @classmethod
    def of(cls, model: Model, keep_states: bool = True) -> Checkpoint:
        """A copy of the model as it is now. The states are what only further training needs."""
        if stored := stored_graph(model):
            return stored.checkpoint(model)
        return cls(*Snapshot(model, keep_states).contents())

    @property
    def metadata(self) -> dict[str, Any]:
        with self._reading():
            return copy.deepcopy(dict(self.manifest["metadata"].items()))

    @property
    def in_shape(self) -> Any:
        with self._reading():
            return Decoder({}).decode(self.manifest["in_shape"])

    def journal(self) -> Journal:
        with self._reading():
            return read_journal(self.manifest["training"], self.arrays["training/costs"])

    def build(self, classes: Iterable[Any], has_own_forward: bool) -> tuple[Layer, Any, Any]:
        """New layers, cost and optimizer. Layers whose code is missing become the stored graph."""
        decoder, manifest = Decoder(self.arrays, classes), self.manifest

        def if_known(key: str) -> Any:
            try:
                return decoder.decode(manifest[key])
            except NeedsCode:
                return None  # `fit` then asks for it

        with self._reading():
            try:
                if manifest["model_class"] and not has_own_forward:
                    raise NeedsCode(manifest["model_class"])
                layers = decoder.decode(manifest["layers"])
            except NeedsCode as missing:
                lacking = str(missing)
            else:
                if not isinstance(layers, Layer):
                    raise TypeError("it describes no layers")
                return layers, if_known("cost"), if_known("optimizer")
            if "graph" in manifest:
                return Sequential([StoredGraph(self, lacking)]), None, None
        raise ValueError(f"{self.source} {self.code_hint(lacking)}")

    def code_hint(self, lacking: str) -> str:
        by_hand = "build the model and call load_params(path)"
        if lacking == self.manifest["model_class"] or not lacking.isidentifier():
            return f"needs the code of {lacking}: {by_hand}"
        return f"needs the code of {lacking}: use Model(path, classes=[{lacking}]), or {by_hand}"

    def restore(self, model: Model, load_states: bool) -> None:
        """Load everything into `model`, or nothing if it does not fit."""
        backend, journal, metadata = model.be, self.journal(), self.metadata
        with self._reading():
            training, states = self.manifest["training"], self.manifest.get("states")
            counts = as_count(training["epoch_index"]), as_count(training["step_index"])
            saved = [SavedLayer(entry, self.arrays) for entry in self.manifest["tensors"]]
            states = States(states, self.arrays) if states and load_states else None
            caffe = [bool(flag) for flag in self.manifest["caffe"]]
        if (in_shape := self.in_shape) is not None and not model.is_built:
            take_caffe_flags(model, caffe)
            bound = parameters_within(most_values(self.arrays.values()))
            with reported_as(f"{self.source} does not fit this model"), bound:
                model.initialize(in_shape)
        pairs = [] if stored_graph(model, self) else pair_layers(saved, model, self.source)
        take_caffe_flags(model, caffe)
        for layer, entry in pairs:
            entry.load_into(layer, with_states=states is not None)
        if states:
            states.load_into(backend, journal)
        elif journal.unfinished:
            journal.epochs.pop()
        model.journal, model.metadata = journal, model.metadata | metadata
        model.epoch_index, model.step_index = counts

    def _reading(self) -> AbstractContextManager[None]:
        return reported_as(f"{self.source} is not a valid checkpoint")


class StoredGraph(GraphLayer):
    """What stands in for layers whose code is missing. It is saved as it was read."""

    def __init__(self, checkpoint: Checkpoint, lacking: str) -> None:
        stored = checkpoint.manifest["graph"]
        arrays = {name: checkpoint.arrays[key] for name, key in stored["arrays"].items()}
        super().__init__(PortableGraph.from_data(stored["program"], arrays), "graph")
        self._checkpoint = checkpoint
        self.cannot_train = f"training {checkpoint.source} {checkpoint.code_hint(lacking)}"

    def checkpoint(self, model: Model) -> Checkpoint:
        keys = self._checkpoint.manifest["graph"]["arrays"]
        arrays = {keys[name]: tensor.get() for name, tensor in self.tensors().items()}
        manifest = self._checkpoint.manifest | {"metadata": plain_metadata(model)}
        return Checkpoint(manifest, self._checkpoint.arrays | arrays)


def stored_graph(model: Model, read_from: Checkpoint | None = None) -> StoredGraph | None:
    """The stand-in that `model` runs on, if it does, and if that was `read_from` there."""
    match model.layers.sublayers():
        case [StoredGraph() as only] if read_from in (None, only._checkpoint):
            return only
    return None

"""A model and the state of its training, as the contents of a checkpoint."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from neonish.core.dtypes import bfloat16
from neonish.files.damage import most_values, reported_as
from neonish.formats import checksummed
from neonish.formats.checkpoint.loading import (
    SavedLayer,
    as_count,
    read_journal,
    read_record,
    read_states,
    take_caffe_flags,
)
from neonish.formats.checkpoint.migration import migrate
from neonish.formats.checkpoint.pairing import pair_layers, require_same_ties, tie_as_saved
from neonish.formats.checkpoint.recovery import unlisted_weights
from neonish.formats.checkpoint.saving import Snapshot, json_metadata
from neonish.formats.graph import GraphLayer, PortableGraph
from neonish.formats.structure import Decoder, NeedsCode
from neonish.layers import Layer, Sequential
from neonish.layers.initial_values import parameters_within
from neonish.layers.recurrent import note_carrying_by_default
from neonish.training.history import Journal

if TYPE_CHECKING:
    from neonish.models.model import Model

#: The keys of the metadata that together say how the data was prepared and split.
_DATA_RECORD = ("preprocessing", "classes", "split", "pixel_range", "frame_columns")


@dataclass(eq=False)
class Checkpoint:
    """A manifest of plain data, and the arrays that it names."""

    manifest: dict[str, Any]
    arrays: dict[str, Any]  # whatever NumPy can read
    source: str = "the checkpoint"  # what messages call it

    @classmethod
    def read(cls, path: checksummed.Path) -> Checkpoint:
        manifest, arrays = checksummed.read(path)
        with reported_as(f"{path} is not a valid checkpoint"):
            migrate(manifest, arrays)
        return cls(manifest, arrays, str(path))

    def write(self, path: checksummed.Path) -> None:
        checksummed.write(path, self.manifest, self.arrays)

    @classmethod
    def of(cls, model: Model, keep_states: bool = True) -> Checkpoint:
        """It shares the model's tensors. The states are what only further training needs."""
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

    @property
    def has_weights(self) -> bool:
        return self.in_shape is not None

    @property
    def matrix_type(self) -> np.dtype | None:
        """What to make its matrices in: bfloat16 if some are in that type or in int8."""
        with self._reading():
            items = [item for entry in self.manifest["tensors"] for item in entry["of"].values()]
            return bfloat16() if any(item.get("dtype") for item in items) else None

    def journal(self) -> Journal:
        with self._reading():
            return read_journal(self.manifest["training"], self.arrays["training/costs"])

    def build(self, classes: Iterable[Any], has_own_forward: bool) -> tuple[Layer, Any, Any]:
        """Build the layers, cost and optimizer.

        If a layer's code is missing, use the stored graph.
        """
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
                if any(entry["path"] is None for entry in manifest["tensors"]):  # version 1
                    note_carrying_by_default(layers)
                return layers, if_known("cost"), if_known("optimizer")
            if "graph" in manifest:
                return Sequential([StoredGraph(self, lacking)]), None, None
        raise ValueError(f"{self.source} {self.code_hint(lacking)}")

    def code_hint(self, lacking: str) -> str:
        by_hand = "build the model and call load_params(path)"
        if lacking == self.manifest["model_class"] or not lacking.isidentifier():
            return f"needs the code of {lacking}: {by_hand}"
        return f"needs the code of {lacking}: use Model(path, classes=[{lacking}]), or {by_hand}"

    def restore(self, model: Model, load_states: bool, is_new: bool = False) -> None:
        """Load everything into `model`, or nothing if it does not fit.

        A model that `is_new`, or is built only now, gets the file's tied weights.
        """
        journal, metadata, manifest = self.journal(), self.metadata, self.manifest
        with self._reading():
            counts = [as_count(manifest["training"][key]) for key in ("epoch_index", "step_index")]
            records = list(map(read_record, manifest["optimizers"]))
            saved = [SavedLayer(entry, self.arrays, records) for entry in manifest["tensors"]]
            if load_states and manifest.get("states"):
                read_states(manifest["states"], self.arrays, journal)
            caffe = [bool(flag) for flag in manifest["caffe"]]
        if is_new and journal.is_resuming:
            journal.optimizer = model.optimizer
        is_new |= not model.is_built
        if (in_shape := self.in_shape) is not None and not model.is_built:
            take_caffe_flags(model, caffe)
            bound = parameters_within(most_values(self.arrays.values()))
            with reported_as(f"{self.source} does not fit this model"), bound:
                model.initialize(in_shape)
        pairs, unlisted = [], {}
        if not stored_graph(model, self):
            pairs = pair_layers(saved, model, self.source)
            with self._reading():
                keys = manifest["graph"]["arrays"] if "graph" in manifest else {}
                constants = {name: self.arrays[key] for name, key in keys.items()}
            unlisted = unlisted_weights(model, pairs, constants, self.source)
        require_same_ties(pairs, self.source)
        if is_new:
            tie_as_saved(pairs)
            has_adapters = any(layer.lora_adapters for layer, _ in pairs)
            for layer, entry in pairs:
                entry.prepare_new(layer, with_frozen=has_adapters)
        take_caffe_flags(model, caffe)
        for layer, entry in pairs:
            entry.load_into(layer, with_states=journal.is_resuming)
        for tensor, values in unlisted.items():
            tensor.set(np.asarray(values))
        if journal.unfinished and not journal.is_resuming:
            journal.epochs.pop()
        has_record = metadata.keys() & {"preprocessing", "pixel_range", "frame_columns"}
        outdated = _DATA_RECORD if has_record else ()
        model.metadata = {k: v for k, v in model.metadata.items() if k not in outdated} | metadata
        model.journal, (model.epoch_index, model.step_index) = journal, counts

    def _reading(self) -> AbstractContextManager[None]:
        return reported_as(f"{self.source} is not a valid checkpoint")


class StoredGraph(GraphLayer):
    """Runs the stored graph in place of layers whose code is missing.

    It is saved as it was read.
    """

    def __init__(self, checkpoint: Checkpoint, lacking: str) -> None:
        stored = checkpoint.manifest["graph"]
        checkpoint.arrays = {key: np.asarray(array) for key, array in checkpoint.arrays.items()}
        arrays = {name: checkpoint.arrays[key] for name, key in stored["arrays"].items()}
        super().__init__(PortableGraph.from_data(stored["program"], arrays), "graph")
        self._checkpoint = checkpoint
        self.cannot_train = f"training {checkpoint.source} {checkpoint.code_hint(lacking)}"

    def checkpoint(self, model: Model) -> Checkpoint:
        keys = self._checkpoint.manifest["graph"]["arrays"]
        arrays = {keys[name]: tensor for name, tensor in self.tensors().items()}
        manifest = self._checkpoint.manifest | {"metadata": json_metadata(model)}
        return Checkpoint(manifest, self._checkpoint.arrays | arrays)


def stored_graph(model: Model, read_from: Checkpoint | None = None) -> StoredGraph | None:
    """The `StoredGraph` that `model` runs, or None. `read_from` requires a certain checkpoint."""
    match model.layers.sublayers():
        case [StoredGraph() as only] if read_from in (None, only._checkpoint):
            return only
    return None

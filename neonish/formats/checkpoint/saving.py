"""From a model to the manifest and arrays of a checkpoint."""

from __future__ import annotations

import copy
import json
import re
import warnings
from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np

import neonish
from neonish.core.optimizer_state import Record, states_of
from neonish.core.tensor import Tensor
from neonish.distributed.replicas import all_carried_rows
from neonish.distributed.shards import whole
from neonish.formats.checkpoint.pairing import paths_of
from neonish.formats.checksummed import VERSION
from neonish.formats.graph_capture import BatchDependence, capture
from neonish.formats.structure import Encoder
from neonish.layers import Dropout, Layer, Pooling
from neonish.layers.recurrent import asked_to_carry
from neonish.layers.weights import stored_type
from neonish.training.history import all_costs

if TYPE_CHECKING:
    from neonish.models.model import Model


class Snapshot:
    """Lists a model's tensors without copying them: each once, however many layers share it."""

    def __init__(self, model: Model, keep_states: bool) -> None:
        self.model, self.keep_states = model, keep_states
        self.arrays: dict[str, np.ndarray | Tensor] = {}
        self._records: dict[Record, int] = {}
        self._keys: dict[Tensor, str] = {}
        self._uses: Counter[str] = Counter()

    def contents(self) -> tuple[dict[str, Any], dict[str, Any]]:
        model, encoder = self.model, Encoder()
        layers = encoder.encode(model.layers)
        needs_graph = model.is_built and (bool(encoder.custom) or not model.is_plain_model)
        paths = paths_of(model)
        tensors = [self._layer(one, paths[one]) for one in model.walk() if one.tensors()]
        manifest = {
            "format_version": VERSION,
            "neonish_version": neonish.__version__,
            "name": model.name,
            "model_class": None if model.is_plain_model else type(model).__name__,
            "layers": layers,
            "cost": encoder.encode(model.cost),
            "optimizer": encoder.encode(model.optimizer),
            "in_shape": encoder.encode(model.in_shape),
            "caffe": caffe_flags(model),
            "tensors": tensors,
            "optimizers": [
                {"kind": record.kind, "steps": int(record.steps), "changed": record.changed}
                for record in self._records
            ],
            "training": self._training(),
            "metadata": json_metadata(model),
        }
        if self.keep_states:
            manifest["states"] = self._states()
        if needs_graph:
            manifest |= self._graph()
        return manifest, self.arrays | encoder.arrays

    def _store(self, array: Any, *path: str) -> str:
        """Add an array, and return its name in the file. Readers do not interpret that name."""
        if isinstance(array, Tensor) and array in self._keys:
            return self._keys[array]
        key = "/".join(re.sub(r"[^\w-]", "_", part, flags=re.ASCII)[:80] or "_" for part in path)
        self._uses[key] += 1
        key += f"#{self._uses[key]}" * (self._uses[key] > 1)
        is_sharded = getattr(array, "whole_shape", None) is not None
        self.arrays[key] = whole(array, root=0) if is_sharded else array
        if isinstance(array, Tensor):
            self._keys[array] = key
        return key

    def _layer(self, layer: Layer, path: str) -> dict[str, Any]:
        tensors = {}
        for name, tensor in layer.tensors().items():
            values = all_carried_rows(tensor) if name in layer.per_row_state else tensor
            if values is not None and (self.keep_states or is_weight(layer, name)):
                tensors[name] = {
                    "array": self._store(values, "weights", layer.label, name),
                    "frozen": tensor.frozen,
                    "states": self._optimizer_states(tensor, layer.label, name),
                }
                if kind := stored_type(tensor):
                    tensors[name]["dtype"] = kind
                if tensor.scales is not None:
                    tensors[name]["scales"] = self._store(
                        tensor.scales, "scales", layer.label, name
                    )
        kind = type(layer).__name__
        about = {"name": layer.label, "class": kind, "path": path, "has_params": layer.has_params}
        return about | {"of": tensors}

    def _optimizer_states(self, param: Tensor, *path: str) -> list[dict[str, Any]]:
        return [
            {
                "optimizer": self._records.setdefault(state.record, len(self._records)),
                "arrays": {
                    key: self._store(tensor, "optimizer", *path, key)
                    for key, tensor in state.tensors.items()
                },
            }
            for state in (states_of(param) if self.keep_states else ())
        ]

    def _training(self) -> dict[str, Any]:
        model, journal = self.model, self.model.journal
        done = model.epoch_index + journal.is_closing_epoch
        kept = copy.copy(journal)
        kept.rewind(done)
        self._store(all_costs(kept.epochs), "training", "costs")
        epochs = [
            {key: value for key, value in vars(epoch).items() if key != "costs"}
            | {"steps": len(epoch.costs), "scores": dict(epoch.scores)}
            for epoch in kept.epochs
        ]
        position = {key: getattr(journal, key) for key in ("ndata", "batch_size", "seed")}
        return {
            "epoch_index": int(done),
            "step_index": int(model.step_index),
            "epochs": epochs,
            "shuffled": journal.shuffled,
            "requests": list(map(list, journal.requests.items())),
            **{key: None if value is None else int(value) for key, value in position.items()},
        }

    def _states(self) -> dict[str, Any]:
        backend, loaded = self.model.be, self.model.journal.random
        generator, dropout = loaded or (backend.rng.get_state(), backend.random_state)
        _, keys, position, has_gauss, gauss = generator
        return {
            "rng": [self._store(keys, "random", "rng"), position, has_gauss, gauss],
            "dropout": self._store(dropout, "random", "dropout"),
            "loss_scale": {key: float(v) for key, v in self.model.journal.loss_scale.items()},
        }

    def _graph(self) -> dict[str, Any]:
        try:
            if carrying := asked_to_carry(self.model):
                raise BatchDependence(f"layer '{carrying[0].label}' carries state between batches")
            graph = capture(self.model)
        except BatchDependence as error:
            warnings.warn(f"the checkpoint will load only with its classes: {error}", stacklevel=5)
            return {}
        arrays = {name: self._store(array, "graph", name) for name, array in graph.arrays.items()}
        return {"graph": {"program": graph.to_data(), "arrays": arrays}}


def is_weight(layer: Layer, name: str) -> bool:
    """True for a parameter or a statistic, and False for state that only a resumed run needs."""
    return name not in layer.run_state and name not in layer.per_row_state


def caffe_flags(model: Model) -> list[bool]:
    """For each of `caffe_mode_layers`, whether it follows Caffe's conventions."""
    return [
        (layer.compat_mode or model.be.compat_mode) == "caffe" for layer in caffe_mode_layers(model)
    ]


def caffe_mode_layers(model: Model) -> list[Pooling | Dropout]:
    """The layers that behave differently under Caffe's conventions."""
    return [layer for layer in model.walk() if isinstance(layer, (Pooling, Dropout))]


def json_metadata(model: Model) -> dict[str, Any]:
    def plain(item: Any) -> Any:
        if isinstance(item, (np.ndarray, np.generic)):
            return item.tolist()
        raise TypeError(f"model.metadata can hold what JSON can, but not {type(item).__name__}")

    return json.loads(json.dumps(model.metadata, default=plain))

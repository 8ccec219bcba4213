"""A model and the state of its training, as the contents of a checkpoint."""

from __future__ import annotations

import copy
import json
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

import neonish
from neonish.backends.base import Backend
from neonish.core.tensor import Tensor
from neonish.core.workers import world
from neonish.data.iterator import shard_rows
from neonish.distributed.shards import own_part, whole
from neonish.formats import sealed
from neonish.formats.graph import GraphLayer, PortableGraph
from neonish.formats.graph_capture import BatchDependence, capture
from neonish.formats.structure import Decoder, Encoder, NeedsCode
from neonish.layers import Dropout, Layer, Pooling, Sequential
from neonish.training.history import Epoch, Journal, all_costs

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
        return _Writer(model, keep_states).checkpoint()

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
            training = self.manifest["training"]
            costs, epochs = self.arrays["training/costs"].tolist(), []
            first = 0
            for entry in training["epochs"]:
                steps = _whole(entry["steps"])
                epochs.append(
                    Epoch(
                        _whole(entry["index"]),
                        [float(cost) for cost in costs[first : first + steps]],
                        _whole(entry["samples"]),
                        float(entry["cost_sum"]),
                        float(entry["seconds"]),
                        float(entry["data_seconds"]),
                        {str(name): float(score) for name, score in entry["scores"].items()},
                        bool(entry["is_complete"]),
                    )
                )
                first += steps
            seed = None if training["seed"] is None else _whole(training["seed"])
            return Journal(epochs, _whole(training["ndata"]), _whole(training["batch_size"]), seed)

    def build(self, classes: Iterable[Any], has_own_forward: bool) -> tuple[Layer, Any, Any]:
        """New layers, cost and optimizer. Layers whose code is missing become the stored graph."""
        decoder, manifest = Decoder(self.arrays, classes), self.manifest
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
                rest: list[Any] = [None, None]
                for number, key in enumerate(("cost", "optimizer")):
                    with suppress(NeedsCode):  # `fit` then asks for it
                        rest[number] = decoder.decode(manifest[key])
                return layers, rest[0], rest[1]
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
            counts = _whole(training["epoch_index"]), _whole(training["step_index"])
            saved = [_SavedLayer(entry, self.arrays) for entry in self.manifest["tensors"]]
            states = _States(states, self.arrays) if states and load_states else None
            caffe = [bool(flag) for flag in self.manifest["caffe"]]
        if (in_shape := self.in_shape) is not None and not model.is_built:
            _take_caffe_flags(model, caffe)
            with self._reading(f"{self.source} does not fit this model"):
                model.initialize(in_shape)
        pairs = [] if stored_graph(model, self) else self._pair(saved, model)
        _take_caffe_flags(model, caffe)
        for layer, entry in pairs:
            entry.load_into(layer, with_states=states is not None)
        if states:
            states.load_into(backend, journal)
        elif journal.unfinished:
            journal.epochs.pop()
        model.journal, model.metadata = journal, model.metadata | metadata
        model.epoch_index, model.step_index = counts

    def _pair(self, saved: list[_SavedLayer], model: Model) -> list[tuple[Layer, _SavedLayer]]:
        """Layers with parameters go by position. Those with state alone go by their class."""
        own = [layer for layer in model.walk() if layer.has_params]
        weighted = [entry for entry in saved if entry.has_params]
        if len(own) != len(weighted):
            raise ValueError(
                f"{self.source} has {len(weighted)} layers with weights "
                f"({_some(entry.name for entry in weighted)}), but this model has {len(own)} "
                f"({_some(layer.label for layer in own)})"
            )
        pairs = list(zip(own, weighted, strict=True))
        for layer, entry in pairs:
            if not entry.fits(layer):
                raise ValueError(
                    f"{self.source} does not fit layer '{layer.label}', which has "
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

    @contextmanager
    def _reading(self, problem: str | None = None) -> Iterator[None]:
        """Whatever is wrong with the manifest's contents becomes one kind of error."""
        try:
            yield
        except (
            *(ValueError, TypeError, LookupError, AttributeError),
            *(ArithmeticError, MemoryError, RuntimeError),
        ) as error:
            cause = f"it lacks the entry {error}" if isinstance(error, KeyError) else error
            problem = problem or f"{self.source} is not a valid checkpoint"
            raise ValueError(f"{problem}: {cause}") from error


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
        manifest = self._checkpoint.manifest | {"metadata": _plain_metadata(model)}
        return Checkpoint(manifest, self._checkpoint.arrays | arrays)


def stored_graph(model: Model, read_from: Checkpoint | None = None) -> StoredGraph | None:
    """The stand-in that `model` runs on, if it does, and if that was `read_from` there."""
    match model.layers.sublayers():
        case [StoredGraph() as only] if read_from in (None, only._checkpoint):
            return only
    return None


class _Writer:
    def __init__(self, model: Model, keep_states: bool) -> None:
        self.model, self.keep_states = model, keep_states
        self.arrays: dict[str, np.ndarray] = {}
        self._keys: dict[Tensor, str] = {}
        self._uses: Counter[str] = Counter()

    def checkpoint(self) -> Checkpoint:
        model, encoder = self.model, Encoder()
        layers = encoder.encode(model.layers)
        needs_graph = model.is_built and (bool(encoder.custom) or not model.is_plain_model)
        manifest = {
            "neonish_version": neonish.__version__,
            "name": model.name,
            "model_class": None if model.is_plain_model else type(model).__name__,
            "layers": layers,
            "cost": encoder.encode(model.cost),
            "optimizer": encoder.encode(model.optimizer),
            "in_shape": encoder.encode(model.in_shape),
            "caffe": _caffe_flags(model),
            "tensors": [self._layer(layer) for layer in model.walk() if layer.tensors()],
            "training": self._training(),
            "metadata": _plain_metadata(model),
        }
        if self.keep_states:
            manifest["states"] = self._states()
        if needs_graph:
            manifest |= self._graph()
        return Checkpoint(manifest, self.arrays | encoder.arrays)

    def _store(self, array: Any, *path: str) -> str:
        """The array's name in the file, which is readable but means nothing."""
        if isinstance(array, Tensor) and array in self._keys:
            return self._keys[array]
        key = "/".join(re.sub(r"[^\w-]", "_", part, flags=re.ASCII)[:80] or "_" for part in path)
        self._uses[key] += 1
        key += f"#{self._uses[key]}" * (self._uses[key] > 1)
        self.arrays[key] = whole(array, root=0) if isinstance(array, Tensor) else np.asarray(array)
        if isinstance(array, Tensor):
            self._keys[array] = key
        return key

    def _layer(self, layer: Layer) -> dict[str, Any]:
        tensors = {}
        for name, tensor in layer.tensors().items():
            if name in layer.per_row_state and (not self.keep_states or world().size > 1):
                continue  # a rank has only its own rows of it
            states = tensor.optimizer_state if self.keep_states else {}
            tensors[name] = {
                "array": self._store(tensor, "weights", layer.label, name),
                "frozen": tensor.frozen,
                "optimizer": {
                    key: self._store(state, "optimizer", layer.label, name, key)
                    for key, state in states.items()
                },
            }
        kind = type(layer).__name__
        return {"name": layer.label, "class": kind, "has_params": layer.has_params, "of": tensors}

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
            **{key: None if value is None else int(value) for key, value in position.items()},
        }

    def _states(self) -> dict[str, Any]:
        backend = self.model.be
        _, keys, position, has_gauss, gauss = backend.rng.get_state()
        return {
            "rng": [self._store(keys, "random", "rng"), position, has_gauss, gauss],
            "dropout": self._store(backend.random_state, "random", "dropout"),
            "loss_scale": {key: float(v) for key, v in self.model.journal.loss_scale.items()},
        }

    def _graph(self) -> dict[str, Any]:
        try:
            graph = capture(self.model)
        except BatchDependence as error:
            warnings.warn(f"the checkpoint will load only with its classes: {error}", stacklevel=5)
            return {}
        arrays = {name: self._store(array, "graph", name) for name, array in graph.arrays.items()}
        return {"graph": {"program": graph.to_data(), "arrays": arrays}}


class _SavedLayer:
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


class _States:
    """The random states and the loss scale."""

    def __init__(self, entry: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        keys, position, has_gauss, gauss = entry["rng"]
        if _whole(position) > len(arrays[keys]):
            raise ValueError("its random state is out of range")
        self.rng = np.random.RandomState()
        self.rng.set_state(("MT19937", arrays[keys], position, has_gauss, gauss))
        self.dropout = arrays[entry["dropout"]].reshape(3)
        self.loss_scale = {key: float(value) for key, value in entry["loss_scale"].items()}

    def load_into(self, backend: Backend, journal: Journal) -> None:
        backend.rng.set_state(self.rng.get_state())
        backend.random_state.set(self.dropout)
        journal.loss_scale, journal.is_resuming = self.loss_scale, True


def _caffe_flags(model: Model) -> list[bool]:
    """For each layer to which it matters: does it follow Caffe's conventions?"""
    return [(layer.compat_mode or model.be.compat_mode) == "caffe" for layer in _modal(model)]


def _modal(model: Model) -> list[Pooling | Dropout]:
    return [layer for layer in model.walk() if isinstance(layer, (Pooling, Dropout))]


def _take_caffe_flags(model: Model, flags: list[bool]) -> None:
    """They decide what the weights mean, so the layers keep them whatever the backend's mode."""
    layers = _modal(model)
    flags = flags if len(flags) == len(layers) else [any(flags)] * len(layers)
    for layer, own, saved in zip(layers, _caffe_flags(model), flags, strict=True):
        if saved or own:
            layer.compat_mode = "caffe" if saved else "neon"


def _plain_metadata(model: Model) -> dict[str, Any]:
    def plain(item: Any) -> Any:
        if isinstance(item, (np.ndarray, np.generic)):
            return item.tolist()
        raise TypeError(f"model.metadata can hold what JSON can, but not {type(item).__name__}")

    return json.loads(json.dumps(model.metadata, default=plain))


def _whole(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError(f"{value!r} is not a count")
    return value


def _shapes(tensors: dict[str, Any]) -> str:
    return ", ".join(f"{name} {tuple(value.shape)}" for name, value in tensors.items())


def _some(names: Iterable[str]) -> str:
    found = list(names)
    return ", ".join(found[:8] + ["..."] * (len(found) > 8)) or "none"

"""The entries of a checkpoint's manifest, checked and then put into a model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from neonish.core.dtypes import is_bfloat16
from neonish.core.layout import CONTIGUOUS, ceil_div
from neonish.core.optimizer_state import Record, State, offer
from neonish.core.tensor import Tensor
from neonish.data.iterator import shard_rows
from neonish.distributed.shards import block_shape, own_part
from neonish.formats.checkpoint.pairing import findable
from neonish.formats.checkpoint.saving import caffe_flags, caffe_mode_layers, is_weight
from neonish.formats.checksummed import StoredArray
from neonish.layers import Layer
from neonish.layers.initial_values import write_blocks
from neonish.layers.transformer import TransformerPart
from neonish.layers.weights import reads_adapters, store_as_int8, stored_type, widen
from neonish.ops.quantized import GROUP, dequantized
from neonish.training.history import Epoch, Journal, RandomState
from neonish.workers import world

if TYPE_CHECKING:
    from neonish.models.model import Model


def read_journal(training: dict[str, Any], stored_costs: Any) -> Journal:
    epochs, first, costs = [], 0, np.asarray(stored_costs)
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
    return Journal(
        epochs,
        as_count(training["ndata"]),
        as_count(training["batch_size"]),
        seed,
        None if training["shuffled"] is None else bool(training["shuffled"]),
        {str(data): as_count(count) for data, count in training["requests"]},
    )


def read_record(entry: dict[str, Any]) -> Record:
    changed = {str(name): (float(a), float(b)) for name, (a, b) in entry["changed"].items()}
    kind = None if entry["kind"] is None else str(entry["kind"])
    return Record(kind, as_count(entry["steps"]), changed)


def read_states(entry: dict[str, Any], arrays: Mapping[str, Any], journal: Journal) -> None:
    """Store the random states and the loss scale in the journal, for a `fit` that resumes."""
    keys, position, has_gauss, gauss = entry["rng"]
    if as_count(position) > arrays[keys].size:
        raise ValueError("its random state is out of range")
    rng = np.random.RandomState()
    rng.set_state(("MT19937", np.asarray(arrays[keys]), position, has_gauss, gauss))
    journal.random = RandomState(rng.get_state(), np.asarray(arrays[entry["dropout"]]).reshape(3))
    journal.loss_scale = {key: float(value) for key, value in entry["loss_scale"].items()}
    journal.is_resuming = True


class SavedLayer:
    """A layer's entry. Large arrays go from the file to their tensors in blocks."""

    def __init__(
        self, entry: dict[str, Any], arrays: Mapping[str, Any], records: list[Record]
    ) -> None:
        self.name, self.kind = str(entry["name"]), str(entry["class"])
        self.path = None if entry["path"] is None else str(entry["path"])
        self.has_params = bool(entry["has_params"])
        self.keys = {name: item["array"] for name, item in entry["of"].items()}
        self.values = {name: arrays[key] for name, key in self.keys.items()}
        self.frozen = {name: bool(item["frozen"]) for name, item in entry["of"].items()}
        self.dtypes = {name: item.get("dtype") for name, item in entry["of"].items()}
        self.scales = {
            name: _scales(arrays[item["scales"]], self.values[name])
            for name, item in entry["of"].items()
            if self.dtypes[name] == "int8"
        }
        self.states = {
            name: [
                (records[state["optimizer"]], {k: arrays[v] for k, v in state["arrays"].items()})
                for state in item["states"]
            ]
            for name, item in entry["of"].items()
        }

    def weights_of(self, layer: Layer) -> dict[str, Tensor]:
        """The parameters and statistics of `layer` that this entry has to fill."""
        found = findable(layer, is_version_1=self.path is None)
        return {name: tensor for name, tensor in found.items() if is_weight(layer, name)}

    def fits(self, layer: Layer) -> bool:
        own = {name: t.whole_shape or t.shape for name, t in self.weights_of(layer).items()}
        saved = {name: array.shape for name, array in self.values.items() if is_weight(layer, name)}
        return own == saved and all(
            tensor.shape == self.values[name].shape
            for name, tensor in layer.tensors().items()
            if name in layer.run_state and name in self.values
        )

    def prepare_new(self, layer: Layer, with_frozen: bool) -> None:
        """Give a newly built layer's matrices their saved type, and optionally `frozen`."""
        for name, tensor in self.weights_of(layer).items():
            is_matrix = isinstance(layer, TransformerPart) and tensor.ndim == 2
            if self.dtypes[name] == "bfloat16" and is_matrix and not stored_type(tensor):
                tensor.take_storage(tensor.backend.empty(tensor.shape, "bfloat16"))
            if with_frozen:
                tensor.frozen = self.frozen[name]

    def load_into(self, layer: Layer, with_states: bool) -> None:
        for name, tensor in self.weights_of(layer).items():
            self._load_weight(layer, name, tensor)
            if with_states:
                tensor.frozen = self.frozen[name]
            if with_states and tensor.grad_mode:
                offer(tensor, *(_state(tensor, *saved) for saved in self.states[name]))
        if with_states:
            self._load_run_state(layer)

    def _load_weight(self, layer: Layer, name: str, tensor: Tensor) -> None:
        values = self.values[name]
        if name in self.scales:
            codes, scales = np.asarray(values), np.asarray(self.scales[name])
            if reads_adapters(layer):
                store_as_int8(tensor, codes, scales)
                return
            values = dequantized(codes, scales)
        if tensor.grad_mode and (name in self.scales or self.dtypes[name] != stored_type(tensor)):
            widen([tensor])
        _fill(tensor, values)

    def _load_run_state(self, layer: Layer) -> None:
        tensors = layer.tensors()
        backend = next(iter(tensors.values())).backend if tensors else layer.be
        for name in layer.run_state & tensors.keys() & self.values.keys():
            tensors[name].set(np.asarray(self.values[name]))
        for name in layer.per_row_state:
            if name in self.values:
                values = np.asarray(self.values[name])
                rows = shard_rows(len(values), world().rank, world().size)
                setattr(layer, name, backend.array(values[rows]))
            elif name in tensors:
                tensors[name].set(0)


def _scales(scales: Any, codes: Any) -> Any:
    rows, columns = codes.shape
    fits = codes.dtype == np.int8 and scales.shape == (rows, ceil_div(columns, GROUP))
    if not (fits and is_bfloat16(scales.dtype)):
        raise ValueError(f"the int8 weights of {codes.shape} do not fit their scales")
    return scales


def _fill(tensor: Tensor, values: Any) -> None:
    if (
        isinstance(values, StoredArray)
        and tensor.whole_shape is None
        and tensor.layout == CONTIGUOUS
    ):
        write_blocks(tensor, values.blocks())
        tensor.buffer.version += 1
    else:
        tensor.set(own_part(tensor, np.asarray(values)))


def _state(param: Tensor, record: Record, arrays: Mapping[str, Any]) -> State:
    state, backend = State(record), param.backend
    for name, values in arrays.items():
        is_sharded = param.whole_shape is not None and bool(values.shape)
        shape = block_shape(values.shape) if is_sharded else values.shape
        tensor = state.tensors[name] = backend.empty(shape, backend.dtype_for(values.dtype))
        tensor.whole_shape = values.shape if is_sharded else None
        _fill(tensor, values)
    return state


def take_caffe_flags(model: Model, flags: list[bool]) -> None:
    """Restore the layers' Caffe mode, which their weights assume, whatever the backend's mode."""
    layers = caffe_mode_layers(model)
    flags = flags if len(flags) == len(layers) else [any(flags)] * len(layers)
    for layer, own, saved in zip(layers, caffe_flags(model), flags, strict=True):
        if saved or own:
            layer.compat_mode = "caffe" if saved else "neon"


def as_count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError(f"{value!r} is not a count")
    return value

"""Fill one layer from its entry in a file of neon's, and make such an entry.

A layer only says how its tensors map to neon's matrices, in `neon_matrices`. Applying that to the
elements' indices gives the inverse mapping.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from neonish.core.configurable import Configurable
from neonish.core.dtypes import is_float
from neonish.core.optimizer_state import STATE_NAMES, Record, State, offer, state_of
from neonish.core.tensor import Tensor

if TYPE_CHECKING:
    from neonish.layers.base import Layer

_KNOWN_BY_COUNT = {2: "Adam", 3: "Adadelta"}


class PackedWeights(Tensor):
    """A copy of a layer's parameters as neon's matrix W. Writing to it updates them."""

    def __init__(self, layer: Layer, matrix: Tensor) -> None:
        super().__init__(matrix.backend, matrix.value, matrix.buffer)
        self._owner = layer

    def __setitem__(self, key: Any, values: Any) -> None:
        super().__setitem__(key, values)
        self._owner.load_weights({"params": {"W": self.get()}}, load_states=False)

    def set(self, values: Any) -> Tensor:
        self[...] = values
        return self

    fill = copy_from = set


def _weights(layer: Layer) -> dict[str, Tensor]:
    """The parameters and running statistics."""
    return {
        name: tensor
        for name, tensor in layer.tensors().items()
        if is_float(tensor.dtype) and name not in layer.per_row_state | layer.run_state
    }


def described(item: Any, with_weights: bool = False, keep_states: bool = False) -> Any:
    """An object as {"type", "config"}. The entry of a layer can have its weights too."""
    if isinstance(item, list):
        return [described(part, with_weights, keep_states) for part in item]
    if isinstance(item, dict):
        return {key: described(value) for key, value in item.items()}
    if not isinstance(item, Configurable):
        return item
    given, kind = item.config(), type(item)
    config = {
        k: described(v, with_weights and k == "layers", keep_states) for k, v in given.items()
    }
    entry: dict[str, Any] = {"type": f"{kind.__module__}.{kind.__name__}", "config": config}
    if "layers" in given:
        entry["container"] = True
    if with_weights and hasattr(item, "sublayers"):
        entry.update(entry_of(cast("Layer", item), keep_states))
        if "layers" not in given and item.sublayers():  # the layer makes these itself
            entry["sublayers"] = described(item.sublayers(), True, keep_states)
    return entry


def entry_of(layer: Layer, keep_states: bool) -> dict[str, Any]:
    """A layer's `params` and `states` in neon's form, and two keys for what neon did not record."""
    tensors = _weights(layer)
    if not tensors:
        return {}
    entry: dict[str, Any] = {
        "params": layer.neon_matrices({k: t.get() for k, t in tensors.items()})
    }
    kept = {name: state_of(tensor) for name, tensor in tensors.items() if tensor.grad_mode}
    if keep_states and kept:
        first = next(iter(kept.values()))
        shared = [name for name in first if all(name in state for state in kept.values())]
        names = [name for name in shared if is_float(first[name].dtype)]
        matrices = [
            layer.neon_matrices({k: s[name].get() for k, s in kept.items()}) for name in names
        ]
        per_param = [[one[key] for one in matrices] for key in _trained(entry["params"], tensors)]
        entry["states"] = per_param if len(per_param) > 1 else per_param[0]
        entry["state_names"] = names
        entry["counters"] = {name: int(first[name]) for name in shared if name not in names}
    return entry


def _trained(keys: Iterable[str], tensors: Mapping[str, Tensor]) -> list[str]:
    return [key for key in keys if key not in tensors or tensors[key].grad_mode]


def prepare(layer: Layer, entry: Mapping[str, Any], load_states: bool) -> Callable[[], None]:
    """Check that `entry` fits a built layer, and return the function that copies it in.

    `entry["optimizer"]` names the class of the optimizer that made `entry["states"]`.
    """
    tensors = _weights(layer)
    ends = np.cumsum([0, *(tensor.size for tensor in tensors.values())])
    positions = {
        name: np.arange(end - tensor.size, end).reshape(tensor.shape)
        for (name, tensor), end in zip(tensors.items(), ends[1:], strict=True)
    }
    arranged = layer.neon_matrices(positions) if tensors else {}

    def unpacked(matrices: Mapping[str, Any]) -> dict[str, np.ndarray]:
        flat = np.zeros(ends[-1])
        for key, matrix in matrices.items():
            flat[arranged[key]] = _checked(layer, key, matrix, arranged[key].shape)
        return {name: flat[where] for name, where in positions.items()}

    params = entry.get("params") or {}
    if missing := sorted(set(arranged) - set(params)):
        raise ValueError(f"layer '{layer.label}': the file has no {', '.join(missing)} for it")
    weights = unpacked({key: params[key] for key in arranged})
    found = _named_states(layer, entry, _trained(arranged, tensors)) if load_states else {}
    states = {name: unpacked(matrices) for name, matrices in found.items()}

    def copy_in() -> None:
        for name, tensor in tensors.items():
            tensor.set(weights[name])
            if load_states and tensor.grad_mode:
                counters = entry.get("counters", {})
                kept = {key: tensor.backend.array(arrays[name]) for key, arrays in states.items()}
                kept |= {key: tensor.backend.array(n, np.int64) for key, n in counters.items()}
                offer(tensor, State(Record(entry.get("optimizer")), kept))

    return copy_in


def _checked(layer: Layer, key: str, matrix: Any, shape: tuple[int, ...]) -> np.ndarray:
    array = np.asarray(matrix)
    if shape[1:] == (1,) and array.ndim == 1:
        array = array[:, None]
    if array.shape != shape or array.dtype.kind not in "fiu":
        raise ValueError(
            f"layer '{layer.label}': its {key} is {shape} in neon's layout, but the file has "
            f"{array.dtype} {array.shape}"
        )
    return array


def _named_states(
    layer: Layer, entry: Mapping[str, Any], trained: Sequence[str]
) -> dict[str, dict[str, Any]]:
    """{the state's name: {the parameter's key: matrix}}."""
    states = entry.get("states") or []
    per_param = states if len(trained) > 1 else [states]
    if not any(len(arrays) for arrays in per_param):
        return {}
    optimizer = entry.get("optimizer") or _KNOWN_BY_COUNT.get(len(per_param[0]), "")
    names = entry.get("state_names") or STATE_NAMES.get(optimizer)
    if names is None or len(per_param) != len(trained) or min(map(len, per_param)) < len(names):
        warnings.warn(
            f"layer '{layer.label}': its optimizer state is left out, since the file does not "
            f"attribute it to one of {', '.join(STATE_NAMES)}",
            stacklevel=2,
        )
        return {}
    return {
        name: {key: arrays[i] for key, arrays in zip(trained, per_param, strict=True)}
        for i, name in enumerate(names)
    }

"""The layers that a table needs around any network: embeddings in front, and a `Rescale` behind.

With them a model embeds category ids and learns standardised targets, while its outputs, its
exports and the targets of its data all stay in their original units.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from neonish.data.preprocessing import id_counts
from neonish.formats.checkpoint import Checkpoint, stored_graph
from neonish.layers import (
    Bias,
    ColumnEmbedding,
    GeneralizedCost,
    Layer,
    Linear,
    LookupTable,
    Rescale,
    Sequential,
)
from neonish.layers.base import name_layers
from neonish.transforms.cost import MeanSquared, Standardized, SumSquared

if TYPE_CHECKING:
    from neonish.models.model import Model


def adapt_to_data(model: Model, data: Any) -> None:
    """Add what data from `load` needs. A trained model stays as it is."""
    origin = getattr(data, "_origin", None)
    if origin is None or model.step_index or model.epoch_index or stored_graph(model):
        return
    stored = origin.record["preprocessing"]
    _add_embedding(model, stored)
    if stored.get("target_mean") and _fits(model, len(stored["target_mean"])):
        _add_rescale(model, stored)


@contextmanager
def adapted_to_file(model: Model, saved: Any) -> Iterator[None]:
    """Before a checkpoint is loaded into layers built in code, add the adapters that it has."""
    chain = _chain(model)
    if not chain or not isinstance(saved, Checkpoint) or not saved.has_weights:
        yield
        return
    before, stored = list(chain), saved.metadata.get("preprocessing")
    stored = stored if isinstance(stored, dict) else {}
    kinds = {entry["class"] for entry in saved.manifest["tensors"]}
    try:
        if "LookupTable" in kinds:
            _add_embedding(model, stored)
        if "Rescale" not in kinds and isinstance(chain[-1], Rescale):
            del chain[-1]
        elif "Rescale" in kinds and stored.get("target_mean") and ends_linearly(model):
            _add_rescale(model, stored)
        yield
    except BaseException:
        chain[:] = before
        raise


def scaled_cost(model: Model, cost: GeneralizedCost, latest: Any) -> GeneralizedCost:
    """After a `Rescale`, standardise a squared-error cost. `latest` is reused if it is the same."""
    chain, function = _chain(model), cost.costfunc
    is_squared = type(cost) is GeneralizedCost and type(function) in (MeanSquared, SumSquared)
    if not (is_squared and chain and isinstance(last := chain[-1], Rescale)):
        return cost
    if getattr(getattr(latest, "costfunc", None), "costfunc", None) is function:
        return latest
    return GeneralizedCost(Standardized(function, last.scale.get().tolist()), cost.name)  # type: ignore[arg-type]


def ends_linearly(model: Model) -> bool:
    """True if the model ends in a linear layer or a bias, with no activation after it."""
    return bool(chain := _chain(model)) and isinstance(chain[-1], (Linear, Bias))


def _chain(model: Model) -> list[Layer]:
    """The model's list of layers if it is a simple `Sequential`, and otherwise an empty list."""
    is_chain = model.is_plain_model and type(model.layers) is Sequential
    return model.layers.layers if is_chain and not stored_graph(model) else []


def _fits(model: Model, targets: int) -> bool:
    linear = [layer for layer in _chain(model)[-2:] if isinstance(layer, Linear)]
    return ends_linearly(model) and bool(linear) and targets in (1, linear[-1].nout)


def _add_embedding(model: Model, stored: Mapping[str, Any]) -> None:
    counts = id_counts(stored)
    if not counts or any(isinstance(layer, LookupTable) for layer in model.walk()):
        return
    if model.is_built or not _chain(model):
        raise ValueError(
            f"the last {len(counts)} of this data's features are ids of categories, which the "
            "model would take for amounts: begin it with ColumnEmbedding(data.id_counts)"
        )
    _chain(model).insert(0, ColumnEmbedding(counts))
    name_layers(model)


def _add_rescale(model: Model, stored: Mapping[str, Any]) -> None:
    _chain(model).append(last := Rescale(stored["target_mean"], stored["target_std"]))
    name_layers(model)
    if model.is_built:
        with model.be:
            last.build_for(model.out_shape)
        last.out_shape = model.out_shape

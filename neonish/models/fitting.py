"""From the arguments of `Model.fit` to the iterator, the step and the hooks of its loop."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from neonish.callbacks import Callbacks
from neonish.callbacks.progress import LiveLineCallback
from neonish.data import DataIterator, as_iterator
from neonish.data.weights import with_weights
from neonish.formats.checkpoint import stored_graph
from neonish.layers import GeneralizedCost
from neonish.layers.weights import widen
from neonish.models.adapters import scaled_cost
from neonish.optimizers import Optimizer
from neonish.terminal import in_notebook
from neonish.training.loop import Hooks
from neonish.training.step import TrainingStep

if TYPE_CHECKING:
    from neonish.models.model import Model


def training_iterator(model: Model, dataset: Any, sample_weight: Any) -> DataIterator:
    """Arrays are shuffled, unless a recurrent layer carries its state from batch to batch."""
    carries = any(getattr(layer, "reset_cells", None) is False for layer in model.walk())
    return with_weights(as_iterator(dataset, shuffle=not carries), sample_weight)


def training_step(
    model: Model, cost: Any, optimizer: Any, latest: TrainingStep | None
) -> TrainingStep:
    """The `latest` step, with its plans, if it has this cost and optimizer; or else a new one."""
    if graph := stored_graph(model):
        raise ValueError(graph.cannot_train)
    if not isinstance(cost, GeneralizedCost):
        raise TypeError(f"the cost is a GeneralizedCost(costfunc) or the like, not {cost!r}")
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"the optimizer is an object such as Adam(), not {optimizer!r}")
    widen(param for param in model.parameters().existing() if not param.frozen)
    cost = scaled_cost(model, cost, latest and latest.cost)
    if latest and latest.cost is cost and latest.optimizer is optimizer:
        return latest
    return TrainingStep(model, cost, optimizer, model.be)


def hooks_of(model: Model, callbacks: Any) -> Hooks:
    if callbacks is None and in_notebook():
        callbacks = [LiveLineCallback()]
    if callbacks is None or isinstance(callbacks, Hooks):
        return callbacks or Hooks()
    hooks = Callbacks(model, progress_bar=False)
    for callback in callbacks if isinstance(callbacks, Iterable) else [callbacks]:
        hooks.add_callback(callback)
    return hooks

"""The loop over epochs and batches."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from neonish.data.iterator import DataIterator
from neonish.optimizers.schedules import Progress
from neonish.training.guard import Guard, Outcome

if TYPE_CHECKING:
    from neonish.models.model import Model


@dataclass
class History:
    """What one call of `fit` did."""

    costs: list[float] = field(default_factory=list)  # of each step, before its update
    epoch_costs: list[float] = field(default_factory=list)  # weighted by sample count


def fit(model: Model, data: DataIterator, guard: Guard, num_epochs: int) -> History:
    history = History()
    if model.epoch_index >= num_epochs:
        warnings.warn(
            f"fit has nothing to do: num_epochs is a total, and {model.epoch_index} are done",
            stacklevel=3,
        )
    while model.epoch_index < num_epochs and not model.finished:
        outcomes: list[Outcome] = []
        for batch in data.batches(model.epoch_index):
            outcomes += guard.submit(batch, Progress(model.epoch_index, model.step_index))
            model.step_index += 1
        outcomes += guard.drain()
        costs, samples = zip(*outcomes, strict=True)
        model.total_cost = float(np.average(costs, weights=samples))
        history.costs += costs
        history.epoch_costs.append(model.total_cost)
        model.epoch_index += 1
    return history

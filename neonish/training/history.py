"""Training history, for one call of `fit` and for a model's whole life."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from neonish.display import Displayed, Table


class MeanCost(float):
    """A float that also answers `get()` with a (1, 1) array, as neon's scripts expect."""

    def get(self) -> np.ndarray:
        return np.full((1, 1), self)


@dataclass
class Epoch:
    """One pass over the training data, finished or not."""

    index: int
    costs: list[float] = field(default_factory=list, repr=False)  # of each step, before its update
    samples: int = 0
    cost_sum: float = 0.0  # over the samples
    seconds: float = 0.0  # of training, without evaluation
    data_seconds: float = 0.0  # the part of that spent waiting for batches
    scores: dict[str, float] = field(default_factory=dict)  # "loss" and metrics, on held-out data
    is_complete: bool = False

    @property
    def cost(self) -> float:
        """The mean, weighted by sample count."""
        return self.cost_sum / self.samples if self.samples else math.nan

    @property
    def samples_per_second(self) -> float:
        return self.samples / self.seconds if self.seconds else 0.0

    def add(self, cost: float, samples: int) -> None:
        self.costs.append(cost)
        self.samples += samples
        self.cost_sum += cost * samples

    def figures(self) -> dict[str, Any]:
        """One row for a log."""
        return {
            "epoch": self.index,
            "steps": len(self.costs),
            "cost": self.cost,
            "seconds": self.seconds,
            "data_seconds": self.data_seconds,
            "samples_per_second": self.samples_per_second,
            **self.scores,
        }


@dataclass(repr=False)
class History(Displayed):
    """What one call of `fit` did."""

    costs: list[float] = field(default_factory=list)  # of each step, before its update
    epochs: list[Epoch] = field(default_factory=list)

    @property
    def epoch_costs(self) -> list[float]:
        """The mean cost of each epoch, weighted by sample count."""
        return [epoch.cost for epoch in self.epochs]

    @property
    def data_seconds(self) -> float:
        """The time spent waiting for batches."""
        return sum(epoch.data_seconds for epoch in self.epochs)

    def _display_parts(self) -> list[Table | str]:
        names = list(dict.fromkeys(name for epoch in self.epochs for name in epoch.scores))
        titles = ["Epoch", "Cost", *(f"Validation {name}" for name in names), "Seconds"]

        def row(epoch: Epoch) -> list[str]:
            scores = (f"{epoch.scores[n]:.4g}" if n in epoch.scores else "" for n in names)
            return [str(epoch.index), f"{epoch.cost:.4g}", *scores, f"{epoch.seconds:.2f}"]

        table = Table(titles, list(map(row, self.epochs)), ">" * len(titles))
        return [table if self.epochs else "No epoch was trained."]


class RandomState(NamedTuple):
    """A backend's random states, as a checkpoint holds them."""

    generator: Any  # what NumPy's `RandomState.get_state` returns
    dropout: np.ndarray


@dataclass
class Journal:
    """A model's epochs so far, and everything else that is needed to resume its run."""

    epochs: list[Epoch] = field(default_factory=list)  # only the last can be incomplete
    #: The data's sample count, batch size and order, which define the position in the last epoch.
    ndata: int = 0
    batch_size: int = 0  # of a step, which may accumulate several batches
    seed: int | None = None
    shuffled: bool | None = None
    #: The latest `num_epochs` given to `fit` for each data set, with the most recent last.
    requests: dict[str, int] = field(default_factory=dict)
    #: The optimizer of the last `fit` in this process.
    optimizer: Any = None
    #: Set from loading a checkpoint with its optimizer state until a `fit` has resumed it.
    is_resuming: bool = False
    #: That checkpoint's random state. Only a `fit` that resumes its run restores it.
    random: RandomState | None = None
    #: Set while the callbacks of an epoch's end run, when `epoch_index` does not yet count it.
    is_closing_epoch: bool = False
    #: With fp16: the loss scale's state, as tensors once a step has adopted it.
    loss_scale: dict[str, Any] = field(default_factory=dict)
    #: With Multicost: the values of its parts in the steps that no callback has taken yet.
    parts: list[Sequence[float]] = field(default_factory=list)

    @property
    def current(self) -> Epoch:
        return self.epochs[-1]

    @property
    def unfinished(self) -> Epoch | None:
        return self.epochs[-1] if self.epochs and not self.epochs[-1].is_complete else None

    def rewind(self, index: int) -> None:
        """Make `index` the next epoch. A part of it that is already done is kept."""
        self.epochs = [
            epoch
            for epoch in self.epochs
            if (epoch.index < index if epoch.is_complete else epoch.index == index)
        ]

    def earlier_scores(self, name: str) -> list[float]:
        """The values of a score in the run that is being resumed, if one is."""
        scored = [epoch.scores[name] for epoch in self.epochs if name in epoch.scores]
        return scored if self.is_resuming else []

    def recent_costs(self, count: int) -> list[float]:
        """The costs of the last `count` steps."""
        found: list[float] = []
        for epoch in reversed(self.epochs):
            if len(found) >= count:
                break
            found = epoch.costs[len(found) - count :] + found
        return found


def all_costs(epochs: Iterable[Epoch]) -> np.ndarray:
    return np.array([cost for epoch in epochs for cost in epoch.costs], np.float64)


def running_mean(values: Any, window: int) -> np.ndarray:
    """The moving average over the last `window` rows, or over fewer at the start."""
    sums = np.cumsum(values, axis=0, dtype=np.float64)
    sums[window:] = sums[window:] - sums[: max(len(sums) - window, 0)]
    return (sums.T / np.minimum(np.arange(1, len(sums) + 1), window)).T

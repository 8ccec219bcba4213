"""Learning-rate schedules."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from neonish.core.configurable import Configurable


class Progress(NamedTuple):
    """How far training has come. Both count from 0, over the model's whole life."""

    epoch: int = 0
    step: int = 0


class Schedule(Configurable):
    """A constant rate, or one that changes at given epochs.

    With a list of epochs, the rate is multiplied by `change` at each; with an int, at every
    multiple of it. If `change` is a list as well, the rate becomes its entries.
    """

    def __init__(
        self, step_config: int | Sequence[int] | None = None, change: float | Sequence[float] = 1.0
    ) -> None:
        if isinstance(change, Sequence) and not (
            isinstance(step_config, Sequence) and len(step_config) == len(change)
        ):
            raise ValueError(
                f"Schedule: {len(change)} rates need as many epochs, not {step_config}"
            )
        self.step_config, self.change = step_config, change

    def rate_at(self, learning_rate: float, progress: Progress) -> float:
        """The rate of one step. Schedules by step override this, and the others the next."""
        return self.get_learning_rate(learning_rate, progress.epoch)

    def get_learning_rate(self, learning_rate: float, epoch: int) -> float:
        if isinstance(self.step_config, Sequence):
            changes = sum(start <= epoch for start in self.step_config)
        else:
            changes = epoch // self.step_config if self.step_config else 0
        if isinstance(self.change, Sequence):
            return self.change[changes - 1] if changes else learning_rate
        return learning_rate * self.change**changes

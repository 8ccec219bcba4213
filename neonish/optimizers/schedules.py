"""Learning-rate schedules."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from neonish.core.configurable import Configurable


class Progress(NamedTuple):
    """How far training has come, counting from 0. A schedule gets its optimizer's own steps."""

    epoch: int = 0
    step: int = 0
    origin: int = 0  # if `step` counts a model's steps: its value at the optimizer's first step


class Schedule(Configurable):
    """A constant rate, or one that changes at given epochs.

    With a list of epochs, the rate is multiplied by `change` at each; with an int, at every
    multiple of it. If `change` is a list as well, the rate becomes its entries.
    """

    def __init__(
        self, step_config: int | Sequence[int] | None = None, change: float | Sequence[float] = 1.0
    ) -> None:
        step_config, change = np.asarray(step_config).tolist(), np.asarray(change).tolist()
        if isinstance(change, Sequence) and not (
            isinstance(step_config, Sequence) and len(step_config) == len(change)
        ):
            raise ValueError(
                f"Schedule: {len(change)} rates need as many epochs, not {step_config}"
            )
        self.step_config, self.change = step_config, change

    def rate_at(self, learning_rate: float, progress: Progress) -> float:
        """The rate of one step.

        Per-step schedules override this, and others `get_learning_rate`.
        """
        return self.get_learning_rate(learning_rate, progress.epoch)

    def has_run_out(self, progress: Progress) -> bool:
        """True if the rate is 0 from `progress` on."""
        return False

    def get_learning_rate(self, learning_rate: float, epoch: int) -> float:
        """The rate of an epoch, given the optimizer's own."""
        if isinstance(self.step_config, Sequence):
            changes = sum(start <= epoch for start in self.step_config)
        else:
            changes = epoch // self.step_config if self.step_config else 0
        if isinstance(self.change, Sequence):
            in_order = sorted(zip(self.step_config, self.change, strict=True))
            return in_order[changes - 1][1] if changes else learning_rate
        return learning_rate * self.change**changes


class StepSchedule(Schedule):
    """From epoch `step_config[i]` on, the rate is `change[i]`."""

    def __init__(self, step_config: Sequence[int], change: Sequence[float]) -> None:
        if np.ndim(change) != 1:
            raise ValueError(f"StepSchedule: change is a list of rates, not {change!r}")
        super().__init__(step_config, change)


class PowerSchedule(Schedule):
    """The rate is multiplied by `change` after every `step_config` epochs."""

    def __init__(self, step_config: int, change: float) -> None:
        if isinstance(step_config, Sequence) or step_config < 1:
            raise ValueError(f"PowerSchedule: step_config counts epochs, and is not {step_config}")
        super().__init__(step_config, change)


class ExpSchedule(Schedule):
    """rate / (1 + decay * epoch). The name is neon's."""

    def __init__(self, decay: float) -> None:
        self.decay = decay

    def get_learning_rate(self, learning_rate: float, epoch: int) -> float:
        return learning_rate / (1 + self.decay * epoch)


class PolySchedule(Schedule):
    """rate * (1 - epoch / total_epochs)^power, and 0 from then on."""

    def __init__(self, total_epochs: int, power: float) -> None:
        if total_epochs <= 0:
            raise ValueError(f"PolySchedule: total_epochs is positive, not {total_epochs}")
        self.total_epochs, self.power = total_epochs, power

    def get_learning_rate(self, learning_rate: float, epoch: int) -> float:
        return learning_rate * max(1 - epoch / self.total_epochs, 0) ** self.power

    def has_run_out(self, progress: Progress) -> bool:
        return progress.epoch >= self.total_epochs and self.power > 0

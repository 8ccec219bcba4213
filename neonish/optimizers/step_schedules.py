"""Learning-rate schedules that change at every step of their optimizer."""

from __future__ import annotations

import math

from neonish.optimizers.schedules import Progress, Schedule


class WarmupSchedule(Schedule):
    """Linear warm-up: step s uses min((s + 1) / `warmup_steps`, 1) times the rate.

    The rate is the optimizer's, after `schedule` if one is given.
    """

    def __init__(self, warmup_steps: int, schedule: Schedule | None = None) -> None:
        if not warmup_steps >= 0:
            raise ValueError(f"WarmupSchedule: warmup_steps cannot be {warmup_steps}")
        super().__init__()
        self.warmup_steps, self.schedule = warmup_steps, schedule

    def rate_at(self, learning_rate: float, progress: Progress) -> float:
        rate = self.schedule.rate_at(learning_rate, progress) if self.schedule else learning_rate
        return rate * min((progress.step + 1) / max(self.warmup_steps, 1), 1)

    def has_run_out(self, progress: Progress) -> bool:
        return self.schedule is not None and self.schedule.has_run_out(progress)


class CosineSchedule(Schedule):
    """A warm-up as in `WarmupSchedule`, then half a cosine down to `final_rate` at `total_steps`.

    >>> AdamW(3e-4, schedule=CosineSchedule(epochs * train.nbatches, warmup_steps=100))
    """

    def __init__(self, total_steps: int, warmup_steps: int = 0, final_rate: float = 0.0) -> None:
        if not 0 <= warmup_steps < total_steps:
            raise ValueError(
                f"CosineSchedule: warmup_steps ({warmup_steps}) must be at least 0, and less than "
                f"total_steps ({total_steps})"
            )
        if not final_rate >= 0:
            raise ValueError(f"CosineSchedule: final_rate cannot be {final_rate}")
        super().__init__()
        self.total_steps, self.warmup_steps, self.final_rate = total_steps, warmup_steps, final_rate

    def rate_at(self, learning_rate: float, progress: Progress) -> float:
        if progress.step < self.warmup_steps:
            return learning_rate * (progress.step + 1) / self.warmup_steps
        done = min((progress.step - self.warmup_steps) / (self.total_steps - self.warmup_steps), 1)
        share = (1 + math.cos(math.pi * done)) / 2
        return self.final_rate + (learning_rate - self.final_rate) * share

    def has_run_out(self, progress: Progress) -> bool:
        return progress.step >= self.total_steps and not self.final_rate

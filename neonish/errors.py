"""The errors and warnings that are neonish's own. Bad input raises `ValueError` or `TypeError`."""

from __future__ import annotations

from typing import Any, Literal

Phase = Literal["fprop", "bprop", "update"]
Blame = Literal["backend", "model", "data"]
#: The number of a training step, or outside training the name of the call, such as "get_outputs".
Step = int | str | None


class BackendUnavailable(RuntimeError):
    """A backend that was asked for cannot start. The message gives the cause and the remedy."""


class SlowPathWarning(UserWarning):
    """Part of a model runs on a kernel that is right, but far slower than it should be."""


class NumericalError(ArithmeticError):
    """A wrong or non-finite value arose, and was stopped before it reached weights or results.

    The message ends with the run's `environment`: version, backend, hardware, batch size and seed.
    """

    fault: Any = None  # if a backend is to blame: the `neonish.consistency.Fault`, if known
    row: int | None = None  # if the data is to blame: the row of the batch

    def __init__(
        self,
        message: str,
        step: Step = None,
        layer: str | None = None,
        phase: Phase | None = None,
        blame: Blame | None = None,
        environment: Any = None,
    ) -> None:
        super().__init__(message)
        self.step = step
        self.layer = layer
        self.phase = phase
        self.blame = blame
        self.environment = environment  # a `neonish.consistency.Environment`

    def __str__(self) -> str:
        message = super().__str__()
        return f"{message}\n{self.environment}" if self.environment else message


def describe_step(step: Step) -> str:
    """For a message: "step 3", the name of the call, or nothing."""
    return "" if step is None else step if isinstance(step, str) else f"step {step}"

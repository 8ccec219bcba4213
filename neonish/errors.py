"""The errors and warnings that are neonish's own. Bad input raises `ValueError` or `TypeError`."""

from __future__ import annotations

from typing import Any, Literal

Phase = Literal["fprop", "bprop", "update"]
Blame = Literal["backend", "model", "data"]


class BackendUnavailable(RuntimeError):
    """A backend that was asked for cannot start. The message gives the cause and the remedy."""


class SlowPathWarning(UserWarning):
    """Part of a model runs on a kernel that is right, but far slower than it should be."""


class NumericalError(ArithmeticError):
    """Training met a wrong or non-finite value, and stopped before it reached the weights."""

    fault: Any = None  # if a backend is to blame: the `neonish.consistency.Fault`, if known
    row: int | None = None  # if the data is: which row of the batch

    def __init__(
        self,
        message: str,
        step: int | None = None,
        layer: str | None = None,
        phase: Phase | None = None,
        blame: Blame | None = None,
    ) -> None:
        super().__init__(message)
        self.step = step
        self.layer = layer
        self.phase = phase
        self.blame = blame

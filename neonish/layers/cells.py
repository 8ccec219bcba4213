"""Run a recurrent cell: as one op if that supports its activations, and otherwise step by step."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from neonish import ops
from neonish.core.configurable import Configurable
from neonish.core.context import context
from neonish.core.tensor import Tensor
from neonish.errors import SlowPathWarning
from neonish.ops.recurrent import recurrent
from neonish.transforms import Identity, Logistic, Rectlin, Tanh

Function = Callable[[Tensor], Tensor]

_NAMES: dict[Any, str] = {
    Identity: "identity",
    Rectlin: "relu",
    Logistic: "sigmoid",
    Tanh: "tanh",
    ops.relu: "relu",
    ops.sigmoid: "sigmoid",
    ops.tanh: "tanh",
}


def _name_in_op(function: Function) -> str | None:
    if not isinstance(function, Configurable):
        return next((name for known, name in _NAMES.items() if known is function), None)
    function.watch()
    return None if getattr(function, "slope", 0) else _NAMES.get(type(function))


def _warn_of_unrolling(function: Function) -> None:
    warnings.warn(
        f"{context.origin.describe('recurrent')} is slow: with the activation "
        f"{getattr(function, '__name__', function)} it runs step by step, in ordinary ops. Tanh, "
        "Logistic, Identity and Rectlin without a slope run as one kernel",
        SlowPathWarning,
        stacklevel=2,
    )


@dataclass(frozen=True)
class Recurrence:
    """One direction of a layer. The cells and their letters are in `neonish.ops.recurrent`."""

    cell: str
    weight: Tensor
    bias: Tensor | None
    activation: Function
    gate_activation: Function
    reverse: bool

    def __call__(self, a: Tensor, state: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
        """The outputs and the final state, for projected inputs `a` (N, T, G * H)."""
        f, s = _name_in_op(self.activation), _name_in_op(self.gate_activation)
        if not (f and s):
            _warn_of_unrolling(self.gate_activation if f else self.activation)
            return self.unrolled(a, state, lengths)
        operands = a, self.weight, state, lengths, self.bias
        return recurrent(
            *operands, cell=self.cell, activation=f, gate_activation=s, reverse=self.reverse
        )

    def unrolled(self, a: Tensor, state: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
        steps, units = range(a.shape[1]), self.weight.shape[1]
        outputs = {}
        for t in reversed(steps) if self.reverse else steps:
            following = self._step(a[:, t], state)
            outputs[t] = following[:, :units]
            if lengths is not None:
                real = (lengths > t).reshape(-1, 1)
                outputs[t] = ops.where(real, outputs[t], 0)
                following = ops.where(real, following, state)
            state = following
        return ops.stack([outputs[t] for t in steps], axis=1), state

    def _step(self, a: Tensor, state: Tensor) -> Tensor:
        f, s, W = self.activation, self.gate_activation, self.weight
        H = W.shape[1]
        h = state[:, :H]
        if self.cell == "rnn":
            return f(a + ops.linear(h, W))
        if self.cell == "lstm":
            a = a + ops.linear(h, W)
            i, k, o = (s(a[:, block * H : (block + 1) * H]) for block in range(3))
            c = k * state[:, H:] + i * f(a[:, 3 * H :])
            return ops.concatenate([o * f(c), c], axis=1)
        gates = a[:, : 2 * H] + ops.linear(h, W[: 2 * H])
        r, z = s(gates[:, :H]), s(gates[:, H:])
        if self.cell == "gru":
            return (1 - z) * h + z * f(a[:, 2 * H :] + ops.linear(r * h, W[2 * H :]))
        return z * h + (1 - z) * f(a[:, 2 * H :] + r * ops.linear(h, W[2 * H :], self.bias))

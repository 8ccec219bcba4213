"""Recurrences. The cells, and the letters used here, are defined in `neonish.ops.recurrent`."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from neonish.backends.reference import reference
from neonish.ops.recurrent import CELLS

Function = Callable[[np.ndarray], np.ndarray]

#: Each function, and its derivative in terms of its output.
_ACTIVATIONS: dict[str, tuple[Function, Function]] = {
    "identity": (lambda x: x, np.ones_like),
    "relu": (lambda x: np.maximum(x, 0), lambda y: (y > 0).astype(y.dtype)),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), lambda y: y * (1 - y)),
    "tanh": (np.tanh, lambda y: 1 - y * y),
}


@reference()
def recurrent(
    a: np.ndarray,
    weight: np.ndarray,
    state: np.ndarray,
    lengths: np.ndarray,
    u: np.ndarray | None = None,
    *,
    cell: str,
    activation: str,
    gate_activation: str,
    reverse: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    (N, T), H = a.shape[:2], weight.shape[1]
    f, s = _ACTIVATIONS[activation][0], _ACTIVATIONS[gate_activation][0]

    def step(a: np.ndarray, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The next state, and this step's part of the tape."""
        h = state[:, :H]
        if cell == "rnn":
            return f(a + h @ weight.T), h[:, :0]
        if cell == "lstm":
            *gates, candidate = np.hsplit(a + h @ weight.T, 4)
            (i, k, o), g = map(s, gates), f(candidate)
            c = k * state[:, H:] + i * g
            return np.hstack([o * f(c), c]), np.hstack([i, k, o, g, c])
        r, z = np.hsplit(s(a[:, : 2 * H] + h @ weight[: 2 * H].T), 2)
        if cell == "gru":
            g = f(a[:, 2 * H :] + (r * h) @ weight[2 * H :].T)
            return (1 - z) * h + z * g, np.hstack([r, z, g])
        inner = h @ weight[2 * H :].T + u
        g = f(a[:, 2 * H :] + r * inner)
        return z * h + (1 - z) * g, np.hstack([r, z, g, inner])

    y, tape = np.zeros((N, T, H), a.dtype), np.zeros((N, T, CELLS[cell].tape * H), a.dtype)
    state = state.copy()
    for t in reversed(range(T)) if reverse else range(T):
        real = t < lengths
        state[real], tape[real, t] = step(a[real, t], state[real])
        y[real, t] = state[real, :H]
    return y, state, tape


def _step_before(
    values: np.ndarray, start: np.ndarray, lengths: np.ndarray, reverse: bool
) -> np.ndarray:
    """For each valid step, what `values` (N, T, H) held in the step that ran before it."""
    t, lengths = np.arange(values.shape[1])[:, None], lengths[:, None, None]
    is_first = t == (np.minimum(lengths, len(t)) - 1 if reverse else 0)
    shifted = np.where(is_first, start[:, None], np.roll(values, -1 if reverse else 1, axis=1))
    return np.where(t < lengths, shifted, 0)


@reference()
def recurrent_grad(
    dy: np.ndarray,
    dfinal: np.ndarray,
    weight: np.ndarray,
    state: np.ndarray,
    lengths: np.ndarray,
    y: np.ndarray,
    tape: np.ndarray,
    *,
    cell: str,
    activation: str,
    gate_activation: str,
    reverse: bool,
) -> tuple[np.ndarray, ...]:
    N, T, H = y.shape
    (f, df), ds = _ACTIVATIONS[activation], _ACTIVATIONS[gate_activation][1]
    previous = _step_before(y, state[:, :H], lengths, reverse)
    if cell == "lstm":
        previous_c = _step_before(tape[..., 4 * H :], state[:, H:], lengths, reverse)

    def step(dstate: np.ndarray, at: tuple[np.ndarray, int]) -> tuple[np.ndarray, ...]:
        """The gradient of the state before, this step's da, and its `reset`."""
        dh, h = dstate[:, :H] + dy[at], previous[at]
        if cell == "rnn":
            da = dh * df(y[at])
            return da @ weight, da, h[:, :0]
        if cell == "lstm":
            i, k, o, g, c = np.hsplit(tape[at], 5)
            dc = dstate[:, H:] + dh * o * df(f(c))
            gates = dc * g * ds(i), dc * previous_c[at] * ds(k), dh * f(c) * ds(o)
            da = np.hstack([*gates, dc * i * df(g)])
            return np.hstack([da @ weight, dc * k]), da, h[:, :0]
        r, z, g = np.hsplit(tape[at][:, : 3 * H], 3)
        if cell == "gru":
            dg, dz = dh * z * df(g), dh * (g - h) * ds(z)
            dreset, reset = dg @ weight[2 * H :], r * h
            dr, direct = dreset * h * ds(r), dh * (1 - z) + dreset * r
        else:
            dg, dz = dh * (1 - z) * df(g), dh * (h - g) * ds(z)
            dr, reset = dg * tape[at][:, 3 * H :] * ds(r), dg * r
            direct = dh * z + reset @ weight[2 * H :]
        return direct + np.hstack([dr, dz]) @ weight[: 2 * H], np.hstack([dr, dz, dg]), reset

    da = np.zeros((N, T, len(weight)), y.dtype)
    reset = np.zeros((N, T, H if cell.startswith("gru") else 0), y.dtype)
    dstate = dfinal.copy()
    for t in range(T) if reverse else reversed(range(T)):
        at = t < lengths, t
        dstate[at[0]], da[at], reset[at] = step(dstate[at[0]], at)
    return da, dstate, previous, reset

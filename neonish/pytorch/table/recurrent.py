"""`nn.LSTM`, `nn.GRU` and `nn.RNN`. A stack is split into its layers, and each is one time loop."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from neonish import ops
from neonish.core.tensor import Tensor
from neonish.ops.recurrent import recurrent
from neonish.pytorch.table.entries import DECOMPOSED, TABLE, overloads, require


def _direction(
    cell: str, x: Tensor, state: Tensor, weights: Sequence[Tensor], **options: Any
) -> tuple[Tensor, Tensor]:
    w_input, w_hidden, *biases = weights
    units, bias, inner = w_hidden.shape[1], biases[0] + biases[1] if biases else None, None
    if cell == "gru_reset_after":  # the reset gate also scales the candidate's second bias
        inner = biases[1][2 * units :] if biases else ops.full((units,), 0, x.dtype)
        if bias is not None:
            bias = ops.concatenate([bias[: 2 * units], biases[0][2 * units :]])
    elif cell == "lstm":
        w_input, w_hidden = _our_gates(w_input), _our_gates(w_hidden)
        bias = None if bias is None else _our_gates(bias)
    return recurrent(
        ops.linear(x, w_input, bias), w_hidden, state, bias=inner, cell=cell, **options
    )


def _our_gates(w: Tensor) -> Tensor:
    """PyTorch has the LSTM's candidate before its output gate, and we have it after."""
    units = len(w) // 4
    return ops.concatenate([w[: 2 * units], w[3 * units :], w[2 * units : 3 * units]])


def _layer(
    cell: str,
    activation: str,
    x: Tensor,
    states: Any,
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    require(layers == 1, "several layers at once")
    each, directions = 2 + 2 * has_biases, 1 + bidirectional
    require(len(weights) == each * directions, "a projection")
    state = ops.concatenate(states, 2) if cell == "lstm" else states
    x = x if batch_first else x.transpose(1, 0, 2)
    runs = [
        _direction(cell, x, state[i], weights[i * each :][:each], activation=activation, reverse=i)
        for i in range(directions)
    ]
    y, final = ops.concatenate([y for y, _ in runs], 2), ops.stack([last for _, last in runs])
    units = weights[1].shape[1]
    finals = [final[..., :units], final[..., units:]] if cell == "lstm" else [final]
    return [y if batch_first else y.transpose(1, 0, 2), *finals]


def _layer_by_layer(
    op: Any,
    x: torch.Tensor,
    states: Any,
    weights: Sequence[torch.Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> Any:
    """Dropout is drawn for time-major tensors, as PyTorch's is."""
    if layers == 1:
        return NotImplemented
    each, directions, finals = len(weights) // layers, 1 + bidirectional, []
    for i in range(layers):
        if i and train and dropout:
            first = int(batch_first)
            x = torch.dropout(x.transpose(0, first), dropout, True).transpose(0, first)
        own = slice(i * directions, (i + 1) * directions)
        state = states[own] if isinstance(states, torch.Tensor) else [s[own] for s in states]
        settings = has_biases, 1, 0.0, train, bidirectional, batch_first
        x, *final = op(x, state, weights[i * each : (i + 1) * each], *settings)
        finals.append(final)
    return x, *map(torch.cat, zip(*finals, strict=True))


for _op, _cell in zip(
    overloads("lstm.input gru.input rnn_tanh.input rnn_relu.input"),
    [("lstm", "tanh"), ("gru_reset_after", "tanh"), ("rnn", "tanh"), ("rnn", "relu")],
    strict=True,
):
    TABLE[_op], DECOMPOSED[_op] = partial(_layer, *_cell), partial(_layer_by_layer, _op)

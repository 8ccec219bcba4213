"""The `recurrent` op as ONNX's RNN, LSTM or GRU. Those are time first, and project their input."""

from __future__ import annotations

from typing import Any

import numpy as np

from neonish.formats.onnx.builder import Builder, NoForm, Wire, fixed, form

#: ONNX's op, and where our gate blocks are in the order that it wants.
_CELLS = {
    "rnn": ("RNN", [0]),
    "lstm": ("LSTM", [0, 2, 1, 3]),
    "gru": ("GRU", [1, 0, 2]),
    "gru_reset_after": ("GRU", [1, 0, 2]),
}
_ACTIVATIONS = {"identity": "Affine", "relu": "Relu", "sigmoid": "Sigmoid", "tanh": "Tanh"}


def _attributes(cell: str, activation: str, gate_activation: str, reverse: bool) -> dict[str, Any]:
    names = [gate_activation] * (cell != "rnn") + [activation] * (1 + (cell == "lstm"))
    attrs: dict[str, Any] = {
        "activations": [_ACTIVATIONS[name] for name in names],
        "direction": "reverse" if reverse else "forward",
    }
    if count := names.count("identity"):
        attrs.update(activation_alpha=[1.0] * count, activation_beta=[0.0] * count)
    if cell == "gru_reset_after":
        attrs["linear_before_reset"] = 1
    return attrs


@form()
def recurrent(
    b: Builder, a: Wire, weight: Wire, state: Wire, lengths: Wire, *inner_bias: Wire, **attrs: Any
) -> tuple[str, str, str]:
    cell = attrs["cell"]
    if cell == "gru" and attrs["gate_activation"] != "sigmoid":
        raise NoForm(f"for neon's GRU with {attrs['gate_activation']} gates")
    (op, order), units = _CELLS[cell], fixed("the number of units", weight.shape[1:])
    rows = np.arange(len(order) * units).reshape(-1, units)[order].ravel()
    zeros, first, second = np.zeros(len(rows), a.dtype), b.numbers([0]), b.numbers([1])

    def in_onnx_order(blocks: Any, ndim: int) -> str:
        """Reorder the gates. ONNX's update gate is 1 - z of neon's GRU, so negate its logits."""
        ordered = b("Gather", blocks, rows)
        if cell == "gru":
            signs = np.repeat(np.array([-1, 1, 1], a.dtype), units)
            ordered = b("Mul", ordered, signs[:, None] if ndim == 2 else signs)
        return b("Unsqueeze", ordered, first)

    x, projection, *bias = b.projections.get(a.name) or (a, np.eye(len(rows), dtype=a.dtype))
    inner = b("Concat", zeros[units:], *inner_bias, axis=0) if inner_bias else zeros
    biases = in_onnx_order(bias[0] if bias else zeros, 1), b("Unsqueeze", inner, first)
    parts = 2 if cell == "lstm" else 1
    y, *finals = b.many(
        op,
        1 + parts,
        b("Transpose", x, perm=[1, 0, 2]),
        in_onnx_order(projection, 2),
        in_onnx_order(weight, 2),
        b("Concat", *biases, axis=1),
        b("Clip", lengths, np.int32(0), b.numbers(a.shape[1], np.int32)),
        *b.many("Split", parts, b("Unsqueeze", state, first), axis=2, num_outputs=parts),
        hidden_size=units,
        **_attributes(**attrs),
    )
    has_steps = b("Greater", b("Unsqueeze", lengths, second), np.int32(0))
    final = b("Where", has_steps, b("Squeeze", b("Concat", *finals, axis=2), first), state)
    return b("Transpose", b("Squeeze", y, second), perm=[1, 0, 2]), final, ""  # and no tape

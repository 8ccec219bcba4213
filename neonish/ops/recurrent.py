"""The time loop of a recurrent layer, as one op.

N is the batch, T the steps, H the units, and G the gate blocks of the cell. The op takes
a = x Wx^T + b for all steps at once, (N, T, G * H), and the recurrent weights W (G * H, H). With
f the activation, s the gate activation, and ' for the step before:

    rnn              h = f(a + W h')
    lstm             i, k, o = s(a + W h'),  g = f(a + W h'),  c = k c' + i g,  h = o f(c)
    gru              r, z = s(a + W h'),  g = f(a + W (r h')),      h = (1 - z) h' + z g
    gru_reset_after  r, z = s(a + W h'),  g = f(a + r (W h' + u)),  h = z h' + (1 - z) g

Each letter on the left takes its own block of a and of W, in the order given. A state is h, or
for the LSTM h and c side by side. A step beyond a row's length leaves its state alone, and
outputs zeros. With `reverse`, a row runs from its last real step to its first.

The op also writes a tape (N, T, blocks * H) for its gradient: the gates after their activations,
then c for the LSTM, or W h' + u for gru_reset_after. Every activation's derivative follows from its
output. The gradient op walks back through time once. The gradient of W is then a sum over all rows
and steps, which ordinary matmuls compute.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from neonish.core.dispatch import apply, apply_many
from neonish.core.dtypes import INT32
from neonish.core.graph import Node, Value
from neonish.core.op import Gradient, Saved, define
from neonish.core.tensor import Tensor
from neonish.ops.elementwise import full
from neonish.ops.movement import concatenate
from neonish.ops.operands import Operand, as_tensor, floats
from neonish.ops.rules import first_input, require, require_floats


class Cell(NamedTuple):
    """The widths of a cell's tensors, in units of H."""

    gates: int
    state: int
    tape: int


CELLS = {
    "rnn": Cell(gates=1, state=1, tape=0),
    "lstm": Cell(gates=4, state=2, tape=5),
    "gru": Cell(gates=3, state=1, tape=3),
    "gru_reset_after": Cell(gates=3, state=1, tape=4),
}
ACTIVATIONS = ("identity", "relu", "sigmoid", "tanh")


_OPERANDS = {
    "recurrent": ("a weight state lengths bias", "y final tape"),
    "recurrent_grad": ("dy dfinal weight state lengths y tape", "da dstate previous reset"),
}
Item = TypeVar("Item")


def named_operands(node: Node, inputs: Sequence[Item], outputs: Sequence[Item]) -> dict[str, Item]:
    """Key a kernel's inputs and outputs by the operand names of `node`."""
    input_names, output_names = (names.split() for names in _OPERANDS[node.op])
    return dict([*zip(input_names, inputs, strict=False), *zip(output_names, outputs, strict=True)])


class Sizes(NamedTuple):
    N: int
    T: int
    H: int

    @classmethod
    def of(cls, node: Node) -> Sizes:
        return cls(*named_operands(node, node.inputs, node.outputs)["y"].shape)


def _infer_recurrent(
    a: Value, weight: Value, state: Value, lengths: Value, *bias: Value, cell: str, **attrs: Any
) -> tuple[Value, Value, Value]:
    require_floats(a, weight, state, *bias)
    require(lengths.dtype == INT32, f"the lengths are int32, not {lengths.dtype}")
    require(cell in CELLS, f"the cell is one of {', '.join(CELLS)}, not {cell!r}")
    for name in (attrs["activation"], attrs["gate_activation"]):
        known = ", ".join(ACTIVATIONS)
        require(name in ACTIVATIONS, f"an activation is one of {known}, not {name!r}")
    widths, units = CELLS[cell], weight.shape[-1]
    if a.ndim != 3 or not a.size or weight.shape != (a.shape[2], a.shape[2] / widths.gates):
        raise ValueError(
            f"{cell} takes inputs of (N, T, {widths.gates} * H) and weights of "
            f"({widths.gates} * H, H), none of them empty, not {a.shape} and {weight.shape}"
        )
    rows, steps = a.shape[:2]
    if state.shape != (rows, widths.state * units):
        raise ValueError(f"the state is {(rows, widths.state * units)}, not {state.shape}")
    if lengths.shape != (rows,):
        raise ValueError(f"{rows} rows need as many lengths, not {lengths.shape}")
    if [u.shape for u in bias] != [(units,)] * (cell == "gru_reset_after"):
        raise ValueError(f"gru_reset_after, and no other cell, takes a bias of ({units},)")
    return (
        Value((rows, steps, units), a.dtype),
        Value(state.shape, a.dtype),
        Value((rows, steps, widths.tape * units), a.dtype),
    )


def _infer_gradient(
    dy: Value, dfinal: Value, weight: Value, *others: Value, cell: str, **attrs: Any
) -> tuple[Value, ...]:
    rows, steps, units = dy.shape
    return (
        Value((rows, steps, weight.shape[0]), dy.dtype),
        Value(dfinal.shape, dy.dtype),
        Value(dy.shape, dy.dtype),
        Value((rows, steps, units if cell.startswith("gru") else 0), dy.dtype),
    )


def _summed_products(left: Tensor, right: Tensor) -> Tensor:
    """The sum of the outer products of two (N, T, ...) tensors, over rows and steps."""
    flat = (x.reshape(-1, x.shape[2]) for x in (left, right))
    return apply("matmul", *flat, transpose_a=True, transpose_b=False)


def _recurrent_gradient(
    saved: Saved, dy: Tensor | None, dfinal: Tensor | None, dtape: Tensor | None
) -> Sequence[Gradient]:
    _, weight, state, lengths = saved.inputs[:4]
    y, final, tape = saved.outputs
    with y.backend:
        dy = full(y.shape, 0, y.dtype) if dy is None else dy
        dfinal = full(final.shape, 0, y.dtype) if dfinal is None else dfinal
    da, dstate, previous, reset = apply_many(
        "recurrent_grad", dy, dfinal, weight, state, lengths, y, tape, **saved.attrs
    )

    def weight_gradient() -> Tensor:
        cell, split = saved.attrs["cell"], 2 * y.shape[2]
        if not cell.startswith("gru"):
            return _summed_products(da, previous)
        candidate = (da[..., split:], reset) if cell == "gru" else (reset, previous)
        blocks = _summed_products(da[..., :split], previous), _summed_products(*candidate)
        return concatenate(blocks)

    return [da, weight_gradient, dstate, None, lambda: reset.sum((0, 1))]


def _flops(node: Node) -> int:
    N, T, H = Sizes.of(node)
    return 2 * N * T * CELLS[node.attrs["cell"]].gates * H * H


# (a, W, state, lengths[, u]) -> y, the final state, the tape
define(
    "recurrent",
    _infer_recurrent,
    _recurrent_gradient,
    flops=_flops,
    keeps_steps=first_input,
    rounding="general",
)
# (dy, dfinal, W, state, lengths, y, tape) -> da, dstate, h' of each step, and what the reset gate
# lets through: r h' for gru, r times the candidate's da for gru_reset_after. Padding has zeros.
define("recurrent_grad", _infer_gradient, flops=_flops, rounding="general", in_inference=False)


def recurrent(
    projected: Operand,
    weight: Operand,
    state: Operand,
    lengths: Operand | None = None,
    bias: Operand | None = None,
    *,
    cell: str,
    activation: str = "tanh",
    gate_activation: str = "sigmoid",
    reverse: bool = False,
) -> tuple[Tensor, Tensor]:
    """Run a cell over time, and return its outputs (N, T, H) and its final state."""
    a, weight, state, *inner_bias = floats(projected, weight, state, bias)
    with a.backend:
        if lengths is None:
            lengths = full(a.shape[:1], a.shape[1] if a.ndim > 1 else 0, INT32)
        inputs = a, weight, state, as_tensor(lengths, dtype=INT32), *inner_bias
    y, final, _ = apply_many(
        "recurrent",
        *inputs,
        cell=cell,
        activation=activation,
        gate_activation=gate_activation,
        reverse=bool(reverse),
    )
    return y, final

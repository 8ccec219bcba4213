"""How far rounding alone can take one op's result from the exact one.

The answer is the *slack* of each element: about the most that a correct kernel's error can be, in
the root mean square. One element may be off by `REACH` times its slack. A slack of None means that
the value is exact, and NaN that nothing can be said, as after an overflow.

An op's slack has two parts: what it inherits from inexact inputs, and its own rounding. The latter
is in proportion to the size of the terms that it adds up, whatever is left of them in the sum. An
op that no table here knows is measured instead, by shaking its inputs in their last bits.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from neonish.backends import reference
from neonish.core.graph import Node
from neonish.core.op import OPS
from neonish.ops.conv import CONVOLUTIONS, TRANSPOSED_CONVOLUTIONS
from neonish.ops.operands import is_float
from neonish.ops.pool import AVG_POOLS, MAX_POOLS

Array = np.ndarray
Slack = Array | None

REACH = 32
UNIT = 2.0**-24  # the largest relative error of rounding to float32
WINOGRAD_ERROR = 6e-6  # relative to the root of the sum of the squared products
_TRIALS = 3

#: (relative error of rounding, what may be flushed to zero, the largest number)
_FORMATS = {
    "float64": (2.0**-53, 1e-300, 1e300),
    "float32": (UNIT, 1e-36, 3.4e38),
    "bfloat16": (2.0**-8, 1e-36, 3.3e38),
    "float16": (2.0**-11, 6e-8, 65504.0),
}
_OPERAND_UNITS = {"fp32": 0.0, "tf32": 2.0**-10, "bf16": 2.0**-8, "fp16": 2.0**-11}  # TF32 may chop

_SLIDING = {*CONVOLUTIONS, *TRANSPOSED_CONVOLUTIONS, "conv_input_grad", "conv_weight_grad"}
_PRODUCTS = {*_SLIDING, "matmul", "linear"}
#: Ops that only move or pick elements, and so round nothing.
_MOVES = {"reshape", "transpose", "slice", "unslice", "concatenate", "convert", "take", "embedding"}
_MOVES |= {*MAX_POOLS, "max", "max_pool_index", "argmax", "all_finite", "find_invalid"}
_MOVES |= {"random_mask", "put_rows", "unique_ids"}
_PICKS = {"relu", "relu_grad", "where", "maximum", "minimum", "negative", "abs", "sign", "floor"}
_PICKS |= {"rint", "copy", "broadcast_to", "full"}
_ARITHMETIC = {"add", "subtract", "multiply", "divide", "sqrt", "dropout", "cast"}
_STEPS = {("relu_grad", 1), ("sign", 0), ("floor", 0), ("rint", 0)}  # (op, input) with a jump
#: Sums, with the inputs that they subtract. With those made negative and the rest positive, the op
#: itself adds up the sizes of its terms.
_SUMS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys((*_PRODUCTS, *AVG_POOLS), ()),
    "avg_pool_grad": (),
    "max_pool_grad": (),
    "sum": (),
    "take_grad": (),
    "batch_norm": (1,),
    "batch_norm_param_grads": (2,),
    "batch_norm_input_grad": (2, 5, 6),
}


def _logit_size(x: Array, axis: int = -1) -> Array:
    return 1 + np.abs(x).max(axis, keepdims=True, initial=0, where=np.isfinite(x))


def _moments_size(x: Sequence[Array], y: Sequence[Array]) -> list[Array]:
    mean, spread = np.abs(y[0]), np.sqrt(y[1])
    return [mean + spread, 4 * spread * (spread + mean) + 256 * UNIT * mean**2]


#: The size of the terms inside other ops: (inputs, outputs, attributes) -> one for each output.
_TERM_SIZES: dict[str, Callable[..., list[Array]]] = {
    "batch_moments": _moments_size,
    "softmax": lambda x, y, axis: [y[0] * _logit_size(x[0], axis)],
    "log_softmax": lambda x, y, axis: [np.abs(y[0]) + _logit_size(x[0], axis)],
    "cross_entropy": lambda x, y, **_: [y[0] + _logit_size(x[0])[..., 0]],
    "cross_entropy_grad": lambda x, y, **_: [
        np.abs(y[0]) * _logit_size(x[0])
        + np.abs(x[2])[..., None] * (x[1][..., None] == np.arange(y[0].shape[-1]))
    ],
    "gelu": lambda x, y, **_: [np.abs(x[0])],
    "gelu_grad": lambda x, y, **_: [np.abs(x[0]) * (1 + np.abs(x[1]))],
}


@dataclass(frozen=True)
class Arithmetic:
    """What a kernel is entitled to: its backend's precision, and `Kernel.tile`."""

    precision: str = "fp32"
    tile: int = 1


@dataclass(frozen=True)
class Application:
    """A table op on arrays, which may be just parts of its values."""

    node: Node
    attrs: Mapping[str, Any]
    inputs: Sequence[Array]

    def compute(self, inputs: Iterable[Array] | None = None) -> list[Array]:
        """The op's outputs, with floats as float64, for its own inputs or for others."""
        function = reference.functions()[self.node.op]
        returned = function(*(self.inputs if inputs is None else inputs), **self.attrs)
        results = returned if isinstance(returned, tuple) else (returned,)
        return [
            np.asarray(result).astype(np.float64 if is_float(v.dtype) else v.dtype, copy=False)
            for v, result in zip(self.node.outputs, results, strict=True)
        ]


def adds_up(node: Node) -> bool:
    """Does this table op combine many elements, so that their order shows in its result?"""
    return not OPS[node.op].elementwise and node.op not in _MOVES


def storage_slack(exact: Array, dtype: np.dtype) -> Slack:
    """The slack of a number that is right but for having been rounded to `dtype`."""
    if not is_float(dtype):
        return None
    unit, flushed, largest = _FORMATS[dtype.name]
    size = np.abs(exact)
    return np.where(size < largest, unit * size + flushed * (size > 0), np.nan)


def slack_of(
    op: Application, outputs: Sequence[Array], inherited: Sequence[Slack], arithmetic: Arithmetic
) -> list[Slack]:
    """The slack of each of the `outputs` of an op, given that of each input."""
    name, values = op.node.op, op.node.outputs
    parts: list[Sequence[Slack]] = []
    if name not in _MOVES | _PICKS:
        parts.append([storage_slack(y, v.dtype) for y, v in zip(outputs, values, strict=True)])
    if name in _SUMS or name in _TERM_SIZES:
        parts += _rounding_of_terms(op, outputs, arithmetic)
        if name == "take_grad":  # all backends add one row at a time, so errors can pile up
            parts.append(_error_of_float32_reference(op, outputs))
    elif adds_up(op.node):
        unit = max(4 * UNIT, _OPERAND_UNITS[arithmetic.precision] if OPS[name].flops else 0)
        inherited = _shaken(op.inputs, inherited, unit)
        parts.append(_error_of_float32_reference(op, outputs))
    elif name not in _MOVES | _PICKS | _ARITHMETIC:  # a function that libraries approximate
        inherited = _shaken(op.inputs, inherited, UNIT)
        parts.append([4 * UNIT * np.abs(y) if y.dtype.kind == "f" else None for y in outputs])
    if any(slack is not None for slack in inherited):
        parts.append((_by_trials if adds_up(op.node) else _by_extremes)(op, outputs, inherited))
    return [_joined(part[i] for part in parts) for i in range(len(outputs))]


def _joined(slacks: Iterable[Slack]) -> Slack:
    """Independent errors add in their squares."""
    squares = [np.square(slack) for slack in slacks if slack is not None]
    if not squares:
        return None
    total = np.sqrt(sum(squares[1:], squares[0]))
    return np.where(np.isinf(total), np.nan, total)


def _shaken(inputs: Sequence[Array], slacks: Sequence[Slack], unit: float) -> list[Slack]:
    return [
        _joined([slack, unit * np.abs(np.nan_to_num(x, posinf=0, neginf=0))])
        if x.dtype.kind == "f"
        else slack
        for x, slack in zip(inputs, slacks, strict=True)
    ]


def _rounding_of_terms(
    op: Application, outputs: Sequence[Array], arithmetic: Arithmetic
) -> list[Sequence[Slack]]:
    name = op.node.op
    if name in _TERM_SIZES:
        sizes = _TERM_SIZES[name](op.inputs, outputs, **op.attrs)
    else:
        sizes = op.compute(
            x if x.dtype.kind != "f" else -np.abs(x) if i in _SUMS[name] else np.abs(x)
            for i, x in enumerate(op.inputs)
        )
    unit, flushed, largest = _FORMATS["float32"]
    unit *= 2 if name in _PRODUCTS else 4
    # A partial sum, or the sum before a mean's division, may overflow although the result does not.
    parts: list[Sequence[Slack]] = [
        [np.where(s < largest / 2**24, unit * s + flushed * (s > 0), np.nan) for s in sizes]
    ]
    tiled = arithmetic.tile > 1 and name in _SLIDING
    if name in _PRODUCTS and (tiled or arithmetic.precision != "fp32"):
        first, second = (np.square(x) for x in op.inputs[:2])
        if tiled:  # a tile mixes its pixels, and so their errors and their NaNs
            first = _blurred(first, arithmetic.tile + 1, op.attrs["dilation"])
        unit = _OPERAND_UNITS[arithmetic.precision] + (WINOGRAD_ERROR if tiled else 0)
        (squares,) = op.compute([first, second])
        if tiled and name == "conv_weight_grad":  # and it mixes taps, whatever padding each sees
            mean = squares.mean(tuple(range(2, squares.ndim)), keepdims=True)
            squares = np.broadcast_to(mean, squares.shape)
        parts.append([unit * np.sqrt(squares)])
    return parts


def _blurred(x: Array, radius: int, steps: Sequence[int]) -> Array:
    """The mean of the pixels within `radius` steps of each, along all spatial axes."""
    for axis, step in enumerate(steps, start=2):
        line = np.moveaxis(x, axis, 0)
        total, count = line.copy(order="K"), np.ones((len(line),) + (1,) * (x.ndim - 1))
        for shift in range(step, min(radius * step + 1, len(line)), step):
            for sums, terms in ((total, line), (count, np.ones_like(count))):
                sums[shift:] += terms[:-shift]
                sums[:-shift] += terms[shift:]
        x = np.moveaxis(total / count, 0, axis)
    return x


def _by_extremes(op: Application, outputs: Sequence[Array], slacks: Sequence[Slack]) -> list[Slack]:
    """Push each input as far as it can be off. This finds the choices that could go either way."""
    (y,) = outputs
    moves = []
    for i, (x, slack) in enumerate(zip(op.inputs, slacks, strict=True)):
        if slack is None:
            continue
        if x.dtype.kind == "f":
            extremes = [x + REACH * slack, x - REACH * slack]
        elif x.dtype.kind == "b":
            extremes = [x ^ (slack != 0)]
        else:
            extremes = [x + (slack != 0), x - (slack != 0)]
        move = np.zeros(y.shape)
        for extreme in extremes:
            (moved,) = op.compute([*op.inputs[:i], extreme, *op.inputs[i + 1 :]])
            move = np.maximum(move, np.abs(np.subtract(moved, y, dtype=np.float64)))
        if op.node.op in ("equal", "not_equal") and x.dtype.kind == "f":
            move = move + ((np.abs(op.inputs[0] - op.inputs[1]) <= REACH * slack) & (slack > 0))
        jumps = x.dtype.kind != "f" or y.dtype.kind != "f" or (op.node.op, i) in _STEPS
        if jumps and OPS[op.node.op].elementwise:
            move = move + 0 * slack  # what is unknown stays so
        moves.append(move if jumps else move / REACH)
    return [_joined(moves)]


def _by_trials(op: Application, outputs: Sequence[Array], slacks: Sequence[Slack]) -> list[Slack]:
    """See what random errors in the inputs do to the outputs."""
    rng = np.random.default_rng(0)
    squares = [np.zeros(y.shape) for y in outputs]
    for _ in range(_TRIALS):
        moved = op.compute(
            x
            if slack is None or x.dtype.kind != "f"
            else x + slack * rng.standard_normal(x.shape, np.float32)
            for x, slack in zip(op.inputs, slacks, strict=True)
        )
        for total, y, trial in zip(squares, outputs, moved, strict=True):
            total += np.subtract(trial, y, dtype=np.float64) ** 2 / _TRIALS
    return [_evened(total, y) for total, y in zip(squares, outputs, strict=True)]


def _error_of_float32_reference(op: Application, outputs: Sequence[Array]) -> list[Slack]:
    rounded = op.compute(x.astype(np.float32) if x.dtype.kind == "f" else x for x in op.inputs)
    return [
        _evened((2 * (low - y)) ** 2, y) if y.dtype.kind == "f" else None
        for low, y in zip(rounded, outputs, strict=True)
    ]


def _evened(squares: Array, y: Array) -> Array:
    """A few trials can miss an element's error by luck, so each also gets the tensor's mean."""
    known = squares[np.isfinite(squares)]
    return np.sqrt((squares + known.mean()) / 2 if known.size and y.dtype.kind == "f" else squares)

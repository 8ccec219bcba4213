"""Error analysis: how far rounding alone can move one op's result from the exact one.

The *slack* of an element is an estimate of the largest root-mean-square error of a correct kernel.
A single element may be off by `REACH` times its slack. A slack of None means that the value is
exact, and NaN that there is no bound, as after an overflow.

An op's slack has two parts: the error that it inherits from inexact inputs, and its own rounding.
The latter is proportional to the magnitudes of the terms that it adds, however much they cancel. An
op whose `Op.rounding` is "general", and which has no formula here, is measured instead, by
perturbing its inputs in their last bits.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from neonish.backends.reference.kernels import attention
from neonish.core.dtypes import bfloat16, is_float, name_of
from neonish.core.graph import Node, Value
from neonish.core.op import OPS, count_flops
from neonish.ops.attention import ATTENTION, ATTENTION_GRAD

if TYPE_CHECKING:
    from neonish.backends.base import Backend
    from neonish.compiler.kernel import Kernel

Array = np.ndarray
Slack = Array | None

REACH = 32
UNIT = 2.0**-24  # the largest relative error of rounding to float32
WINOGRAD_ERROR = 6e-6  # relative to the root of the sum of the squared products
_TRIALS = 3
_FLUSHED = 1e-36  # kernels flush denormals, below 1.2e-38, at each of several steps
#: Beyond this a partial sum, or the sum before a mean's division, may overflow though the result
#: does not.
_SAFE_TERMS = 3.4e38 * UNIT

#: (relative error of rounding, what may be flushed to zero, the largest number)
_FORMATS = {
    "float64": (2.0**-53, 1e-300, 1e300),
    "float32": (UNIT, _FLUSHED, 3.4e38),
    "bfloat16": (2.0**-8, _FLUSHED, 3.3e38),
    "float16": (2.0**-11, 6e-8, 65504.0),
}
_OPERAND_UNITS = {"fp32": 0.0, "tf32": 2.0**-10, "bf16": 2.0**-8, "fp16": 2.0**-11}
#: Tensor cores may truncate an operand to TF32. That shrinks every term, and so their sum.
_TRUNCATED = {"tf32": _OPERAND_UNITS["tf32"]}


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
    """The arithmetic that a kernel may use, from its backend's precision and its `Kernel`."""

    precision: str = "fp32"
    tile: int = 1
    rounds_operands: bool = False

    @classmethod
    def of(cls, backend: Backend, kernel: Kernel) -> Arithmetic:
        is_lowered = kernel.rounds_operands or backend.lowers_every_gemm
        return cls(backend.precision if is_lowered else "fp32", kernel.tile, kernel.rounds_operands)

    def rounded_inputs(self, node: Node) -> range:
        """The inputs that the recomputation rounds like the kernel, so float32's bounds apply."""
        factors = 2 if OPS[node.op].autocast == "gemm" else 0
        return range(self.rounds_operands * {ATTENTION: 3, ATTENTION_GRAD: 4}.get(node.op, factors))


@dataclass(frozen=True)
class Application:
    """A table op on arrays, which may be just parts of its values."""

    node: Node
    function: Callable[..., Any]
    attrs: Mapping[str, Any]
    inputs: Sequence[Array]

    def compute(self, inputs: Iterable[Array] | None = None) -> list[Array]:
        """The op's outputs, with floats as float64, for its own inputs or for others."""
        returned = self.function(*(self.inputs if inputs is None else inputs), **self.attrs)
        results = returned if isinstance(returned, tuple) else (returned,)
        return [
            np.asarray(result).astype(np.float64 if is_float(v.dtype) else v.dtype, copy=False)
            for v, result in zip(self.node.outputs, results, strict=True)
        ]


class Error(NamedTuple):
    """The sources of one output's slack, each in a form that adds up over the blocks of a sum."""

    terms: Slack = None  # the rounding of a sum's terms, which can accumulate
    bias: Slack = None  # systematic error, with its sign
    variance: Slack = None  # of independent errors

    def plus(self, other: Error) -> Error:
        return Error(*map(_added, zip(self, other, strict=True)))


def adds_up(node: Node) -> bool:
    """True if this op combines many elements, so that their order affects its result."""
    return not OPS[node.op].elementwise and OPS[node.op].rounding != "exact"


def storage_slack(exact: Array, dtype: np.dtype) -> Slack:
    """The slack of a number that is rounded to `dtype`. Near the largest, it may overflow."""
    if not is_float(dtype):
        return None
    unit, flushed, largest = _FORMATS[name_of(dtype)]
    size = np.abs(exact)
    return np.where(size * (1 + REACH * unit) < largest, unit * size + flushed * (size > 0), np.nan)


def flushing_slack(x: Array, dtype: np.dtype) -> Slack:
    """The slack of an exact input, if it is so small that a kernel may flush some of it to zero."""
    if not is_float(dtype) or dtype == np.float16:  # float16 is widened before any arithmetic
        return None
    unit, flushed, _ = _FORMATS[name_of(dtype)]
    is_tiny = (np.abs(x) < flushed / unit) & (x != 0)
    return flushed * is_tiny if is_tiny.any() else None


def nearest_bfloat16(x: Array) -> Array:
    return x.astype(np.float32).astype(bfloat16()).astype(x.dtype)


def slack_after_rounding(x: Array, slack: Slack) -> Slack:
    """The slack of `nearest_bfloat16(x)`: a whole ulp where x's error could change the rounding."""
    if slack is None:
        return None
    return np.maximum(
        nearest_bfloat16(x + REACH * slack) - nearest_bfloat16(x - REACH * slack), slack
    )


def slack_from_float32(rounded: Array, exact: Array) -> Array:
    """Estimate a result's slack from the error of the reference in float32."""
    return _smoothed((2 * (rounded - exact)) ** 2, exact)


def slack_of(node: Node, output: Value, exact: Array, error: Error) -> Slack:
    """The slack of a table op's output, once it has been stored."""
    stored = None if OPS[node.op].rounding == "exact" else storage_slack(exact, output.dtype)
    spread = None if error.variance is None else np.sqrt(error.variance)
    return joined([stored, error.terms, error.bias, spread])


def errors_of(
    op: Application, outputs: Sequence[Array], inherited: Sequence[Slack], arithmetic: Arithmetic
) -> list[Error]:
    """What rounding does to each of the `outputs` of an op, given the slack of each input."""
    name, precision = op.node.op, arithmetic.precision
    errors = [Error()] * len(outputs)
    independent: list[Sequence[Slack]] = []
    if OPS[name].rounding in ("exact", "rounded") or all(not is_float(y.dtype) for y in outputs):
        pass
    elif name in (ATTENTION, ATTENTION_GRAD):
        independent.append(_rounding_of_attention(op, arithmetic))
    elif OPS[name].rounding == "sum" or name in _TERM_SIZES:
        errors = [Error(terms) for terms in _rounding_of_terms(op, outputs)]
        if OPS[name].flops:
            errors = [errors[0].plus(_rounding_of_operands(op, arithmetic))]
    elif adds_up(op.node):
        precision = precision if OPS[name].flops else "fp32"
        inherited = _perturbed(op.inputs, inherited, max(4 * UNIT, _OPERAND_UNITS[precision]))
        independent.append(_error_of_float32_reference(op, outputs, _TRUNCATED.get(precision, 0)))
        independent.append(
            [np.full(y.shape, _flushed_terms(op, y) * (is_float(y.dtype))) for y in outputs]
        )
        if name == "layer_norm_grad":
            independent.append([_cancelled_in_layer_norm(op), None, None])
    else:  # a function that libraries approximate
        inherited = _perturbed(op.inputs, inherited, UNIT)
        independent.append([4 * UNIT * np.abs(y) for y in outputs])
    if any(slack is not None for slack in inherited):
        independent.append(
            (_by_trials if adds_up(op.node) else _by_extremes)(op, outputs, inherited)
        )
    return [
        error.plus(Error(variance=_sum_of_squares(part[i] for part in independent)))
        for i, error in enumerate(errors)
    ]


def _added(parts: Iterable[Slack]) -> Slack:
    known = [part for part in parts if part is not None]
    return sum(known[1:], known[0]) if known else None


def _sum_of_squares(slacks: Iterable[Slack]) -> Slack:
    return _added(np.square(slack) for slack in slacks if slack is not None)


def joined(slacks: Iterable[Slack]) -> Slack:
    """Independent errors add in their squares."""
    if (squares := _sum_of_squares(slacks)) is None:
        return None
    return np.where(np.isinf(squares), np.nan, np.sqrt(squares))


def _perturbed(inputs: Sequence[Array], slacks: Sequence[Slack], unit: float) -> list[Slack]:
    return [
        joined([slack, unit * np.abs(np.nan_to_num(x, posinf=0, neginf=0))])
        if is_float(x.dtype)
        else slack
        for x, slack in zip(inputs, slacks, strict=True)
    ]


def _flushed_terms(op: Application, y: Array) -> float:
    """What one output can lose if each of its terms underflows."""
    node = op.node
    if flops := count_flops(node):  # a block of a sum counts as the whole, which is still tiny
        return _FLUSHED * flops / 2 / max(node.output.size, 1)
    return _FLUSHED * max(op.inputs[0].size / max(y.size, 1), 1)


def _rounding_of_terms(op: Application, outputs: Sequence[Array]) -> list[Array]:
    name = op.node.op
    if name in _TERM_SIZES:
        sizes = _TERM_SIZES[name](op.inputs, outputs, **op.attrs)
    else:
        sizes = op.compute(
            x if not is_float(x.dtype) else -np.abs(x) if i in OPS[name].subtracts else np.abs(x)
            for i, x in enumerate(op.inputs)
        )
    unit = (2 if OPS[name].flops else 4) * UNIT
    return [
        np.where(s < _SAFE_TERMS, unit * s + _flushed_terms(op, s) * (s > 0), np.nan) for s in sizes
    ]


def _rounding_of_operands(op: Application, arithmetic: Arithmetic) -> Error:
    """The error of a GEMM or convolution from low-precision operands, or from Winograd."""
    name, precision = op.node.op, arithmetic.precision
    tiled = arithmetic.tile > 1 and "dilation" in op.attrs  # only convolutions have this attribute
    if (precision == "fp32" and not tiled) or arithmetic.rounded_inputs(op.node):
        return Error()
    unit = _OPERAND_UNITS[precision] + (WINOGRAD_ERROR if tiled else 0)
    # An operand that the kernel itself rounds to float16 may be a denormal there.
    least = _FORMATS["float16"][1] / unit if precision == "fp16" else 0
    first, second = (
        np.square(x) + least**2 * (x != 0) if least and value.dtype == np.float32 else np.square(x)
        for x, value in zip(op.inputs[:2], op.node.inputs, strict=False)
    )
    if tiled:  # a tile mixes its pixels, and so their errors and their NaNs
        first = _blurred(first, arithmetic.tile + 1, op.attrs["dilation"])
    (squares,) = op.compute([first, second])
    if tiled and name == "conv_weight_grad":  # and it mixes taps, whatever padding each sees
        mean = squares.mean(tuple(range(2, squares.ndim)), keepdims=True)
        squares = np.broadcast_to(mean, squares.shape)
    truncated = _TRUNCATED.get(precision)
    bias = 2 * truncated * op.compute(op.inputs[:2])[0] if truncated else None
    return Error(bias=bias, variance=unit**2 * squares)


def _cancelled_in_layer_norm(op: Application) -> Array:
    """The rounding of the terms of dx, which cancel almost completely in a row of two features.

    Trials would not show it, since other inputs cancel just as well.
    """
    (dy, x, weight), eps = op.inputs, op.attrs["eps"]
    terms = np.abs(dy * weight).mean(-1, keepdims=True) / np.sqrt(x.var(-1, keepdims=True) + eps)
    return np.broadcast_to(4 * UNIT * terms, x.shape)


def _rounding_of_attention(op: Application, arithmetic: Arithmetic) -> list[Slack]:
    """Propagate the errors through the formulae of `neonish.ops.attention`.

    Random trials would not do. Where the softmax is saturated, dP - sum(P * dP) cancels, so the
    gradients keep an error in proportion to dP however small they are. And an error in a large
    score multiplies its weight many times over.
    """
    attrs, is_gradient = dict(op.attrs), op.node.op == ATTENTION_GRAD
    precision = arithmetic.precision
    arranged = partial(attention.by_head, heads_first=attrs.pop("heads_first"))
    *dy, q, k, v = map(arranged, op.inputs[: 3 + is_gradient])
    scores, p, factor = attention.weights(q, k, *op.inputs[3 + is_gradient :], **attrs)

    def matmul_slack(a: Array, b: Array, slack_of_a: Slack = None) -> Array:
        """The slack of a @ b."""
        sizes = np.abs(a) @ np.abs(b)
        parts = [np.where(sizes < _SAFE_TERMS, 2 * UNIT * sizes + _FLUSHED * b.shape[2], np.nan)]
        if arithmetic.rounds_operands:
            # The inputs are rounded already. Equal weights round alike, so their errors add up.
            parts.append(_OPERAND_UNITS[precision] * sizes * (slack_of_a is not None))
        elif precision != "fp32":
            parts.append(_OPERAND_UNITS[precision] * np.sqrt(np.square(a) @ np.square(b)))
            parts.append(2 * _TRUNCATED.get(precision, 0) * (a @ b))
        if slack_of_a is not None:
            parts.append(np.sqrt(np.square(slack_of_a) @ np.square(b)))
        return np.asarray(joined(parts))

    # An error in a score's distance from the top score scales its weight, and normalisation passes
    # that on to the other weights.
    is_seen, top = scores != -np.inf, scores.argmax(-1, keepdims=True)
    gaps = scores - np.take_along_axis(scores, top, -1)
    shift = abs(attrs["scale"]) * matmul_slack(q, k.swapaxes(2, 3)) + UNIT * np.abs(scores)
    shift = np.hypot(shift, np.take_along_axis(shift, top, -1))
    risen = np.take_along_axis(p, top, -1) * np.exp(gaps + REACH * shift)
    rise = np.where(is_seen, np.minimum(np.abs(risen - p) / REACH, 1), 0)
    np.put_along_axis(rise, top, 0 * np.take_along_axis(rise, top, -1), -1)
    slack_of_p = rise + p * (rise.sum(-1, keepdims=True) + 4 * UNIT) + _FLUSHED * is_seen
    del scores, gaps, shift, risen, rise
    if not dy:
        return [arranged(matmul_slack(p * factor, v, slack_of_p * factor))]

    dp, slack_of_dp = (
        dy[0] @ v.swapaxes(2, 3) * factor,
        matmul_slack(dy[0], v.swapaxes(2, 3)) * factor,
    )
    mean = (p * dp).sum(-1, keepdims=True)
    variance = np.square(slack_of_p * (dp - mean)) + np.square(p * slack_of_dp)
    # The error of the mean is the same for all of a query's keys.
    slack_of_mean = np.sqrt(variance.sum(-1, keepdims=True))
    slack_of_mean += 2 * UNIT * (p * np.abs(dp)).sum(-1, keepdims=True)
    scale = abs(attrs["scale"])
    ds = scale * p * (dp - mean)
    slack_of_ds = scale * np.sqrt(variance + np.square(p * slack_of_mean)) + _FLUSHED * is_seen
    slacks = (
        np.hypot(matmul_slack(ds, k, slack_of_ds), scale * slack_of_mean * (p @ k)),
        matmul_slack(ds.swapaxes(2, 3), q, slack_of_ds.swapaxes(2, 3)),
        matmul_slack((p * factor).swapaxes(2, 3), dy[0], (slack_of_p * factor).swapaxes(2, 3)),
    )
    return list(map(arranged, slacks))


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
    """Move each input to the ends of its error range, which finds comparisons that could flip."""
    (y,) = outputs
    moves = []
    for i, (x, slack) in enumerate(zip(op.inputs, slacks, strict=True)):
        if slack is None:
            continue
        if is_float(x.dtype):
            extremes = [x + REACH * slack, x - REACH * slack]
            if (is_flushed := (np.abs(x) <= np.minimum(slack, _FLUSHED)) & (x != 0)).any():
                extremes.append(np.where(is_flushed, 0, x))
        elif x.dtype.kind == "b":
            extremes = [x ^ (slack != 0)]
        else:
            extremes = [x + (slack != 0), x - (slack != 0)]
        move = np.zeros(y.shape)
        for extreme in extremes:
            (moved,) = op.compute([*op.inputs[:i], extreme, *op.inputs[i + 1 :]])
            move = np.maximum(move, np.abs(np.subtract(moved, y, dtype=np.float64)))
        if op.node.op in ("equal", "not_equal") and is_float(x.dtype):
            move = move + ((np.abs(op.inputs[0] - op.inputs[1]) <= REACH * slack) & (slack > 0))
        jumps = not is_float(x.dtype) or not is_float(y.dtype) or i in OPS[op.node.op].jumps
        if jumps and OPS[op.node.op].elementwise:
            move = move + 0 * slack  # an unknown (NaN) slack stays unknown
        moves.append(move if jumps else move / REACH)
    return [joined(moves)]


def _by_trials(op: Application, outputs: Sequence[Array], slacks: Sequence[Slack]) -> list[Slack]:
    """Estimate the outputs' errors by perturbing the inputs at random."""
    rng = np.random.default_rng(0)
    squares = [np.zeros(y.shape) for y in outputs]
    for _ in range(_TRIALS):
        moved = op.compute(
            x
            if slack is None or not is_float(x.dtype)
            else x + slack * rng.standard_normal(x.shape, np.float32)
            for x, slack in zip(op.inputs, slacks, strict=True)
        )
        for total, y, trial in zip(squares, outputs, moved, strict=True):
            total += np.subtract(trial, y, dtype=np.float64) ** 2 / _TRIALS
    return [_smoothed(total, y) for total, y in zip(squares, outputs, strict=True)]


def _error_of_float32_reference(
    op: Application, outputs: Sequence[Array], truncated: float
) -> list[Slack]:
    rounded = op.compute(
        (x * (1 - truncated)).astype(np.float32) if is_float(x.dtype) else x for x in op.inputs
    )
    return [
        slack_from_float32(low, y) if is_float(y.dtype) else None
        for low, y in zip(rounded, outputs, strict=True)
    ]


def _smoothed(squares: Array, y: Array) -> Array:
    """Average each squared error with the tensor's mean, since a few trials can miss one."""
    known = squares[np.isfinite(squares)]
    return np.sqrt((squares + known.mean()) / 2 if known.size and is_float(y.dtype) else squares)

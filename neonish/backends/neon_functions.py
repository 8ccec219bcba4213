"""The functions that neon's scripts call on a backend, as in `be.sqrt(x, out=y)`.

They are thin names for ops: they compute at once, and are differentiable. As in neon, comparisons
give 0 and 1 as floats, and reductions keep their axes. An `axis` is one of the tensor as it is
here, batch first.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from enum import Enum
from typing import Any

import neonish.ops
from neonish.aliases import UnsupportedAttribute
from neonish.core.random_states import restart_streams
from neonish.core.tensor import Tensor

__all__ = ["Block", "Tensor"]

ops: Any = neonish.ops  # an import cycle hides their types from mypy


class Block(Enum):
    """The phases of training that `be.begin` and `be.end` mark."""

    epoch, minibatch, fprop, bprop, update = range(5)


def _into(out: Tensor | None, result: Tensor) -> Tensor:
    if out is None:
        return result
    out[...] = result
    return out


def _function(op: Callable[..., Tensor], arity: int = 1) -> Callable[..., Tensor]:
    def method(be: Any, *operands: Any, out: Tensor | None = None) -> Tensor:
        if len(operands) == arity + 1:
            out = operands[arity]
        elif len(operands) != arity:
            raise TypeError(f"this function takes {arity} operands and out, not {len(operands)}")
        with be:
            result = op(*operands[:arity])
        return _into(out, result.astype(be.dtype) if result.dtype == bool else result)

    return method


def _reduction(op: Callable[..., Tensor], default: int | None = None) -> Callable[..., Tensor]:
    def method(
        be: Any,
        a: Any,
        axis: int | None = default,
        out: Tensor | None = None,
        keepdims: bool = True,
    ) -> Tensor:
        with be:
            return _into(out, op(a, axis, keepdims))

    return method


class NeonFunctions:
    """A base class of `Backend`."""

    add, subtract = _function(ops.add, 2), _function(ops.subtract, 2)
    multiply, divide = _function(ops.multiply, 2), _function(ops.divide, 2)
    maximum, minimum = _function(ops.maximum, 2), _function(ops.minimum, 2)
    power, dot, clip = _function(ops.power, 2), _function(ops.matmul, 2), _function(ops.clip, 3)

    equal, not_equal = _function(ops.equal, 2), _function(ops.not_equal, 2)
    less, less_equal = _function(ops.less, 2), _function(ops.less_equal, 2)
    greater, greater_equal = _function(ops.greater, 2), _function(ops.greater_equal, 2)

    negative, sgn, absolute = _function(ops.negative), _function(ops.sign), _function(ops.abs)
    sqrt, square, rint = _function(ops.sqrt), _function(ops.square), _function(ops.rint)
    exp, log, finite = _function(ops.exp), _function(ops.log), _function(ops.isfinite)
    sig, tanh = _function(ops.sigmoid), _function(ops.tanh)
    reciprocal = _function(lambda a: ops.divide(1, a))
    exp2 = _function(lambda a: ops.power(2.0, a))
    log2 = _function(lambda a: ops.log(a) / math.log(2))
    safelog = _function(lambda a: ops.log(ops.maximum(a, math.exp(-50))))
    copy_transpose = _function(ops.transpose)

    sum, mean = _reduction(ops.sum), _reduction(ops.mean)
    max, min = _reduction(ops.max), _reduction(ops.min)
    var, std = _reduction(ops.var), _reduction(ops.std)
    argmax, argmin = _reduction(ops.argmax, 1), _reduction(ops.argmin, 1)

    iobuf = UnsupportedAttribute("be.zeros((be.bsz, ...)), with the batch first,")
    batched_dot = UnsupportedAttribute("ops.matmul")
    nms = UnsupportedAttribute("NumPy on the model's outputs")
    init_mark = UnsupportedAttribute("be.synchronize() and time.perf_counter()")

    def compound_dot(
        self, A: Tensor, B: Tensor, C: Tensor, alpha: float = 1.0, beta: float = 0.0
    ) -> Tensor:
        """C = alpha * A @ B + beta * C."""
        product = alpha * (A @ B)
        return _into(C, product + beta * C if beta else product)

    def onehot(self, indices: Tensor, axis: int, out: Tensor | None = None) -> Tensor:
        """Fill the matrix `out` with one-hot vectors that run along `axis`."""
        if out is None:
            raise ValueError("onehot takes the count of classes from out; or use ops.one_hot")
        rows = ops.one_hot(indices.reshape(-1), out.shape[axis])
        return out.set(rows.T if axis == 0 else rows)

    def make_binary_mask(self, out: Tensor, keepthresh: float = 0.5) -> Tensor:
        """Fill `out` with ones, each with probability `keepthresh`, and zeros."""
        with out.backend:
            return out.set(ops.bernoulli(keepthresh, out.shape))

    def rng_reset(self: Any) -> None:
        """Go back to the seed: for initial weights, dropout masks and noise."""
        self.rng.seed(self.rng_seed)
        restart_streams(self)

    def begin(self, block: Block, identifier: Any) -> None:
        """Mark the start of a phase of training. It has no effect."""

    def end(self, block: Block, identifier: Any) -> None:
        """Mark the end of a phase of training. It has no effect."""

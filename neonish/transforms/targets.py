"""Bring outputs and targets into the one form that costs and metrics see."""

from __future__ import annotations

import math
from typing import Any

from neonish import ops
from neonish.core.sequences import Sequences
from neonish.core.tensor import Tensor
from neonish.ops.operands import Operand, as_tensor, is_float, refuse
from neonish.ops.sequences import real_steps, with_lengths, without_padding


def aligned(who: str, y: Operand, t: Operand) -> tuple[Tensor, Tensor]:
    """Outputs and targets of one shape: (N, features), or (N, T, features) for sequences.

    Images are flattened. Integer targets with one entry for each row are labels, and become
    one-hot rows that remember them.
    """
    y = as_tensor(y)
    t = as_tensor(t, y.backend)
    if y.ndim > 3 or y.ndim == 1:
        y = _flattened(y)
    rows = y.shape[:-1]
    one_per_row = t.shape[:1] == rows[:1] and t.size == math.prod(rows)
    if not is_float(t.dtype) and y.shape[-1] > 1 and one_per_row:
        return y, ops.one_hot(t.reshape(rows), y.shape[-1])
    same_samples = t.shape[:1] == y.shape[:1] and t.size == y.size
    if not same_samples or (t.ndim == y.ndim == 3 and t.shape != y.shape):
        hint = "; class labels must be integers" if t.size == math.prod(rows) else ""
        raise refuse(who, f"the outputs are {y.shape}, but the targets are {t.shape}{hint}")
    return y, t.reshape(y.shape).astype(y.dtype)


def aligned_steps(who: str, y: Operand, t: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    """`aligned`, and for padded sequences which steps (N, T) are real.

    The lengths are those of the targets, or else those of the outputs.
    """
    y = as_tensor(y)
    with y.backend:
        t = with_lengths(t) if isinstance(t, Sequences) else as_tensor(t)
    lengths = y.lengths if t.lengths is None else t.lengths
    if lengths is None or y.ndim != 3 or t.shape[:2] != y.shape[:2]:
        return *aligned(who, y, t), None
    labels = t if t.labels is None else t.labels
    return *aligned(who, y, without_padding(labels, lengths)), real_steps(lengths, y.shape[1])


def summed(who: str, values: Tensor, rows: int, real: Tensor | None) -> Tensor:
    """The sum over the real rows, given a value for each of all `rows`, or their mean."""
    if real is None:
        return values.sum() if values.ndim else values * rows
    if values.shape[:2] != real.shape:
        raise refuse(
            who, f"padded sequences need a value for each step, {real.shape}, not {values.shape}"
        )
    return ops.where(real.reshape(real.shape + (1,) * (values.ndim - 2)), values, 0).sum()


def labels_of(t: Tensor) -> Tensor:
    """The true class of each row."""
    return t.argmax(-1) if t.labels is None else t.labels


def _flattened(y: Tensor) -> Tensor:
    flat = ops.flatten(y)
    if y.logits and y.logits[0] == "sigmoid":
        flat.logits = "sigmoid", ops.flatten(y.logits[1])
    return flat

"""Bring outputs and targets into the one form that costs and metrics see."""

from __future__ import annotations

import math

from neonish import ops
from neonish.core.tensor import Tensor
from neonish.ops.operands import Operand, as_tensor, is_float, refuse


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
    if not is_float(t.dtype) and y.shape[-1] > 1 and t.shape in (rows, (*rows, 1)):
        return y, ops.one_hot(t.reshape(rows), y.shape[-1])
    same_samples = t.shape[:1] == y.shape[:1] and t.size == y.size
    if not same_samples or (t.ndim == y.ndim == 3 and t.shape != y.shape):
        hint = "; class labels must be integers" if t.size == math.prod(rows) else ""
        raise refuse(who, f"the outputs are {y.shape}, but the targets are {t.shape}{hint}")
    return y, t.reshape(y.shape).astype(y.dtype)


def labels_of(t: Tensor) -> Tensor:
    """The true class of each row."""
    return t.argmax(-1) if t.labels is None else t.labels


def _flattened(y: Tensor) -> Tensor:
    flat = ops.flatten(y)
    if y.logits and y.logits[0] == "sigmoid":
        flat.logits = "sigmoid", ops.flatten(y.logits[1])
    return flat

"""Outputs with a class for each pixel, (N, C, *spatial), as rows (N, pixels, C)."""

from __future__ import annotations

import math

from neonish import ops
from neonish.core.annotations import PIXELWISE_SOFTMAX
from neonish.core.dtypes import is_float
from neonish.core.tensor import Tensor
from neonish.ops.operands import refuse
from neonish.transforms.suitability import require_binary_targets, require_probabilities


def has_pixel_classes(y: Tensor, t: Tensor) -> bool:
    """True if the targets are a map of labels, or the outputs a softmax at each pixel."""
    if y.ndim < 4 or math.prod(y.shape[2:]) == 1:
        return False
    if t.shape == y.shape:
        return y.logits is not None and y.logits[0] == PIXELWISE_SOFTMAX
    return y.shape[1] > 1 and not is_float(t.dtype) and _is_map(y, t)


def _is_map(y: Tensor, t: Tensor) -> bool:
    sizes = y.shape[2:]
    return len(t) == len(y) and t.shape[1:] in (sizes, (1, *sizes), (math.prod(sizes),))


def channels_last(x: Tensor) -> Tensor:
    return x.reshape(*x.shape[:2], -1).transpose(0, 2, 1)


def pixel_rows(who: str, y: Tensor, t: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Outputs, targets, and a mask that excludes pixels with a negative label or no target.

    A single channel is the probability of class 1, and becomes two.
    """
    is_lone = y.shape[1] == 1
    if t.shape != y.shape and not (_is_map(y, t) and (is_lone or not is_float(t.dtype))):
        raise refuse(
            who,
            f"outputs of {y.shape} need targets of that shape, or an integer label for each pixel, "
            f"not {t.dtype} {t.shape}",
        )
    rows = _outputs(who, y)
    if t.shape == y.shape and not is_lone:
        t = channels_last(t).astype(y.dtype)
        return rows, t, abs(t).max(-1) != 0
    t = t.reshape(len(t), -1)
    real = ~(t < 0)
    t = ops.where(real, t, 0)
    if is_float(t.dtype):
        require_binary_targets(who, t)
        return rows, ops.where(real[..., None], ops.stack([1 - t, t], -1), 0), real
    one_hot = ops.one_hot(t.astype("int32") if t.dtype == bool else t, rows.shape[-1])
    targets = ops.where(real[..., None], one_hot, 0)
    targets.labels = one_hot.labels
    return rows, targets, real


def _outputs(who: str, y: Tensor) -> Tensor:
    made_by, logits = y.logits or (None, y)
    rows = channels_last(logits)
    if y.shape[1] > 1:
        if made_by == "softmax":
            raise refuse(who, "the softmax runs along a row of pixels; use PixelwiseSoftmax()")
        return (
            rows
            if not made_by
            else ops.sigmoid(rows)
            if made_by == "sigmoid"
            else ops.softmax(rows)
        )
    if made_by == "sigmoid":
        return ops.softmax(ops.concatenate([ops.full(rows.shape, 0, rows.dtype), rows], -1))
    if made_by:
        raise refuse(who, "the softmax of a single output is always 1; use Logistic()")
    require_probabilities(who, rows, "Logistic()")
    return ops.concatenate([1 - rows, rows], -1)

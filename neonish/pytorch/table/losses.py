"""Loss functions."""

from __future__ import annotations

from typing import Any

from neonish import ops
from neonish.core.dtypes import is_float
from neonish.core.tensor import Tensor
from neonish.ops.indexing import require_all
from neonish.pytorch.table.entries import translates

_REDUCTIONS = "none", "mean", "sum"


def _reduced(losses: Tensor, weight: Tensor | None, reduction: int) -> Tensor:
    losses = losses if weight is None else losses * weight
    return getattr(ops, _REDUCTIONS[reduction])(losses) if reduction else losses


@translates("cross_entropy_loss")
def _cross_entropy(
    x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int, smoothing: float
) -> Tensor:
    kind = _REDUCTIONS[reduction]
    if kind != "mean" or is_float(target.dtype):
        return ops.cross_entropy(x, target, weight, ignored, kind, smoothing)
    counted = target != ignored  # if none is, the mean is NaN
    shares = counted if weight is None else counted * weight[ops.where(counted, target, 0)]
    return ops.cross_entropy(x, target, weight, ignored, "sum", smoothing) / shares.sum()


@translates("binary_cross_entropy")
def _binary_cross_entropy(x: Tensor, target: Tensor, weight: Any, reduction: int) -> Tensor:
    """PyTorch caps the logarithms and the slope separately. The last term adds just the slope."""
    for name, values in (("input", x), ("target", target)):
        problem = f"all elements of {name} should be between 0 and 1"
        require_all("binary_cross_entropy", (values >= 0) & (values <= 1), problem)
    p = ops.detach(x)
    log_p, log_rest = (ops.maximum(y, -100) for y in (ops.log(p), ops.log1p(-p)))
    slope = (p - ops.detach(target)) / ops.maximum(p * (1 - p), 1e-12)
    return _reduced((target - 1) * log_rest - target * log_p + (x - p) * slope, weight, reduction)


@translates("binary_cross_entropy_with_logits")
def _binary_cross_entropy_with_logits(
    x: Tensor, target: Tensor, weight: Any, pos_weight: Any, reduction: int
) -> Tensor:
    positive = target if pos_weight is None else target * pos_weight
    return _reduced(positive * ops.softplus(-x) + (1 - target) * ops.softplus(x), weight, reduction)

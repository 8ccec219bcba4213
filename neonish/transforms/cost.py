"""Cost functions. Each gives one value for each sample, or for each step of a sequence."""

from __future__ import annotations

import math

from neonish import ops
from neonish.core.configurable import Configurable
from neonish.core.tensor import Tensor
from neonish.ops.activation import label_losses
from neonish.transforms.targets import aligned


class Cost(Configurable):
    """Subclasses write `__call__(y, t)` with ops; the features are the last axis of both.

    `scale` multiplies the gradient that `fit` takes, but not the cost that it reports.
    """

    scale: float = 1

    def __init__(self, name: str | None = None) -> None:
        self.name = name

    def __call__(self, y: Tensor, t: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define __call__(y, t)")


def _weighted(weights: Tensor, logs: Tensor) -> Tensor:
    """weights * logs, where 0 * -inf counts as 0."""
    return weights * ops.where(weights == 0, 0, logs)


def _weighted_log(weights: Tensor, probabilities: Tensor) -> Tensor:
    return weights * ops.log(ops.where(weights == 0, 1, probabilities))


def cross_entropy(y: Tensor, t: Tensor) -> Tensor:
    """-sum(t * log(y)) over the last axis, from the logits and the labels if they are known."""
    made_by, logits = y.logits or (None, y)
    if made_by == "softmax" and t.labels is not None:
        return label_losses(logits, t.labels)
    if made_by == "softmax":
        return -_weighted(t, ops.log_softmax(logits)).sum(-1)
    if made_by == "sigmoid":
        return _weighted(t, ops.softplus(-logits)).sum(-1)
    return -_weighted_log(t, y).sum(-1)


class CrossEntropyMulti(Cost):
    """-sum(t * log(y)), in nats or with `usebits` in bits."""

    def __init__(self, scale: float = 1, usebits: bool = False) -> None:
        super().__init__()
        self.scale, self.usebits = scale, usebits

    def __call__(self, y: Tensor, t: Tensor) -> Tensor:
        nats = cross_entropy(*aligned("CrossEntropyMulti", y, t))
        return nats / math.log(2) if self.usebits else nats


class CrossEntropyBinary(Cost):
    """-sum(t * log(y) + (1 - t) * log(1 - y))."""

    def __init__(self, scale: float = 1) -> None:
        super().__init__()
        self.scale = scale

    def __call__(self, y: Tensor, t: Tensor) -> Tensor:
        y, t = aligned("CrossEntropyBinary", y, t)
        if y.logits and y.logits[0] == "sigmoid":
            logits = y.logits[1]
            return (t * ops.softplus(-logits) + (1 - t) * ops.softplus(logits)).sum(-1)
        return -(_weighted_log(t, y) + _weighted_log(1 - t, 1 - y)).sum(-1)


class SumSquared(Cost):
    """sum((y - t)^2) / 2."""

    def __call__(self, y: Tensor, t: Tensor) -> Tensor:
        y, t = aligned("SumSquared", y, t)
        return ((y - t) ** 2).sum(-1) / 2


class MeanSquared(Cost):
    """mean((y - t)^2) / 2."""

    def __call__(self, y: Tensor, t: Tensor) -> Tensor:
        y, t = aligned("MeanSquared", y, t)
        return ((y - t) ** 2).mean(-1) / 2

"""Cost functions. Each gives one value for each sample, or for each step of a sequence."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from neonish import ops
from neonish.aliases import neon_names
from neonish.core.configurable import Configurable
from neonish.core.tensor import Tensor
from neonish.ops.activation import label_losses
from neonish.ops.operands import refuse
from neonish.transforms.targets import aligned


class Cost(Configurable):
    """Subclasses write `__call__(y, t)` with ops; the features are the last axis of both.

    `scale` multiplies the gradient that `fit` takes, but not the cost that it reports.
    """

    scale: float = 1

    def __init__(self, name: str | None = None) -> None:
        self.name = name

    def __call__(self, y: Tensor, t: Tensor) -> Tensor:
        raise NotImplementedError(
            f"{type(self).__name__} must define __call__(y, t), with ops over the last axis; "
            "neon's func and funcgrad are not supported"
        )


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
    """-sum(t * log(y)), in nats or with `usebits` in bits.

    `label_smoothing` spreads that share of t evenly over the classes, and `class_weights` then
    multiply it. The mean is over the rows, not over their weights.
    """

    def __init__(
        self,
        scale: float = 1,
        usebits: bool = False,
        label_smoothing: float = 0.0,
        class_weights: Iterable[float] | None = None,
    ) -> None:
        weights = None if class_weights is None else [float(w) for w in class_weights]
        if not 0 <= label_smoothing <= 1:
            raise ValueError(f"label_smoothing is within [0, 1], not {label_smoothing}")
        if not all(0 <= weight < math.inf for weight in weights or ()):
            raise ValueError(f"class_weights are finite and at least 0, not {weights}")
        super().__init__()
        self.scale, self.usebits = scale, usebits
        self.label_smoothing, self.class_weights = label_smoothing, weights

    def __call__(self, y: Tensor, t: Tensor) -> Tensor:
        y, t = aligned("CrossEntropyMulti", y, t)
        classes = t.shape[-1]
        if self.label_smoothing:
            t = t * (1 - self.label_smoothing) + self.label_smoothing / classes
        if self.class_weights is not None:
            if (count := len(self.class_weights)) != classes:
                raise refuse(
                    "CrossEntropyMulti",
                    f"{classes} classes need as many class_weights, not {count}",
                )
            t = t * np.array(self.class_weights)
        nats = cross_entropy(y, t)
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


__getattr__ = neon_names(__name__)

"""Cost functions. Each gives one value for each sample, or for each step of a sequence."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np

from neonish import autograd, ops
from neonish.aliases import neon_names
from neonish.core.configurable import Configurable
from neonish.core.tensor import Tensor
from neonish.ops.activation import label_losses
from neonish.ops.operands import refuse
from neonish.transforms.suitability import (
    require_binary_targets,
    require_distributions,
    require_probabilities,
)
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

    def bprop(self, y: Tensor, t: Tensor) -> Tensor:
        """neon's method: `scale` times the gradient for `y`. Training does not use it.

        A cross-entropy returns the gradient for the logits, to match an activation's `bprop` of 1.
        """
        leaf = ops.detach(y)
        leaf.attach_grad()
        with autograd.record():
            total = self(leaf, t).sum() * self.scale
        return ops.detach(autograd.gradients(total, [leaf])[0])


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
    multiply it: a list, or a dict in which a class that is left out weighs 1. The mean is over the
    rows, not over their weights.
    """

    def __init__(
        self,
        scale: float = 1,
        usebits: bool = False,
        label_smoothing: float = 0.0,
        class_weights: Iterable[float] | Mapping[int, float] | None = None,
    ) -> None:
        if not 0 <= label_smoothing <= 1:
            raise ValueError(f"label_smoothing is within [0, 1], not {label_smoothing}")
        super().__init__()
        self.scale, self.usebits, self.label_smoothing = scale, usebits, label_smoothing
        self.class_weights = None if class_weights is None else _checked_weights(class_weights)

    def __call__(self, y: Tensor, t: Tensor) -> Tensor:
        y, t = aligned("CrossEntropyMulti", y, t)
        require_distributions("CrossEntropyMulti", y, t)
        nats = cross_entropy(y, self._targets(t))
        return nats / math.log(2) if self.usebits else nats

    def bprop(self, y: Tensor, t: Tensor) -> Tensor:
        y, t = aligned("CrossEntropyMulti", y, t)
        t = self._targets(t)
        return (
            (y * t.sum(-1, keepdims=True) - t) * self.scale / (math.log(2) if self.usebits else 1)
        )

    def _targets(self, t: Tensor) -> Tensor:
        classes = t.shape[-1]
        if self.label_smoothing:
            t = t * (1 - self.label_smoothing) + self.label_smoothing / classes
        if self.class_weights is None:
            return t
        return t * np.array(_listed_weights("CrossEntropyMulti", self.class_weights, classes))


def _listed_weights(who: str, given: Any, classes: int) -> list[float]:
    weights = _checked_weights(given)
    if isinstance(weights, dict):
        if (last := max(weights, default=0)) >= classes:
            problem = f"class_weights has the class {last}, but there are {classes}, from 0"
            raise refuse(who, problem)
        weights = [weights.get(label, 1.0) for label in range(classes)]
    if len(weights) != classes:
        raise refuse(who, f"{classes} classes need as many class_weights, not {len(weights)}")
    if not any(weights):
        raise refuse(who, "with class_weights of 0 alone, there is no cost")
    return weights


def _checked_weights(given: Any) -> list[float] | dict[int, float]:
    by_class = dict(given.items()) if hasattr(given, "items") else None  # a pandas Series too
    if isinstance(given, (str, Set)) or not all(
        isinstance(label, numbers.Integral) and int(label) >= 0 for label in by_class or ()
    ):
        raise TypeError(
            f"class_weights are a list, or a dict from the classes' numbers, not {given!r}"
        )
    weights = [float(weight) for weight in (given if by_class is None else by_class.values())]
    if not all(0 <= weight < math.inf for weight in weights):
        raise ValueError(f"class_weights are finite and at least 0, not {weights}")
    return weights if by_class is None else dict(zip(map(int, by_class), weights, strict=True))


class CrossEntropyBinary(Cost):
    """-sum(t * log(y) + (1 - t) * log(1 - y)).

    `class_weights`, of the classes 0 and 1 of a single output, multiply 1 - t and t.
    """

    def __init__(
        self, scale: float = 1, class_weights: Iterable[float] | Mapping[int, float] | None = None
    ) -> None:
        super().__init__()
        self.scale = scale
        self.class_weights = None if class_weights is None else _checked_weights(class_weights)

    def __call__(self, y: Tensor, t: Tensor) -> Tensor:
        y, t = aligned("CrossEntropyBinary", y, t)
        require_probabilities("CrossEntropyBinary", y, "Logistic()")
        require_binary_targets("CrossEntropyBinary", t)
        no, yes = self._targets(t)
        if y.logits and y.logits[0] == "sigmoid":
            logits = y.logits[1]
            return (yes * ops.softplus(-logits) + no * ops.softplus(logits)).sum(-1)
        return -(_weighted_log(yes, y) + _weighted_log(no, 1 - y)).sum(-1)

    def bprop(self, y: Tensor, t: Tensor) -> Tensor:
        y, t = aligned("CrossEntropyBinary", y, t)
        no, yes = self._targets(t)
        return (y - t if self.class_weights is None else y * (no + yes) - yes) * self.scale

    def _targets(self, t: Tensor) -> tuple[Tensor, Tensor]:
        if self.class_weights is None:
            return 1 - t, t
        if t.shape[-1] > 1:
            problem = f"class_weights are for a single output, and there are {t.shape[-1]}"
            raise refuse("CrossEntropyBinary", problem)
        no, yes = _listed_weights("CrossEntropyBinary", self.class_weights, 2)
        return (1 - t) * no, t * yes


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


class Standardized(Cost):
    """`costfunc` of the errors divided by each target's `std`, so that all count alike."""

    def __init__(self, costfunc: Cost, std: Iterable[float]) -> None:
        super().__init__(costfunc.name)
        self.costfunc, self.std, self.scale = costfunc, tuple(std), costfunc.scale

    def __call__(self, y: Tensor, t: Tensor) -> Tensor:
        y, t = aligned(type(self.costfunc).__name__, y, t)
        errors = (y - t) * (1 / np.array(self.std)).astype(y.dtype)
        return self.costfunc(errors, ops.zeros_like(errors))


__getattr__ = neon_names(__name__)

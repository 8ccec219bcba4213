"""Metrics, for `Model.eval`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from neonish import ops
from neonish.core import tree
from neonish.core.configurable import Configurable
from neonish.core.context import attributed_to
from neonish.core.tensor import Tensor
from neonish.transforms.cost import cross_entropy
from neonish.transforms.targets import aligned, aligned_steps, labels_of, summed


class Metric(Configurable):
    """Subclasses set `metric_names` and write `__call__(y, t)` with ops.

    It returns a tensor for each name: the values of the batch's rows, or their mean.
    """

    metric_names: Sequence[str] = ()

    def __call__(self, y: Tensor, t: Tensor) -> Tensor | Sequence[Tensor]:
        raise NotImplementedError(f"{type(self).__name__} must define __call__(y, t)")


def _by_class(who: str, y: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
    """With a column for each class: a single output is the probability of class 1, of two."""
    y, t = aligned(who, y, t)
    if y.shape[-1] > 1:
        return y, t
    made_by, logits = y.logits or (None, y)
    t = ops.concatenate([1 - t, t], -1)
    if made_by == "sigmoid":
        return ops.softmax(ops.concatenate([ops.full(y.shape, 0, y.dtype), logits], -1)), t
    return ops.concatenate([1 - y, y], -1), t


def _has_nan(y: Tensor) -> Tensor:
    largest = y.max(-1)
    return largest != largest


class Misclassification(Metric):
    """The share of rows whose largest output is not the true class. `steps` is not needed.

    As in `Accuracy` and `TopKMisclassification`, a single output is the probability of class 1,
    and a row with a NaN is wrong.
    """

    metric_names = ["Top1Misclass"]  # noqa: RUF012 (a list, as scripts expect)

    def __init__(self, steps: int = 1) -> None:
        self.steps = steps

    def __call__(self, y: Tensor, t: Tensor) -> Tensor:
        y, t = _by_class("Misclassification", y, t)
        return ((y.argmax(-1) != labels_of(t)) | _has_nan(y)).astype(y.dtype)


class Accuracy(Metric):
    """The share of rows whose largest output is the true class."""

    metric_names = ["Accuracy"]  # noqa: RUF012

    def __call__(self, y: Tensor, t: Tensor) -> Tensor:
        return 1 - Misclassification()(y, t)


class LogLoss(Metric):
    """The cross-entropy, in nats."""

    metric_names = ["LogLoss"]  # noqa: RUF012

    def __call__(self, y: Tensor, t: Tensor) -> Tensor:
        return cross_entropy(*_by_class("LogLoss", y, t))


class TopKMisclassification(Metric):
    """The log loss, the top-1 error and the top-k error. A tie earns its share of the credit."""

    def __init__(self, k: int) -> None:
        if k < 1:
            raise ValueError(f"TopKMisclassification: k is at least 1, not {k}")
        self.k = k
        self.metric_names = ["LogLoss", "Top1Misclass", f"Top{k}Misclass"]

    def __call__(self, y: Tensor, t: Tensor) -> list[Tensor]:
        y, t = _by_class("TopKMisclassification", y, t)
        truth = t if t.labels is not None else ops.one_hot(labels_of(t), y.shape[-1])
        own = ops.where(truth, y, 0).sum(-1, keepdims=True)
        ahead, level = (rank.astype(y.dtype).sum(-1) for rank in (y > own, y == own))
        credits = [ops.clip((k - ahead) / level, 0, 1) for k in (1, self.k)]
        return [cross_entropy(y, t), *(ops.where(_has_nan(y), 1, 1 - won) for won in credits)]


class PrecisionRecall(Metric):
    """Precision and recall, averaged over the classes within each batch.

    The outputs count as they are, or with `binarize` as a one for the largest and zeros.
    """

    metric_names = ["Precision", "Recall"]  # noqa: RUF012

    def __init__(self, num_classes: int, binarize: bool = False, epsilon: float = 1e-6) -> None:
        self.num_classes, self.binarize, self.epsilon = num_classes, binarize, epsilon

    def __call__(self, y: Tensor, t: Tensor, real: Tensor | None = None) -> list[Tensor]:
        y, t = aligned("PrecisionRecall", y, t)
        if y.shape[-1] != self.num_classes:
            raise ValueError(
                f"PrecisionRecall: num_classes is {self.num_classes}, but the outputs are {y.shape}"
            )
        if self.binarize and self.num_classes == 1:
            y = (y > 0.5).astype(y.dtype)
        elif self.binarize:
            y = ops.one_hot(y.argmax(-1), self.num_classes)
        if real is not None:
            y, t = (ops.where(real[..., None], x, 0) for x in (y, t))
        rows = range(y.ndim - 1)
        hits = (y * t).sum(rows)
        return [(hits / (total.sum(rows) + self.epsilon)).mean() for total in (y, t)]


def trunk_of(parts: Any) -> Any:
    """The first of a tree's outputs or targets, or the targets of a pair with their mask."""
    return parts[0] if type(parts) in (list, tuple) else parts


def metric_sums(metric: Callable[..., Any], y: Any, t: Any) -> list[Tensor | float]:
    """The sum over a batch's rows of each of a metric's values, and then the number of rows.

    The rows are the samples, or the real steps of sequences. Of a tree, the trunk is scored.
    """
    if isinstance(metric, type):
        raise TypeError(f"a metric is an object: write {metric.__name__}()")
    if isinstance(metric, Configurable):
        metric.watch()
    y, t = trunk_of(y), trunk_of(t)
    with attributed_to("metric"):
        y, t, real = aligned_steps("the metric", y, t)
        rows = math.prod(y.shape[:-1])
        count = rows if real is None else real.astype(y.dtype).sum()
        if isinstance(metric, PrecisionRecall):  # of the whole batch, so it masks by itself
            return [*(mean * count for mean in metric(y, t, real)), count]
        values, _ = tree.flatten(metric(y, t))
        per_row = (v.astype(y.dtype) if v.shape == y.shape[:-1] else ops.mean(v) for v in values)
        return [*(summed("the metric", value, rows, real) for value in per_row), count]

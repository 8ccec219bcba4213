"""Metrics, for `Model.eval`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import numpy as np

from neonish import ops
from neonish.core import tree
from neonish.core.configurable import Configurable
from neonish.core.context import attributed_to
from neonish.core.tensor import Tensor
from neonish.ops.operands import as_tensor
from neonish.transforms.cost import cross_entropy
from neonish.transforms.suitability import (
    require_binary_targets,
    require_one_class,
    require_probabilities,
)
from neonish.transforms.targets import Scored, aligned, labels_of


class Metric(Configurable):
    """Subclasses set `metric_names` and write `__call__(y, t)` with ops.

    It returns a tensor for each name: the values of the batch's rows, or their mean.
    """

    metric_names: Sequence[str] = ()
    higher_is_better: bool | None = None  # for callbacks that `monitor` it

    def __call__(self, y: Tensor, t: Tensor) -> Tensor | Sequence[Tensor]:
        raise NotImplementedError(f"{type(self).__name__} must define __call__(y, t)")


def _by_class(who: str, y: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
    """With a column for each class: a single output is the probability of class 1, of two."""
    y, t = aligned(who, y, t)
    if y.shape[-1] > 1:
        require_one_class(who, t)
        return y, t
    require_binary_targets(who, t)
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
    higher_is_better = False

    def __init__(self, steps: int = 1) -> None:
        self.steps = steps

    def __call__(self, y: Tensor, t: Tensor) -> Tensor:
        y, t = _by_class("Misclassification", y, t)
        return ((y.argmax(-1) != labels_of(t)) | _has_nan(y)).astype(y.dtype)


class Accuracy(Metric):
    """The share of rows whose largest output is the true class."""

    metric_names = ["Accuracy"]  # noqa: RUF012
    higher_is_better = True

    def __call__(self, y: Tensor, t: Tensor) -> Tensor:
        return 1 - Misclassification()(y, t)


class LogLoss(Metric):
    """The cross-entropy, in nats."""

    metric_names = ["LogLoss"]  # noqa: RUF012
    higher_is_better = False

    def __call__(self, y: Tensor, t: Tensor) -> Tensor:
        y, t = _by_class("LogLoss", y, t)
        require_probabilities("LogLoss", y, "Softmax() or Logistic()")
        return cross_entropy(y, t)


class TopKMisclassification(Metric):
    """The log loss, the top-1 error and the top-k error. A tie earns its share of the credit."""

    def __init__(self, k: int) -> None:
        if k < 1:
            raise ValueError(f"TopKMisclassification: k is at least 1, not {k}")
        self.k = k
        self.metric_names = ["LogLoss", "Top1Misclass", f"Top{k}Misclass"]

    def __call__(self, y: Tensor, t: Tensor) -> list[Tensor]:
        y, t = _by_class("TopKMisclassification", y, t)
        require_probabilities("TopKMisclassification", y, "Softmax() or Logistic()")
        truth = t if t.labels is not None else ops.one_hot(labels_of(t), y.shape[-1])
        own = ops.where(truth, y, 0).sum(-1, keepdims=True)
        ahead, level = (rank.astype(y.dtype).sum(-1) for rank in (y > own, y == own))
        credits = [ops.clip((k - ahead) / level, 0, 1) for k in (1, self.k)]
        return [cross_entropy(y, t), *(ops.where(_has_nan(y), 1, 1 - won) for won in credits)]


class PooledMetric(Metric):
    """A metric that is a ratio of counts summed over the whole data set."""

    _by_pixel = False

    def __call__(self, y: Tensor, t: Tensor) -> list[Tensor]:
        scored = Scored.of(type(self).__name__, y, t, by_pixel=self._by_pixel)
        return self._ratios(self._counts(scored))

    def _counts(self, scored: Scored) -> Tensor:
        """(3, classes): the hits, the predictions and the true cases."""
        raise NotImplementedError

    def _ratios(self, counts: Any) -> list[Any]:
        """The scores, from counts given as a tensor or an array."""
        raise NotImplementedError

    @staticmethod
    def _likeliest(y: Tensor) -> Tensor:
        return ops.where(_has_nan(y)[..., None], 0, ops.one_hot(y.argmax(-1), y.shape[-1]))

    @staticmethod
    def _tally(scored: Scored, y: Tensor) -> Tensor:
        t = scored.t
        return ops.stack([scored.weighted(x).sum(range(y.ndim - 1)) for x in (y * t, y, t)])


class PrecisionRecall(PooledMetric):
    """Precision and recall over all rows, averaged over the classes that occur or are predicted.

    The prediction is the largest output. But a single output, and `Logistic` outputs whose targets
    are not labels, each predict their class from 0.5 on. `binarize=True` takes the largest of
    several in any case, and `binarize=False` counts the outputs as they are.
    """

    metric_names = ["Precision", "Recall"]  # noqa: RUF012

    def __init__(
        self, num_classes: int, binarize: bool | None = None, epsilon: float = 1e-6
    ) -> None:
        self.num_classes, self.binarize, self.epsilon = num_classes, binarize, epsilon

    def _counts(self, scored: Scored) -> Tensor:
        who, y, t = "PrecisionRecall", scored.y, scored.t
        if y.shape[-1] != self.num_classes:
            raise ValueError(
                f"{who}: num_classes is {self.num_classes}, but the outputs are {y.shape}"
            )
        require_binary_targets(who, t)
        is_multilabel = y.logits and y.logits[0] == "sigmoid" and not scored.has_labels
        if self.binarize is not None and not self.binarize:
            require_probabilities(who, y, "Softmax() or Logistic()")
        elif self.num_classes == 1 or (self.binarize is None and is_multilabel):
            y = (y > 0.5).astype(y.dtype)
        else:
            if self.binarize is None:
                require_one_class(who, t)
            y = self._likeliest(y)
        return self._tally(scored, y)

    def _ratios(self, counts: Any) -> list[Any]:
        hits, predicted, true = counts
        classes = (predicted + true > 0).astype(counts.dtype).sum()
        ratios = ((hits / (total + self.epsilon)).sum() for total in (predicted, true))
        return [ratio / (classes + (classes == 0)) for ratio in ratios]


def batch_totals(metric: Callable[..., Any], y: Any, t: Any, mask: Any = None) -> Tensor:
    """A vector that can be added up over batches and workers, and then goes to `pooled`.

    Its last entry is the number or the weight of the rows: samples, or the real steps of sequences.
    """
    if isinstance(metric, type):
        raise TypeError(f"a metric is an object: write {metric.__name__}()")
    if isinstance(metric, Configurable):
        metric.watch()

    def row_values(y: Tensor, t: Tensor) -> list[Tensor]:
        rows = y.shape[:-1]
        values = (value.astype(y.dtype) for value in tree.flatten(metric(y, t))[0])
        return [
            v.reshape(*rows, -1).mean(-1) if v.shape[: len(rows)] == rows else v.mean()
            for v in values
        ]

    with attributed_to("metric"):
        scored = Scored.of("the metric", y, t, mask, getattr(metric, "_by_pixel", False))
        if _pools_counts(metric):
            count = as_tensor(scored.counted(), dtype=scored.y.dtype)
            return ops.concatenate([metric._counts(scored).reshape(-1), count.reshape(1)])
        return ops.stack([*scored.totals("the metric", row_values), scored.counted()])


def pooled(measure: Callable[..., Any], totals: np.ndarray) -> np.ndarray:
    """The scores of a whole data set, from the sum of its `batch_totals`."""
    if _pools_counts(measure):
        return np.array(measure._ratios(totals[:-1].reshape(3, -1)))
    return totals[:-1] / (totals[-1] or 1)


def _pools_counts(metric: Any) -> TypeGuard[PooledMetric]:
    return type(metric).__call__ is PooledMetric.__call__

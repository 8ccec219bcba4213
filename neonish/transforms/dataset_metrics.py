"""Metrics that are not a mean over rows, and so need all of a data set's outputs at once."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from neonish.core.configurable import Configurable


class DatasetMetric(Configurable):
    """`function(outputs, targets)` of NumPy arrays that hold all rows: samples, or real steps.

    The outputs are (N, F). The targets are (N,) if they are labels of several outputs, or else
    (N, F). Weights, if there are any, come as the keyword `sample_weight`. The function returns a
    number, or one for each of `metric_names`.

    Args:
        metric_names: by default the function's name.
        higher_is_better: for callbacks that `monitor` it.

    >>> worst = DatasetMetric(lambda y, t: abs(y - t).max(), "MaxError", higher_is_better=False)
    """

    def __init__(
        self,
        function: Callable[..., Any],
        metric_names: str | list[str] | None = None,
        higher_is_better: bool | None = None,
    ) -> None:
        if not callable(function):
            raise TypeError(f"DatasetMetric takes a function of two arrays, not {function!r}")
        names = metric_names or getattr(function, "__name__", type(function).__name__)
        self.function, self.higher_is_better = function, higher_is_better
        self.metric_names = [names] if isinstance(names, str) else list(names)

    def __call__(self, outputs: Any, targets: Any, sample_weight: Any = None) -> np.ndarray:
        weights = {} if sample_weight is None else {"sample_weight": np.asarray(sample_weight)}
        found = self.function(np.asarray(outputs), np.asarray(targets), **weights)
        if found is None or np.size(found) != len(self.metric_names):
            raise ValueError(
                f"a metric returns a number for each of {self.metric_names}, not {found!r:.80}"
            )
        return np.asarray(found, np.float64).reshape(-1)


class ROCAUC(DatasetMetric):
    """The area under the ROC curve. A tie counts half.

    With one or two outputs it is that of class 1. With more, or with targets that may each be 1,
    it is the mean of each class against the rest, over the classes that have both kinds of row.
    """

    def __init__(self) -> None:
        super().__init__(_roc_auc, "ROCAUC", higher_is_better=True)


class AveragePrecision(DatasetMetric):
    """The precision at each threshold, weighted by the recall gained there. Classes as `ROCAUC`."""

    def __init__(self) -> None:
        super().__init__(_average_precision, "AveragePrecision", higher_is_better=True)


class RSquared(DatasetMetric):
    """1 - sum((y - t)^2) / sum((t - mean(t))^2), averaged over the targets.

    As in scikit-learn, a constant target scores 1 if it is met exactly, and otherwise 0.
    """

    def __init__(self) -> None:
        super().__init__(_r_squared, "RSquared", higher_is_better=True)


def _roc_auc(y: np.ndarray, t: np.ndarray, sample_weight: Any = None) -> float:
    areas = [
        np.diff(false) @ (true[1:] + true[:-1]) / (2 * true[-1] * false[-1])
        for true, false in _curves("ROCAUC", y, t, sample_weight)
        if true[-1] and false[-1]
    ]
    if not areas:
        raise ValueError("ROCAUC needs samples of two classes, and the data has only one")
    return float(np.mean(areas))


def _average_precision(y: np.ndarray, t: np.ndarray, sample_weight: Any = None) -> float:
    areas = [
        np.diff(true) @ (true[1:] / (true[1:] + false[1:])) / true[-1]
        for true, false in _curves("AveragePrecision", y, t, sample_weight)
        if true[-1]
    ]
    if not areas:
        raise ValueError("AveragePrecision needs a positive sample, and the data has none")
    return float(np.mean(areas))


def _curves(
    who: str, y: np.ndarray, t: np.ndarray, sample_weight: Any
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each class, the true and the false positives as the threshold falls, starting at 0."""
    y, weights = _with_weights(y, sample_weight)
    if t.size == y.size:
        if not np.isin(t := t.reshape(y.shape), (0, 1)).all():
            raise ValueError(f"{who} needs labels, or targets that are 0 or 1")
        t = t.argmax(1) if y.shape[1] > 1 and (t.sum(1) == 1).all() else t
    if t.size < y.size and not 0 <= y.min() <= y.max() <= 1:  # logits rank only within a row
        y = y - np.logaddexp.reduce(y, axis=1, keepdims=True, dtype=np.float64)
    for column in range(t.size < y.size and y.shape[1] == 2, y.shape[1]):
        order = np.argsort(-y[:, column], kind="stable")
        order = order[weights[order, column] > 0]
        scores, weight = y[order, column], weights[order, column]
        is_positive = t.ravel()[order] == column if t.size < y.size else t[order, column] == 1
        ends = np.flatnonzero(np.append(scores[1:] != scores[:-1], True)[: len(scores)])
        true, false = (np.cumsum(weight * kind)[ends] for kind in (is_positive, ~is_positive))
        yield np.append(0, true), np.append(0, false)


def _r_squared(y: np.ndarray, t: np.ndarray, sample_weight: Any = None) -> float:
    y, weights = _with_weights(y, sample_weight)
    if t.size != y.size:
        raise ValueError(f"RSquared needs a real target for each of the outputs {y.shape}")
    t = t.reshape(y.shape).astype(np.float64)
    offset = t - t[weights.argmax(0), np.arange(y.shape[1])]  # exactly 0 for a constant target
    spread = (weights * (offset - np.average(offset, 0, weights)) ** 2).sum(0)
    error = (weights * (y - t) ** 2).sum(0)
    return float(np.mean(1 - np.divide(error, spread, out=np.sign(error), where=spread > 0)))


def _with_weights(y: np.ndarray, sample_weight: Any) -> tuple[np.ndarray, np.ndarray]:
    """The outputs as columns, and a weight for each."""
    y = y.reshape(len(y), -1)
    weights = np.ones(len(y)) if sample_weight is None else np.asarray(sample_weight, np.float64)
    return y, np.broadcast_to(weights.reshape(len(y), -1), y.shape)

"""Metrics, for `Model.eval`."""

from __future__ import annotations

from collections.abc import Sequence

from neonish import ops
from neonish.core.configurable import Configurable
from neonish.core.tensor import Tensor
from neonish.transforms.cost import cross_entropy
from neonish.transforms.targets import aligned, labels_of


class Metric(Configurable):
    """Subclasses set `metric_names` and write `__call__(y, t)` with ops.

    It returns a tensor for each name: the values of the batch's rows, or their mean.
    """

    metric_names: Sequence[str] = ()

    def __call__(self, y: Tensor, t: Tensor) -> Tensor | Sequence[Tensor]:
        raise NotImplementedError(f"{type(self).__name__} must define __call__(y, t)")


class Misclassification(Metric):
    """The share of rows whose largest output is not the true class. `steps` is not needed."""

    metric_names = ["Top1Misclass"]  # noqa: RUF012 (a list, as scripts expect)

    def __init__(self, steps: int = 1) -> None:
        self.steps = steps

    def __call__(self, y: Tensor, t: Tensor) -> Tensor:
        y, t = aligned("Misclassification", y, t)
        return (y.argmax(-1) != labels_of(t)).astype(y.dtype)


class Accuracy(Metric):
    """The share of rows whose largest output is the true class."""

    metric_names = ["Accuracy"]  # noqa: RUF012

    def __call__(self, y: Tensor, t: Tensor) -> Tensor:
        return 1 - Misclassification()(y, t)


class LogLoss(Metric):
    """The cross-entropy, in nats."""

    metric_names = ["LogLoss"]  # noqa: RUF012

    def __call__(self, y: Tensor, t: Tensor) -> Tensor:
        return cross_entropy(*aligned("LogLoss", y, t))


class TopKMisclassification(Metric):
    """The log loss, the top-1 error and the top-k error. A tie earns its share of the credit."""

    def __init__(self, k: int) -> None:
        if k < 1:
            raise ValueError(f"TopKMisclassification: k is at least 1, not {k}")
        self.k = k
        self.metric_names = ["LogLoss", "Top1Misclass", f"Top{k}Misclass"]

    def __call__(self, y: Tensor, t: Tensor) -> list[Tensor]:
        y, t = aligned("TopKMisclassification", y, t)
        truth = t if t.labels is not None else ops.one_hot(labels_of(t), y.shape[-1])
        own = (y * truth).sum(-1, keepdims=True)
        ahead, level = ((rank).astype(y.dtype).sum(-1) for rank in (y > own, y == own))
        errors = [1 - ops.clip((k - ahead) / level, 0, 1) for k in (1, self.k)]
        return [cross_entropy(y, t), *errors]

"""Cost layers: from a cost function's values for each row to the numbers that training needs."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from neonish.core.configurable import Configurable
from neonish.core.context import attributed_to
from neonish.core.tensor import Tensor
from neonish.transforms.targets import aligned


class CostTerms(NamedTuple):
    """Sums over a batch. Those of several batches, or of several workers, can be added up."""

    total: Tensor  # of the reported cost, over rows: samples, or the steps of sequences
    rows: Tensor | float  # how many that is
    objective: Tensor  # what `fit` differentiates, after dividing it by the number of samples


class GeneralizedCost(Configurable):
    """Applies a cost function: `CrossEntropyMulti()`, say, or any function (y, t) of ops.

    That gets outputs and targets of one shape, and returns the cost of each row, or their mean.
    """

    def __init__(
        self, costfunc: Callable[[Tensor, Tensor], Tensor], name: str | None = None
    ) -> None:
        if isinstance(costfunc, type) or not callable(costfunc):
            raise TypeError(f"a cost function is an object such as SumSquared(), not {costfunc!r}")
        self.costfunc, self.name = costfunc, name

    @property
    def label(self) -> str:
        return self.name or "cost"

    def __call__(self, y: Any, t: Any) -> Tensor:
        """The mean cost of a batch."""
        terms = self.terms(y, t)
        with attributed_to(self.label):
            return terms.total / terms.rows

    def terms(self, y: Any, t: Any) -> CostTerms:
        self.watch()
        if isinstance(self.costfunc, Configurable):
            self.costfunc.watch()
        with attributed_to(self.label):
            y, t = aligned("the cost", y, t)
            values = self.costfunc(y, t)
            rows = math.prod(y.shape[:-1])
            total = values.sum() if values.ndim else values * rows
            scale = getattr(self.costfunc, "scale", 1)
            return CostTerms(total, rows, total if scale == 1 else total * scale)

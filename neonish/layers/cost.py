"""Cost layers: from a cost function's values for each row to the numbers that training needs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from neonish import autograd, ops
from neonish.aliases import UnsupportedAttribute
from neonish.core import tree
from neonish.core.configurable import Configurable
from neonish.core.context import attributed_to
from neonish.core.tensor import Tensor
from neonish.core.weighted import distribute_weights, unweighted
from neonish.layers.base import Layer
from neonish.layers.containers import SingleOutputTree
from neonish.ops.operands import as_tensor
from neonish.transforms.suitability import for_rows
from neonish.transforms.targets import Scored

CostFunction = Callable[[Tensor, Tensor], Tensor]


class CostTerms(NamedTuple):
    """Sums over a batch. Those of several batches, or of several workers, can be added up."""

    total: Tensor  # of the reported cost, over rows: samples, or the real steps of sequences
    rows: Tensor | float  # the number of those rows
    objective: Tensor  # what `fit` differentiates, after dividing it by the number of samples
    costs: tuple[CostTerms, ...] = ()  # of a `Multicost`: each cost's own terms
    weights: tuple[float, ...] = ()  # the weights of those costs
    row_weight: Tensor | None = None  # of all the rows together, if the targets are `Weighted`

    def sums(self, weighted: bool = False) -> list[Tensor | float]:
        """The total and the rows of each cost in turn, since each may count other rows.

        If `weighted`, the ratios of those pairs add up to the weighted mean cost.
        """
        found: list[Tensor | float] = []
        for one, weight in zip(self.costs or [self], self.weights or [1], strict=True):
            rows = one.row_weight if weighted and one.row_weight is not None else one.rows
            found += [_times(one.total, weight if weighted else 1), rows]
        return found

    def means(self, sums: Sequence[Tensor]) -> list[Tensor]:
        """From `sums` that have been added up: the cost, and then each part of a `Multicost`."""
        each = [total / _at_least_one(n) for total, n in zip(sums[::2], sums[1::2], strict=True)]
        return [_weighted(each, self.weights), *each] if self.costs else each


def _weighted(values: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    first, *others = map(_times, values, weights)
    return sum(others, first)


def _at_least_one(rows: Tensor | float) -> Tensor | float:
    return ops.maximum(rows, 1) if isinstance(rows, Tensor) else max(rows, 1)


class GeneralizedCost(Configurable):
    """Applies a cost function: `CrossEntropyMulti()`, say, or any function (y, t) of ops.

    The function gets outputs and targets of one shape, and returns the cost of each row, or their
    mean. The padding of sequences does not count. With padding, any other reduction is an error.
    """

    live_attributes = frozenset({"cost"})
    outputs: Any = UnsupportedAttribute("cost.costfunc(y, t), which gives each row's cost")

    def __init__(self, costfunc: CostFunction, name: str | None = None) -> None:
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
            return terms.total / _at_least_one(terms.rows)

    def terms(self, y: Any, t: Any) -> CostTerms:
        if type(y) is list and all(isinstance(part, Tensor) for part in y):
            raise ValueError(f"the model has {len(y)} outputs, which need a Multicost")
        if _is_list_of_arrays(bare := unweighted(t)[0]):
            raise ValueError(
                f"the target is a list of {len(bare)} arrays: (targets, mask) needs a "
                "GeneralizedCostMask, and a target for each output a Multicost"
            )
        return self._summed(y, t)

    def _summed(self, y: Any, t: Any, mask: Any = None, weight: float = 1) -> CostTerms:
        self.watch()
        if isinstance(self.costfunc, Configurable):
            self.costfunc.watch()
        with attributed_to(self.label):
            function = for_rows(self.costfunc, y := as_tensor(y))
            scored = Scored.of("the cost", y, t, mask, getattr(function, "_by_pixel", False))
            total, *others = scored.totals("the cost", function)
            if others:
                raise TypeError(f"a cost function returns one tensor, not {1 + len(others)}")
            total = _times(total, weight)
            objective = _times(total, getattr(self.costfunc, "scale", 1) / scored.pixels)
            row_weight = None if scored.weights is None else scored.weights.sum()
            return CostTerms(total, scored.unpadded, objective, row_weight=row_weight)

    def get_cost(self, y: Any, t: Any) -> np.ndarray:
        """The mean cost as a (1, 1) array, which is also kept in `cost`."""
        with autograd.pause():
            self.cost = self(y, t).get().reshape(1, 1)
        return self.cost

    def get_errors(self, y: Any, t: Any) -> Any:
        """The gradient for the outputs `y` of the cost that is summed over the batch."""
        outputs, structure = tree.flatten(y)
        leaves = [ops.detach(output) for output in outputs]
        for leaf, output in zip(leaves, outputs, strict=True):
            leaf.lengths = getattr(output, "lengths", None)
            leaf.attach_grad()
        with autograd.record():
            objective = self.terms(tree.unflatten(structure, leaves), t).objective
        errors = [g if g is None else ops.detach(g) for g in autograd.gradients(objective, leaves)]
        return tree.unflatten(structure, errors)


class WeightedMeanCost(GeneralizedCost):
    """For `Weighted` targets: the reported cost is the mean by weight, and not by rows.

    So the tokens of a chat's prompts, whose weight is 0, do not dilute the cost of its answers.
    """

    def terms(self, y: Any, t: Any) -> CostTerms:
        terms = super().terms(y, t)
        return terms if terms.row_weight is None else terms._replace(rows=terms.row_weight)


def _is_list_of_arrays(t: Any) -> bool:
    return type(t) in (list, tuple) and len(t) > 1 and all(getattr(x, "ndim", 0) for x in t)


def _times(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


class GeneralizedCostMask(GeneralizedCost):
    """A cost whose target is (t, mask), with a mask for each output or for each row.

    Where the mask is 0, output and target count as 0. A row that is all masked costs nothing, but
    as in neon it counts in the mean. Elsewhere the mask multiplies the gradient. `weights`
    multiplies cost and gradient.
    """

    def __init__(
        self, costfunc: CostFunction, weights: float = 1.0, name: str | None = None
    ) -> None:
        super().__init__(costfunc, name)
        self.weights = weights

    def terms(self, y: Any, t: Any) -> CostTerms:
        t = distribute_weights(t)
        if type(t) not in (list, tuple) or len(t) != 2:
            raise ValueError("GeneralizedCostMask: the target is a pair, (targets, mask)")
        return self._summed(y, t[0], t[1], self.weights)


class Multicost(GeneralizedCost):
    """The weighted sum of a cost for each output of a `Tree`, with one target or a list of them.

    A lone output, as a `SingleOutputTree` has in inference, gets the first cost, unweighted.
    """

    def __init__(
        self,
        costs: Sequence[GeneralizedCost],
        weights: Sequence[float] | None = None,
        name: str | None = None,
    ) -> None:
        if not costs or not all(isinstance(cost, GeneralizedCost) for cost in costs):
            raise TypeError(f"Multicost takes a list of GeneralizedCost, not {costs!r}")
        if weights is not None and (isinstance(weights, Mapping) or len(weights) != len(costs)):
            raise ValueError(f"Multicost: {len(costs)} costs need as many weights, not {weights}")
        super().__init__(costs[0].costfunc, name)
        self.costs = list(costs)
        self.weights = [1.0] * len(costs) if weights is None else list(weights)

    def terms(self, y: Any, t: Any) -> CostTerms:
        self.watch()
        targets = self._targets(t)
        if not isinstance(y, (list, tuple)):
            return self.costs[0].terms(y, targets[0])
        if len(y) != len(self.costs):
            raise ValueError(f"Multicost has {len(self.costs)} costs for {len(y)} outputs")
        jobs = zip(self.costs, y, targets, strict=True)
        first, *others = each = [cost.terms(output, target) for cost, output, target in jobs]
        with attributed_to(self.label):
            rescaled = (one.total * (first.rows / _at_least_one(one.rows)) for one in others)
            weights = tuple(self.weights)
            objective = _weighted([one.objective for one in each], weights)
            total = _weighted([first.total, *rescaled], weights)
            return CostTerms(total, first.rows, objective, tuple(each), weights)

    def _targets(self, t: Any) -> list[Any]:
        t = distribute_weights(t)
        is_list = type(t) in (list, tuple)
        all_masked = all(isinstance(cost, GeneralizedCostMask) for cost in self.costs)
        if not is_list or (all_masked and type(t[0]) not in (list, tuple)):
            return [t] * len(self.costs)
        if len(t) != len(self.costs):
            raise ValueError(f"Multicost has {len(self.costs)} costs for {len(t)} targets")
        return list(t)


def trunk_with_mask(net: Layer, y: Any, t: Any) -> tuple[Any, Any, Any]:
    """What a metric scores: the first of the outputs `y` of `net`, its targets, and their mask.

    A pair of targets is (targets, mask), unless `net` is trained on several outputs.
    """
    t = distribute_weights(t)
    is_list = type(t) in (list, tuple)
    if isinstance(cost := getattr(net, "cost", None), Multicost):
        t = cost._targets(t)[0]
    elif is_list and (
        type(y) in (list, tuple)
        or isinstance(net.out_shape, list)
        or any(isinstance(layer, SingleOutputTree) for layer in net.walk())
    ):
        t = t[0]
    y = y[0] if type(y) in (list, tuple) else y
    if type(t) not in (list, tuple):
        return y, t, None
    return y, t[0], t[1] if len(t) == 2 else None

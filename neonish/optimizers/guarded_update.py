"""The one path from gradients to an update: exchange them, check them, and commit.

`fit`, `Trainer` and the kvstore all trace this. The checks set the trace's commit flag. If that is
false, no assignment of the step takes effect on any worker.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Literal

from neonish import ops
from neonish.checking.checked import all_finite, new_state
from neonish.core.context import attributed_to, context
from neonish.core.tensor import Tensor
from neonish.distributed.batches import counted, is_idle
from neonish.distributed.exchange import Gradient, sum_over_ranks
from neonish.distributed.sharded_update import update_in_shards
from neonish.ops.sparse import stored_values
from neonish.workers import world

Gradients = Mapping[Tensor, Gradient]
#: No exchange, every worker updating all parameters, or each worker updating its own shard.
Exchange = Literal["none", "replicated", "sharded"]


class Update:
    """One step's gradients inside a trace, summed over the workers and tested.

    Args:
        samples: this worker's sample count, which weighs its `statistics` in their mean.
        sums: further scalars to add up over the workers.
        statistics: running statistics that this step has changed. They become the workers' mean.
        weights: for some statistics, a weight to use in place of `samples`: a number, or another
            statistic whose own weight is 1.

    Attributes:
        samples, sums: those of all workers.
        sound: whether the sums and the new statistics are finite, and the indices in range.
        finite: whether the gradients are finite.
    """

    def __init__(
        self,
        gradients: Gradients,
        exchange: Exchange = "none",
        samples: Tensor | float = 1,
        sums: Sequence[Tensor] = (),
        statistics: Sequence[Tensor] = (),
        weights: Mapping[Tensor, Tensor | float] | None = None,
    ) -> None:
        trace = context.trace
        assert trace
        self._trace, self._gradients, self._is_sharded = trace, gradients, exchange == "sharded"
        self.samples, self.sums = samples, sums
        with attributed_to("guard", "update"):
            self.sound = all_finite([*sums, *new_state(trace, ["fprop"])])
            if (indices_are_valid := trace.indices_are_valid()) is not None:
                self.sound = self.sound & indices_are_valid
            if exchange == "none":
                self.finite = _are_finite(gradients)
            else:
                self._exchange(statistics, weights or {})

    def commit(
        self,
        apply: Callable[[Gradients], None],
        divisor: Tensor | float = 1,
        condition: Tensor | None = None,
    ) -> None:
        """Call `apply` on the gradients / `divisor`. It commits if they are `sound` and `finite`.

        A `condition` takes the place of that test, and must imply it.
        """
        trace = self._trace
        with attributed_to("guard", "update"):
            commit = self.sound & self.finite if condition is None else condition
            trace.commit = commit if trace.commit is None else commit & trace.commit

        def divided(gradients: Gradients) -> None:
            if isinstance(divisor, Tensor) or divisor != 1:
                gradients = {p: _divide(p, gradient, divisor) for p, gradient in gradients.items()}
            apply(gradients)

        if self._is_sharded:
            update_in_shards(self._gradients, divided)
        else:
            divided(self._gradients)

    def _exchange(
        self, statistics: Sequence[Tensor], weights: Mapping[Tensor, Tensor | float]
    ) -> None:
        """All-reduce. Local and sharded gradients are tested here, and the failures are summed."""
        own, dtype = self._gradients, self._trace.backend.dtype
        local = {p: g for p, g in own.items() if self._is_sharded or p.whole_shape is not None}
        failures = ops.stack([~self.sound & (not is_idle()), ~_are_finite(local)]).astype(dtype)
        samples = ops.cast(self.samples, dtype)
        parts = [s * weights[s] if s in weights else counted(s * samples) for s in statistics]
        summed, (failures, totals, *weighted) = sum_over_ranks(
            {} if self._is_sharded else own,
            [failures, counted(ops.stack([samples, *self.sums])), *parts],
        )
        self._gradients = {**own, **summed}
        self.samples, *self.sums = totals
        pooled = dict(zip(statistics, weighted, strict=True))
        for statistic, total in pooled.items():
            with attributed_to(statistic.layer, "update"):
                if (weight := weights.get(statistic)) is None:
                    statistic.set(total / self.samples)
                elif isinstance(weight, Tensor):
                    statistic.set(ops.where(pooled[weight] == 0, statistic, total / pooled[weight]))
                else:
                    statistic.set(total / (weight * world().size))
        self.sound = (failures[0] == 0) & ops.all_finite(totals)
        shared = {param: gradient for param, gradient in summed.items() if param not in local}
        self.finite = (failures[1] == 0) & _are_finite(shared)


def _are_finite(gradients: Gradients) -> Tensor:
    return all_finite([stored_values(gradient) for gradient in gradients.values()])


def _divide(param: Tensor, gradient: Gradient, divisor: Tensor | float) -> Gradient:
    with attributed_to(param.layer, "update"):
        return gradient / divisor

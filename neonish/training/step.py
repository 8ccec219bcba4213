"""One training step as one function of ops: forward, backward, exchange, gate and update."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from neonish import autograd, ops
from neonish.backends.base import Backend
from neonish.compiler.function import Program
from neonish.core import tree
from neonish.core.context import attributed_to, context
from neonish.core.tensor import Tensor
from neonish.core.trace import Trace
from neonish.core.workers import world
from neonish.data.iterator import Batch, DataIterator, Shard
from neonish.distributed.batches import Share, SharedFunction, counted, is_idle
from neonish.distributed.exchange import Gradient, sum_over_ranks
from neonish.distributed.replicas import Replicas, compare_batches, shared_tensors
from neonish.distributed.shards import arrange_state
from neonish.layers import GeneralizedCost, Layer
from neonish.ops.operands import promote
from neonish.ops.sparse import stored_values
from neonish.optimizers import MultiOptimizer, Optimizer
from neonish.optimizers.schedules import Progress
from neonish.training.loss_scale import LossScale

Gradients = dict[Tensor, Gradient]


def sample_count(x: Any) -> int:
    return len(x if isinstance(x, np.ndarray) else tree.flatten(x)[0][0])


def global_samples(batch: Batch) -> int:
    """The samples of a batch, counting those that only other ranks have read."""
    return batch.global_rows if isinstance(batch, Shard) else sample_count(batch[0])


class TrainingStep:
    """Compiles and runs the step, with a plan for each shape of batch.

    A step commits its changes only if all is well: the cost, the gradients and the new running
    statistics are finite, the indices are in range, and the cost is at most `cost_limit`. If not,
    it sets `halted`, and no later step commits either until the host has cleared that. So the host
    need not wait for a step's report before it starts the next.

    A program's one result is that report: (cost, halted, *the parts of a `Multicost`).

    Several workers each compute on their share of the batch. They add up their gradients and
    their verdicts before the gate, so all have the same report, and all commit or none does.
    """

    def __init__(
        self, net: Layer, cost: GeneralizedCost, optimizer: Optimizer, backend: Backend
    ) -> None:
        self.net, self.cost, self.optimizer, self.backend = net, cost, optimizer, backend
        self.halted = backend.array(False)
        self.cost_limit = backend.array(math.inf)
        self.loss_scale = LossScale(backend) if backend.precision == "fp16" else None
        self._compiled = SharedFunction(self.compute, backend, net)
        self._replicas: Replicas | None = None

    def batches(self, data: DataIterator, epoch: int, start: int = 0) -> Iterator[Batch]:
        """An epoch's batches. If `data` can spare a rank the rows of others, they are left out."""
        workers = world()
        reads_rows = type(data)._shards is not DataIterator._shards
        if workers.size > 1 and reads_rows and not self._compiled.steady_rows:
            identity = getattr(data, "seed", None), data.ndata, data.batch_size
            if len(set(workers.all_gather(identity, "comparing data sets"))) == 1:
                data = data.shard(workers.rank, workers.size)
        return data.batches(epoch, start)

    def prepare(self, batch: Batch, progress: Progress) -> tuple[Program, list[Any]]:
        """The program for a global batch, and the arrays to run it on. No step is taken yet."""
        self.optimizer.advance_to(progress)
        prepared = self._compiled.prepare(batch)
        if world().size > 1:
            if self._replicas is None:
                self._replicas = Replicas()
                self._replicas.adopt(shared_tensors(self.net))
                if not isinstance(batch, Shard):
                    compare_batches(batch)
            self._replicas.check_if_due(progress.step)
        return prepared

    def check_replicas(self) -> None:
        """Raise unless all workers have the same weights. Every rank must call this."""
        if self._replicas:
            self._replicas.check()

    def compute(self, x: Any, t: Any, share: Share | None = None) -> Tensor:
        """The function that is traced."""
        self.optimizer.refuse_own_optimize("fit")
        trace = context.trace
        assert trace
        with autograd.record():
            terms = self.cost.terms(self.net(x), t)
        if isinstance(self.optimizer, MultiOptimizer):
            self.optimizer.warn_of_unused_keys(self.net.parameters())
        gradients = self._gradients(terms.objective, share.total if share else sample_count(x))

        with attributed_to("guard", "update"):
            sums = promote(terms.rows, terms.total, *terms.parts)
            statistics = [value for value in trace.assigned_values() if value.dtype.kind == "f"]
            sound = ops.all_finite(*sums, *statistics)
            if (indices_are_valid := trace.indices_are_valid()) is not None:
                sound = sound & indices_are_valid
            if share:
                gradients, sums, sound, finite = self._combined(
                    trace, share, gradients, sums, sound
                )
            else:
                finite = _all_finite(gradients)
            cost, *parts = (total / ops.maximum(sums[0], 1) for total in sums[1:])
            sound = sound & (cost <= self.cost_limit) & ~self.halted
            trace.gate = sound & finite
            halted = ~trace.gate
            if self.loss_scale:
                halted = halted & ~self.loss_scale.excuses(trace, sound & halted, active=sound)
            trace.assign(self.halted, halted, gated=False)
            report = ops.stack([cost, halted, *parts])
        self.optimizer.update(list(gradients), list(gradients.values()))
        return report

    def _gradients(self, objective: Tensor, samples: int) -> Gradients:
        params = [param for param in self.net.parameters() if not param.frozen]
        if not params or not objective.requires_grad:
            raise ValueError("fit: the cost depends on no parameter that can be trained")
        with attributed_to(self.cost.label, "bprop"):
            seed = ops.full((), 0 if is_idle() else 1 / samples, objective.dtype)
            seed = seed * self.loss_scale.scale if self.loss_scale else seed
        found = zip(params, autograd.gradients(objective, params, seed), strict=True)
        reached = {param: gradient for param, gradient in found if gradient is not None}
        for param in reached:
            if param.whole_shape is None:  # a `Trainer` may have sharded the state
                arrange_state(param, sharded=False)
        return reached if world().size > 1 else self._unscaled(reached)

    def _unscaled(self, gradients: Gradients) -> Gradients:
        if self.loss_scale:
            for param, gradient in gradients.items():
                with attributed_to(param.layer, "bprop"):
                    gradients[param] = gradient / self.loss_scale.scale
        return gradients

    def _combined(
        self, trace: Trace, share: Share, own: Gradients, sums: Sequence[Tensor], sound: Tensor
    ) -> tuple[Gradients, list[Tensor], Tensor, Tensor]:
        """Over all ranks: the gradients, the sums, are all sound, and are the gradients finite?

        Running statistics become their mean over the ranks, weighted by their samples.
        """
        state = (t for t in shared_tensors(self.net) if t.grad_mode is None and t.dtype.kind == "f")
        changed = [t for t in state if t in trace.captured]
        changed = [t for t in changed if trace.value_of(t) is not trace.captured[t]]
        tables = {param: g for param, g in own.items() if param.whole_shape is not None}
        objections = ops.stack([~sound & (not is_idle()), ~_all_finite(tables)])
        weighted = [statistic * (share.rows / share.total) for statistic in changed]
        extras = [objections.astype(sums[0].dtype), *map(counted, [ops.stack(sums), *weighted])]
        gradients, (objections, totals, *means) = sum_over_ranks(own, extras)
        for statistic, mean in zip(changed, means, strict=True):
            with attributed_to(statistic.layer, "update"):
                statistic.set(mean)
        gradients = self._unscaled(gradients)
        shared = {param: g for param, g in gradients.items() if param not in tables}
        sound = (objections[0] == 0) & ops.all_finite(totals)
        return gradients, list(totals), sound, (objections[1] == 0) & _all_finite(shared)


def _all_finite(gradients: Gradients) -> Tensor:
    if not gradients:
        return ops.full((), True, bool)
    return ops.all_finite(*map(stored_values, gradients.values()))

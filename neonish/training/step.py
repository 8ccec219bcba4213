"""One training step as one function of ops: forward, backward, exchange, guard and update."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from neonish import autograd, ops
from neonish.backends.base import Backend
from neonish.checking.audit import Audit
from neonish.compiler.function import CompiledFunction, Program
from neonish.core import tree
from neonish.core.context import attributed_to, context
from neonish.core.dtypes import is_float
from neonish.core.tensor import Tensor
from neonish.core.trace import Trace
from neonish.data.iterator import Batch, DataIterator, Shard
from neonish.distributed.batches import Share, SharedFunction, is_idle
from neonish.distributed.replicas import Replicas, own_batches, shared_tensors, statistic_weights
from neonish.layers import GeneralizedCost, Layer
from neonish.layers.base import refuse_unregistered
from neonish.ops.operands import promote
from neonish.optimizers import MultiOptimizer, Optimizer
from neonish.optimizers.guarded_update import Gradients, Update
from neonish.optimizers.schedules import Progress
from neonish.training.accumulation import Accumulator, Group, GroupPosition, in_groups
from neonish.training.loss_scale import LossScale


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

    Each of several workers computes on its share of the batch. They all-reduce their gradients and
    their checks before the commit flag is set, so all get the same report, and all commit or none
    does.
    """

    def __init__(
        self, net: Layer, cost: GeneralizedCost, optimizer: Optimizer, backend: Backend
    ) -> None:
        self.net, self.cost, self.optimizer, self.backend = net, cost, optimizer, backend
        self.halted = backend.array(False)
        self.cost_limit = backend.array(math.inf)
        self.audit = Audit()
        self.loss_scale = LossScale(backend) if backend.precision == "fp16" else None
        self._compiled = SharedFunction(
            self.compute, net, partial(CompiledFunction, backend=backend)
        )
        self._accumulator = Accumulator()
        self._replicas: Replicas | None = None

    def batches(
        self, data: DataIterator, epoch: int, start: int = 0, accumulate: int = 1
    ) -> Iterator[Batch | Group]:
        """What an epoch's steps take, from step `start` on: a batch each, or `accumulate` of them.

        If `data` can read one rank's rows alone, those of other ranks are left out.
        """
        batches = own_batches(data, epoch, start * accumulate, whole=self._compiled.rows_are_pinned)
        return batches if accumulate == 1 else in_groups(batches, accumulate)

    def prepare(
        self,
        batch: Batch,
        progress: Progress,
        part: GroupPosition | None = None,
        reached: set[Tensor] | None = None,
    ) -> tuple[Program, list[Any]]:
        """The program for a global batch, and the arrays to run it on. No step is taken yet.

        A batch that is a `part` of a group adds to its gradients, and only the last one updates.
        The batches of a group share the set `reached`, the parameters that have had a gradient.
        """
        self.optimizer.advance_to(progress)
        if reached is not None:
            self._accumulator.reached = reached
        program, _ = prepared = self._compiled.prepare(batch, part)
        if program.about:  # this worker's share, if there are others
            if self._replicas is None:
                self._replicas = Replicas()
                self._replicas.adopt(shared_tensors(self.net))
            self._replicas.check_if_due(progress.step)
        return prepared

    def check_replicas(self) -> None:
        """Raise unless all workers have the same weights. Every rank must call this."""
        if self._replicas:
            self._replicas.check()

    def compute(self, x: Any, t: Any, part: GroupPosition | None, share: Share | None) -> Tensor:
        """The function that is traced."""
        self.optimizer.refuse_own_optimize("fit")
        trace = context.trace
        assert trace
        with autograd.record():
            y = self.net(x)
            refuse_unregistered(self.net, trace.captured)
            terms = self.cost.terms(y, t)
        if isinstance(self.optimizer, MultiOptimizer):
            self.optimizer.warn_of_unused_keys(self.net.parameters())
        samples = part.samples if part else share.total if share else sample_count(x)
        gradients = self._gradients(terms.objective, samples)

        with attributed_to("guard", "update"):
            sums = promote(*terms.sums())
            if share:
                statistics, weights = self._statistics(trace), statistic_weights(self.net.walk())
                update = Update(gradients, "replicated", share.rows, sums, statistics, weights)
            else:
                update = Update(gradients, sums=sums)
            cost, *parts = terms.means(update.sums)
            sound = update.sound & (cost <= self.cost_limit) & ~self.halted
            commit, skipped = sound & update.finite, None
            scale = self.loss_scale.scale.alias() if self.loss_scale else 1  # before it adapts
            halted = ~commit
            if self.loss_scale:
                skipped = self.loss_scale.adapt(trace, sound & halted, active=sound)
                halted = halted & ~skipped
            trace.assign(self.halted, halted, conditional=False)
            report = ops.stack([cost, halted, *parts])

        def apply(gradients: Gradients) -> None:
            if part:
                gradients = self._accumulator.add(gradients, part, skipped)
            self.optimizer.update(list(gradients), list(gradients.values()))

        update.commit(apply, scale, commit)
        return report

    def _gradients(self, objective: Tensor, samples: int) -> Gradients:
        """The gradients of the mean over `samples`, times the loss scale."""
        params = [param for param in self.net.parameters() if not param.frozen]
        if not params or not objective.requires_grad:
            raise ValueError("fit: the cost depends on no parameter that can be trained")
        with attributed_to(self.cost.label, "bprop"):
            seed = ops.full((), 0 if is_idle() else 1 / samples, objective.dtype)
            seed = seed * self.loss_scale.scale if self.loss_scale else seed
        found = zip(params, autograd.gradients(objective, params, seed), strict=True)
        return {param: gradient for param, gradient in found if gradient is not None}

    def _statistics(self, trace: Trace) -> list[Tensor]:
        """The running statistics that the forward pass has changed."""
        state = (t for t in shared_tensors(self.net) if t.grad_mode is None and is_float(t.dtype))
        return [
            t for t in state if t in trace.captured and trace.value_of(t) is not trace.captured[t]
        ]

"""One training step as one function of ops: forward, backward, the gate, and the update."""

from __future__ import annotations

import math
from typing import Any

from neonish import autograd, ops
from neonish.backends.base import Backend
from neonish.compiler.function import CompiledFunction, Program
from neonish.core import tree
from neonish.core.context import attributed_to, context
from neonish.core.tensor import Tensor
from neonish.data.iterator import Batch
from neonish.layers import GeneralizedCost, Layer
from neonish.optimizers import Optimizer
from neonish.optimizers.schedules import Progress
from neonish.training.loss_scale import LossScale


def sample_count(x: Any) -> int:
    return len(tree.flatten(x)[0][0])


class TrainingStep:
    """Compiles and runs the step, with a plan for each shape of batch.

    A step commits its changes only if all is well: the cost, the gradients and the new running
    statistics are finite, the indices are in range, and the cost is at most `cost_limit`. If not,
    it sets `halted`, and no later step commits either until the host has cleared that. So the host
    need not wait for a step's report before it starts the next.

    A program's one result is that report: (cost, halted).
    """

    def __init__(
        self, net: Layer, cost: GeneralizedCost, optimizer: Optimizer, backend: Backend
    ) -> None:
        self.net, self.cost, self.optimizer, self.backend = net, cost, optimizer, backend
        self.halted = backend.array(False)
        self.cost_limit = backend.array(math.inf)
        self.loss_scale = LossScale(backend) if backend.precision == "fp16" else None
        self._compiled = CompiledFunction(self.compute, backend)

    def prepare(self, batch: Batch, progress: Progress) -> tuple[Program, list[Any]]:
        """The program for a batch and the arrays to run it on. Nothing has changed yet."""
        self.optimizer.advance_to(progress)
        return self._compiled.prepare(*batch)

    def compute(self, x: Any, t: Any) -> Tensor:
        """The function that is traced."""
        trace = context.trace
        assert trace
        with autograd.record():
            terms = self.cost.terms(self.net(x), t)
        params, gradients = self._gradients(terms.objective, sample_count(x))

        with attributed_to("guard", "update"):
            cost = terms.total / terms.rows
            statistics = [value for value in trace.assigned_values() if value.dtype.kind == "f"]
            sound = ops.all_finite(cost, *statistics) & (cost <= self.cost_limit) & ~self.halted
            if (indices_are_valid := trace.indices_are_valid()) is not None:
                sound = sound & indices_are_valid
            trace.gate = sound & ops.all_finite(*gradients)
            halted = ~trace.gate
            if self.loss_scale:
                halted = halted & ~self.loss_scale.excuses(trace, sound & halted, active=sound)
            trace.assign(self.halted, halted, gated=False)
            report = ops.stack([cost, halted])
        self.optimizer.update(params, gradients)
        return report

    def _gradients(self, objective: Tensor, samples: int) -> tuple[list[Tensor], list[Any]]:
        params = [param for param in self.net.parameters() if not param.frozen]
        if not params or not objective.requires_grad:
            raise ValueError("fit: the cost depends on no parameter that can be trained")
        with attributed_to(self.cost.label, "bprop"):
            seed = ops.full((), 1 / samples, objective.dtype)
            seed = seed * self.loss_scale.scale if self.loss_scale else seed
        found = zip(params, autograd.gradients(objective, params, seed), strict=True)
        reached = {param: gradient for param, gradient in found if gradient is not None}
        if self.loss_scale:
            for param, gradient in reached.items():
                with attributed_to(param.layer, "bprop"):
                    reached[param] = gradient / self.loss_scale.scale
        return list(reached), list(reached.values())

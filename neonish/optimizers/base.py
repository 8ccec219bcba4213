"""What all optimizers share: the learning rate, clipping, and state that lives on the parameter."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from neonish import ops
from neonish.core.configurable import Configurable
from neonish.core.context import attributed_to, context, scoped
from neonish.core.tensor import Tensor
from neonish.distributed.shards import squared_norm
from neonish.ops.sparse import Rows, touched
from neonish.optimizers.schedules import Progress, Schedule


class Optimizer(Configurable):
    """Subclasses write `rule` with ops. The compiler fuses it into one sweep per parameter.

    `gradient_clip_value` clamps each element of a gradient, and `param_clip_value` each new
    weight. `gradient_clip_norm` shrinks the step when the joint L2 norm of all the gradients,
    taken before clamping, exceeds it.
    """

    live_attributes = frozenset({"learning_rate", "schedule", "name"})

    def __init__(
        self,
        learning_rate: float = 1.0,
        schedule: Schedule | None = None,
        gradient_clip_norm: float | None = None,
        gradient_clip_value: float | None = None,
        param_clip_value: float | None = None,
        stochastic_round: bool = False,
        name: str | None = None,
    ) -> None:
        if stochastic_round:
            raise ValueError(
                "stochastic_round is not supported: weights are kept in float32 instead "
                "(in most optimizers it is the first argument; the rate is learning_rate=...)"
            )
        if not learning_rate >= 0:
            raise ValueError(f"the learning rate cannot be {learning_rate}")
        if gradient_clip_norm is not None and not gradient_clip_norm >= 0:
            raise ValueError(f"gradient_clip_norm cannot be {gradient_clip_norm}")
        self.learning_rate, self.schedule, self.name = learning_rate, schedule, name
        self.gradient_clip_norm = gradient_clip_norm
        self.gradient_clip_value = gradient_clip_value
        self.param_clip_value = param_clip_value
        self._progress = Progress()
        self._rates: dict[Any, tuple[float, Tensor]] = {}  # by backend

    def rule(self, param: Tensor, gradient: Tensor, rate: Tensor, shrink: Tensor | None) -> Tensor:
        """The new weights. `shrink` is the factor that clipping by norm asks for, if it is on."""
        raise NotImplementedError(f"{type(self).__name__} must define rule()")

    def state(self, param: Tensor, name: str, scalar: bool = False) -> Tensor:
        """A tensor that is kept with `param`, at first zeros: like it, or an int64 counter."""
        if isinstance(param, Rows) and not scalar:
            return param.of(self.state(param.table, name))
        if name not in param.optimizer_state:
            shape, dtype = ((), "int64") if scalar else (param.shape, param.dtype)
            made = param.optimizer_state[name] = param.backend.zeros(shape, dtype)
            made.whole_shape = None if scalar else param.whole_shape
        return param.optimizer_state[name]

    def advance_to(self, progress: Progress) -> None:
        """Say where the next update stands, for the schedule."""
        self.__dict__["_progress"] = progress  # once a step, so without `__setattr__`

    @property
    def current_rate(self) -> float:
        """The rate of the next step, as the schedule makes it."""
        if self.schedule is None:
            return self.learning_rate
        return self.schedule.rate_at(self.learning_rate, self._progress)

    def update(self, params: Sequence[Tensor], gradients: Sequence[Any]) -> None:
        """Take one step. The gradients are already averaged over the batch.

        With a `RowSparse` gradient, `rule` gets just those rows of the weights and of their state.
        """
        self.watch()
        if not params:
            return
        with scoped(recording=False):
            with attributed_to(None, "update"):
                rate = self._rate_tensor(params[0].backend)
                shrink = self._shrink_factor(params, gradients)
            for param, gradient in zip(params, gradients, strict=True):
                with attributed_to(param.layer, "update"), touched(param, gradient) as (w, g):
                    clamped = _clamp(g, self.gradient_clip_value)
                    w.set(_clamp(self.rule(w, clamped, rate, shrink), self.param_clip_value))

    def optimize(self, layer_list: Iterable[Any], epoch: int) -> None:
        """neon's way to take a step: from the layers' gradients, summed over a full batch."""
        listed = dict.fromkeys(param for layer in layer_list for param in layer.parameters())
        params = [param for param in listed if not param.frozen]
        if params and not params[0].backend.bsz:
            raise ValueError("optimize divides by the backend's batch_size, which is not set")
        self.advance_to(Progress(epoch, self._progress.step))
        self.update(params, [param.grad / param.backend.bsz for param in params])
        self.advance_to(Progress(epoch, self._progress.step + 1))

    def refuse_own_optimize(self, caller: str) -> None:
        """For a `caller` that takes its steps with `update`, and so would skip it. Provisional."""
        if type(self).optimize is not Optimizer.optimize:
            raise NotImplementedError(
                f"{caller} never calls {type(self).__name__}.optimize: write it with ops, as "
                "rule(param, gradient, rate, shrink) or as update(params, gradients)"
            )

    def _rate_tensor(self, backend: Any) -> Tensor:
        """The rate as a tensor, so that a plan need not be traced again when it changes."""

        def refresh() -> None:
            rate, (stored, tensor) = self.current_rate, self._rates[backend]
            if rate != stored:
                self._rates[backend] = rate, tensor.set(rate)

        if backend not in self._rates:
            self._rates[backend] = self.current_rate, backend.array(float(self.current_rate))
        if context.trace:
            context.trace.before_replay.append(refresh)
        else:
            refresh()
        return self._rates[backend][1]

    def _shrink_factor(self, params: Sequence[Tensor], gradients: Sequence[Any]) -> Tensor | None:
        if not self.gradient_clip_norm:
            return None
        norm = ops.sqrt(squared_norm(params, gradients))
        return self.gradient_clip_norm / ops.maximum(norm, self.gradient_clip_norm)


def _clamp(x: Tensor, bound: float | None) -> Tensor:
    return ops.clip(x, -abs(bound), abs(bound)) if bound else x

"""The update rules. In their formulae, g is the gradient, w the weights and lr the rate."""

from __future__ import annotations

import math

from neonish import ops
from neonish.core.tensor import Tensor
from neonish.optimizers.base import Optimizer
from neonish.optimizers.schedules import Schedule


class GradientDescentMomentum(Optimizer):
    """d = g + wdecay * w;  v = momentum_coef * v - lr * d;  w += v.

    With `nesterov`, w += momentum_coef * v - lr * d instead. The rate is inside the velocity.
    """

    def __init__(
        self,
        learning_rate: float,
        momentum_coef: float,
        stochastic_round: bool = False,
        wdecay: float = 0.0,
        gradient_clip_norm: float | None = None,
        gradient_clip_value: float | None = None,
        param_clip_value: float | None = None,
        name: str | None = None,
        schedule: Schedule | None = None,
        nesterov: bool = False,
    ) -> None:
        if nesterov and not momentum_coef:
            raise ValueError("nesterov needs a momentum_coef above 0")
        clipping = gradient_clip_norm, gradient_clip_value, param_clip_value
        super().__init__(learning_rate, schedule, *clipping, stochastic_round, name)
        self.momentum_coef, self.wdecay, self.nesterov = momentum_coef, wdecay, nesterov

    def rule(self, param: Tensor, gradient: Tensor, rate: Tensor, shrink: Tensor | None) -> Tensor:
        direction = gradient if shrink is None else gradient * shrink
        step = rate * (direction + self.wdecay * param if self.wdecay else direction)
        if not self.momentum_coef:
            return param - step
        velocity = self.state(param, "velocity")
        velocity.set(self.momentum_coef * velocity - step)
        return param + (self.momentum_coef * velocity - step if self.nesterov else velocity)


class Adam(Optimizer):
    """m and v are running means of g and g^2, with the decays `beta_1` and `beta_2`.

    At step t, w -= lr * sqrt(1 - beta_2^t) / (1 - beta_1^t) * m / (sqrt(v) + epsilon).
    As in neon, the first argument is not the rate.
    """

    def __init__(
        self,
        stochastic_round: bool = False,
        learning_rate: float = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        gradient_clip_norm: float | None = None,
        gradient_clip_value: float | None = None,
        param_clip_value: float | None = None,
        name: str | None = "adam",
        schedule: Schedule | None = None,
    ) -> None:
        clipping = gradient_clip_norm, gradient_clip_value, param_clip_value
        super().__init__(learning_rate, schedule, *clipping, stochastic_round, name)
        self.beta_1, self.beta_2, self.epsilon = beta_1, beta_2, epsilon

    def rule(self, param: Tensor, gradient: Tensor, rate: Tensor, shrink: Tensor | None) -> Tensor:
        t, m, v = (
            self.state(param, "t", scalar=True),
            self.state(param, "m"),
            self.state(param, "v"),
        )
        t.set(t + 1)
        m.set(self.beta_1 * m + (1 - self.beta_1) * gradient)
        v.set(self.beta_2 * v + (1 - self.beta_2) * gradient * gradient)
        rate = rate * ops.sqrt(warmth(self.beta_2, t)) / warmth(self.beta_1, t)
        return param - (rate if shrink is None else rate * shrink) * m / (
            ops.sqrt(v) + self.epsilon
        )


def warmth(decay: float, t: Tensor) -> Tensor:
    """1 - decay^t, without the cancellation that costs float32 three digits at decay 0.999."""
    return -ops.expm1(t * (math.log(decay) if decay else -math.inf))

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


class RMSProp(Optimizer):
    """s = decay_rate * s + (1 - decay_rate) * g^2;  w -= lr * g / (sqrt(s + epsilon) + epsilon).

    As in neon, the first argument is not the rate.
    """

    def __init__(
        self,
        stochastic_round: bool = False,
        decay_rate: float = 0.95,
        learning_rate: float = 2e-3,
        epsilon: float = 1e-6,
        gradient_clip_norm: float | None = None,
        gradient_clip_value: float | None = None,
        param_clip_value: float | None = None,
        name: str | None = None,
        schedule: Schedule | None = None,
    ) -> None:
        clipping = gradient_clip_norm, gradient_clip_value, param_clip_value
        super().__init__(learning_rate, schedule, *clipping, stochastic_round, name)
        self.decay_rate, self.epsilon = decay_rate, epsilon

    def rule(self, param: Tensor, gradient: Tensor, rate: Tensor, shrink: Tensor | None) -> Tensor:
        s = self.state(param, "mean_square")
        s.set(self.decay_rate * s + (1 - self.decay_rate) * gradient * gradient)
        spread = ops.sqrt(s + self.epsilon) + self.epsilon
        return param - _shrunk(rate, shrink) * gradient / spread


class Adagrad(Optimizer):
    """s += g^2;  w -= lr * g / sqrt(s + epsilon). As in neon, the rate is not first."""

    def __init__(
        self,
        stochastic_round: bool = False,
        learning_rate: float = 0.01,
        epsilon: float = 1e-6,
        gradient_clip_norm: float | None = None,
        gradient_clip_value: float | None = None,
        param_clip_value: float | None = None,
        name: str | None = None,
        schedule: Schedule | None = None,
    ) -> None:
        clipping = gradient_clip_norm, gradient_clip_value, param_clip_value
        super().__init__(learning_rate, schedule, *clipping, stochastic_round, name)
        self.epsilon = epsilon

    def rule(self, param: Tensor, gradient: Tensor, rate: Tensor, shrink: Tensor | None) -> Tensor:
        s = self.state(param, "sum_square")
        s.set(s + gradient * gradient)
        return param - _shrunk(rate, shrink) * gradient / ops.sqrt(s + self.epsilon)


class Adadelta(Optimizer):
    """u = g * sqrt((b + epsilon) / (a + epsilon));  w -= u.

    a is the running mean of g^2, this step included, and b that of the earlier u^2.
    """

    def __init__(
        self,
        stochastic_round: bool = False,
        decay: float = 0.95,
        epsilon: float = 1e-6,
        param_clip_value: float | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(
            param_clip_value=param_clip_value, stochastic_round=stochastic_round, name=name
        )
        self.decay, self.epsilon = decay, epsilon

    def rule(self, param: Tensor, gradient: Tensor, rate: Tensor, shrink: Tensor | None) -> Tensor:
        a, b = self.state(param, "mean_square"), self.state(param, "mean_square_step")
        a.set(self.decay * a + (1 - self.decay) * gradient * gradient)
        step = gradient * ops.sqrt((b + self.epsilon) / (a + self.epsilon))
        b.set(self.decay * b + (1 - self.decay) * step * step)
        return param - _shrunk(rate, shrink) * step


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
        if not (0 <= beta_1 < 1 and 0 <= beta_2 < 1):
            raise ValueError(f"Adam: the betas lie in [0, 1), not at {beta_1} and {beta_2}")
        clipping = gradient_clip_norm, gradient_clip_value, param_clip_value
        super().__init__(learning_rate, schedule, *clipping, stochastic_round, name)
        self.beta_1, self.beta_2, self.epsilon = beta_1, beta_2, epsilon

    def rule(self, param: Tensor, gradient: Tensor, rate: Tensor, shrink: Tensor | None) -> Tensor:
        t = self.state(param, "t", scalar=True)
        m, v = self.state(param, "m"), self.state(param, "v")
        t.set(t + 1)
        m.set(self.beta_1 * m + (1 - self.beta_1) * gradient)
        v.set(self.beta_2 * v + (1 - self.beta_2) * gradient * gradient)
        rate = rate * ops.sqrt(bias_correction(self.beta_2, t)) / bias_correction(self.beta_1, t)
        return param - _shrunk(rate, shrink) * m / (ops.sqrt(v) + self.epsilon)


def _shrunk(rate: Tensor, shrink: Tensor | None) -> Tensor:
    return rate if shrink is None else rate * shrink


def bias_correction(decay: float, t: Tensor) -> Tensor:
    """1 - decay^t, without the cancellation that costs float32 three digits at decay 0.999."""
    return -ops.expm1(t * (math.log(decay) if decay else -math.inf))

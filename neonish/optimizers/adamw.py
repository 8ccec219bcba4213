"""Adam with decoupled weight decay (Loshchilov and Hutter, 2019)."""

from __future__ import annotations

from neonish import ops
from neonish.core.tensor import Tensor
from neonish.optimizers.base import Optimizer
from neonish.optimizers.rules import bias_correction
from neonish.optimizers.schedules import Schedule


class AdamW(Optimizer):
    """PyTorch's arithmetic. m and v are running means of g and g^2, and at step t

        w = w * (1 - lr * weight_decay) - lr * m' / (sqrt(v') + epsilon)

    with m' = m / (1 - beta_1^t) and v' = v / (1 - beta_2^t). Unlike in `Adam`, the first argument
    is the rate, and `gradient_clip_norm` shrinks the gradients before they enter m and v.
    `decay_vectors=False` spares biases and the parameters of norms: all that have under two axes.
    """

    def __init__(
        self,
        learning_rate: float = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        weight_decay: float = 0.01,
        decay_vectors: bool = True,
        gradient_clip_norm: float | None = None,
        gradient_clip_value: float | None = None,
        param_clip_value: float | None = None,
        schedule: Schedule | None = None,
        name: str | None = "adamw",
    ) -> None:
        if not (0 <= beta_1 < 1 and 0 <= beta_2 < 1):
            raise ValueError(f"AdamW: the betas lie in [0, 1), not at {beta_1} and {beta_2}")
        if not (epsilon >= 0 and weight_decay >= 0):
            raise ValueError(
                f"AdamW: epsilon ({epsilon}) and weight_decay ({weight_decay}) cannot be negative"
            )
        clipping = gradient_clip_norm, gradient_clip_value, param_clip_value
        super().__init__(learning_rate, schedule, *clipping, name=name)
        self.beta_1, self.beta_2, self.epsilon = beta_1, beta_2, epsilon
        self.weight_decay, self.decay_vectors = weight_decay, decay_vectors

    def rule(self, param: Tensor, gradient: Tensor, rate: Tensor, shrink: Tensor | None) -> Tensor:
        g = gradient if shrink is None else gradient * shrink
        t = self.state(param, "t", scalar=True)
        m, v = self.state(param, "m"), self.state(param, "v")
        t.set(t + 1)
        m.set(m + (1 - self.beta_1) * (g - m))
        v.set(self.beta_2 * v + (1 - self.beta_2) * g * g)
        if self.weight_decay and (self.decay_vectors or param.ndim > 1):
            param = param * (1 - rate * self.weight_decay)
        spread = ops.sqrt(v) * (1 / ops.sqrt(bias_correction(self.beta_2, t))) + self.epsilon
        return param - rate / bias_correction(self.beta_1, t) * (m / spread)

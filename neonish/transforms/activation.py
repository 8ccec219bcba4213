"""Activation functions."""

from __future__ import annotations

from neonish import ops
from neonish.aliases import neon_names
from neonish.core.configurable import Configurable
from neonish.core.tensor import Tensor


class Transform(Configurable):
    """A function of one tensor. Subclasses write `__call__` with ops, and get its gradient."""

    def __init__(self, name: str | None = None) -> None:
        self.name = name

    def __call__(self, x: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define __call__(x)")

    def bprop(self, y: Tensor) -> Tensor | float:
        """neon's method: the derivative, given the output `y`. Training does not use it."""
        raise NotImplementedError(
            f"{type(self).__name__} has no bprop: its gradient follows from __call__, through "
            "neonish.autograd"
        )


class Identity(Transform):
    """x."""

    def __call__(self, x: Tensor) -> Tensor:
        return x

    def bprop(self, y: Tensor) -> Tensor | float:
        return 1


class Rectlin(Transform):
    """x where it is positive, and `slope` * x elsewhere."""

    def __init__(self, slope: float = 0, name: str | None = None) -> None:
        super().__init__(name)
        self.slope = slope

    def __call__(self, x: Tensor) -> Tensor:
        return ops.leaky_relu(x, self.slope) if self.slope else ops.relu(x)

    def bprop(self, y: Tensor) -> Tensor | float:
        return ops.where(y > 0, 1.0, ops.where(y < 0, float(self.slope), 0.0))


class Rectlinclip(Transform):
    """`Rectlin`, but at most `xcut`."""

    def __init__(self, slope: float = 0, name: str | None = None, xcut: float = 20.0) -> None:
        super().__init__(name)
        self.slope, self.xcut = slope, xcut

    def __call__(self, x: Tensor) -> Tensor:
        return ops.clip(Rectlin(self.slope)(x), high=self.xcut)

    def bprop(self, y: Tensor) -> Tensor | float:
        return ops.where(y < self.xcut, Rectlin(self.slope).bprop(y), 0)


class Explin(Transform):
    """The ELU: x where it is positive, and `alpha` * (exp(x) - 1) elsewhere."""

    def __init__(self, alpha: float = 1.0, name: str | None = None) -> None:
        super().__init__(name)
        self.alpha = alpha

    def __call__(self, x: Tensor) -> Tensor:
        return ops.elu(x, self.alpha)

    def bprop(self, y: Tensor) -> Tensor | float:
        return ops.where(y > 0, 1, y + self.alpha)


class SiLU(Transform):
    """x * sigmoid(x), which is also called swish."""

    def __call__(self, x: Tensor) -> Tensor:
        return ops.silu(x)


class Normalizer(Transform):
    """x / `divisor`."""

    def __init__(self, name: str | None = None, divisor: float = 128.0) -> None:
        super().__init__(name)
        self.divisor = divisor

    def __call__(self, x: Tensor) -> Tensor:
        return x / self.divisor

    def bprop(self, y: Tensor) -> Tensor | float:
        return 1 / self.divisor


class Tanh(Transform):
    """The hyperbolic tangent."""

    def __call__(self, x: Tensor) -> Tensor:
        return ops.tanh(x)

    def bprop(self, y: Tensor) -> Tensor | float:
        return 1 - y * y


class Logistic(Transform):
    """1 / (1 + exp(-x)). Training takes its true gradient; `shortcut` only makes `bprop` 1."""

    def __init__(self, name: str | None = None, shortcut: bool = False) -> None:
        super().__init__(name)
        self.shortcut = shortcut

    def __call__(self, x: Tensor) -> Tensor:
        return ops.sigmoid(x)

    def bprop(self, y: Tensor) -> Tensor | float:
        return 1 if self.shortcut else y * (1 - y)


class Softmax(Transform):
    """Probabilities over a sample's features, or each step's in a sequence. Images are flattened.

    For a class at each pixel there is `PixelwiseSoftmax`. `axis` and `epsilon` are neon's, where
    axis 0 held the features.
    """

    def __init__(self, axis: int = 0, name: str | None = None, epsilon: float = 2**-23) -> None:
        if axis not in (0, -1):
            problem = f"Softmax works on the features, not on axis {axis}"
            raise ValueError(f"{problem}; see PixelwiseSoftmax and ops.softmax")
        super().__init__(name)
        self.axis, self.epsilon = axis, epsilon

    def __call__(self, x: Tensor) -> Tensor:
        return ops.softmax(ops.flatten(x) if x.ndim > 3 else x)

    def bprop(self, y: Tensor) -> Tensor | float:
        return 1  # the cross-entropy's bprop includes it


__getattr__ = neon_names(__name__)

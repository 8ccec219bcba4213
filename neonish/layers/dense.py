"""Fully connected layers."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import Any

from neonish import ops
from neonish.core.layout import Shape
from neonish.core.tensor import Tensor
from neonish.initializers import Kaiming
from neonish.layers.base import Layer
from neonish.layers.compound import CompoundLayer, bias_initializer
from neonish.layers.norm import channel_count
from neonish.layers.weights import applies_adapters, project


class Linear(Layer):
    """y = x @ W.T, with W (nout, inputs), by default from He's normal for the fan-in.

    An image is flattened in (C, H, W) order. A sequence (N, T, F) is transformed step by step.
    `bsum` and `parallelism` are neon's hints, and change no result.
    """

    def __init__(
        self,
        nout: int,
        init: Any = None,
        bsum: bool = False,
        name: str | None = None,
        parallelism: str = "Disabled",
    ) -> None:
        if not isinstance(nout, numbers.Integral) or nout < 1:
            raise ValueError(f"Linear: nout must be a positive whole number, not {nout!r}")
        super().__init__(name)
        self.nout: int = int(nout)
        self.init: Any = init

    def build(self, in_shape: Shape) -> None:
        inputs = in_shape[-1] if len(in_shape) == 2 else math.prod(in_shape)
        init = Kaiming(local=False) if self.init is None else self.init
        self.W = self.parameter((self.nout, inputs), init)

    @applies_adapters
    def forward(self, x: Tensor) -> Tensor:
        return project(self, "W", x if x.ndim == 3 else ops.flatten(x))


class Bias(Layer):
    """Adds W: one number for each channel of an image, or each feature. It starts at `init`."""

    def __init__(self, init: Any = 0.0, name: str | None = None) -> None:
        super().__init__(name)
        self.init = init

    def build(self, in_shape: Shape) -> None:
        self.W = self.parameter(channel_count(in_shape), self.init)

    def forward(self, x: Tensor) -> Tensor:
        return x + (self.W.reshape((-1,) + (1,) * (x.ndim - 2)) if x.ndim > 3 else self.W)


class Affine(CompoundLayer):
    """`Linear`, then a `Bias` (if `bias` is an initializer) or `BatchNorm`, then an `Activation`.

    `bias=True` starts at zero. They are called `name`, `name_bias` or `name_bnorm`, and
    `name_Rectlin` or the like.
    """

    def __init__(
        self,
        nout: int,
        init: Any = None,
        bias: Any = None,
        batch_norm: bool = False,
        activation: Callable[[Tensor], Tensor] | None = None,
        name: str | None = None,
        parallelism: str = "Disabled",
    ) -> None:
        bias = bias_initializer(bias)
        layers: list[Layer] = [Linear(nout, init, name=name)]
        if bias is not None:
            layers.append(Bias(bias, name=name and f"{name}_bias"))
        super().__init__(layers, bias, batch_norm, activation, name)

"""The bias, batch norm and activation that follow the main layer of an `Affine` or a `Conv`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from neonish.core.tensor import Tensor
from neonish.layers.base import Layer, LayerGroup
from neonish.layers.norm import BatchNorm
from neonish.layers.simple import Activation


def bias_initializer(bias: Any) -> Any:
    """False is no bias and True one that starts at zero, rather than the numbers 0 and 1."""
    if isinstance(bias, (bool, np.bool_)):
        return 0.0 if bias else None
    return bias


class CompoundLayer(LayerGroup):
    """A list of layers that belong together. Containers flatten it; it can also be called."""

    def __init__(
        self,
        layers: list[Layer],
        bias: Any,
        batch_norm: bool,
        activation: Callable[[Tensor], Tensor] | None,
        name: str | None,
    ) -> None:
        if bias is not None and batch_norm:
            raise AttributeError("give a bias or batch_norm, not both: batch norm has its own bias")
        super().__init__(layers)
        if batch_norm:
            self.append(BatchNorm(name=name and f"{name}_bnorm"))
        if activation is not None:
            kind = getattr(activation, "__name__", type(activation).__name__)
            self.append(Activation(activation, name=name and f"{name}_{kind}"))

    def __call__(self, x: Any) -> Tensor:
        for layer in self:
            x = layer(x)
        return x

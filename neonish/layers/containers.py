"""Layers made of layers."""

from __future__ import annotations

from typing import Any

from neonish.core.tensor import Tensor
from neonish.layers.base import Layer, flattened


class Sequential(Layer):
    """Layers, one after the other. `layers` is their flat list, however they were nested."""

    def __init__(self, layers: Any, name: str | None = None) -> None:
        super().__init__(name)
        self.layers: list[Layer] = list(flattened(layers))
        for layer in self.layers:
            if not isinstance(layer, Layer):
                raise TypeError(f"{layer!r} is not a layer; a transform goes into Activation(...)")

    def forward(self, x: Any) -> Any:
        for layer in self.layers:
            x = layer(x)
        return x


def as_branch(layers: Any) -> Sequential:
    return layers if isinstance(layers, Sequential) else Sequential(layers)


class SkipNode(Layer):
    """The identity: the short branch of a residual block."""

    def forward(self, x: Tensor) -> Tensor:
        return x


class MergeSum(Layer):
    """Gives each branch (a layer or a list of them) the same input, and adds their outputs."""

    def __init__(self, layers: list[Any], name: str | None = None) -> None:
        super().__init__(name)
        self.layers = [as_branch(branch) for branch in layers]

    def forward(self, x: Tensor) -> Tensor:
        first, *others = outputs = [branch(x) for branch in self.layers]
        if any(y.shape != first.shape for y in others):
            shapes = " and ".join(str(y.shape[1:]) for y in outputs)
            raise ValueError(
                f"layer '{self.label}': branches of the shapes {shapes} cannot be added"
            )
        return sum(others, first)

"""Norms whose statistics come from one sample, so that training and inference are alike."""

from __future__ import annotations

from neonish import ops
from neonish.core.layout import Shape
from neonish.core.tensor import Tensor
from neonish.layers.base import Layer
from neonish.layers.norm import channel_count


class RMSNorm(Layer):
    """gamma * x / sqrt(mean(x ** 2) + eps), over the last axis of each sample or step."""

    def __init__(self, eps: float = 1e-6, name: str | None = None) -> None:
        super().__init__(name)
        self.eps = eps

    def build(self, in_shape: Shape) -> None:
        self.gamma = self.parameter(channel_count(in_shape[-1:]), 1)

    def forward(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.gamma.shape, self.gamma, self.eps)


class _ChannelNorm(Layer):
    """A gamma and a beta for each channel of (N, C, *spatial)."""

    def __init__(self, eps: float = 1e-5, name: str | None = None) -> None:
        super().__init__(name)
        self.eps = eps

    def build(self, in_shape: Shape) -> None:
        if len(in_shape) == 2:
            raise ValueError(
                f"layer '{self.label}' takes images or vectors, but samples of {in_shape} are "
                "sequences; use LayerNorm or RMSNorm, or ops.group_norm for (N, C, L)"
            )
        channels = channel_count(in_shape)
        self.gamma, self.beta = self.parameter(channels, 1), self.parameter(channels, 0)


class GroupNorm(_ChannelNorm):
    """gamma * (x - mean) / sqrt(var + eps) + beta, over each of `groups` groups of channels."""

    def __init__(self, groups: int, eps: float = 1e-5, name: str | None = None) -> None:
        super().__init__(eps, name)
        self.groups = groups

    def forward(self, x: Tensor) -> Tensor:
        return ops.group_norm(x, self.groups, self.gamma, self.beta, self.eps)


class InstanceNorm(_ChannelNorm):
    """gamma * (x - mean) / sqrt(var + eps) + beta, over the pixels of each channel."""

    def forward(self, x: Tensor) -> Tensor:
        return ops.instance_norm(x, weight=self.gamma, bias=self.beta, eps=self.eps)

"""Batch normalisation."""

from __future__ import annotations

from neonish import autograd, ops
from neonish.core.layout import Shape
from neonish.core.tensor import Tensor
from neonish.layers.base import Layer


def channel_count(in_shape: Shape) -> int:
    """The channels of an image (C, H, W), or the features of a vector or a sequence (T, F)."""
    return in_shape[0 if len(in_shape) > 2 else -1]


class BatchNorm(Layer):
    """gamma * (x - mean) / sqrt(var + eps) + beta, for each channel or feature.

    Training takes the batch's mean and biased variance, and keeps running averages of them for
    inference: gmean = rho * gmean + (1 - rho) * mean, and gvar likewise. While gamma is frozen,
    training uses the running averages too.
    """

    def __init__(
        self, rho: float = 0.9, eps: float = 1e-3, name: str | None = None, binary: bool = False
    ) -> None:
        if binary:
            raise ValueError("BatchNorm: binary=True is not supported")
        super().__init__(name)
        self.rho, self.eps = rho, eps

    def build(self, in_shape: Shape) -> None:
        channels = channel_count(in_shape)
        self.beta = self.parameter(channels, 0)
        self.gamma = self.parameter(channels, 1)
        self.gmean = self.be.zeros(channels)
        self.gvar = self.be.ones(channels)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]) if x.ndim == 3 else x
        training = autograd.is_training() and not self.gamma.frozen
        y = ops.batch_norm(
            rows, self.gmean, self.gvar, self.gamma, self.beta, training, 1 - self.rho, self.eps
        )
        return y.reshape(x.shape)

"""Layers that reduce the output of a recurrent layer over time. Padding does not count."""

from __future__ import annotations

import numpy as np

from neonish import ops
from neonish.core.layout import Shape
from neonish.core.tensor import Tensor
from neonish.layers.base import Layer
from neonish.ops.sequences import without_padding


class _OfSequences(Layer):
    def build(self, in_shape: Shape) -> None:
        if len(in_shape) != 2:
            raise ValueError(f"a sample is a sequence (T, F), not of the shape {in_shape}")


class RecurrentSum(_OfSequences):
    """The sum over time: (N, T, F) becomes (N, F)."""

    def forward(self, x: Tensor) -> Tensor:
        return without_padding(x, x.lengths).sum(1)


class RecurrentMean(_OfSequences):
    """The mean over time: (N, T, F) becomes (N, F). An empty sequence gives zeros."""

    def forward(self, x: Tensor) -> Tensor:
        if x.lengths is None:
            return x.mean(1)
        return without_padding(x, x.lengths).sum(1) / ops.maximum(x.lengths, 1).reshape(-1, 1)


class RecurrentLast(_OfSequences):
    """The last step: (N, T, F) becomes (N, F). An empty sequence gives zeros.

    After a bidirectional layer that is, as in neon, the last step of both halves.
    """

    def forward(self, x: Tensor) -> Tensor:
        if x.lengths is None:
            return x[:, -1]
        is_last = x.lengths.reshape(-1, 1, 1) == np.arange(1, x.shape[1] + 1)[:, None]
        return ops.where(is_last, x, 0).sum(1)


class BiSum(_OfSequences):
    """Adds the two directions of a bidirectional layer: (N, T, 2 * H) becomes (N, T, H)."""

    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(*x.shape[:2], 2, -1).sum(2)

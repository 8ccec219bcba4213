"""Layers for tables and series: embedded columns, targets in their own units, and forecasts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from neonish import ops
from neonish.core.layout import Shape
from neonish.core.tensor import Tensor
from neonish.layers.base import Layer
from neonish.layers.containers import Sequential
from neonish.layers.embedding import LookupTable

LARGEST_EMBEDDING = 32


class ColumnEmbedding(Layer):
    """Replaces the last features, which are ids of categories, by learned vectors.

    Args:
        counts: how many ids each of those columns has, as in `load(...).id_counts`.
        width: of each vector. By default the square root of the count, up to 32.
    """

    def __init__(
        self, counts: Sequence[int], width: int | None = None, name: str | None = None
    ) -> None:
        super().__init__(name)
        self.counts, self.width = list(counts), width
        self.tables = [
            LookupTable(count, width or min(math.isqrt(count), LARGEST_EMBEDDING))
            for count in counts
        ]

    def forward(self, x: Tensor) -> Tensor:
        first = x.shape[-1] - len(self.tables)
        parts = [x[..., :first]] if first else []
        for column, table in enumerate(self.tables, first):
            vectors = table(x[..., column].reshape(len(x), -1))
            parts.append(vectors.reshape(*x.shape[:-1], table.embedding_dim))
        return ops.concatenate(parts, axis=-1)


class Rescale(Layer):
    """y = x * std + mean, for each feature: from standardised outputs to the targets' units.

    If it ends a model, `fit` divides the errors of `MeanSquared` and `SumSquared` by `std`.
    """

    def __init__(
        self, mean: Sequence[float], std: Sequence[float], name: str | None = None
    ) -> None:
        super().__init__(name)
        self.mean, self.std = list(mean), list(std)

    def build(self, in_shape: Shape) -> None:
        if len(self.mean) not in (1, in_shape[-1]):
            raise ValueError(f"there are {len(self.mean)} targets, but {in_shape[-1]} outputs")
        self.shift = self.be.array(np.array(self.mean), self.be.dtype)
        self.scale = self.be.array(np.array(self.std), self.be.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.scale + self.shift


class Forecast(Layer):
    """Lets `layers` forecast changes from a window's last values, which can follow a trend.

    The first features of the window (N, T, F) are the series. `layers` get them minus their last
    values and divided by `spread`, and return (N, horizon * series) in the same units.

    Args:
        spread: for each series, the usual size of a change within the horizon.
    """

    def __init__(self, layers: Any, spread: Sequence[float], name: str | None = None) -> None:
        super().__init__(name)
        self.body, self.spread = Sequential(layers), list(spread)

    def build(self, in_shape: Shape) -> None:
        self.scale = self.be.array(np.array(self.spread), self.be.dtype)

    def forward(self, x: Tensor) -> Tensor:
        count = len(self.spread)
        last = x[:, -1:, :count]
        changes = (x[..., :count] - last) / self.scale
        seen = ops.concatenate([changes, x[..., count:]], -1) if count < x.shape[-1] else changes
        return ops.flatten(last + self.body(seen).reshape(len(x), -1, count) * self.scale)

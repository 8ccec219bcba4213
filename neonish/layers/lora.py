"""Low-rank adapters (Hu et al., 2021)."""

from __future__ import annotations

import math
from typing import Any

from neonish import ops
from neonish.core.tensor import Tensor
from neonish.initializers import Gaussian, Uniform
from neonish.layers.transformer import TransformerPart


class LoRA(TransformerPart):
    """What is added to a matrix (rows, columns): scale * B @ A, with A (rank, columns).

    The scale is alpha / rank, or with `rslora` alpha / sqrt(rank). B starts at zero, and A as in
    PEFT. A call gives the adapter's share of x @ W.T, with `dropout` on x; or if the matrix
    `is_table`, its share of the rows that the ids x pick.
    """

    def __init__(
        self,
        rows: int,
        columns: int,
        rank: int,
        alpha: float,
        dropout: float = 0.0,
        rslora: bool = False,
        is_table: bool = False,
        name: str | None = None,
    ) -> None:
        if not math.isfinite(alpha):
            raise ValueError(f"LoRA: alpha must be a number, not {alpha!r}")
        super().__init__(dropout, None, name)
        self.rows, self.columns = self.count("rows", rows), self.count("columns", columns)
        self.rank, self.alpha = self.count("rank", rank), alpha
        self.rslora, self.is_table = rslora, is_table

    @property
    def scale(self) -> float:
        return float(self.alpha) / (math.sqrt(self.rank) if self.rslora else self.rank)

    def build(self, in_shape: Any) -> None:
        super().build(in_shape)
        bound = 1 / math.sqrt(self.columns)
        init = Gaussian(0, 1) if self.is_table else Uniform(-bound, bound)
        self.A = self.parameter((self.rank, self.columns), init)
        self.B = self.parameter((self.rows, self.rank), 0)

    def forward(self, x: Tensor, pad_id: int | None = None) -> Tensor:
        if self.is_table:
            return (ops.embedding(x, self.B, pad_id) * self.scale) @ self.A
        return ops.linear(ops.linear(self.dropped(x), self.A) * self.scale, self.B)

    def added_to(self, weight: Tensor) -> Tensor:
        """The adapted weight. One of more than two axes has its first for the rows."""
        self.watch()
        if not self.is_built:
            self.build_for(())
        return weight + ((self.B * self.scale) @ self.A).reshape(weight.shape)

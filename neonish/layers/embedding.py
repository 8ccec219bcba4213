"""The embedding layer."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from neonish import ops
from neonish.core.context import context
from neonish.core.dispatch import apply
from neonish.core.layout import Shape
from neonish.core.tensor import Tensor
from neonish.core.trace import IndexCheck
from neonish.distributed import tables
from neonish.initializers import Uniform
from neonish.layers.base import Layer
from neonish.ops.operands import INT32, is_float


class LookupTable(Layer):
    """Turns token ids (N, T) into their rows of W (vocab_size, embedding_dim): (N, T, dim).

    W is by default uniform within 0.05. Row `pad_idx` starts at zero and gets no gradient. With
    `update=False`, W is frozen. Ids may be floats, as neon's were, if they are whole numbers.

    With `sparse_grad` the gradient is a `RowSparse`, and an update touches only the rows that the
    batch read. `sparse_weight` implies that, and also divides the rows of W among the workers.
    """

    def __init__(
        self,
        vocab_size: int,
        embedding_dim: int,
        init: Any = None,
        update: bool = True,
        pad_idx: int | None = None,
        name: str | None = None,
        *,
        sparse_grad: bool = False,
        sparse_weight: bool = False,
    ) -> None:
        if min(vocab_size, embedding_dim) < 1:
            raise ValueError(f"LookupTable: a table cannot be {vocab_size} x {embedding_dim}")
        if pad_idx is not None and not -vocab_size <= pad_idx < vocab_size:
            raise ValueError(f"LookupTable: {vocab_size} rows have no pad_idx {pad_idx}")
        super().__init__(name)
        self.vocab_size, self.embedding_dim = vocab_size, embedding_dim
        self.init, self.update, self.pad_idx = init, update, pad_idx
        self.sparse_grad, self.sparse_weight = sparse_grad or sparse_weight, sparse_weight

    def build(self, in_shape: Shape) -> None:
        if len(in_shape) > 2 or (len(in_shape) == 2 and 1 not in in_shape):
            raise ValueError(f"a sample is a sequence of token ids, not of the shape {in_shape}")
        init = Uniform(-0.05, 0.05) if self.init is None else self.init
        shape = self.vocab_size, self.embedding_dim
        if self.sparse_weight:
            self.W = tables.sharded_table(self.be, shape, partial(self._initial_rows, init))
        else:
            self.W = self.parameter(shape, self._initial_rows(init, range(self.vocab_size)))
        self.W.frozen = not self.update

    def forward(self, x: Tensor) -> Tensor:
        ids = whole_ids(x) if is_float(x.dtype) else x
        lookup = tables.lookup if self.sparse_grad or self.sparse_weight else ops.embedding
        return lookup(ops.flatten(ids) if ids.ndim > 2 else ids, self.W, self.pad_idx)

    def _initial_rows(self, init: Any, rows: range) -> np.ndarray:
        given = getattr(init, "val", init)
        if np.shape(given) == (self.vocab_size, self.embedding_dim):
            init = given[rows.start : rows.stop]
        values = self.initial_values((len(rows), self.embedding_dim), init)
        if self.pad_idx is not None and self.pad_idx % self.vocab_size in rows:
            values[self.pad_idx % self.vocab_size - rows.start] = 0
        return values


def whole_ids(x: Tensor) -> Tensor:
    """Floats as ids. One with a fraction is an error, as it is a sign of scaled inputs."""
    who, per_row = context.origin.describe("embedding"), math.prod(x.shape[1:])
    has_fraction = (x != ops.floor(x)).astype(INT32)
    IndexCheck(
        apply("find_invalid", has_fraction, low=0, high=1, ignore=None),
        lambda at, _: f"{who}: an id in row {at // per_row} of the batch is not a whole number",
    ).enforce()
    return x.astype(INT32)

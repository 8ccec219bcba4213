"""The embedding layer."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from neonish import ops
from neonish.core.dtypes import INT32, is_float
from neonish.core.layout import Shape
from neonish.core.tensor import Tensor
from neonish.distributed import tables
from neonish.initializers import Uniform
from neonish.layers.base import Layer
from neonish.layers.initial_values import write_blocks
from neonish.layers.weights import applies_adapters, look_up
from neonish.ops.indexing import require_all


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
        self.init, self.pad_idx = init, pad_idx
        if not update:
            self.frozen = True
        self.sparse_grad, self.sparse_weight = sparse_grad or sparse_weight, sparse_weight

    def build(self, in_shape: Shape) -> None:
        if len(in_shape) > 2 or (len(in_shape) == 2 and 1 not in in_shape):
            raise ValueError(f"a sample is a sequence of token ids, not of the shape {in_shape}")
        init = Uniform(-0.05, 0.05) if self.init is None else self.init
        shape = self.vocab_size, self.embedding_dim
        if self.sparse_weight:
            self.W = tables.sharded_table(self.be, shape, partial(self._initial_rows, init))
        else:
            self.W = self.parameter(shape, init)
            if self.pad_idx is not None:
                write_blocks(self.W, [np.zeros(shape[1])], self.pad_idx % self.vocab_size)

    @property
    def update(self) -> bool:
        """The opposite of `frozen`."""
        return not self.frozen

    @update.setter
    def update(self, update: bool) -> None:
        self.frozen = not update

    def config(self) -> dict[str, Any]:
        config = super().config()
        return config | {"update": self.update} if "update" in config else config

    @applies_adapters
    def forward(self, x: Tensor) -> Tensor:
        self._refuse_steps_first(x)
        ids = whole_ids(x) if is_float(x.dtype) else x
        ids = ops.flatten(ids) if ids.ndim > 2 else ids
        if (self.sparse_grad or self.sparse_weight) and not self.lora_adapters:
            return tables.lookup(ids, self.W, self.pad_idx)
        return look_up(self, "W", ids, self.pad_idx)

    def _refuse_steps_first(self, x: Tensor) -> None:
        """Raise on a batch in neon's layout (T, N), which would be read here as T samples."""
        steps, *column = self.in_shape or (0,)
        if column == [1] and x.shape in ((steps, 1), (steps, self.be.bsz)) and x.shape[1] != steps:
            raise ValueError(
                f"layer '{self.label}' was initialized for samples of {steps} ids, and a batch of "
                f"{x.shape} looks like neon's (steps, samples). The samples run along the first "
                f"axis: transpose it, or for {steps} shorter samples pass {(*x.shape, 1)}"
            )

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
    exact = min(2 ** (np.finfo(x.dtype).nmant + 1), 2**31)
    require_all("embedding", x == ops.floor(x), "an id is not a whole number")
    require_all(
        "embedding",
        abs(x) < exact,
        f"give the ids as integers, since {x.dtype} may have rounded one of {exact:,} or more",
    )
    return x.astype(INT32)

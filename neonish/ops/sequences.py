"""Masks for padded sequences. Inside a network, a tensor carries them as `lengths`."""

from __future__ import annotations

import numpy as np

from neonish.core.dtypes import INT32, is_float
from neonish.core.sequences import Sequences
from neonish.core.tensor import Tensor
from neonish.ops.elementwise import where
from neonish.ops.indexing import require_in_range
from neonish.ops.operands import as_tensor, refuse


def real_steps(lengths: Tensor, steps: int, ndim: int = 2) -> Tensor:
    """Which steps are not padding: (N, T), and then axes of size 1 up to `ndim`."""
    mask = lengths.backend.array(np.arange(steps), INT32) < lengths.reshape(-1, 1)
    return mask.reshape(mask.shape + (1,) * (ndim - 2))


def without_padding(x: Tensor, lengths: Tensor | None) -> Tensor:
    """`x` (N, T, ...) with zeros for its padding."""
    return x if lengths is None else where(real_steps(lengths, x.shape[1], x.ndim), x, 0)


def with_lengths(batch: Sequences) -> Tensor:
    """One tensor with range-checked `lengths`, and zeros for its padding."""
    values = as_tensor(batch.values)
    lengths = as_tensor(batch.lengths, values.backend)
    if values.ndim < 2 or lengths.shape != values.shape[:1] or is_float(lengths.dtype):
        raise refuse(
            "Sequences",
            f"values of (N, T, ...) need N integer lengths, but they are {values.value} and "
            f"{lengths.value}",
        )
    lengths = lengths.astype(INT32)
    require_in_range("Sequences", "length", lengths, values.shape[1] + 1)
    x = without_padding(values, lengths)
    x = x.astype(x.backend.dtype) if x.dtype == np.uint8 else x
    x.lengths = lengths
    return x

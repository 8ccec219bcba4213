"""The only way to change a tensor."""

from __future__ import annotations

from typing import Any

import numpy as np

from neonish.core.context import context, scoped
from neonish.core.tensor import Tensor
from neonish.ops.elementwise import broadcast_to, where
from neonish.ops.indexing import take
from neonish.ops.operands import Operand, as_tensor


def assign(target: Tensor, values: Operand, key: Any = Ellipsis) -> None:
    """`target[key] = values`, with broadcasting. No gradient flows through an assignment."""
    if target.source is not None:
        raise RuntimeError("assign: autograd has recorded this tensor; use ops.where for a new one")
    backend = target.backend
    whole = key is Ellipsis or (isinstance(key, slice) and key == slice(None))
    target.logits = target.labels = target.lengths = None
    if whole and context.trace is None and not isinstance(values, Tensor):
        try:
            array = np.broadcast_to(np.asarray(values), target.shape)
        except ValueError:
            raise ValueError(f"assign: {np.shape(values)} does not fit {target.shape}") from None
        backend.write(target.buffer, target.value, array, target.layout)
        target.buffer.version += 1
        return

    with scoped(recording=False):
        if isinstance(values, Tensor) and values.backend is not backend:
            values = values.get()
        source = as_tensor(values, backend, target.dtype)
        source = broadcast_to(source, target.shape) if whole else _merged(target, source, key)
    if context.trace:
        context.trace.assign(target, source)
    elif source is not target:
        source = backend.convert(source, target.layout)
        backend.copy(target.buffer, source.buffer, target.value.nbytes(target.layout))
        target.buffer.version += 1


def _merged(target: Tensor, source: Tensor, key: Any) -> Tensor:
    """A copy of `target` with `source` at `key`."""
    parts = key if isinstance(key, tuple) else (key,)
    key = tuple(part.get() if isinstance(part, Tensor) else part for part in parts)
    positions = np.full(target.shape, -1)
    region = positions[key]
    positions[key] = np.arange(region.size).reshape(region.shape)
    if not region.size:
        return target
    return where(positions >= 0, take(broadcast_to(source, region.shape), positions), target)

"""The KV cache: the keys and values of earlier tokens, kept from one step to the next."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from neonish import ops
from neonish.core.context import context
from neonish.core.dispatch import apply
from neonish.core.tensor import Tensor
from neonish.layers.transformer import MultiHeadAttention
from neonish.ops.cached_attention import cached_attention


class CacheMemory:
    """For each layer, keys and values of (slots, kv_heads, capacity, head_size).

    A slot holds one text. The tensors have their first three axes merged, as `put_rows` takes them.
    """

    def __init__(self, layers: Iterable[MultiHeadAttention], slots: int, capacity: int) -> None:
        self.slots, self.capacity = slots, capacity
        self.tensors = {
            layer: [
                layer.W_key.backend.zeros((slots * layer.kv_heads * capacity, layer.head_size))
                for _ in ("keys", "values")
            ]
            for layer in layers
        }


class CachePass:
    """One traced pass through a model, for tokens at `positions` (N, T). Padding has -1.

    Row n belongs to the slot `slots[n]`, or by default to slot n. Both are inputs of the plan,
    which writes the new keys and values in place.
    """

    def __init__(self, memory: CacheMemory, positions: Tensor, slots: Tensor | None) -> None:
        self._memory, self._positions, self._slots = memory, positions, slots
        self._rows: dict[int, Tensor] = {}  # by the number of heads
        #: The keys and values of the latest layer. A NaN in any earlier one shows in them.
        self.newest: tuple[Tensor, ...] = ()

    def attend(self, layer: MultiHeadAttention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Store k and v (N, T, kv_heads, D), and attend with q (N, T, heads, D) to all so far."""
        assert context.trace
        memory, (batch, steps, heads, size) = self._memory, k.shape
        cache = []
        for held, new in zip(memory.tensors[layer], (k, v), strict=True):
            updated = apply("put_rows", held, self._rows_for(heads), new.reshape(-1, size))
            context.trace.assign(held, updated, conditional=False)  # a `where` would copy the cache
            cache.append(updated.reshape(memory.slots, heads, memory.capacity, size))
        self.newest = k, v
        grouped, (keys, values) = q.reshape(batch, steps, heads, -1, size), cache
        y = cached_attention(grouped, keys, values, self._positions, self._slots)
        return y.reshape(q.shape)

    def _rows_for(self, heads: int) -> Tensor:
        """The row of the memory for each (n, t, head), or -1."""
        if heads not in self._rows:
            memory, positions = self._memory, self._positions[..., None]
            slots = np.arange(memory.slots) if self._slots is None else self._slots
            starts = (slots[:, None, None] * heads + np.arange(heads)) * memory.capacity
            self._rows[heads] = ops.where(positions < 0, -1, positions + starts).reshape(-1)
        return self._rows[heads]

"""Autoregressive decoding: a language model's next-token logits, step after step."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from neonish import ops
from neonish.backends.base import Backend
from neonish.checking.checked import CheckedFunction
from neonish.core.context import attributed_to, context
from neonish.core.tensor import Tensor
from neonish.errors import SlowPathWarning
from neonish.layers import Activation, Layer, Sequential
from neonish.layers.cost import trunk_with_mask
from neonish.layers.kv_cache import CacheMemory, CachePass
from neonish.layers.transformer import (
    LayerNorm,
    MultiHeadAttention,
    PositionEmbedding,
    RMSNorm,
    TransformerBlock,
)
from neonish.layers.transformer_stacks import GPT, TransformerDecoder
from neonish.transforms import Softmax

#: The ids so far of each text, or None for one that has ended. Between steps each gains one token.
Texts = Sequence[list[int] | None]
#: Gives the logits (texts, vocabulary). The rows of texts that have ended mean nothing.
NextLogits = Callable[[Texts], np.ndarray]

# Sizes are rounded up to powers of two, so that a few plans serve all lengths.
_LEAST_STEPS, _CHUNK_STEPS, _LEAST_CAPACITY = 16, 256, 256
_IDLE_CACHES = 3
#: In a model made of these layers, only attention reads other time steps.
_CACHEABLE = (
    *(TransformerDecoder, GPT, TransformerBlock, MultiHeadAttention),
    *(PositionEmbedding, LayerNorm, RMSNorm),
)


def _bucket(size: int, least: int, most: int) -> int:
    return min(max(1 << (size - 1).bit_length(), least), most)


class Decoding:
    """Keeps a model's KV caches and their plans from one call of `generate` to the next.

    `run(function, *args)` gives the results of a compiled function in inference mode.
    """

    def __init__(self, net: Layer, backend: Backend, run: Callable[..., Any]) -> None:
        self.net, self.backend, self._run = net, backend, run
        self._idle: deque[_CachedSteps] = deque(maxlen=_IDLE_CACHES)
        self._uncached = CheckedFunction(self._logits_at, backend, "generate")

    @contextmanager
    def steps(self, decoder: TransformerDecoder, rows: int, length: int) -> Iterator[NextLogits]:
        """A block in which `rows` texts grow to `length` tokens, with a KV cache of its own."""
        if obstacle := _obstacle_to_caching(self.net, decoder):
            warnings.warn(
                f"generate: each token costs a pass over all earlier ones. There is no KV cache, "
                f"since layer '{obstacle.label}' may look at other steps",
                SlowPathWarning,
                stacklevel=4,
            )
            yield lambda texts: self._without_cache(texts, decoder)
            return
        layers = [block.attention for block in decoder.blocks]
        capacity = _bucket(length, _LEAST_CAPACITY, decoder.max_length)
        steps = self._take_idle(decoder, layers, rows, capacity) or _CachedSteps(
            decoder, CacheMemory(layers, rows, capacity), self.backend, self._run
        )
        steps.filled = [0] * rows
        try:  # after an error the cache is dropped, since it may hold NaNs
            yield steps.next_logits
        except GeneratorExit:
            self._idle.append(steps)
            raise
        self._idle.append(steps)

    def _take_idle(
        self, decoder: Layer, layers: list[MultiHeadAttention], rows: int, capacity: int
    ) -> _CachedSteps | None:
        for steps in reversed(list(self._idle)):
            memory = steps.memory
            is_same_model = steps.decoder is decoder and list(memory.tensors) == layers
            if is_same_model and memory.slots == rows and memory.capacity >= capacity:
                try:
                    self._idle.remove(steps)
                except ValueError:  # another thread was quicker
                    continue
                return steps
        return None

    def _without_cache(self, texts: Texts, decoder: TransformerDecoder) -> np.ndarray:
        logits = {}
        for row, text in enumerate(texts):
            if text is not None:
                ids = text[-decoder.max_length :]
                # No step sees a later one, so padding is harmless.
                padding = _bucket(len(ids), _LEAST_STEPS, decoder.max_length) - len(ids)
                padded = np.pad(ids, (0, padding))[None]
                logits[row] = self._run(self._uncached, padded, np.array(len(ids) - 1))
        any_row = next(iter(logits.values()))
        return np.stack([logits.get(row, any_row) for row in range(len(texts))])

    def _logits_at(self, ids: Tensor, step: Tensor) -> Tensor:
        y, _, _ = trunk_with_mask(self.net, self.net(ids), None)
        if y.shape[:-1] != ids.shape:
            raise ValueError(
                f"generate: for ids of {ids.shape} the model gives {y.shape}, and not a row of "
                "logits for each"
            )
        made_by, logits = y.logits or (None, y)
        return _one_step(logits if made_by == "softmax" else y, step)


class _CachedSteps:
    """A KV cache with its plans: one for all decoding steps, and one for each size of chunk.

    A prompt is prefilled into its slot in chunks, except for its last token, which is the first
    decoding step. So a short prompt is not padded to the longest, and only decoding computes
    logits.
    """

    def __init__(
        self,
        decoder: TransformerDecoder,
        memory: CacheMemory,
        backend: Backend,
        run: Callable[..., Any],
    ) -> None:
        self.decoder, self.memory, self._run = decoder, memory, run
        self.filled: list[int] = []  # how many of each text's tokens its slot has
        self.function = CheckedFunction(self._forward, backend, "generate")

    def next_logits(self, texts: Texts) -> np.ndarray:
        ids, positions = np.zeros((len(texts), 1), np.int64), np.full((len(texts), 1), -1)
        longest = self.decoder.max_length
        for row, text in enumerate(texts):
            if text is not None:
                position = min(len(text), longest) - 1
                if self.filled[row] != position:  # at first, and whenever the window has moved
                    self._prefill(row, text[-longest:-1])
                ids[row], positions[row], self.filled[row] = text[-1], position, position + 1
        logits: np.ndarray = self._run(self.function, ids, positions, None)
        return logits

    def _prefill(self, slot: int, ids: list[int]) -> None:
        for start in range(0, len(ids), _CHUNK_STEPS):
            chunk = ids[start : start + _CHUNK_STEPS]
            padding = 0, _bucket(len(chunk), _LEAST_STEPS, self.decoder.max_length) - len(chunk)
            positions = np.pad(np.arange(start, start + len(chunk)), padding, constant_values=-1)
            self._run(
                self.function, np.pad(chunk, padding)[None], positions[None], np.array([slot])
            )

    def _forward(self, ids: Tensor, positions: Tensor, slots: Tensor | None) -> Any:
        decoder, cache = self.decoder, CachePass(self.memory, positions, slots)
        decoder.watch()
        with attributed_to(decoder.label):
            features = decoder.features(ids, cache, ops.maximum(positions, 0))
            return decoder.logits(features.reshape(len(ids), -1)) if slots is None else cache.newest


def _obstacle_to_caching(net: Layer, decoder: TransformerDecoder) -> Layer | None:
    """The layer that prevents a KV cache: anything but a causal decoder and a final softmax."""
    layers = getattr(net, "layers", None)
    if not getattr(net, "is_plain_model", False) or type(layers) is not Sequential:
        return net
    for layer in layers.layers:
        is_softmax = type(layer) is Activation and type(layer.transform) is Softmax
        if layer is not decoder and not (is_softmax and layer is layers.layers[-1]):
            return layer
    parts = decoder.walk()
    adapters = {one for part in parts for one in part.lora_adapters.values()}
    for part in parts:
        if type(part) not in _CACHEABLE and part not in adapters:
            return part
        if type(part) is MultiHeadAttention and not part.causal:
            return part
    is_shared = len({block.attention for block in decoder.blocks}) < len(decoder.blocks)
    return decoder if is_shared or decoder.output != "logits" else None


def _one_step(y: Tensor, step: Tensor) -> Tensor:
    """`y[0, step]` in a trace. If `y` comes from a `linear`, only that row is computed."""
    assert context.trace
    node = next((node for node in reversed(context.trace.nodes) if y.value in node.outputs), None)
    if not node or node.op != "linear":
        return ops.take(y, step, axis=1)[0]
    x, *weights = (Tensor(y.backend, value) for value in node.inputs)
    return ops.linear(ops.take(x, step, axis=1), *weights)[0]

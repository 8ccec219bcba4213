"""Whole transformers: a stem that embeds tokens or patches, and then a stack of blocks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from neonish import ops
from neonish.core.annotations import inherit_lengths
from neonish.core.dtypes import INT32, is_float
from neonish.core.layout import Shape
from neonish.core.tensor import Tensor
from neonish.layers.base import Layer
from neonish.layers.embedding import whole_ids
from neonish.layers.transformer import (
    KVCache,
    LayerNorm,
    PositionEmbedding,
    TransformerBlock,
    TransformerPart,
    part_name,
)
from neonish.layers.weights import (
    applies_adapters,
    look_up,
    matrices,
    project,
    reads_adapters,
    store_as_int8,
    values_of,
)
from neonish.ops.quantized import quantized
from neonish.ops.sequences import real_steps, without_padding


def _require_ids(in_shape: Any) -> None:
    shapes = in_shape if isinstance(in_shape, list) else [in_shape]
    if len(shapes) > 2 or any(len(shape) != 1 for shape in shapes):
        raise ValueError(f"it takes token ids of (samples, steps), not samples of {in_shape}")


def _ids_and_types(layer: Layer, x: Any) -> tuple[Tensor, Tensor | None]:
    """Of ids alone, or of the list [ids, token types]."""
    given = list(x) if isinstance(x, (list, tuple)) else [x]
    shapes = [part.shape for part in given]
    if len(given) > 2 or len(shapes[0]) != 2 or shapes[-1] != shapes[0]:
        raise ValueError(
            f"layer '{layer.label}': it takes token ids (N, T), or a list of those and their token "
            f"types (N, T), not {' and '.join(map(str, shapes))}"
        )
    ids, *types = (whole_ids(part) if is_float(part.dtype) else part for part in given)
    inherit_lengths(ids, given[0])
    return ids, without_padding(types[0], ids.lengths) if types else None


def _tokens(ids: Tensor, pad_id: int | None) -> Tensor:
    """Which steps hold a token, rather than padding or the id `pad_id`."""
    lengths, is_token = ids.lengths, ids != (-1 if pad_id is None else pad_id)
    return is_token if lengths is None else is_token & real_steps(lengths, ids.shape[1])


class TextEmbedding(TransformerPart):
    """BERT's stem: LayerNorm(W[id] + W_position[t] + W_type[token type]), of (N, T, width).

    It takes ids (N, T), or a list of those and their token types, which are otherwise 0. With
    `token_types=0` there is no W_type. With `positions_after_pad`, as in RoBERTa, the first token
    has the position `pad_id` + 1, and padding has `pad_id`.
    """

    def __init__(
        self,
        vocab_size: int,
        width: int,
        max_length: int,
        token_types: int = 0,
        pad_id: int | None = None,
        positions_after_pad: bool = False,
        dropout: float = 0.0,
        eps: float = 1e-12,
        init: Any = None,
        name: str | None = None,
    ) -> None:
        if positions_after_pad and pad_id is None:
            raise ValueError("TextEmbedding: positions_after_pad needs a pad_id")
        super().__init__(dropout, init, name)
        self.vocab_size = self.count("vocab_size", vocab_size)
        self.width = self.count("width", width)
        self.max_length = self.count("max_length", max_length)
        self.token_types = token_types and self.count("token_types", token_types)
        self.pad_id, self.positions_after_pad = pad_id, positions_after_pad
        self.norm = LayerNorm(eps, part_name(name, "norm"))

    def build(self, in_shape: Any) -> None:
        _require_ids(in_shape)
        super().build(in_shape)
        skipped = (self.pad_id or 0) + 1 if self.positions_after_pad else 0
        self.W = self.matrix(self.vocab_size, self.width)
        self.W_position = self.matrix(skipped + self.max_length, self.width)
        if self.token_types:
            self.W_type = self.matrix(self.token_types, self.width)

    @applies_adapters
    def forward(self, x: Any) -> Tensor:
        ids, types = _ids_and_types(self, x)
        self.require_positions(ids.shape[1], self.max_length)
        y = look_up(self, "W", ids, self.pad_id)
        if self.token_types:
            y = y + look_up(self, "W_type", self.be.array([0], INT32) if types is None else types)
        if self.positions_after_pad:
            is_token = _tokens(ids, self.pad_id).astype(INT32)
            positions = is_token.cumsum(1) * is_token + self.pad_id
            y = y + look_up(self, "W_position", positions, self.pad_id)
        else:
            y = y + look_up(self, "W_position", self.be.array(np.arange(ids.shape[1]), INT32))
        return self.dropped(self.norm(inherit_lengths(y, ids)))


class PatchEmbedding(TransformerPart):
    """ViT's stem: from images (N, C, H, W) to (N, 1 + patches, width).

    Each patch is projected by W (width, C * patch height * patch width) and b. The learned `token`
    goes in front, and row t of W_position is added to step t. So all images are of one size.
    """

    def __init__(
        self,
        width: int,
        patch_size: int | Sequence[int],
        dropout: float = 0.0,
        init: Any = None,
        name: str | None = None,
    ) -> None:
        super().__init__(dropout, init, name)
        self.width = self.count("width", width)
        self.patch_size = tuple(self.count("patch_size", n) for n in np.broadcast_to(patch_size, 2))

    def build(self, in_shape: Shape) -> None:
        rows, columns = self.patch_size
        if len(in_shape) != 3 or in_shape[1] < rows or in_shape[2] < columns:
            raise ValueError(f"it takes images (C, H, W) of at least a patch, not {in_shape}")
        super().build(in_shape)
        self.W = self.matrix(self.width, in_shape[0] * rows * columns)
        self.b, self.token = self.parameter(self.width, 0), self.parameter(self.width, 0)
        patches = (in_shape[1] // rows) * (in_shape[2] // columns)
        self.W_position = self.matrix(1 + patches, self.width)

    @applies_adapters
    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1:] != self.in_shape:
            raise ValueError(
                f"layer '{self.label}': its positions are those of images of {self.in_shape}, and "
                f"these are {x.shape[1:]}"
            )
        (samples, channels, height, width), (rows, columns) = x.shape, self.patch_size
        down, across = height // rows, width // columns
        grid = x[:, :, : down * rows, : across * columns]
        grid = grid.reshape(samples, channels, down, rows, across, columns)
        patches = grid.transpose(0, 2, 4, 1, 3, 5).reshape(samples, down * across, -1)
        token = ops.broadcast_to(self.token, (samples, 1, self.width))
        y = ops.concatenate([token, project(self, "W", patches, self.b)], 1)
        positions = self.be.array(np.arange(y.shape[1]), INT32)
        return self.dropped(y + look_up(self, "W_position", positions))


class TransformerEncoder(Layer):
    """A `stem`, the `blocks`, and an optional `norm`. It gives the hidden states (N, T, width).

    With `first_only` it gives those of the first step alone, (N, width), which a classifier reads.
    The last block then computes no other step.
    """

    def __init__(
        self,
        stem: Layer,
        blocks: Sequence[Layer],
        norm: Layer | None = None,
        first_only: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        self.stem, self.blocks, self.norm, self.first_only = stem, list(blocks), norm, first_only

    def forward(self, x: Any) -> Tensor:
        x = self.stem(x)
        for i, block in enumerate(self.blocks, 1):
            is_cut = self.first_only and i == len(self.blocks) and type(block) is TransformerBlock
            x = block(x, first_only=True) if is_cut else block(x)
        x = x if self.norm is None else self.norm(x)
        return x[:, 0] if self.first_only else x


class TransformerDecoder(TransformerPart):
    """A language model: from token ids (N, T) to logits (N, T, vocab_size) for the next ones.

    The token embedding W (vocab_size, width) is followed by `positions`, if those are learned, by
    the causal `blocks` and by `norm`. W is also the weight of the output, unless `tied` is false:
    then that is W_head. Row `pad_id` of the embedding gets no gradient, and generation stops at
    the `end_tokens`.

    Instead of "logits", `output` may be "hidden", for the hidden states (N, T, width), or "last",
    for those (N, width) of the last step that is neither padding nor `pad_id`.
    """

    def __init__(
        self,
        vocab_size: int,
        width: int,
        blocks: Sequence[TransformerBlock],
        norm: Layer,
        max_length: int,
        positions: PositionEmbedding | None = None,
        tied: bool = True,
        pad_id: int | None = None,
        output: str = "logits",
        end_tokens: Sequence[int] = (),
        init: Any = None,
        name: str | None = None,
    ) -> None:
        super().__init__(0.0, init, name)
        if output not in ("logits", "hidden", "last"):
            kind = type(self).__name__
            raise ValueError(f"{kind}: output is 'logits', 'hidden' or 'last', not {output!r}")
        self.tied, self.pad_id, self.output = tied, pad_id, output
        self.end_tokens = tuple(end_tokens)
        self.vocab_size = self.count("vocab_size", vocab_size)
        self.width = self.count("width", width)
        self._max_length = self.count("max_length", max_length)
        self.positions, self.blocks, self.norm = positions, list(blocks), norm

    @property
    def max_length(self) -> int:
        """The most steps that it takes."""
        return getattr(self.positions, "max_length", self._max_length)

    def build(self, in_shape: Any) -> None:
        _require_ids(in_shape)
        self.W = self.matrix(self.vocab_size, self.width)
        if not self.tied and self.output == "logits":
            self.W_head = self.matrix(self.vocab_size, self.width)

    def features(
        self, ids: Tensor, cache: KVCache | None = None, positions: Tensor | None = None
    ) -> Tensor:
        """What the logits are computed from: (N, T, width).

        `positions`, (T,) or (N, T), count from 0 by default. The `cache` has the earlier steps.
        """
        x = look_up(self, "W", whole_ids(ids) if is_float(ids.dtype) else ids, self.pad_id)
        if self.positions is None:
            self.require_positions(ids.shape[1], self.max_length)
        else:
            x = self.positions(x) if positions is None else self.positions(x, positions)
        is_plain = cache is None and positions is None  # and so suits a block of the user's own
        for block in self.blocks:
            x = block(x) if is_plain else block(x, cache=cache, positions=positions)
        return self.norm(x)

    def logits(self, features: Tensor) -> Tensor:
        """From (..., width) to (..., vocab_size)."""
        return project(self, "W" if self.tied else "W_head", features)

    @applies_adapters
    def forward(self, x: Any) -> Tensor:
        ids, _ = _ids_and_types(self, x)
        hidden = self.features(ids)
        if self.output != "last":
            return self.logits(hidden) if self.output == "logits" else hidden
        steps = self.be.array(np.arange(ids.shape[1]), INT32)
        is_last = ops.where(_tokens(ids, self.pad_id), steps, 0).max(1, keepdims=True) == steps
        return ops.where(is_last[..., None], hidden, 0).sum(1)


class GPT(TransformerDecoder):
    """GPT-2's architecture: from token ids (N, T) to logits (N, T, vocab_size) for the next ones.

    The token embedding W (vocab_size, width) is also the weight of the output, unless `tied` is
    false: then that is W_head. The last three arguments are those of `TransformerDecoder`.
    """

    def __init__(
        self,
        vocab_size: int,
        width: int,
        heads: int,
        depth: int,
        max_length: int,
        hidden: int | None = None,
        dropout: float = 0.0,
        activation: Callable[[Tensor], Tensor] | None = None,
        eps: float = 1e-5,
        init: Any = None,
        name: str | None = None,
        tied: bool = True,
        *,
        pad_id: int | None = None,
        output: str = "logits",
        end_tokens: Sequence[int] = (),
    ) -> None:
        positions = PositionEmbedding(max_length, dropout, init, part_name(name, "positions"))
        settings = heads, hidden, True, dropout, activation, True, eps, init
        blocks = [
            TransformerBlock(*settings, name=part_name(name, f"block{i}"))
            for i in range(self.count("depth", depth))
        ]
        norm = LayerNorm(eps, part_name(name, "norm"))
        stack = blocks, norm, max_length, positions
        super().__init__(vocab_size, width, *stack, tied, pad_id, output, end_tokens, init, name)
        self.dropout = dropout


def quantize(root: Layer) -> None:
    """Round the matrices of the transformer layers below `root` to int8. Adapters are left out."""
    for layer, name in list(matrices(root)):
        if isinstance(layer, TransformerPart) and reads_adapters(layer):
            weight = getattr(layer, name)
            store_as_int8(weight, *quantized(values_of(weight)))

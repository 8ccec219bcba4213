"""The layers of a transformer. They take sequences (N, T, F), and F is called the width.

Weights are (outputs, inputs), by default normal with deviation 0.02, and biases start at 0.
`dropout` is the probability of dropping, and training makes up for it, as in PyTorch.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

from neonish import autograd, ops
from neonish.core.dtypes import BOOL, is_float
from neonish.core.layout import Shape
from neonish.core.tensor import Tensor
from neonish.initializers import Gaussian
from neonish.layers.base import Layer
from neonish.layers.embedding import whole_ids
from neonish.layers.norm import channel_count
from neonish.layers.random_streams import new_random_state
from neonish.ops.attention import additive_mask, attend
from neonish.ops.operands import Operand, as_tensor
from neonish.ops.random import drop
from neonish.ops.sequences import real_steps
from neonish.transforms.gelu import GELU


def _count(layer: Layer, name: str, value: Any) -> int:
    if not isinstance(value, numbers.Integral) or value < 1:
        kind = type(layer).__name__
        raise ValueError(f"{kind}: {name} must be a positive whole number, not {value!r}")
    return int(value)


def _width(in_shape: Shape) -> int:
    if not isinstance(in_shape, tuple) or len(in_shape) != 2:
        raise ValueError(f"it takes sequences of (steps, features), not samples of {in_shape}")
    return in_shape[1]


def _part(name: str | None, part: str) -> str | None:
    return name and f"{name}_{part}"


class LayerNorm(Layer):
    """gamma * (x - mean) / sqrt(var + eps) + beta, over the last axis of each sample or step."""

    def __init__(self, eps: float = 1e-5, name: str | None = None) -> None:
        super().__init__(name)
        self.eps = eps

    def build(self, in_shape: Shape) -> None:
        features = channel_count(in_shape[-1:])
        self.gamma, self.beta = self.parameter(features, 1), self.parameter(features, 0)

    def forward(self, x: Tensor) -> Tensor:
        return ops.layer_norm(x, self.gamma.shape, self.gamma, self.beta, self.eps)


class _Sublayer(Layer):
    """What the parts of a transformer share: their initial weights, and dropout."""

    random_state: Tensor | None = None

    def __init__(self, dropout: float, init: Any, name: str | None) -> None:
        if not 0 <= dropout < 1:
            kind = type(self).__name__
            raise ValueError(f"{kind}: dropout is a probability below 1, not {dropout}")
        super().__init__(name)
        self.dropout, self.init = dropout, init

    def build(self, in_shape: Shape) -> None:
        self.random_state = new_random_state(self)

    def matrix(self, rows: int, columns: int) -> Tensor:
        init = Gaussian(0, 0.02) if self.init is None else self.init
        return self.parameter((rows, columns), init)

    def projection(self, outputs: int, inputs: int) -> tuple[Tensor, Tensor]:
        return self.matrix(outputs, inputs), self.parameter(outputs, 0)

    @property
    def keep(self) -> float:
        return 1 - self.dropout if autograd.is_training() else 1

    def dropped(self, x: Tensor) -> Tensor:
        assert self.random_state is not None
        return x if self.keep == 1 else drop(x, self.keep, 1 / self.keep, self.random_state)


class PositionEmbedding(_Sublayer):
    """Adds row t of the learned W (max_length, F) to step t."""

    def __init__(
        self, max_length: int, dropout: float = 0.0, init: Any = None, name: str | None = None
    ) -> None:
        super().__init__(dropout, init, name)
        self.max_length = _count(self, "max_length", max_length)

    def build(self, in_shape: Shape) -> None:
        super().build(in_shape)
        self.W = self.matrix(self.max_length, _width(in_shape))

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1] > self.max_length:
            raise ValueError(
                f"layer '{self.label}': it knows {self.max_length} positions, and the sequences "
                f"have {x.shape[1]} steps"
            )
        return self.dropped(x + self.W[: x.shape[1]])


class MultiHeadAttention(_Sublayer):
    """Projects to queries, keys and values, attends in `heads` slices, and projects the result.

    With `causal`, no step sees a later one. None sees the padding of `Sequences`. A call may add:

    - `memory` (N, S, F): what the keys and values are made from, instead of x
    - `padding_mask` (N, S): true for the steps that no query may see
    - `mask`: as for `ops.scaled_dot_product_attention`; (T, S), (N, T, S) or (N, heads, T, S)

    >>> MultiHeadAttention(4)(x, padding_mask=ids == 0)
    """

    def __init__(
        self,
        heads: int,
        causal: bool = False,
        dropout: float = 0.0,
        init: Any = None,
        name: str | None = None,
    ) -> None:
        super().__init__(dropout, init, name)
        self.heads, self.causal = _count(self, "heads", heads), causal

    def build(self, in_shape: Shape) -> None:
        width = _width(in_shape)
        if width % self.heads:
            raise ValueError(f"{self.heads} heads do not divide the width {width}")
        super().build(in_shape)
        self.W_query, self.b_query = self.projection(width, width)
        self.W_key, self.b_key = self.projection(width, width)
        self.W_value, self.b_value = self.projection(width, width)
        self.W_out, self.b_out = self.projection(width, width)

    def forward(
        self,
        x: Tensor,
        memory: Operand | None = None,
        padding_mask: Operand | None = None,
        mask: Operand | None = None,
    ) -> Tensor:
        source = x if memory is None else as_tensor(memory)

        def in_heads(steps: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            shape = (*steps.shape[:2], self.heads, len(weight) // self.heads)
            return ops.linear(steps, weight, bias).reshape(shape)

        y = attend(
            in_heads(x, self.W_query, self.b_query),
            in_heads(source, self.W_key, self.b_key),
            in_heads(source, self.W_value, self.b_value),
            self._joint_mask(source, padding_mask, mask),
            is_causal=self.causal,
            keep=self.keep,
            state=self.random_state,
            heads_first=False,
        )
        return ops.linear(y.reshape(x.shape), self.W_out, self.b_out)

    def _joint_mask(
        self, source: Tensor, padding: Operand | None, mask: Operand | None
    ) -> Tensor | None:
        hidden = [] if mask is None else [additive_mask(mask, source)]
        hidden = [m[:, None] if m.ndim == 3 else m[(None,) * (4 - m.ndim)] for m in hidden]
        if source.lengths is not None:
            real = real_steps(source.lengths, source.shape[1])
            hidden.append(additive_mask(real, source)[:, None, None])
        if padding is not None:
            padding = as_tensor(padding)
            if padding.shape != source.shape[:2] or padding.dtype != BOOL:
                raise ValueError(
                    f"layer '{self.label}': padding_mask holds {source.shape[:2]} booleans, true "
                    f"at padding, not {padding.value}"
                )
            hidden.append(additive_mask(~padding, source)[:, None, None])
        return sum(hidden[1:], hidden[0]) if hidden else None


class TransformerBlock(_Sublayer):
    """x + attention(norm(x)), and then x + W_down activation(W_up norm(x)), with biases.

    `hidden` is the size between W_up and W_down, by default four times the width, and `activation`
    is `GELU()` by default. With `norm_first=False`, each norm follows its sum instead. A call may
    add the `padding_mask` and the `mask` of `MultiHeadAttention`.
    """

    def __init__(
        self,
        heads: int,
        hidden: int | None = None,
        causal: bool = False,
        dropout: float = 0.0,
        activation: Callable[[Tensor], Tensor] | None = None,
        norm_first: bool = True,
        eps: float = 1e-5,
        init: Any = None,
        name: str | None = None,
    ) -> None:
        super().__init__(dropout, init, name)
        self.hidden = None if hidden is None else _count(self, "hidden", hidden)
        self.activation, self.norm_first = activation or GELU(), norm_first
        self.norm1 = LayerNorm(eps, _part(name, "norm1"))
        self.attention = MultiHeadAttention(heads, causal, dropout, init, _part(name, "attention"))
        self.norm2 = LayerNorm(eps, _part(name, "norm2"))

    def build(self, in_shape: Shape) -> None:
        width = _width(in_shape)
        super().build(in_shape)
        self.W_up, self.b_up = self.projection(self.hidden or 4 * width, width)
        self.W_down, self.b_down = self.projection(width, len(self.W_up))

    def forward(
        self, x: Tensor, padding_mask: Operand | None = None, mask: Operand | None = None
    ) -> Tensor:
        def attention(steps: Tensor) -> Tensor:
            return self.attention(steps, padding_mask=padding_mask, mask=mask)

        def feed_forward(steps: Tensor) -> Tensor:
            hidden = self.activation(ops.linear(steps, self.W_up, self.b_up))
            return ops.linear(hidden, self.W_down, self.b_down)

        for branch, norm in ((attention, self.norm1), (feed_forward, self.norm2)):
            if self.norm_first:
                x = x + self.dropped(branch(norm(x)))
            else:
                x = norm(x + self.dropped(branch(x)))
        return x


class GPT(_Sublayer):
    """GPT-2's architecture: from token ids (N, T) to logits (N, T, vocab_size) for the next ones.

    The token embedding W (vocab_size, width) is also the weight of the output, unless `tied` is
    false: then that is W_head.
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
    ) -> None:
        super().__init__(dropout, init, name)
        self.tied = tied
        self.vocab_size = _count(self, "vocab_size", vocab_size)
        self.width = _count(self, "width", width)
        self.positions = PositionEmbedding(max_length, dropout, init, _part(name, "positions"))
        settings = heads, hidden, True, dropout, activation, True, eps, init
        self.blocks = [
            TransformerBlock(*settings, name=_part(name, f"block{i}"))
            for i in range(_count(self, "depth", depth))
        ]
        self.norm = LayerNorm(eps, _part(name, "norm"))

    def build(self, in_shape: Shape) -> None:
        if len(in_shape) != 1:
            raise ValueError(f"it takes token ids of (samples, steps), not samples of {in_shape}")
        self.W = self.matrix(self.vocab_size, self.width)
        if not self.tied:
            self.W_head = self.matrix(self.vocab_size, self.width)

    def features(self, ids: Tensor) -> Tensor:
        """What the logits are computed from: (N, T, width)."""
        x = self.positions(ops.embedding(whole_ids(ids) if is_float(ids.dtype) else ids, self.W))
        for block in self.blocks:
            x = block(x)
        return self.norm(x)

    def forward(self, x: Tensor) -> Tensor:
        return ops.linear(self.features(x), self.W if self.tied else self.W_head)

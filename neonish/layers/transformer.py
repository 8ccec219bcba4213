"""The layers of a transformer. They take sequences (N, T, F), and F is called the width.

Weights are (outputs, inputs), by default normal with deviation 0.02, and biases start at 0.
`dropout` is the probability of dropping, and training makes up for it, as in PyTorch.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from neonish import autograd, ops
from neonish.core.dtypes import BOOL
from neonish.core.layout import Shape
from neonish.core.tensor import Tensor
from neonish.initializers import Gaussian
from neonish.layers.base import Layer
from neonish.layers.initial_values import initial_blocks, matrix_type
from neonish.layers.norm import channel_count
from neonish.layers.random_streams import new_random_state
from neonish.layers.sample_norm import RMSNorm
from neonish.layers.weights import applies_adapters, leading_rows, look_up, project
from neonish.ops.attention import additive_mask, attend
from neonish.ops.operands import Operand, as_tensor
from neonish.ops.random import drop
from neonish.ops.sequences import real_steps
from neonish.transforms.gelu import GELU

PROJECTIONS = ("query", "key", "value", "out", "gate", "up", "down")


def _width(in_shape: Shape) -> int:
    if not isinstance(in_shape, tuple) or len(in_shape) != 2:
        raise ValueError(f"it takes sequences of (steps, features), not samples of {in_shape}")
    return in_shape[1]


def part_name(name: str | None, part: str) -> str | None:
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


NORMS: dict[str, Callable[[float, str | None], Layer]] = {"layer": LayerNorm, "rms": RMSNorm}


class TransformerPart(Layer):
    """What the parts of a transformer share: their initial weights, and dropout."""

    random_state: Tensor | None = None

    def __init__(
        self, dropout: float, init: Any, name: str | None, bias: bool | Sequence[str] = True
    ) -> None:
        kind = type(self).__name__
        if not 0 <= dropout < 1:
            raise ValueError(f"{kind}: dropout is a probability below 1, not {dropout}")
        if not isinstance(bias, bool) and not set(bias) <= set(PROJECTIONS):
            raise ValueError(f"{kind}: bias is True, False or some of {PROJECTIONS}, not {bias!r}")
        super().__init__(name)
        self.dropout, self.init = dropout, init
        self._biased = PROJECTIONS if bias is True else tuple(bias or ())

    def count(self, name: str, value: Any) -> int:
        if not isinstance(value, numbers.Integral) or value < 1:
            kind = type(self).__name__
            raise ValueError(f"{kind}: {name} must be a positive whole number, not {value!r}")
        return int(value)

    def require_positions(self, steps: int, known: int) -> None:
        if steps > known:
            raise ValueError(
                f"layer '{self.label}': it knows {known} positions, and the sequences have "
                f"{steps} steps"
            )

    def build(self, in_shape: Shape) -> None:
        self.random_state = new_random_state(self)

    def matrix(self, rows: int, columns: int) -> Tensor:
        init = Gaussian(0, 0.02) if self.init is None else self.init
        shape, stored = (rows, columns), matrix_type()
        blocks = initial_blocks(self, shape, init)
        return self._parameter_of(shape, blocks if stored is None else (), stored)

    def projection(self, name: str, outputs: int, inputs: int) -> tuple[Tensor, Tensor | None]:
        weight = self.matrix(outputs, inputs)
        return weight, self.parameter(outputs, 0) if name in self._biased else None

    @property
    def keep(self) -> float:
        return 1 - self.dropout if autograd.is_training() else 1

    def dropped(self, x: Tensor) -> Tensor:
        assert self.random_state is not None
        return x if self.keep == 1 else drop(x, self.keep, 1 / self.keep, self.random_state)


class PositionEmbedding(TransformerPart):
    """Adds row t of the learned W (max_length, F) to step t, or a call's rows `positions`."""

    def __init__(
        self, max_length: int, dropout: float = 0.0, init: Any = None, name: str | None = None
    ) -> None:
        super().__init__(dropout, init, name)
        self.max_length = self.count("max_length", max_length)

    def build(self, in_shape: Shape) -> None:
        super().build(in_shape)
        self.W = self.matrix(self.max_length, _width(in_shape))

    @applies_adapters
    def forward(self, x: Tensor, positions: Tensor | None = None) -> Tensor:
        self.require_positions(x.shape[1], self.max_length)
        if positions is None:
            return self.dropped(x + leading_rows(self, "W", x.shape[1]))
        return self.dropped(x + look_up(self, "W", ops.maximum(positions, 0)))  # padding may be -1


class KVCache(Protocol):
    """Keeps the keys and values of earlier steps, for each attention layer."""

    def attend(self, layer: MultiHeadAttention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Store k and v (N, T, kv_heads, D), and attend with q (N, T, heads, D) to all so far."""


class MultiHeadAttention(TransformerPart):
    """Projects to queries, keys and values, attends in `heads` slices, and projects the result.

    With `causal`, no step sees a later one. None sees the padding of `Sequences`. A call may add:

    - `memory` (N, S, F): what the keys and values are made from, instead of x
    - `padding_mask` (N, S): true for the steps that no query may see
    - `mask`: as for `ops.scaled_dot_product_attention`; (T, S), (N, T, S) or (N, heads, T, S)
    - `positions` (T,) or (N, T): of the steps, for `rotary`

    Args:
        kv_heads: fewer heads of keys and values, each of which serves a run of the queries' heads.
        head_size: by default the width divided by `heads`.
        rotary: the `base` of `ops.rotary` for the queries and keys, or its `frequencies`.
        bias: True, False, or the names of those projections that have one: "query", "key",
            "value" and "out".

    >>> MultiHeadAttention(4)(x, padding_mask=ids == 0)
    """

    def __init__(
        self,
        heads: int,
        causal: bool = False,
        dropout: float = 0.0,
        init: Any = None,
        name: str | None = None,
        *,
        kv_heads: int | None = None,
        head_size: int | None = None,
        rotary: float | Sequence[float] | None = None,
        bias: bool | Sequence[str] = True,
    ) -> None:
        super().__init__(dropout, init, name, bias)
        self.heads, self.causal, self.rotary = self.count("heads", heads), causal, rotary
        self._kv_heads = None if kv_heads is None else self.count("kv_heads", kv_heads)
        self._head_size = None if head_size is None else self.count("head_size", head_size)
        if self.heads % self.kv_heads:
            raise ValueError(f"MultiHeadAttention: {heads} heads cannot share {kv_heads} kv_heads")

    @property
    def kv_heads(self) -> int:
        """The number of heads of the keys and values."""
        return self._kv_heads or self.heads

    @property
    def head_size(self) -> int:
        """The features of one head, once the layer is built."""
        return self._head_size or self.in_shape[-1] // self.heads

    def build(self, in_shape: Shape) -> None:
        width = _width(in_shape)
        if width % self.heads and not self._head_size:
            raise ValueError(f"{self.heads} heads do not divide the width {width}")
        super().build(in_shape)
        size = self._head_size or width // self.heads
        self.W_query, self.b_query = self.projection("query", self.heads * size, width)
        self.W_key, self.b_key = self.projection("key", self.kv_heads * size, width)
        self.W_value, self.b_value = self.projection("value", self.kv_heads * size, width)
        self.W_out, self.b_out = self.projection("out", width, self.heads * size)

    @applies_adapters
    def forward(
        self,
        x: Tensor,
        memory: Operand | None = None,
        padding_mask: Operand | None = None,
        mask: Operand | None = None,
        *,
        positions: Tensor | None = None,
        cache: KVCache | None = None,
    ) -> Tensor:
        source = x if memory is None else as_tensor(memory)

        def in_heads(steps: Tensor, name: str, bias: Tensor | None, heads: int) -> Tensor:
            y = project(self, name, steps, bias)
            return y.reshape(*steps.shape[:2], heads, y.shape[2] // heads)

        q = self._rotated(in_heads(x, "W_query", self.b_query, self.heads), positions)
        k = self._rotated(in_heads(source, "W_key", self.b_key, self.kv_heads), positions)
        v = in_heads(source, "W_value", self.b_value, self.kv_heads)
        if cache is not None:
            y = cache.attend(self, q, k, v)
        else:
            if (group := self.heads // self.kv_heads) > 1:
                k, v = ops.repeat(k, group, 2), ops.repeat(v, group, 2)
            y = attend(
                q,
                k,
                v,
                self._joint_mask(source, padding_mask, mask),
                is_causal=self.causal,
                keep=self.keep,
                state=self.random_state,
                heads_first=False,
            )
        y = y.reshape(*y.shape[:2], y.shape[2] * y.shape[3])
        return project(self, "W_out", y, self.b_out)

    def _rotated(self, x: Tensor, positions: Tensor | None) -> Tensor:
        if self.rotary is None:
            return x
        if isinstance(self.rotary, (int, float)):
            return ops.rotary(x, positions, self.rotary, axis=1)
        return ops.rotary(x, positions, axis=1, frequencies=self.rotary)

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


class TransformerBlock(TransformerPart):
    """x + attention(norm(x)), and then x + W_down activation(W_up norm(x)), with biases.

    `hidden` is the size between W_up and W_down, by default four times the width, and `activation`
    is `GELU()` by default. With `norm_first=False`, each norm follows its sum instead. A call may
    add the `padding_mask`, `mask` and `positions` of `MultiHeadAttention`, and with `first_only`
    it computes the first step alone.

    Args:
        norm: "layer" for `LayerNorm`, or "rms" for `RMSNorm`.
        gated: the feed-forward network is W_down (activation(W_gate x) * W_up x), as in Llama.
        bias: True, False, or the names of those projections that have one: "query", "key",
            "value", "out", "gate", "up" and "down".
        attention_dropout: that of the attention weights, by default `dropout`.
        drop_attention_output: if false, `dropout` follows only the feed-forward network.
        kv_heads, head_size, rotary: see `MultiHeadAttention`.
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
        *,
        norm: str = "layer",
        gated: bool = False,
        bias: bool | Sequence[str] = True,
        attention_dropout: float | None = None,
        drop_attention_output: bool = True,
        kv_heads: int | None = None,
        head_size: int | None = None,
        rotary: float | Sequence[float] | None = None,
    ) -> None:
        if norm not in NORMS:
            raise ValueError(f"TransformerBlock: norm is 'layer' or 'rms', not {norm!r}")
        super().__init__(dropout, init, name, bias)
        self.hidden = None if hidden is None else self.count("hidden", hidden)
        self.activation, self.norm_first = activation or GELU(), norm_first
        self.gated, self.drop_attention_output = gated, drop_attention_output
        self.norm1 = NORMS[norm](eps, part_name(name, "norm1"))
        self.attention = MultiHeadAttention(
            heads,
            causal,
            dropout if attention_dropout is None else attention_dropout,
            init,
            part_name(name, "attention"),
            kv_heads=kv_heads,
            head_size=head_size,
            rotary=rotary,
            bias=bias,
        )
        self.norm2 = NORMS[norm](eps, part_name(name, "norm2"))

    def build(self, in_shape: Shape) -> None:
        width = _width(in_shape)
        hidden = self.hidden or 4 * width
        super().build(in_shape)
        if self.gated:
            self.W_gate, self.b_gate = self.projection("gate", hidden, width)
        self.W_up, self.b_up = self.projection("up", hidden, width)
        self.W_down, self.b_down = self.projection("down", width, hidden)

    @applies_adapters
    def forward(
        self,
        x: Tensor,
        padding_mask: Operand | None = None,
        mask: Operand | None = None,
        *,
        first_only: bool = False,
        **step: Any,
    ) -> Tensor:
        steps = self.norm1(x) if self.norm_first else x
        if first_only:
            x, y = x[:, :1], self.attention(steps[:, :1], steps, padding_mask, mask, **step)
        else:
            y = self.attention(steps, padding_mask=padding_mask, mask=mask, **step)
        x = x + (self.dropped(y) if self.drop_attention_output else y)
        if self.norm_first:
            return x + self._feed_forward(self.norm2(x))
        x = self.norm1(x)
        return self.norm2(x + self._feed_forward(x))

    def _feed_forward(self, x: Tensor) -> Tensor:
        if self.gated:
            gate = self.activation(project(self, "W_gate", x, self.b_gate))
            hidden = gate * project(self, "W_up", x, self.b_up)
        else:
            hidden = self.activation(project(self, "W_up", x, self.b_up))
        return self.dropped(project(self, "W_down", hidden, self.b_down))

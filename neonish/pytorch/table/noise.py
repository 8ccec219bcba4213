"""Random ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from neonish import ops
from neonish.core.tensor import Tensor
from neonish.ops.random import draw
from neonish.pytorch.table.entries import (
    Translation,
    add_all,
    overloads,
    replaced,
    require,
)


def _dropout(x: Tensor, p: float, train: bool) -> Tensor:
    require(train and 0 < p < 1 and x.size, "dropout that draws nothing")
    return ops.dropout(x, p)


def _bernoulli(x: Tensor, p: float, generator: Any) -> Tensor:
    require(generator is None, "a generator of its own")
    return draw("random_mask", x.backend.random_state, x.shape, threshold=round(p * 2**32))


def _bernoulli_of_each(p: Tensor, generator: Any) -> Tensor:
    require(generator is None, "a generator of its own")
    return replaced(p, ops.bernoulli(p))


def _noise(function: Translation, x: Tensor, scale: float, shift: float, generator: Any) -> Tensor:
    require(generator is None, "a generator of its own")
    return replaced(x, function(x.shape) * scale + shift)


_RANDOM: dict[str, Translation] = {
    "dropout": _dropout,
    "bernoulli.p": _bernoulli,
    "bernoulli": _bernoulli_of_each,
    "uniform": lambda x, low, high, generator: _noise(ops.rand, x, high - low, low, generator),
    "normal_functional": lambda x, mean, std, generator: _noise(ops.randn, x, std, mean, generator),
    "rand": lambda shape, dtype, layout, device, pinned: ops.rand(shape),
    "randn": lambda shape, dtype, layout, device, pinned: ops.randn(shape),
    "rand_like": lambda x, dtype, layout, device, pinned, order: ops.rand(x.shape),
    "randn_like": lambda x, dtype, layout, device, pinned, order: ops.randn(x.shape),
}
add_all(_RANDOM)


def draws(op: Any, arguments: Sequence[Any]) -> bool:
    """True if the translation of this call draws random numbers."""
    if op is torch.ops.aten.scaled_dot_product_attention.default:
        return arguments[4] > 0
    return op in RANDOM


RANDOM = frozenset(overloads(" ".join(_RANDOM)))

"""The activation of transformers."""

from __future__ import annotations

from neonish import ops
from neonish.core.tensor import Tensor
from neonish.transforms.activation import Transform


class GELU(Transform):
    """x * P(Z <= x) for a standard normal Z, or with "tanh" the approximation that GPT-2 uses."""

    def __init__(self, approximate: str = "none", name: str | None = None) -> None:
        if approximate not in ("none", "tanh"):
            raise ValueError(f"GELU: approximate is 'none' or 'tanh', not {approximate!r}")
        super().__init__(name)
        self.approximate = approximate

    def __call__(self, x: Tensor) -> Tensor:
        return ops.gelu(x, self.approximate)

"""Windows over the steps of (N, T, F), whose results do not depend on a row's padding."""

from __future__ import annotations

from typing import Any, NamedTuple

from neonish import ops
from neonish.core.layout import Shape
from neonish.core.tensor import Tensor
from neonish.layers.geometry import same_padding
from neonish.ops.operands import refuse
from neonish.ops.sequences import real_steps


class StepWindows(NamedTuple):
    span: int
    stride: int
    padding: int | str  # on each side, or "same" or "causal"
    ceil_mode: bool = False

    @classmethod
    def of(
        cls, x: Tensor, span: Shape, stride: Shape, padding: Shape | str, ceil_mode: bool = False
    ) -> StepWindows:
        """For the sequences `x`, from a layer's sizes, which have one entry each."""
        margin = padding if isinstance(padding, str) else padding[0]
        if x.ndim != 3:
            raise refuse("a 1-D window", f"it needs sequences (N, T, F), not {x.shape}")
        if min(*span, *stride) < 1 or (not isinstance(margin, str) and margin < 0):
            problem = f"the span {span} and stride {stride} are positive, and the padding {padding}"
            raise refuse("a 1-D window", f"{problem} is at least 0")
        return cls(span[0], stride[0], margin, ceil_mode)

    def count(self, steps: Any) -> Any:
        """How many windows a sequence has, for an int or a tensor of lengths. It may be below 1."""
        if isinstance(self.padding, str):
            return (steps + self.stride - 1) // self.stride
        reach = self.span
        if self.ceil_mode:  # a window may be cut short, but must start before the sequence ends
            reach = max(self.span - self.stride, self.padding) + 1
        return (steps + 2 * self.padding - reach + self.stride) // self.stride

    def lengths(self, x: Tensor) -> Tensor | None:
        """The result's lengths. A row that is empty, or shorter than a window, has no steps."""
        if x.lengths is None:
            return None
        return ops.where(x.lengths == 0, 0, ops.maximum(self.count(x.lengths), 0))

    def padded(self, x: Tensor, lengths: Tensor | None, fill: float = 0) -> Tensor:
        """`x` as (N, F, steps), with each row's valid steps padded by `fill` for the windows."""
        steps = x.shape[1]
        if self.count(steps) < 1:
            raise refuse(
                "a 1-D window",
                f"{self.span} steps do not fit into sequences of {steps}; try padding='same'",
            )
        covered = (self.count(steps) - 1) * self.stride + self.span
        if lengths is not None:
            x = ops.where(real_steps(lengths, steps, 3), x, fill)
        x = x.transpose(0, 2, 1)

        def shifted(before: int) -> Tensor:
            widths = [(0, 0), (0, 0), (before, max(covered - steps - before, 0))]
            return ops.pad(x, widths, constant_values=fill)[:, :, :covered]

        if lengths is None:
            return shifted(self._before(steps))
        # With a stride, "same" puts more or less before a row, by the remainder of its length.
        y, remainders = shifted(self._before(1)), ((lengths - 1) % self.stride).reshape(-1, 1, 1)
        for r in range(1, self.stride):
            if self._before(r + 1) != self._before(r):
                y = ops.where(remainders >= r, shifted(self._before(r + 1)), y)
        return y

    def _before(self, steps: int) -> int:
        if self.padding == "same":
            return same_padding(steps, self.span, self.stride)[0]
        return self.span - 1 if isinstance(self.padding, str) else self.padding


def as_sequences(y: Tensor, lengths: Tensor | None) -> Tensor:
    """(N, F, T) as (N, T, F), with zeros after each row's `lengths`."""
    y = y.transpose(0, 2, 1)
    if lengths is not None:
        y = ops.where(real_steps(lengths, y.shape[1], 3), y, 0)
        y.lengths = lengths
    return y

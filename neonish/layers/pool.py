"""The pooling layer."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from neonish import ops
from neonish.core.layout import Shape, ceil_div
from neonish.core.tensor import Tensor
from neonish.layers.base import Layer
from neonish.layers.geometry import Spacing, margins, same_padding, spacing
from neonish.layers.step_windows import StepWindows, as_sequences
from neonish.ops.operands import floats, refuse


class Pooling(Layer):
    """The maximum or the mean ("avg") of each window. Padding is never picked and never counted.

    `fshape` is an int, (R, S), (T, R, S), a dict with those letters, or "all" for the whole map.
    The stride is the window's size unless it is given. The keys J, `str_c` and `pad_c` pool across
    channels. `compat_mode`, by default the backend's, rounds sizes up if it is "caffe".
    `padding="same"` makes a side X into ceil(X / stride). Sequences (N, T, F) are pooled over their
    real steps, and "all" makes them (N, F).
    """

    def __init__(
        self,
        fshape: int | str | Sequence[int] | Mapping[str, int],
        op: str = "max",
        strides: Spacing = None,
        padding: Spacing | str = None,
        name: str | None = None,
        compat_mode: str | None = None,
    ) -> None:
        if op not in ("max", "avg"):
            raise ValueError(f"Pooling: op is 'max' or 'avg', not {op!r}")
        super().__init__(name)
        self.fshape, self.op, self.strides, self.padding = fshape, op, strides, padding
        self.compat_mode = compat_mode

    def build(self, in_shape: Shape) -> None:
        if len(in_shape) not in (2, 3, 4):
            raise ValueError(
                f"pooling needs samples of (T, F), (C, H, W) or (C, D, H, W), not {in_shape}"
            )
        window = self._window(in_shape[1:] if in_shape[2:] else in_shape[:1])
        margins(self.padding, len(window))

    def _window(self, sizes: Shape) -> Shape:
        given: Any = self.fshape
        if isinstance(given, numbers.Integral):
            given = (given, given)[: len(sizes)]
        elif isinstance(given, Mapping):
            given = [given.get(letter, 1) for letter in "TRS"[-len(sizes) :]]
        elif given == "all":
            given = sizes
        if isinstance(given, str) or not min(len(sizes), 2) <= len(given) <= len(sizes):
            raise ValueError(f"the window {self.fshape!r} does not suit a map of {sizes}")
        return (1,) * (len(sizes) - len(given)) + tuple(given)

    def forward(self, x: Tensor) -> Tensor:
        window = self._window(x.shape[1:2] if x.ndim == 3 else x.shape[2:])
        stride, padding = spacing(self.strides, "str", window), margins(self.padding, len(window))
        rounds_up = (self.compat_mode or self.be.compat_mode) == "caffe"
        depth = _entry(self.fshape, "J", 1)
        step, margin = _entry(self.strides, "str_c", depth), _entry(self.padding, "pad_c", 0)
        keeps_channels = (depth, step, margin) == (1, 1, 0)
        if x.ndim == 3:
            if not keeps_channels:
                raise refuse("Pooling", "sequences are pooled over their steps, not their features")
            if isinstance(self.fshape, str):  # one window, which starts at each row's first step
                padding = (0,)
            return self._over_steps(x, StepWindows.of(x, window, stride, padding, rounds_up))
        if isinstance(padding, str):
            y = self._same(x, window, stride)
        else:
            y = self._pool(x, window, stride, padding, rounds_up)
        if keeps_channels:
            return y
        channels_as_rows = y.reshape(len(y), 1, y.shape[1], -1)
        pooled = self._pool(channels_as_rows, (depth, 1), (step, 1), (margin, 0), rounds_up)
        return pooled.reshape(len(y), -1, *y.shape[2:])

    def _same(self, x: Tensor, window: Shape, stride: Shape) -> Tensor:
        """ "same" padding. The ops pad both sides equally, and `ceil_mode` adds the odd last cell.

        With stride 1 nothing is rounded: both sides get that cell, and the first window is dropped.
        """
        sides = map(same_padding, x.shape[2:], window, stride)
        padding = tuple(pair[step == 1] for pair, step in zip(sides, stride, strict=True))
        y = self._pool(x, window, stride, padding, ceil_mode=True)
        counts = map(ceil_div, x.shape[2:], stride)
        return y[(..., *(slice(-count, None) for count in counts))]

    def _over_steps(self, x: Tensor, windows: StepWindows) -> Tensor:
        if not isinstance(windows.padding, str) and windows.padding >= windows.span:
            raise refuse("Pooling", f"with padding {windows.padding}, a window is all padding")

        def pooled(values: Tensor, fill: float) -> Tensor:
            row = windows.padded(values, x.lengths, fill)[:, :, None]  # an image, 1 pixel high
            return self._pool(row, (1, windows.span), (1, windows.stride), (0, 0))[:, :, 0]

        (values,) = floats(x)
        if self.op == "max":
            y = pooled(values, -math.inf)
        else:
            real_share = pooled(ops.full((*x.shape[:2], 1), 1, values.dtype), 0)
            y = pooled(values, 0) / ops.where(real_share == 0, 1, real_share)
        if not isinstance(self.fshape, str):
            return as_sequences(y, windows.lengths(x))
        return y[:, :, 0] if x.lengths is None else ops.where(x.lengths[:, None] > 0, y[:, :, 0], 0)

    def _pool(
        self, x: Tensor, window: Shape, stride: Shape, padding: Shape, ceil_mode: bool = False
    ) -> Tensor:
        if self.op == "max":
            largest = ops.max_pool3d if x.ndim == 5 else ops.max_pool2d
            return largest(x, window, stride, padding, ceil_mode=ceil_mode)
        mean = ops.avg_pool3d if x.ndim == 5 else ops.avg_pool2d
        return mean(x, window, stride, padding, ceil_mode, count_include_pad=False)


def _entry(given: Any, key: str, default: int) -> int:
    return given.get(key, default) if isinstance(given, Mapping) else default

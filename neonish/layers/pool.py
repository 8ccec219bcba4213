"""The pooling layer."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from neonish import ops
from neonish.core.layout import Shape
from neonish.core.tensor import Tensor
from neonish.layers.base import Layer
from neonish.layers.geometry import Spacing, spacing


class Pooling(Layer):
    """The maximum or the mean ("avg") of each window. Padding is never picked and never counted.

    `fshape` is an int, (R, S), (T, R, S), a dict with those letters, or "all" for the whole map.
    The stride is the window's size unless it is given. The keys J, `str_c` and `pad_c` pool across
    channels. `compat_mode`, by default the backend's, rounds sizes up if it is "caffe".
    """

    def __init__(
        self,
        fshape: int | str | Sequence[int] | Mapping[str, int],
        op: str = "max",
        strides: Spacing = None,
        padding: Spacing = None,
        name: str | None = None,
        compat_mode: str | None = None,
    ) -> None:
        if op not in ("max", "avg"):
            raise ValueError(f"Pooling: op is 'max' or 'avg', not {op!r}")
        super().__init__(name)
        self.fshape, self.op, self.strides, self.padding = fshape, op, strides, padding
        self.compat_mode = compat_mode

    def build(self, in_shape: Shape) -> None:
        if len(in_shape) not in (3, 4):
            raise ValueError(f"pooling needs samples of (C, H, W) or (C, D, H, W), not {in_shape}")
        self._window(in_shape[1:])

    def _window(self, sizes: Shape) -> Shape:
        given: Any = self.fshape
        if isinstance(given, numbers.Integral):
            given = given, given
        elif isinstance(given, Mapping):
            given = [given.get(letter, 1) for letter in "TRS"[-len(sizes) :]]
        elif given == "all":
            given = sizes
        if isinstance(given, str) or not 2 <= len(given) <= len(sizes):
            raise ValueError(f"the window {self.fshape!r} does not suit a map of {sizes}")
        return (1,) * (len(sizes) - len(given)) + tuple(given)

    def forward(self, x: Tensor) -> Tensor:
        window = self._window(x.shape[2:])
        stride = spacing(self.strides, "str", window)
        padding = spacing(self.padding, "pad", (0,) * len(window))
        y = self._pool(x, window, stride, padding)
        depth = _entry(self.fshape, "J", 1)
        step, margin = _entry(self.strides, "str_c", depth), _entry(self.padding, "pad_c", 0)
        if (depth, step, margin) == (1, 1, 0):
            return y
        channels_as_rows = y.reshape(len(y), 1, y.shape[1], -1)
        pooled = self._pool(channels_as_rows, (depth, 1), (step, 1), (margin, 0))
        return pooled.reshape(len(y), -1, *y.shape[2:])

    def _pool(self, x: Tensor, window: Shape, stride: Shape, padding: Shape) -> Tensor:
        ceil_mode = (self.compat_mode or self.be.compat_mode) == "caffe"
        if self.op == "max":
            largest = ops.max_pool3d if x.ndim == 5 else ops.max_pool2d
            return largest(x, window, stride, padding, ceil_mode=ceil_mode)
        mean = ops.avg_pool3d if x.ndim == 5 else ops.avg_pool2d
        return mean(x, window, stride, padding, ceil_mode, count_include_pad=False)


def _entry(given: Any, key: str, default: int) -> int:
    return given.get(key, default) if isinstance(given, Mapping) else default

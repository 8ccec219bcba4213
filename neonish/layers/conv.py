"""Convolutional layers."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from neonish import ops
from neonish.core.layout import Shape
from neonish.core.tensor import Tensor
from neonish.initializers import Initializer, Kaiming
from neonish.layers.base import Layer
from neonish.layers.compound import CompoundLayer, bias_initializer
from neonish.layers.dense import Bias
from neonish.layers.geometry import Spacing, margins, same_padding, spacing, span_of
from neonish.layers.initial_values import transposed
from neonish.layers.norm import channel_count
from neonish.layers.step_windows import StepWindows, as_sequences
from neonish.ops.sequences import without_padding

FilterShape = Sequence[int] | Mapping[str, int]


class Convolution(Layer):
    """Cross-correlation with zero padding, of (N, C, H, W), (N, C, D, H, W) or sequences (N, T, F).

    `fshape` is (R, S, K): the window's height and width, and the number of filters. For three
    dimensions it is (T, R, S, K), and over the steps of sequences (S, K). W is (K, C / groups, R,
    S), by default from He's normal for the fan-in. `padding="same"` makes a side X into
    ceil(X / stride), with an odd zero at the end; for sequences, "causal" puts all in front.
    `bsum` and `parallelism` are neon's hints, and change no result.
    """

    weight_bias: Tensor | None = None

    def __init__(
        self,
        fshape: FilterShape,
        strides: Spacing = None,
        padding: Spacing | str = None,
        dilation: Spacing = None,
        init: Any = None,
        bsum: bool = False,
        name: str | None = None,
        parallelism: str = "Data",
        groups: int = 1,
    ) -> None:
        if groups < 1 or groups % 1:
            raise ValueError(f"groups must be a positive whole number, not {groups!r}")
        super().__init__(name)
        self.fshape, self.init, self.groups = fshape, init, groups
        self.strides, self.padding, self.dilation = strides, padding, dilation
        self.geometry(ndim=1)

    def geometry(self, ndim: int) -> tuple[Shape, int, dict[str, Any]]:
        """The window, the filter count and the op's keywords, for at least `ndim` spatial axes."""
        sizes: Any = self.fshape
        if isinstance(sizes, Mapping):
            sizes = [sizes.get("T", 1)] * (ndim > 2) + [sizes.get(letter, 0) for letter in "RSK"]
        if not isinstance(sizes, Sequence) or len(sizes) not in (2, 3, 4) or min(sizes) < 1:
            raise ValueError(
                f"fshape is (S, K), (R, S, K) or (T, R, S, K), all positive, not {self.fshape}"
            )
        *taps, filters = [1] * (ndim > 2 and len(sizes) == 3) + list(sizes)
        keywords = {
            "stride": spacing(self.strides, "str", (1,) * len(taps)),
            "padding": margins(self.padding, len(taps)),
            "dilation": spacing(self.dilation, "dil", (1,) * len(taps)),
            "groups": self.groups,
        }
        return tuple(taps), filters, keywords

    def build(self, in_shape: Shape) -> None:
        taps, filters = self.checked_geometry(in_shape)
        self.W = self.filters(filters, channel_count(in_shape) // self.groups, taps)

    def checked_geometry(self, in_shape: Shape) -> tuple[Shape, int]:
        taps, filters, _ = self.geometry(max(len(in_shape) - 1, 2))
        if len(in_shape) != len(taps) + 1:
            axes = f"channels, {len(taps)} spatial axes" if taps[1:] else "steps, features"
            hints = {
                1: "for flat rows, give the iterator an lshape",
                2: "over the steps of sequences, fshape is (S, K)",
            }
            hint = hints.get(len(in_shape), "fshape has a size for each axis, and then the filters")
            raise ValueError(f"a {taps} filter needs samples of ({axes}), not {in_shape}; {hint}")
        channels = channel_count(in_shape)
        if channels % self.groups or filters % self.groups:
            raise ValueError(
                f"{self.groups} groups do not divide {channels} and {filters} channels"
            )
        return taps, filters

    def filters(self, count: int, channels: int, taps: Shape) -> Tensor:
        """A (count, channels, *taps) parameter. Initializers see neon's matrix, its transpose."""
        init = Kaiming() if self.init is None else self.init
        shape = count, channels, *taps
        if not isinstance(init, Initializer) and np.shape(init) == shape:
            return self.parameter(shape, init)
        rows = transposed(self.initial_values((channels * math.prod(taps), count), init))
        return self._parameter_of(shape, [rows])

    def neon_matrices(self, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        matrices = super().neon_matrices(arrays)
        return {**matrices, "W": matrices["W"].T}

    def forward(self, x: Tensor) -> Tensor:
        taps, _, keywords = self.geometry(self.W.ndim - 2)
        padding, stride = keywords.pop("padding"), keywords["stride"]
        spans = tuple(map(span_of, taps, keywords["dilation"]))
        if self.W.ndim == 3:
            windows = StepWindows.of(x, spans, stride, padding)
            y = ops.conv1d(windows.padded(x, x.lengths), self.W, self.weight_bias, **keywords)
            return as_sequences(y, windows.lengths(x))
        if padding == "same":
            sides = list(map(same_padding, x.shape[2:], spans, stride))
            x = ops.pad(x, [(0, 0), (0, 0), *((0, after - before) for before, after in sides)])
            padding = [before for before, _ in sides]
        convolve = ops.conv3d if self.W.ndim == 5 else ops.conv2d
        return convolve(x, self.W, self.weight_bias, padding=padding, **keywords)


class Convolution_bias(Convolution):
    """A `Convolution` that adds `weight_bias` (K,), which starts at `bias`."""

    def __init__(
        self,
        fshape: FilterShape,
        strides: Spacing = None,
        padding: Spacing | str = None,
        dilation: Spacing = None,
        init: Any = None,
        bsum: bool = False,
        bias: Any = 0.0,
        name: str | None = None,
        parallelism: str = "Data",
        groups: int = 1,
    ) -> None:
        super().__init__(fshape, strides, padding, dilation, init, name=name, groups=groups)
        self.bias = bias

    def build(self, in_shape: Shape) -> None:
        super().build(in_shape)
        self.weight_bias = self.parameter(self.W.shape[0], self.bias)


class Deconvolution(Convolution):
    """The transpose of a `Convolution`: a side X becomes (X - 1) * stride - 2 * padding + span.

    The span is dilation * (R - 1) + 1. The last entry of `fshape` counts the output channels K. W
    is (C, K, R, S). With `padding="same"`, X becomes X * stride.
    """

    def __init__(
        self,
        fshape: FilterShape,
        strides: Spacing = None,
        padding: Spacing | str = None,
        dilation: Spacing = None,
        init: Any = None,
        bsum: bool = False,
        name: str | None = None,
    ) -> None:
        if padding == "causal":
            raise ValueError("a Deconvolution's padding is numbers, 'valid' or 'same'")
        super().__init__(fshape, strides, padding, dilation, init, name=name)

    def build(self, in_shape: Shape) -> None:
        taps, channels = self.checked_geometry(in_shape)
        self.W = self.filters(channel_count(in_shape), channels, taps)

    def forward(self, x: Tensor) -> Tensor:
        geometry = self.geometry(self.W.ndim - 2)[2]
        stride, padding, dilation = geometry["stride"], geometry["padding"], geometry["dilation"]
        if self.W.ndim > 3:
            return _spread(x, self.W, stride, padding, dilation)
        row = without_padding(x, x.lengths).transpose(0, 2, 1)[:, :, None]  # an image, 1 pixel high
        padding = padding if padding == "same" else (0, *padding)
        y = _spread(row, self.W[:, :, None], (1, *stride), padding, (1, *dilation))[:, :, 0]
        if x.lengths is None:
            return as_sequences(y, None)
        lengths = ops.maximum(y.shape[2] - (x.shape[1] - x.lengths) * stride[0], 0)
        return as_sequences(y, ops.where(x.lengths == 0, 0, lengths))


def _spread(x: Tensor, w: Tensor, stride: Shape, padding: Any, dilation: Shape) -> Tensor:
    transposed = ops.conv_transpose3d if w.ndim == 5 else ops.conv_transpose2d
    if padding != "same":
        return transposed(x, w, stride=stride, padding=padding, dilation=dilation)
    overlaps = np.subtract(list(map(span_of, w.shape[2:], dilation)), stride)
    before, gaps = (np.maximum(overlaps, 0) // 2).tolist(), np.maximum(-overlaps, 0).tolist()
    y = transposed(x, w, stride=stride, padding=before, output_padding=gaps, dilation=dilation)
    return y[(..., *(slice(size * step) for size, step in zip(x.shape[2:], stride, strict=True)))]


class Conv(CompoundLayer):
    """A convolution, a bias (if `bias` is an initializer) or `BatchNorm`, then an `Activation`.

    `bias=True` starts at zero. They are called `name`, `name_bnorm`, and `name_Rectlin` or the
    like.
    """

    def __init__(
        self,
        fshape: FilterShape,
        init: Any = None,
        strides: Spacing = None,
        padding: Spacing | str = None,
        dilation: Spacing = None,
        bias: Any = None,
        batch_norm: bool = False,
        activation: Callable[[Tensor], Tensor] | None = None,
        name: str | None = None,
        groups: int = 1,
    ) -> None:
        bias = bias_initializer(bias)
        common = fshape, strides, padding, dilation, init
        main = (
            Convolution(*common, name=name, groups=groups)
            if bias is None
            else Convolution_bias(*common, bias=bias, name=name, groups=groups)
        )
        super().__init__([main], bias, batch_norm, activation, name)


class Deconv(CompoundLayer):
    """A `Deconvolution`, a `Bias` or `BatchNorm`, then an `Activation`, named as in `Affine`."""

    def __init__(
        self,
        fshape: FilterShape,
        init: Any = None,
        strides: Spacing = None,
        padding: Spacing | str = None,
        dilation: Spacing = None,
        bias: Any = None,
        batch_norm: bool = False,
        activation: Callable[[Tensor], Tensor] | None = None,
        name: str | None = None,
    ) -> None:
        bias = bias_initializer(bias)
        layers: list[Layer] = [Deconvolution(fshape, strides, padding, dilation, init, name=name)]
        if bias is not None:
            layers.append(Bias(bias, name=name and f"{name}_bias"))
        super().__init__(layers, bias, batch_norm, activation, name)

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
from neonish.layers.geometry import Spacing, spacing

FilterShape = Sequence[int] | Mapping[str, int]


class Convolution(Layer):
    """Cross-correlation of (N, C, H, W) with zero padding, or of (N, C, D, H, W).

    `fshape` is (R, S, K): the window's height and width, and the number of filters. For three
    dimensions it is (T, R, S, K). W is (K, C / groups, R, S), by default from He's normal for the
    fan-in. `bsum` and `parallelism` are neon's hints, and change no result.
    """

    weight_bias: Tensor | None = None

    def __init__(
        self,
        fshape: FilterShape,
        strides: Spacing = None,
        padding: Spacing = None,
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
        self.geometry(ndim=2)

    def geometry(self, ndim: int) -> tuple[Shape, int, dict[str, Any]]:
        """The window, the filter count and the op's keywords, for at least `ndim` spatial axes."""
        sizes: Any = self.fshape
        if isinstance(sizes, Mapping):
            sizes = [sizes.get("T", 1)] * (ndim > 2) + [sizes.get(letter, 0) for letter in "RSK"]
        if not isinstance(sizes, Sequence) or len(sizes) not in (3, 4) or min(sizes) < 1:
            raise ValueError(
                f"fshape is (R, S, K) or (T, R, S, K), all positive, not {self.fshape}"
            )
        *taps, filters = [1] * (ndim + 1 - len(sizes)) + list(sizes)
        keywords = {
            "stride": spacing(self.strides, "str", (1,) * len(taps)),
            "padding": spacing(self.padding, "pad", (0,) * len(taps)),
            "dilation": spacing(self.dilation, "dil", (1,) * len(taps)),
            "groups": self.groups,
        }
        return tuple(taps), filters, keywords

    def build(self, in_shape: Shape) -> None:
        taps, filters = self.checked_geometry(in_shape)
        self.W = self.filters(filters, in_shape[0] // self.groups, taps)

    def checked_geometry(self, in_shape: Shape) -> tuple[Shape, int]:
        taps, filters, _ = self.geometry(max(len(in_shape) - 1, 2))
        if len(in_shape) != len(taps) + 1:
            raise ValueError(
                f"a {taps} filter needs samples of (channels, {len(taps)} spatial axes), not "
                f"{in_shape}; for flat rows, give the iterator an lshape"
            )
        if in_shape[0] % self.groups or filters % self.groups:
            raise ValueError(
                f"{self.groups} groups do not divide {in_shape[0]} and {filters} channels"
            )
        return taps, filters

    def filters(self, count: int, channels: int, taps: Shape) -> Tensor:
        """A (count, channels, *taps) parameter. Initializers see neon's matrix, its transpose."""
        init = Kaiming() if self.init is None else self.init
        shape = count, channels, *taps
        if not isinstance(init, Initializer) and np.shape(init) == shape:
            return self.parameter(shape, init)
        matrix = self.initial_values((channels * math.prod(taps), count), init)
        return self._parameter_of(shape, [matrix.T])

    def neon_matrices(self, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        matrices = super().neon_matrices(arrays)
        return {**matrices, "W": matrices["W"].T}

    def forward(self, x: Tensor) -> Tensor:
        convolve = ops.conv3d if self.W.ndim == 5 else ops.conv2d
        return convolve(x, self.W, self.weight_bias, **self.geometry(self.W.ndim - 2)[2])


class Convolution_bias(Convolution):
    """A `Convolution` that adds `weight_bias` (K,), which starts at `bias`."""

    def __init__(
        self,
        fshape: FilterShape,
        strides: Spacing = None,
        padding: Spacing = None,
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

    The span is dilation * (R - 1) + 1. The last entry of `fshape` counts the output channels K.
    W is (C, K, R, S).
    """

    def __init__(
        self,
        fshape: FilterShape,
        strides: Spacing = None,
        padding: Spacing = None,
        dilation: Spacing = None,
        init: Any = None,
        bsum: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(fshape, strides, padding, dilation, init, name=name)

    def build(self, in_shape: Shape) -> None:
        taps, channels = self.checked_geometry(in_shape)
        self.W = self.filters(in_shape[0], channels, taps)

    def forward(self, x: Tensor) -> Tensor:
        spread = ops.conv_transpose3d if self.W.ndim == 5 else ops.conv_transpose2d
        return spread(x, self.W, **self.geometry(self.W.ndim - 2)[2])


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
        padding: Spacing = None,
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
        padding: Spacing = None,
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

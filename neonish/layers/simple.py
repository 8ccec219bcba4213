"""Layers without parameters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from neonish import autograd, ops
from neonish.core.configurable import Configurable
from neonish.core.tensor import Tensor
from neonish.layers.base import Layer
from neonish.layers.random_streams import new_random_state
from neonish.ops.operands import floats, refuse
from neonish.ops.random import drop


class Activation(Layer):
    """Applies a transform: `Rectlin()`, say, or any function of ops."""

    def __init__(self, transform: Callable[[Tensor], Tensor], name: str | None = None) -> None:
        if isinstance(transform, type) or not callable(transform):
            raise TypeError(f"an activation is an object such as Rectlin(), not {transform!r}")
        super().__init__(name)
        self.transform = transform

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(self.transform, Configurable):
            self.transform.watch()
        return self.transform(x)


class DataTransform(Activation):
    """Applies a transform to the input, `Normalizer()` say. No gradient flows through it."""

    def forward(self, x: Tensor) -> Tensor:
        return ops.detach(super().forward(*floats(x)))


class Reshape(Layer):
    """Gives each sample the shape `reshape`, in which 0 keeps the input's size and -1 is inferred.

    As in `lshape`, two sizes are neon's (features, steps): they give a sequence (N, T, F), and a
    sequence that comes in is read feature by feature.
    """

    def __init__(self, reshape: int | Sequence[int], name: str | None = None) -> None:
        super().__init__(name)
        self.reshape = reshape

    def forward(self, x: Tensor) -> Tensor:
        x = x.transpose(0, 2, 1) if x.ndim == 3 else x
        wanted = np.atleast_1d(self.reshape).tolist()
        if 0 in wanted[x.ndim - 1 :]:
            raise refuse("reshape", f"samples of {x.shape[1:]} have no size for a 0 in {wanted}")
        y = x.reshape(len(x), *(size or x.shape[axis] for axis, size in enumerate(wanted, 1)))
        if y.ndim != 3:
            return y
        return ops.flatten(y) if y.shape[2] == 1 else y.transpose(0, 2, 1)


class Dropout(Layer):
    """In training, keeps each element with probability `keep`. Inference multiplies by `keep`.

    With `compat_mode="caffe"`, here or on the backend, training divides by `keep` instead.
    """

    def __init__(
        self, keep: float = 0.5, name: str | None = None, compat_mode: str | None = None
    ) -> None:
        if not 0 < keep <= 1:
            raise ValueError(f"Dropout: keep is the probability of keeping, in (0, 1], not {keep}")
        super().__init__(name)
        self.keep, self.compat_mode = keep, compat_mode

    def build(self, in_shape: Any) -> None:
        self.random_state = new_random_state(self)

    def forward(self, x: Tensor) -> Tensor:
        (x,) = floats(x)
        scales_in_training = (self.compat_mode or self.be.compat_mode) == "caffe"
        if self.keep == 1:
            return x
        if autograd.is_training():
            return drop(x, self.keep, 1 / self.keep if scales_in_training else 1, self.random_state)
        return x if scales_in_training else x * self.keep

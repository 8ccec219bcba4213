"""How the cases of an op are written down. Each module of `cases` may define three lists.

    CASES = [
        op("conv2d", (2, 3, 8, 8), (4, 3, 3, 3), padding=1),
        Case("conv2d+relu", lambda F, x, w: F.relu(F.conv2d(x, w)), [(2, 3, 8, 8), (4, 3, 3, 3)]),
    ]
    REFUSALS = [Refusal(op("conv2d", (2, 1, 8, 8), (4, 3, 3, 3)), "takes 3 channels")]
    DRAWN = {"conv2d": a_hypothesis_strategy_of_cases}

A case's function gets `F` and one tensor for each input, and returns a tensor or several. `F` is
`neonish.ops`, or for the outside oracle PyTorch under the same names.

An input is a shape (standard normal floats), an array, or one of the `Random` kinds below. Every
float input is differentiated, unless it is `constant`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np


@dataclass(frozen=True)
class Random:
    shape: tuple
    draw: Callable  # (generator, shape) -> array
    is_constant: bool = False


def normal(*shape, mean=0.0, spread=1.0):
    return Random(shape, lambda rng, size: rng.normal(mean, spread, size))


def uniform(*shape, low=0.5, high=2.0):
    return Random(shape, lambda rng, size: rng.uniform(low, high, size))


def integers(*shape, low=0, high, dtype=np.int64):
    return Random(shape, lambda rng, size: rng.integers(low, high, size).astype(dtype))


def booleans(*shape):
    return Random(shape, lambda rng, size: rng.random(size) < 0.5)


def weights(*shape):
    """Scaled by the fan-in, so that a chain of layers keeps values near 1."""
    return normal(*shape, spread=np.prod(shape[1:]) ** -0.5)


def as_random(given):
    if isinstance(given, np.ndarray):
        return Random(given.shape, lambda rng, size: given)
    return given if isinstance(given, Random) else normal(*given)


def constant(given):
    """A float input that gets no gradient."""
    return replace(as_random(given), is_constant=True)


@dataclass(frozen=True, eq=False)
class Case:
    name: str
    function: Callable
    inputs: Sequence[Any]
    #: True to run `function` on PyTorch; a function of torch tensors; or why it has no equivalent.
    torch: bool | Callable | str = True
    #: Why finite differences do not apply: ties, or values that are not finite.
    not_smooth: str | None = None
    #: Is a ReLU or a maximum applied to computed values? Inputs are then drawn until rounding
    #: cannot reroute a gradient.
    kinks: bool = False
    #: Judge each element by its own size, and not by the size of the whole tensor.
    elementwise: bool = False

    def but(self, **changes):
        return replace(self, **changes)

    def named(self, label):
        return replace(self, name=f"{self.name}-{label}")

    def __repr__(self):
        shapes = ("x".join(map(str, as_random(x).shape)) or "scalar" for x in self.inputs)
        return f"{self.name}({','.join(shapes)})"


def op(name, *inputs, **kwargs):
    """The case `ops.name(*inputs, **kwargs)`."""
    options = "".join(f"-{key}={value}".replace(" ", "") for key, value in kwargs.items())
    return Case(name + options, lambda F, *tensors: getattr(F, name)(*tensors, **kwargs), inputs)


class Refusal(NamedTuple):
    """A case that must raise `error`, with a message that matches the regular expression."""

    case: Case
    message: str
    error: type = ValueError

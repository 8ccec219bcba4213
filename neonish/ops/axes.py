"""`Op.axes` for the usual kinds of op. The notation is described there."""

from __future__ import annotations

import math
import string
from collections.abc import Callable

import numpy as np

from neonish.core.graph import Node, Value


def letters(value: Value) -> str:
    return string.ascii_letters[: value.ndim]


def spelled(pattern: str) -> Callable[[Node], str]:
    """In `pattern`, {x} stands for the first input's letters, and {rows} for all but the last."""

    def axes(node: Node) -> str:
        x = letters(node.inputs[0])
        return pattern.format(x=x, rows=x[:-1])

    return axes


def broadcasting(node: Node) -> str:
    result, y = node.output.shape, letters(node.output)

    def of_input(x: Value) -> str:
        skipped = len(result) - x.ndim
        axes = zip(x.shape, result[skipped:], y[skipped:], strict=True)
        return "".join(letter if size == full else "." for size, full, letter in axes)

    return f"{','.join(map(of_input, node.inputs))}->{y}"


def _but_along_axis(node: Node) -> str:
    along = np.atleast_1d(node.attrs["axis"]).tolist()
    return "".join("." if i in along else c for i, c in enumerate(letters(node.inputs[0])))


def whole_along_axis(node: Node) -> str:
    return f"{_but_along_axis(node)}->{_but_along_axis(node)}"


def summed_along_axis(node: Node) -> str:
    return f"{letters(node.inputs[0])}->{_but_along_axis(node)}"


def transposed(node: Node) -> str:
    x = letters(node.inputs[0])
    return f"{x}->{''.join(x[axis] for axis in node.attrs['axes'])}"


def reshaped(node: Node) -> str:
    """A reshape keeps an axis if it has the same length, and the same stride."""
    shapes = node.inputs[0].shape, node.output.shape
    old, new = ([(n, math.prod(s[i:])) for i, n in enumerate(s)] for s in shapes)
    kept = dict(zip((a for a in old if a in new and a[0] > 1), string.ascii_letters, strict=False))
    return "->".join("".join(kept.get(axis, ".") for axis in axes) for axes in (old, new))

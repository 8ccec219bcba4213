"""Ops that rearrange elements."""

from __future__ import annotations

import numpy as np

from neonish.backends.reference import reference
from neonish.core.layout import Layout, Shape


def _key(start: Shape, step: Shape, lengths: Shape) -> tuple[slice, ...]:
    ends = (
        first + length * stride for first, stride, length in zip(start, step, lengths, strict=True)
    )
    return tuple(map(slice, start, (end if end >= 0 else None for end in ends), step))


@reference()
def reshape(x: np.ndarray, shape: Shape) -> np.ndarray:
    return x.reshape(shape)


@reference()
def transpose(x: np.ndarray, axes: Shape) -> np.ndarray:
    return x.transpose(axes)


@reference("slice")
def part(x: np.ndarray, start: Shape, step: Shape, shape: Shape) -> np.ndarray:
    return x[_key(start, step, shape)]


@reference()
def unslice(x: np.ndarray, start: Shape, step: Shape, shape: Shape) -> np.ndarray:
    y = np.zeros(shape, x.dtype)
    y[_key(start, step, x.shape)] = x
    return y


@reference()
def concatenate(*parts: np.ndarray, axis: int) -> np.ndarray:
    return np.concatenate(parts, axis)


@reference()
def convert(x: np.ndarray, layout: Layout) -> np.ndarray:
    return x  # reference arrays are always in logical order

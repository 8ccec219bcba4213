"""The reference collectives. They do communicate, so all ranks must evaluate them together."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from neonish.backends.reference import reference
from neonish.core.layout import Shape
from neonish.workers import world


@reference()
def all_gather(x: np.ndarray, **attrs: Any) -> np.ndarray:
    return np.stack(world().all_gather(np.array(x), f"the reference's exchange of {x.shape}"))


@reference()
def reduce_scatter(x: np.ndarray, **attrs: Any) -> np.ndarray:
    return all_gather(x).sum(axis=0)[world().rank]


@reference()
def all_reduce_start(*parts: np.ndarray, **attrs: Any) -> np.ndarray:
    return all_gather(np.concatenate([part.ravel() for part in parts])).sum(axis=0)


@reference()
def all_reduce_finish(
    bucket: np.ndarray, shapes: tuple[Shape, ...], **attrs: Any
) -> tuple[np.ndarray, ...]:
    parts = np.split(bucket, np.cumsum([math.prod(shape) for shape in shapes]))[:-1]
    return tuple(part.reshape(shape) for part, shape in zip(parts, shapes, strict=True))

"""Picking by position. An index out of range reads as zeros, and is never written to."""

from __future__ import annotations

from typing import Any

import numpy as np

from neonish.backends.reference import reference
from neonish.core.layout import Shape


@reference()
def take(x: np.ndarray, indices: np.ndarray, axis: int) -> np.ndarray:
    valid = (indices >= 0) & (indices < x.shape[axis])
    y = np.zeros((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype)
    y[(slice(None),) * axis + (valid,)] = x.take(indices[valid], axis)
    return y


@reference()
def embedding(ids: np.ndarray, table: np.ndarray, padding_idx: int | None) -> np.ndarray:
    return take(table, ids, axis=0)


@reference()
def take_grad(
    dy: np.ndarray, indices: np.ndarray, axis: int, shape: Shape, skip: int | None
) -> np.ndarray:
    valid = (indices >= 0) & (indices < shape[axis]) & (indices != skip)
    leading: Any = (slice(None),) * axis
    picked, slots = np.unique(indices[valid], return_inverse=True)
    # A float32 sum drifts if an index repeats often.
    sums = np.zeros((*shape[:axis], len(picked), *shape[axis + 1 :]), np.float64)
    np.add.at(sums, (*leading, slots), dy[(*leading, valid)].astype(np.float64))
    dx = np.zeros(shape, dy.dtype)
    dx[(*leading, picked)] = sums
    return dx


@reference()
def find_invalid(indices: np.ndarray, low: int, high: int, ignore: int | None) -> list[int]:
    flat = indices.ravel()
    (positions,) = np.nonzero(((flat < low) | (flat >= high)) & (flat != ignore))
    return [positions[0], flat[positions[0]]] if positions.size else [-1, 0]

"""Merging and replacing rows by their ids."""

from __future__ import annotations

import numpy as np

from neonish.backends.reference import reference


@reference()
def unique_ids(ids: np.ndarray, limit: int, skip: int | None) -> tuple[np.ndarray, np.ndarray]:
    valid = (ids >= 0) & (ids < limit) & (ids != skip)
    found, slots_of_valid = np.unique(ids[valid], return_inverse=True)
    distinct, slots = np.full(min(ids.size, limit), -1), np.full(ids.size, -1)
    distinct[: found.size], slots[valid] = found, slots_of_valid
    return distinct, slots


@reference()
def put_rows(table: np.ndarray, ids: np.ndarray, rows: np.ndarray) -> np.ndarray:
    valid = (ids >= 0) & (ids < len(table))
    result = table.copy()
    result[ids[valid]] = rows[valid]
    return result

"""Fingerprints of data sets, computed without reading all of the data from disk."""

from __future__ import annotations

import hashlib
import math
import secrets
from collections.abc import Iterable, Iterator

import numpy as np

from neonish.core import tree
from neonish.data.iterables import IterableIterator
from neonish.data.iterator import DataIterator
from neonish.data.rows import RowIterator
from neonish.data.text import Text

_SAMPLED_VALUES = 1 << 18  # read from an array on disk; also the chunk size in memory
_MOST_ROWS = {False: 4096, True: 8}  # by whether they are images, which may have to be decoded


def digest(data: DataIterator) -> str:
    """A hash of the samples, whatever the batch size, order and augmentation.

    Data that is not in memory is sampled at evenly spaced rows. The hash is empty for an iterable,
    whose batches may differ between passes.
    """
    if isinstance(data, RowIterator):
        return _hashed(_sampled_rows(data))
    return _hashed([data.X]) if isinstance(data, Text) else ""


def first_batch_digest(data: DataIterator) -> str:
    """A hash of the first batch, for data that has no `digest`. Shuffling can change it.

    A user's own iterator gets a new one each time: reading a batch could advance its cursor.
    """
    if isinstance(data, IterableIterator):
        return _hashed(tree.flatten(data._first)[0])
    return secrets.token_hex(8)


def _sampled_rows(data: RowIterator) -> Iterator[np.ndarray]:
    yield np.array(data.ndata, np.int64)
    for part in (*data._inputs, data._targets, data._weights):
        if part is not None:
            affordable = _SAMPLED_VALUES // max(math.prod(part.shape[1:]), 1)
            if type(part) is np.ndarray:
                for first in range(0, data.ndata, step := max(affordable, 1)):
                    span = slice(first, first + step)
                    yield part[span if data._rows is None else data._rows[span]]
                continue
            count = min(max(affordable, 2), _MOST_ROWS[len(part.shape) > 3])
            rows = np.linspace(0, data.ndata - 1, min(count, data.ndata)).astype(np.int64)
            yield part[rows if data._rows is None else data._rows[rows]]


def _hashed(arrays: Iterable[np.ndarray]) -> str:
    found = hashlib.sha256()
    for array in arrays:
        found.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return found.hexdigest()[:16]

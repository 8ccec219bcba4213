"""Batches from arrays in memory."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from neonish.data.iterator import Batch, DataIterator


class ArrayIterator(DataIterator):
    """Serves the rows of `X`, or of each array in a list, with their targets.

    Args:
        X: (samples, ...). Three axes are (N, T, F). uint8 is converted without scaling.
        y: labels in [0, nclass), or with `make_onehot=False` the targets themselves. Without
            it, the target is the input.
        lshape: the shape of a flat row: (C, H, W), or for a sequence neon's (F, T).
        shuffle: take the rows in a new order in every training epoch.
    """

    def __init__(
        self,
        X: Any,
        y: Any = None,
        nclass: int | None = None,
        lshape: Sequence[int] | None = None,
        make_onehot: bool = True,
        name: str | None = None,
        *,
        shuffle: bool = False,
        batch_size: int | None = None,
    ) -> None:
        super().__init__(name, batch_size)
        self._several = isinstance(X, (list, tuple)) and all(np.ndim(part) > 1 for part in X)
        self._inputs = [_shaped(np.asarray(part), lshape) for part in (X if self._several else [X])]
        self.ndata = len(self._inputs[0])
        self.lshape, self.shuffle = lshape, shuffle
        shapes = [part.shape[1:] for part in self._inputs]
        self.shape = shapes if self._several else shapes[0]
        self._targets = None if y is None else np.asarray(y)
        if y is not None and make_onehot:
            self._targets, self.nclass = _labels(np.asarray(y), nclass), nclass
        for other in (*self._inputs, self._targets):
            if other is not None and len(other) != self.ndata:
                raise ValueError(
                    f"ArrayIterator: {self.ndata} samples, but an array of {len(other)} rows"
                )
        self._seed = self._backend.rng_seed if self._backend else 0

    def batches(self, epoch: int | None = None, start: int = 0) -> Iterator[Batch]:
        size, order = self.batch_size, None
        if self.shuffle and epoch is not None:
            order = np.random.RandomState([self._seed, epoch]).permutation(self.ndata)
        for first in range(start * size, self.ndata, size):
            rows = slice(first, first + size) if order is None else order[first : first + size]
            inputs = [part[rows] for part in self._inputs]
            x = inputs if self._several else inputs[0]
            yield x, x if self._targets is None else self._targets[rows]


def _shaped(X: np.ndarray, lshape: Sequence[int] | None) -> np.ndarray:
    if not X.ndim or not len(X):
        raise ValueError(f"ArrayIterator: X has no samples; its shape is {X.shape}")
    if lshape is None:
        return X.reshape(-1, 1) if X.ndim == 1 else X
    if math.prod(lshape) != math.prod(X.shape[1:]):
        raise ValueError(
            f"ArrayIterator: samples of {X.shape[1:]} do not fill lshape {tuple(lshape)}"
        )
    shaped = X.reshape(len(X), *lshape)
    return shaped.swapaxes(1, 2) if len(lshape) == 2 else shaped


def _labels(y: np.ndarray, nclass: int | None) -> np.ndarray:
    if nclass is None:
        raise AttributeError(
            "ArrayIterator: labels need nclass; other targets need make_onehot=False"
        )
    labels = y[:, 0] if y.ndim == 2 and y.shape[1] == 1 else y
    wrong = np.argwhere(~((labels >= 0) & (labels < nclass) & (labels == np.floor(labels))))
    if len(wrong):
        raise ValueError(
            f"ArrayIterator: the label {labels[tuple(wrong[0])]} in row {wrong[0][0]} is out of "
            f"range; labels are whole numbers from 0 to {nclass - 1}"
        )
    return labels.astype(np.int32)

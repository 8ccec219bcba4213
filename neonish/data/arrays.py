"""Batches from arrays in memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from neonish.data.augment import Augmentation
from neonish.data.rows import RowIterator


class ArrayIterator(RowIterator):
    """Serves the rows of `X`, or of each array in a list, with their targets.

    Args:
        X: (samples, ...). Three axes are (N, T, F). uint8 is converted without scaling.
        y: labels in [0, nclass), or with `make_onehot=False` the targets themselves. Without
            it, the target is the input. In a map of labels, (N, H, W), -1 marks ignored pixels.
        lshape: the shape of a flat row: (C, H, W), or for a sequence neon's (F, T).
        lengths: the unpadded length of each sequence, if they are padded on the right. For several
            inputs a list, with None for those that have none. Labels in the padding are ignored.
        sample_weight: how much each sample, or each step (N, T), counts in `fit` and `eval`.
        shuffle: take the rows in a new order in every training epoch.
        augment: an `Augmentation` of images in training, or its text: `"pad=4,flip"`.
            Targets with the images' height and width move with them.
        workers: background threads; by default one if there is augmentation.
        seed: for shuffling and augmentation; by default the backend's.
        device_id: the card that pins the batches' memory on `gpu`.
    """

    start = 0  # neon's offset into the data: here every pass begins at the first row

    def __init__(
        self,
        X: Any,
        y: Any = None,
        nclass: int | None = None,
        lshape: Sequence[int] | None = None,
        make_onehot: bool = True,
        name: str | None = None,
        *,
        lengths: Any = None,
        sample_weight: Any = None,
        shuffle: bool = False,
        batch_size: int | None = None,
        augment: Augmentation | str | None = None,
        workers: int | None = None,
        seed: int | None = None,
        device_id: int | None = None,
    ) -> None:
        several = isinstance(X, (list, tuple)) and all(np.ndim(part) > 1 for part in X)
        #: The arrays as they were given, under neon's names. They stay on the host.
        self.Xdev = [np.asarray(part) for part in (X if several and len(X) else [X])]
        self.ydev = None if y is None else np.asarray(y)
        self.lshape, self.make_onehot = lshape, make_onehot
        inputs: list[Any] = [_shaped(part, lshape) for part in self.Xdev]
        for other in (*inputs, self.ydev):
            if other is not None and other.dtype.kind not in "biuf":
                raise TypeError(f"ArrayIterator: the arrays must hold numbers, not {other.dtype}")
            if other is not None and other.shape[:1] != inputs[0].shape[:1]:
                raise ValueError(
                    f"ArrayIterator: {len(inputs[0])} samples, but an array of "
                    f"{len(other) if other.ndim else 'no'} rows"
                )
        if lengths is not None and several:
            if len(lengths) != len(inputs):
                raise ValueError("ArrayIterator: lengths must be a list with one for each input")
            lengths = list(map(_checked_lengths, lengths, inputs))
        else:
            lengths = _checked_lengths(lengths, inputs[0])
        targets, labelled = self.ydev, self.ydev is not None and make_onehot
        if targets is not None and labelled:
            padding = _padding(targets, inputs, lengths) | (targets.ndim > 2 and targets < 0)
            targets = checked_labels("ArrayIterator", targets, nclass, padding)
        super().__init__(
            inputs if several else inputs[0],
            targets,
            nclass if labelled else None,
            lengths=lengths,
            sample_weight=sample_weight,
            shuffle=shuffle,
            workers=workers,
            seed=seed,
            name=name,
            batch_size=batch_size,
            device_id=device_id,
        )
        self.augment(augment)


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


def _checked_lengths(lengths: Any, X: np.ndarray) -> np.ndarray | None:
    if lengths is None:
        return None
    lengths = np.asarray(lengths)
    if X.ndim < 2 or lengths.shape != X.shape[:1] or lengths.dtype.kind not in "iu":
        raise ValueError(
            f"ArrayIterator: lengths must be {len(X)} integers, not {lengths.dtype} {lengths.shape}"
        )
    if len(wrong := np.flatnonzero((lengths < 0) | (lengths > X.shape[1]))):
        raise ValueError(
            f"ArrayIterator: the length {lengths[wrong[0]]} in row {wrong[0]} is not between 0 and "
            f"the {X.shape[1]} steps"
        )
    return lengths.astype(np.int32)


def _padding(y: np.ndarray, inputs: list[np.ndarray], lengths: Any) -> np.ndarray | bool:
    """Which labels (N, T) lie beyond the end of an input that has as many steps."""
    padding: np.ndarray | bool = False
    for X, counts in zip(inputs, lengths if isinstance(lengths, list) else [lengths], strict=False):
        if counts is not None and y.shape[:2] == X.shape[:2] and y.shape[1] > 1:
            beyond = np.arange(y.shape[1]) >= counts[:, None]
            padding = padding | beyond.reshape(beyond.shape + (1,) * (y.ndim - 2))
    return padding


def checked_labels(
    who: str, y: np.ndarray, nclass: int | None, padding: np.ndarray | bool = False
) -> np.ndarray:
    """`y` as int32, without a trailing axis of one. Other values in the `padding` become -1."""
    if nclass is None:
        raise AttributeError(f"{who}: labels need nclass; other targets need make_onehot=False")
    labels = y[:, 0] if y.ndim == 2 and y.shape[1] == 1 else y
    valid = (labels >= 0) & (labels < nclass) & (labels == np.floor(labels))
    wrong = np.argwhere(~(valid | padding))
    if len(wrong):
        raise ValueError(
            f"{who}: the label {labels[tuple(wrong[0])]} in row {wrong[0][0]} is out of "
            f"range; labels are whole numbers from 0 to {nclass - 1}"
        )
    return np.where(valid, labels, np.int8(-1)).astype(np.int32)

"""Sample weights, and the counts that balanced class weights are made from."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np

from neonish.core.sequences import Sequences
from neonish.core.weighted import unweighted
from neonish.data.iterator import Batch, DataIterator, Shard
from neonish.data.rows import RowIterator, checked_weights
from neonish.workers import world


def with_weights(data: DataIterator, sample_weight: Any = None) -> DataIterator:
    """`data` with `Weighted` targets, if weights are given or it has its own.

    They are scaled to a mean of 1. So their unit does not matter, and a step can divide by its
    number of samples, however those are spread over workers and accumulated batches.
    """
    if sample_weight is None and served_weights(data) is None:
        return data
    if not isinstance(data, RowIterator):
        raise TypeError(
            f"sample_weight cannot be matched with the samples of a {type(data).__name__}; let its "
            "batches be (x, Weighted(t, weights))"
        )
    rows = slice(None) if data._rows is None else data._rows
    weights = np.zeros(data._inputs[0].shape[0]) if data._weights is None else data._weights
    if sample_weight is not None and np.shape(sample_weight)[:1] == (data.ndata,):
        given = checked_weights(sample_weight, data.ndata)
        weights = np.zeros((len(weights), *given.shape[1:]))
        weights[rows] = given
    elif sample_weight is not None:  # for all rows that were read, of which this is one part
        weights = checked_weights(sample_weight, len(weights))
    if not (mean := weights[rows].mean()):
        raise ValueError(f"all {data.ndata} sample weights are zero")
    clone = copy.copy(data)
    clone._weights, clone._serves_weights = weights / mean, True
    return clone


def served_weights(data: DataIterator) -> np.ndarray | None:
    """The data's own weights, in the order of its samples, if it has any."""
    if not isinstance(data, RowIterator) or data._weights is None:
        return None
    return data._weights if data._rows is None else data._weights[data._rows]


def class_totals(data: DataIterator, out_shape: tuple[int, ...]) -> np.ndarray:
    """How often each class of a model's outputs is the target, by weight and without padding."""
    axis = 0 if len(out_shape) > 2 else -1  # an image's classes are its channels
    count = max(out_shape[axis], 2)
    totals, is_shard = np.zeros(count), False
    for batch in _labelled(data):
        (x, t), is_shard = batch, isinstance(batch, Shard)
        t, weights = unweighted(t)
        t, lengths = t if isinstance(t, Sequences) else (t, getattr(x, "lengths", None))
        if t.ndim == len(out_shape) + 1 and t.shape[1:][axis] == out_shape[axis] > 1:  # one-hot
            t = t.argmax(-1 if axis else 1)
        t = t.reshape(len(t), int(np.prod(t.shape[1:])))
        weights = np.ones(t.shape) * (1 if weights is None else weights.reshape(len(t), -1))
        if lengths is not None and t.shape[1] > 1:
            weights *= np.arange(t.shape[1]) < lengths[:, None]
        is_class = (t >= 0) & (t <= count - 1)
        totals += np.bincount(np.rint(t[is_class]).astype(int), weights[is_class], count)
    return np.sum(world().all_gather(totals, "counting classes"), axis=0) if is_shard else totals


def _labelled(data: DataIterator) -> Iterator[Batch]:
    """The batches, if possible without reading their inputs."""
    if not isinstance(data, RowIterator) or data._targets is None:
        yield from data.batches()
        return
    served = np.arange(data.ndata) if data._rows is None else data._rows
    for first in range(0, data.ndata, data.batch_size):
        rows, lengths = served[first : first + data.batch_size], data._lengths[0]
        yield Sequences(None, None if lengths is None else lengths[rows]), data._targets_of(rows)

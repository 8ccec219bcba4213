"""Batches from anything whose rows can be read in any order."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from neonish.core.sequences import Sequences
from neonish.core.weighted import Weighted
from neonish.data.augment import DRAWS, Augmentation
from neonish.data.iterator import Batch, DataIterator, Shard, check_whole, shard_rows
from neonish.data.prefetch import default_pool_size, in_order
from neonish.data.transform import Transform


class Rows(Protocol):
    """An array, or a lazy view of data on disk. It is indexed by an array of row numbers."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, rows: Any, /) -> np.ndarray: ...


def checked_weights(given: Any, count: int) -> np.ndarray:
    """A weight for each of `count` samples, or for each of their steps, as float64."""
    weights = np.array(given, np.float64)
    if weights.ndim not in (1, 2) or len(weights) != count:
        raise ValueError(f"there are {count} samples, but sample weights of {weights.shape}")
    if len(wrong := np.argwhere(~((weights >= 0) & (weights < np.inf)))):
        raise ValueError(
            f"the sample weight in row {wrong[0][0]} is {weights[tuple(wrong[0])]}; weights are "
            "finite and at least 0"
        )
    return weights


class RowIterator(DataIterator):
    """Shuffles, reads and transforms rows. Batches do not depend on the number of workers.

    Args:
        inputs: a list for several.
        targets: without them, the target is the input.
        lengths: the unpadded length of each sequence; for several inputs a list, with None for
            those that have none.
        sample_weight: for each row. `fit` and `eval` go by them; `batches` leaves them out.
        rows: the rows to serve; by default all.
        workers: how many batches are made at once in the background. By default none for arrays in
            memory, and otherwise as many as the work calls for.
        seed: for shuffling and augmentation; by default the backend's.
    """

    _origin: Any = None  # set by `load`: how to read the same data for another model
    _sources: Sequence[str] = ()  # the files and folders that were named as its data
    _files: Sequence[str] = ()  # every file that was read for it
    _serves_weights = False  # as `Weighted` targets: see `with_weights`

    def __init__(
        self,
        inputs: Rows | list[Rows],
        targets: Rows | None = None,
        nclass: int | None = None,
        *,
        lengths: Any = None,
        sample_weight: Any = None,
        rows: np.ndarray | None = None,
        transform: Transform | None = None,
        shuffle: bool = False,
        workers: int | None = None,
        seed: int | None = None,
        name: str | None = None,
        batch_size: int | None = None,
        device_id: int | None = None,
    ) -> None:
        super().__init__(name, batch_size, device_id)
        check_whole("workers", workers, 0)
        check_whole("seed", seed, 0)
        self._several = isinstance(inputs, list)
        self._inputs = inputs if isinstance(inputs, list) else [inputs]
        each = lengths if self._several and lengths is not None else [lengths] * len(self._inputs)
        self._lengths = list(each)
        self._targets, self._rows, self._transform = targets, rows, transform
        count = self._inputs[0].shape[0]
        self._weights = None if sample_weight is None else checked_weights(sample_weight, count)
        self.ndata = count if rows is None else len(rows)
        self.nclass, self.shuffle = nclass, shuffle
        shapes = [part.shape[1:] for part in self._inputs]
        if transform:
            shapes[0] = transform.out_shape(shapes[0])
        self.shape = shapes if self._several else shapes[0]
        self.seed = (self._backend.rng_seed if self._backend else 0) if seed is None else seed
        self._workers = workers

    def augment(self, spec: Augmentation | str | None) -> None:
        """Vary the images in this way, in place of the old one, from the next pass on."""
        augmentation, first = Augmentation.parse(spec), self._inputs[0]
        if self._transform or augmentation:
            white = 255 if first.dtype == np.uint8 else None
            unscaled = Transform(white=white, std=(1 / (white or 1),))
            transform = replace(self._transform or unscaled, augmentation=augmentation)
            transform = replace(transform, random_crop=transform.random_crop and spec != "none")
            transform.out_shape(first.shape[1:])
            self._moves_targets(transform)  # raises if the targets cannot be moved with the images
            self._transform = transform

    def _served_like(self, other: RowIterator) -> RowIterator:
        """These samples, with the settings that `other` has now."""
        clone = copy.copy(self)
        for name in ("_batch_size", "_backend", "_workers", "device_id", "name", "seed", "shuffle"):
            setattr(clone, name, getattr(other, name))
        if self._transform and other._transform:
            varied, random_crop = other._transform.augmentation, other._transform.random_crop
            clone._transform = replace(
                self._transform, augmentation=varied, random_crop=random_crop
            )
        return clone

    @property
    def workers(self) -> int:
        if self._workers is not None:
            return self._workers
        if any(getattr(part, "is_costly", False) for part in self._inputs):
            return default_pool_size()
        in_memory = all(isinstance(part, np.ndarray) for part in self._inputs)
        return int(not in_memory or bool(self._transform and self._transform.augmentation))

    def batches(self, epoch: int | None = None, start: int = 0) -> Iterator[Batch]:
        is_array = isinstance(self._inputs[0], np.ndarray) and self._lengths[0] is None
        if not is_array or self._several or self._transform or self.workers or self._pinner():
            return self._shards(epoch, start, 0, 0)
        return self._array_batches(epoch, start)

    def _array_batches(self, epoch: int | None, start: int) -> Iterator[Batch]:
        """A fast path for one untransformed array. The overhead of `_shards` slows small models."""
        order, size = self._order(epoch), self.batch_size
        inputs = self._inputs[0]
        for first in range(start * size, self.ndata, size):
            span = slice(first, min(first + size, self.ndata))
            rows = span if order is None else order[span]
            x = inputs[rows]
            yield x, self._targets_of(rows, x)

    def _moves_targets(self, transform: Transform | None) -> bool:
        if not transform or self._targets is None:
            return False
        return transform.moves_targets(self._inputs[0].shape[1:], self._targets.shape[1:])

    def _targets_of(self, rows: Any, x: Any = None, draws: np.ndarray | None = None) -> Any:
        t = x if self._targets is None else self._targets[rows]
        if self._transform and self._moves_targets(self._transform):
            t = self._transform.follow(t, draws, are_labels=self.nclass is not None)
        return Weighted(t, self._weights[rows]) if self._serves_weights else t  # type: ignore[index]

    def source_row(self, epoch: int | None, position: int) -> int:
        """Which row of the arrays or files is served as sample number `position` of an epoch."""
        order = self._order(epoch)
        return position if order is None else int(order[position])

    def _order(self, epoch: int | None) -> np.ndarray | None:
        if not self.shuffle or epoch is None:
            return self._rows
        shuffled = np.random.RandomState([self.seed, epoch]).permutation(self.ndata)
        return shuffled if self._rows is None else self._rows[shuffled]

    def _shards(self, epoch: int | None, start: int, rank: int, size: int) -> Iterator[Batch]:
        """One rank's rows of each batch, or with a `size` of 0 the whole batches."""
        order = self._order(epoch)
        places: list[tuple[int, int]] = []

        def jobs(batch_size: int) -> Iterator[Callable[[], Batch]]:
            for first in range(start * batch_size, self.ndata, batch_size):
                count = min(batch_size, self.ndata - first)
                own = shard_rows(count, rank, size or 1)
                span = slice(first + own.start, first + own.stop)
                whole = slice(first, first + count)
                places.append((own.start, count))
                draws = self._draws(epoch, first, count)
                yield self._job(
                    span if order is None else order[span],
                    None if draws is None else draws[own],
                    self._inputs_for(whole if order is None else order[whole]),
                )

        for batch in in_order(jobs(self.batch_size), self.workers):
            batch = batch if self._transform else self._pinned(batch)
            place = places.pop(0)
            yield Shard.of(batch, *place) if size else batch

    def _draws(self, epoch: int | None, first: int, count: int) -> np.ndarray | None:
        if epoch is None or not (self._transform and self._transform.is_random):
            return None
        return np.random.RandomState([self.seed, epoch, first, 1]).random_sample((count, DRAWS))

    def _inputs_for(self, batch: slice | np.ndarray) -> list[Rows]:
        """Texts are padded to the width of the whole batch, so that all ranks have one shape."""
        return [
            part.as_wide_as(batch) if hasattr(part, "as_wide_as") else part for part in self._inputs
        ]

    def _job(
        self, rows: slice | np.ndarray, draws: np.ndarray | None, parts: list[Rows]
    ) -> Callable[[], Batch]:
        """A job that reads a batch. Its buffer is allocated now, on the backend's own thread."""
        if isinstance(rows, slice) and not isinstance(self._inputs[0], np.ndarray):
            rows = np.arange(rows.start, rows.stop)
        out = None
        if self._transform:
            count = rows.stop - rows.start if isinstance(rows, slice) else len(rows)
            shape = self.shape[0] if self._several else self.shape
            out = self._empty((count, *shape), self._backend.dtype if self._backend else np.float32)
        return partial(self._read, parts, rows, draws, out)

    def _read(
        self, parts: list[Rows], rows: Any, draws: np.ndarray | None, out: np.ndarray | None
    ) -> Batch:
        arrays = [part[rows] for part in parts]
        if self._transform and out is not None:
            arrays[0] = self._transform.apply(arrays[0], draws, out)
        inputs: list[Any] = [
            part if lengths is None else Sequences(part, lengths[rows])
            for part, lengths in zip(arrays, self._lengths, strict=True)
        ]
        x = inputs if self._several else inputs[0]
        return x, self._targets_of(rows, x, draws)

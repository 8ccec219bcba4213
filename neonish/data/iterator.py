"""The iterator interface that `fit`, `eval` and `get_outputs` use."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from neonish import ops
from neonish.core import tree
from neonish.core.context import current_backend, find_backend
from neonish.core.layout import ceil_div
from neonish.core.sequences import Sequences
from neonish.core.weighted import Weighted
from neonish.data.prefetch import Recycler
from neonish.ops.sequences import with_lengths, without_padding

if TYPE_CHECKING:
    from neonish.backends.base import Backend

#: (x, t): host arrays with the samples along axis 0, or lists of them. Integer t are labels.
Batch = tuple[Any, Any]

DEFAULT_BATCH_SIZE = 128


class Shard(tuple[Any, Any]):
    """One rank's rows of a batch: they start at `first_row` of its `global_rows`."""

    first_row: int
    global_rows: int

    @classmethod
    def of(cls, batch: Batch, first_row: int, global_rows: int) -> Shard:
        shard = cls(batch)
        shard.first_row, shard.global_rows = first_row, global_rows
        return shard


def shard_rows(count: int, rank: int, size: int) -> slice:
    """The rows of a batch that fall to a rank. The first `count % size` ranks get one more."""
    each, left = divmod(count, size)
    first = rank * each + min(rank, left)
    return slice(first, first + each + (rank < left))


def check_whole(name: str, value: Any, least: int) -> None:
    """Refuse an argument that is neither None nor a whole number of at least `least`."""
    if value is not None and not (isinstance(value, numbers.Integral) and int(value) >= least):
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")


class DataIterator:
    """A data set, served in batches. The last batch is short: no sample is dropped or repeated.

    Subclasses set `ndata` and `shape`, and write `batches`, or as in neon `__iter__`.

    Args:
        batch_size: by default the backend's.
        device_id: the card that pins the batches' memory on `gpu`: by default the backend's, and
            with -1 none. It does not choose where the model runs.
    """

    ndata: int
    shape: Any  # of one sample, as the model gets it; a list for several inputs
    nclass: int | None = None  # set if the targets are labels
    #: True if each row of a batch continues the same row of the previous batch, as in running text.
    #: Recurrent layers then carry their state through a pass.
    continues: bool = False

    # For neon's iterators, which need not call `__init__`.
    name: str | None = None
    device_id: int | None = None
    _batch_size: int | None = None
    _usual_batch_size = DEFAULT_BATCH_SIZE
    _nbatches: int | None = None
    _backend: Backend | None = None
    _passes = 0

    def __init__(
        self, name: str | None = None, batch_size: int | None = None, device_id: int | None = None
    ) -> None:
        check_whole("batch_size", batch_size, 1)
        check_whole("device_id", device_id, -1)
        self.name = name
        self.device_id = device_id
        self._batch_size = batch_size
        self._backend = find_backend()

    @property
    def be(self) -> Backend:
        """The backend under which it was made, or else the current one."""
        return self._backend or current_backend()

    @be.setter
    def be(self, backend: Backend) -> None:
        self._backend = backend

    @property
    def batch_size(self) -> int:
        """Its own, or else that of the backend under which it was made, or else 128."""
        backend = self._backend or find_backend()
        return self._batch_size or (backend and backend.bsz) or self._usual_batch_size

    @batch_size.setter
    def batch_size(self, size: int) -> None:
        check_whole("batch_size", size, 1)
        self._batch_size = size

    @property
    def nbatches(self) -> int:
        """The batches of one pass, counting a short last one."""
        return ceil_div(self.ndata, self.batch_size) if self._nbatches is None else self._nbatches

    @nbatches.setter
    def nbatches(self, count: int) -> None:
        self._nbatches = count

    def batches(self, epoch: int | None = None, start: int = 0) -> Iterator[Batch]:
        """The batches of a training epoch from number `start` on, or with None the data as it is.

        Shuffling and augmentation are functions of the seed and `epoch` alone, so that a run can
        be resumed. The caller may keep a batch, and does not change it.
        """
        raise NotImplementedError(f"{type(self).__name__} must define batches(epoch, start)")

    def shard(self, rank: int, size: int) -> DataIterator:
        """An iterator over one rank's rows of each batch. The ranks' rows add up to the batch."""
        if not 0 <= rank < size:
            raise ValueError(f"shard: there is no rank {rank} among {size}")
        return _Sharded(self, rank, size)

    def _shards(self, epoch: int | None, start: int, rank: int, size: int) -> Iterator[Batch]:
        """Slices whole batches. An iterator that can read one rank's rows alone overrides this."""
        for batch in self.batches(epoch, start):
            arrays, structure = tree.flatten(tuple(batch))
            own = shard_rows(len(arrays[0]), rank, size)
            rows = tree.unflatten(structure, [array[own] for array in arrays])
            yield Shard.of(rows, own.start, len(arrays[0]))

    def _pinner(self) -> Backend | None:
        """The backend that pins the batches' memory, or None if they need no pinning."""
        backend = find_backend() or self._backend
        return backend if backend and backend.pins_batches and self.device_id != -1 else None

    def _empty(self, shape: Sequence[int], dtype: Any) -> np.ndarray:
        """Memory for a batch, of the kind that the backend uploads fastest."""
        if (backend := self._pinner()) and all(shape):
            return backend.empty_batch(shape, dtype, self.device_id)
        return self._recycler.empty(shape, dtype)

    @cached_property
    def _recycler(self) -> Recycler:
        return Recycler()

    def _pinned(self, batch: Batch) -> Batch:
        if not self._pinner():
            return batch

        def moved(array: np.ndarray) -> np.ndarray:
            pinned = self._empty(array.shape, array.dtype)
            pinned[...] = array
            return pinned

        return tree.map_leaves(moved, batch)

    def __len__(self) -> int:
        return self.nbatches

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Batch]:
        """The next epoch as tensors, for a hand-written loop. Labels come as one-hot rows."""
        epoch, self._passes = self._passes, self._passes + 1
        backend = current_backend()

        def upload(array: Any) -> Any:
            return backend.array(array, backend.dtype if array.dtype == "uint8" else None)

        for x, t in self.batches(epoch):
            x = tree.map_leaves(upload, x)
            if self.nclass is None:
                yield x, tree.map_leaves(upload, t)
            else:
                yield x, _one_hot(x, tree.map_leaves(backend.array, t), self.nclass)

    def reset(self) -> None:
        """Every pass starts at the beginning, so there is nothing to do."""


def _one_hot(x: Any, labels: Any, nclass: int) -> Any:
    """Labels as one-hot rows, whatever those in the padding of sequences are."""
    if isinstance(labels, Weighted):
        return labels._replace(targets=_one_hot(x, labels.targets, nclass))
    if isinstance(labels, Sequences):
        padded = with_lengths(labels)
        rows = ops.one_hot(padded, nclass)
        rows.lengths = padded.lengths
        return rows
    if labels.ndim > 2 and getattr(x, "ndim", 0) > 3:  # a map, where some may be ignored
        return labels
    for part in x if isinstance(x, list) else [x]:
        if isinstance(part, Sequences) and part.values.shape[:2] == labels.shape[:2]:
            labels = ops.where(labels < 0, without_padding(labels, part.lengths), labels)
    return ops.one_hot(labels, nclass)


class _Sharded(DataIterator):
    """`ndata`, `nbatches` and `batch_size` stay those of all ranks together."""

    def __init__(self, whole: DataIterator, rank: int, size: int) -> None:
        super().__init__(whole.name, whole.batch_size, whole.device_id)
        self.ndata, self.nbatches = whole.ndata, whole.nbatches
        self.shape, self.nclass, self.continues = whole.shape, whole.nclass, whole.continues
        self._whole, self._rank, self._size = whole, rank, size

    def batches(self, epoch: int | None = None, start: int = 0) -> Iterator[Batch]:
        return self._whole._shards(epoch, start, self._rank, self._size)


#: neon's name for the base of user-written iterators.
NervanaDataIterator = DataIterator

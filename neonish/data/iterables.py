"""Any Python iterable of batches as a data set."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Iterable, Iterator, Sized
from pathlib import Path
from typing import Any

import numpy as np

from neonish.core import tree
from neonish.core.sequences import Sequences
from neonish.core.tensor import Tensor
from neonish.core.weighted import Weighted, unweighted
from neonish.data.arrays import ArrayIterator
from neonish.data.iterator import Batch, DataIterator, Shard
from neonish.workers import world


def as_iterator(
    data: Any, batch_size: int | None = None, device_id: int | None = None, *, shuffle: bool = False
) -> DataIterator:
    """`data` as an iterator that a model can use. One that is such already is returned as it is.

    Args:
        data: an array of samples; a list of them, one for each input; a tuple `(X, y)`; an
            iterable of batches `(x, t)`, such as PyTorch's DataLoader; or a function that returns
            a new such iterable for each pass.
        batch_size: for arrays. An iterable's batches stay as they are.
        shuffle: for arrays: a new order in every training epoch, from the backend's seed.
    """
    if isinstance(data, DataIterator) and type(data).__iter__ is DataIterator.__iter__:
        return data
    if isinstance(data, (str, bytes, Path)):
        raise TypeError(f"{data!r} is a name, not data: read it with neonish.data.load first")
    options: dict[str, Any] = {"batch_size": batch_size, "device_id": device_id, "shuffle": shuffle}
    if _is_input(data) or (isinstance(data, list) and data and all(map(_is_input, data))):
        return _from_arrays(_host(data), None, **options)
    if isinstance(data, tuple) and len(data) == 2 and _is_array(unweighted(data[1])[0]):
        y, weights = unweighted(_host(data[1]))
        return _from_arrays(_host(data[0]), y, sample_weight=weights, **options)
    if isinstance(data, Iterable) or callable(data):
        return IterableIterator(data, device_id=device_id)
    raise TypeError(f"data must be arrays or an iterable of batches, not {type(data).__name__}")


def _from_arrays(X: Any, y: np.ndarray | None, **options: Any) -> ArrayIterator:
    def apart(x: Any) -> tuple[Any, Any]:
        return x if isinstance(x, Sequences) else (x, None)

    values, lengths = (
        map(list, zip(*map(apart, X), strict=True)) if isinstance(X, list) else apart(X)
    )
    if y is not None and _may_be_labels(y):
        return ArrayIterator(values, y, int(y.max()) + 1, lengths=lengths, **options)
    return ArrayIterator(values, y, make_onehot=False, lengths=lengths, **options)


def _may_be_labels(y: np.ndarray) -> bool:
    is_column = y.dtype.kind in "iu" and y.ndim > 0 and y.size == len(y) > 0
    return is_column and int(y.min()) >= 0 and int(y.max()) <= np.iinfo(np.int32).max


class IterableIterator(DataIterator):
    """Serves the batches of an iterable, which decides their size and order.

    If it does not tell its length, `ndata` and `nbatches` are 0 until a pass has ended.
    """

    def __init__(self, source: Any, name: str | None = None, device_id: int | None = None) -> None:
        super().__init__(name or getattr(source, "name", None), None, device_id)
        self._source = source
        self.continues = bool(getattr(source, "continues", False))
        self._spent = False
        items = self._open()
        first = next(items, None)
        if first is None:
            raise ValueError(f"the {type(source).__name__} that was given as data has no batches")
        # The first batch gives the shapes. A one-shot iterator cannot yield it again, so keep it.
        self._opened: Iterator[Any] | None = None
        x, t = self._first = self._batch(first, 0)
        if isinstance(source, Iterator) and not hasattr(source, "reset"):
            self._opened = itertools.chain([(x, t)], items)
        self.shape = list(map(_sample_shape, x)) if isinstance(x, list) else _sample_shape(x)
        self.batch_size = len(tree.flatten(x)[0][0])
        self.nbatches = int(getattr(source, "nbatches", 0) or _length(source))
        self.ndata = int(getattr(source, "ndata", 0) or _length(getattr(source, "sampler", None)))
        self.ndata *= _ranks_that_share(source)

    def batches(self, epoch: int | None = None, start: int = 0) -> Iterator[Batch]:
        for part in _ordering_parts(self._source) if epoch is not None else ():
            part.set_epoch(epoch)
        items, self._opened = self._opened or self._open(), None
        ranks = _ranks_that_share(self._source)
        count = samples = 0
        for count, item in enumerate(items, start=1):
            batch = self._batch(item, count - 1)
            rows = len(tree.flatten(batch)[0][0])
            samples += rows * ranks
            if count > start:
                batch = self._pinned(batch)
                yield Shard.of(batch, world().rank * rows, ranks * rows) if ranks > 1 else batch
        if not count:
            raise ValueError(_USED_UP)
        self.nbatches, self.ndata = count, samples

    def _open(self) -> Iterator[Any]:
        source = self._source
        if hasattr(source, "reset"):
            source.reset()
        elif isinstance(source, Iterator):
            if self._spent:
                raise ValueError(_USED_UP)
            self._spent = True
        return iter(source if isinstance(source, Iterable) else source())

    def _batch(self, item: Any, index: int) -> Batch:
        """A checked copy of a batch: the source may reuse its buffers while a step needs them."""
        parts = list(item) if isinstance(item, (tuple, list)) and not _is_input(item) else [item]
        if not 1 <= len(parts) <= 2 or isinstance(item, dict):
            raise TypeError(
                f"batch {index} must be (x, t) or x alone, with a list as x for several inputs, "
                f"not a {type(item).__name__} of {len(item)}"
            )
        x, t = _host(parts[0], copy=True), _host(parts[-1], copy=True)
        arrays, _ = tree.flatten((x, t))
        if wrong := [array.dtype for array in arrays if array.dtype.kind not in "biuf"]:
            raise TypeError(f"batch {index} must hold numbers, not {wrong[0]}")
        if len({array.shape[:1] for array in arrays}) > 1 or not arrays[0].ndim:
            raise ValueError(
                f"batch {index} has arrays of {' and '.join(str(a.shape) for a in arrays)}; the "
                "samples must run along the first axis of each (in neon it was the last)"
            )
        if not len(arrays[0]):
            raise ValueError(f"batch {index} has no samples")
        return x, t


_USED_UP = (
    "the data has no batches left: a generator can be read only once. Pass a list, an object "
    "with __iter__, or the function that makes the generator"
)


def _ordering_parts(source: Any) -> list[Any]:
    """Whatever has to be told the epoch: the source itself, or the samplers of a DataLoader."""
    if hasattr(source, "set_epoch"):
        return [source]
    batch_sampler = getattr(source, "batch_sampler", None)
    parts = [getattr(holder, "sampler", None) for holder in (source, batch_sampler)]
    parts += [batch_sampler, getattr(source, "dataset", None)]
    return list({id(part): part for part in parts if hasattr(part, "set_epoch")}.values())


def _ranks_that_share(source: Any) -> int:
    """The number of ranks if a DistributedSampler shards the batches, and otherwise 1."""
    for holder in (source, getattr(source, "batch_sampler", None)):
        sampler: Any = getattr(holder, "sampler", None)
        is_distributed = any(kind.__name__ == "DistributedSampler" for kind in type(sampler).mro())
        if is_distributed and (sampler.rank, sampler.num_replicas) == (world().rank, world().size):
            return world().size
    return 1


def _sample_shape(x: Any) -> tuple[int, ...]:
    return (x.values if isinstance(x, Sequences) else x).shape[1:]


def _length(source: Any) -> int:
    try:
        return len(source) if isinstance(source, Sized) else 0
    except (TypeError, AttributeError):  # a DataLoader over a stream, or an iterator without ndata
        return 0


def _is_input(item: Any) -> bool:
    return isinstance(item, Sequences) or _is_array(item)


def _is_array(item: Any) -> bool:
    """An array or tensor of any library, or a nested list of numbers."""
    if isinstance(item, list):
        while isinstance(item, list) and item:
            item = item[0]
        return isinstance(item, numbers.Number)
    return isinstance(item, Tensor) or hasattr(item, "__array__")


def _holds_arrays(item: Any) -> bool:
    """A list of arrays, however nested, as opposed to one array that is written as lists."""
    is_list = isinstance(item, (tuple, list)) and len(item) > 0
    return is_list and all(
        isinstance(x, Sequences) or getattr(x, "shape", ()) or _holds_arrays(x) for x in item
    )


def _host(item: Any, copy: bool = False) -> Any:
    if isinstance(item, Tensor):
        return item.get()
    if isinstance(item, Sequences):
        return Sequences(_host(item.values, copy), _host(item.lengths).astype(np.int32))
    if isinstance(item, Weighted):
        return Weighted(*(_host(part, copy) for part in item))
    if _holds_arrays(item):
        return [_host(part, copy) for part in item]
    if hasattr(item, "detach"):  # PyTorch
        item = item.detach().cpu().numpy()
    return np.array(item) if copy else np.asarray(item)

"""What `fit`, `eval` and `get_outputs` ask of their data."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from neonish import ops
from neonish.core import tree
from neonish.core.context import current_backend, find_backend
from neonish.core.layout import ceil_div

#: (x, t): host arrays with the samples along axis 0, or lists of them. Integer t are labels.
Batch = tuple[Any, Any]

DEFAULT_BATCH_SIZE = 128


class DataIterator:
    """A data set, served in batches. The last batch is short: no sample is dropped or repeated.

    Subclasses set `ndata` and `shape`, and write `batches`.
    """

    ndata: int
    shape: Any  # of one sample, as the model gets it; a list for several inputs
    nclass: int | None = None  # set if the targets are labels

    def __init__(self, name: str | None = None, batch_size: int | None = None) -> None:
        if batch_size is not None and batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, not {batch_size}")
        self.name = name
        self._batch_size = batch_size
        self._backend = find_backend()
        self._passes = 0

    @property
    def batch_size(self) -> int:
        """Its own, or else that of the backend under which it was made, or else 128."""
        backend = self._backend or find_backend()
        return self._batch_size or (backend and backend.bsz) or DEFAULT_BATCH_SIZE

    @property
    def nbatches(self) -> int:
        return ceil_div(self.ndata, self.batch_size)

    def batches(self, epoch: int | None = None, start: int = 0) -> Iterator[Batch]:
        """The batches of a training epoch from number `start` on, or with None the data as it is.

        Shuffling and augmentation are functions of the seed and `epoch` alone, so that a run can
        be resumed. The caller may keep a batch, and does not change it.
        """
        raise NotImplementedError(f"{type(self).__name__} must define batches(epoch, start)")

    def __len__(self) -> int:
        return self.nbatches

    def __iter__(self) -> Iterator[Batch]:
        """The next epoch as tensors, for a hand-written loop. Labels come as one-hot rows."""
        epoch, self._passes = self._passes, self._passes + 1
        backend = current_backend()

        def upload(array: Any) -> Any:
            return backend.array(array, backend.dtype if array.dtype == "uint8" else None)

        for x, t in self.batches(epoch):
            labelled = self.nclass is not None
            t = (
                ops.one_hot(backend.array(t), self.nclass or 0)
                if labelled
                else tree.map_leaves(upload, t)
            )
            yield tree.map_leaves(upload, x), t

    def reset(self) -> None:
        """Every pass starts at the beginning, so there is nothing to do."""

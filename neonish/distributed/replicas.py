"""Make the ranks' copies of a model equal at the start, and notice if they or their data differ."""

from __future__ import annotations

import warnings
import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from neonish.core import tree
from neonish.core.optimizer_state import ByTensor, state_of
from neonish.core.tensor import Tensor
from neonish.data.digest import digest
from neonish.data.iterator import Batch, DataIterator, Shard
from neonish.data.rows import RowIterator
from neonish.distributed.shards import with_state
from neonish.workers import WorkerError, team, world

if TYPE_CHECKING:
    from neonish.layers import Layer

LEAST_STEPS_BETWEEN_CHECKS = 200
#: A check reads every weight, so larger models are checked less often, at this amortised cost.
BYTES_CHECKED_PER_STEP = 1 << 16

_carried: ByTensor[np.ndarray] = ByTensor()


def shared_tensors(net: Layer) -> list[Tensor]:
    """The parameters and state of `net`, except for the state of individual batch rows."""
    found = (
        tensor
        for layer in net.walk()
        for name, tensor in layer.tensors().items()
        if name not in layer.per_row_state
    )
    return list(dict.fromkeys(found))


def statistic_weights(layers: Iterable[Layer]) -> dict[Tensor, Tensor | float]:
    """The averaging weights of the running statistics that are not weighted by sample count."""
    return {key: weight for layer in layers for key, weight in layer._statistic_weights().items()}


def gather_carried_state(layers: Iterable[Layer]) -> None:
    """Give checkpoints all workers' rows of the recurrent state. Every rank must call this."""
    if world().size == 1:
        return
    own = {
        (position, name): tensor
        for position, layer in enumerate(layers)
        for name, tensor in layer.tensors().items()
        if name in layer.per_row_state
    }
    rows = {key: tensor.get() for key, tensor in own.items()}
    gathered = world().all_gather(rows, "gathering recurrent state")
    for key, tensor in own.items():
        _carried[tensor] = np.concatenate([rows[key] for rows in gathered if key in rows])


def all_carried_rows(own: Tensor) -> Tensor | np.ndarray | None:
    """On rank 0: all rows of a carried state, unless it has changed since they were gathered."""
    if world().size == 1:
        return own
    rows = _carried.get(own)
    return rows if rows is not None and np.array_equal(rows[: len(own)], own.get()) else None


def check_replicas(tensors: Any) -> None:
    """Raise `WorkerError` on all ranks unless a model, or some tensors, have the same bits on all.

    Optimizer state is compared as well. Every rank must call this.
    """
    if world().size == 1:
        return
    listed = shared_tensors(tensors) if hasattr(tensors, "walk") else list(tensors)
    if differences := _differences(listed):
        _, name, ranks = differences[0]
        more = f" (as do {len(differences) - 1} more tensors)" * (len(differences) > 1)
        raise WorkerError(
            f"the replicas have drifted apart: {name} on rank {', '.join(map(str, ranks))} differs "
            f"from that on rank 0{more}. Either it was changed on some ranks only, or they do not "
            "compute alike: other CPUs, cards or library versions, or faulty memory"
        )


def copy_from_first_rank(tensor: Tensor) -> None:
    workers, values = team(), tensor.get()
    workers.collective(f"copying {tensor.value}", partial(workers.comm.Bcast, values.reshape(-1)))
    tensor.set(values)


def compare_batches(batch: Batch) -> None:
    """Raise on all ranks unless they have the same global batch, of which each takes its rows."""
    if world().size == 1 or isinstance(batch, Shard):
        return
    arrays = map(np.asarray, tree.flatten(tuple(batch))[0])
    reports = world().all_gather([(a.shape, _checksum(a)) for a in arrays], "comparing batches")
    if ranks := [str(rank) for rank, report in enumerate(reports) if report != reports[0]]:
        raise WorkerError(
            f"the batch on rank {', '.join(ranks)} differs from that on rank 0. Each rank takes "
            "its own rows of one global batch, so samples would be skipped or repeated. Give all "
            "ranks the same data, and one seed for its shuffling and augmentation, such as "
            "neonish.distributed.world().seed; or give a DataLoader a DistributedSampler"
        )


def compared(batches: Iterable[Batch]) -> Iterator[Batch]:
    """The batches, each after `compare_batches`."""
    for batch in batches:
        compare_batches(batch)
        yield batch


def own_batches(data: DataIterator, epoch: int, start: int, whole: bool) -> Iterator[Batch]:
    """An epoch's batches.

    Unless they must be `whole`, the rows of other ranks are not read, if `data` supports that and
    has the same samples in the same order on all ranks.
    """
    workers = world()
    if workers.size == 1:
        return data.batches(epoch, start)
    if isinstance(data, RowIterator) and not whole:
        order = data._order(epoch)
        identity = digest(data), data.batch_size, order is not None and _checksum(order)
        if len(set(workers.all_gather(identity, "comparing data sets"))) == 1:
            return data.shard(workers.rank, workers.size).batches(epoch, start)
    return compared(data.batches(epoch, start))


class Replicas:
    """Synchronises and checks the tensors that must be equal on all ranks."""

    def __init__(self) -> None:
        self._known: dict[Tensor, None] = {}
        self._next_check: int | None = None
        self._interval = LEAST_STEPS_BETWEEN_CHECKS

    def adopt(self, tensors: Iterable[Tensor]) -> None:
        """Copy rank 0's values of any new `tensors` to all ranks."""
        if not (new := [tensor for tensor in tensors if tensor not in self._known]):
            return
        self._known.update(dict.fromkeys(new))
        nbytes = sum(t.value.nbytes() for t in with_state(self._known) if t.whole_shape is None)
        self._interval = max(LEAST_STEPS_BETWEEN_CHECKS, nbytes // BYTES_CHECKED_PER_STEP)
        differences = _differences(new)
        for tensor, _, _ in differences:
            copy_from_first_rank(tensor)
        if differences and world().rank == 0:
            warnings.warn(
                f"the ranks began with different values of {differences[0][1]}; all now have "
                "those of rank 0",
                stacklevel=2,
            )

    def check(self) -> None:
        check_replicas(self._known)

    def check_if_due(self, step: int) -> None:
        if self._next_check is not None and step >= self._next_check:
            self.check()
        if self._next_check is None or step >= self._next_check:
            self._next_check = step + self._interval


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def _differences(tensors: Sequence[Tensor]) -> list[tuple[Tensor, str, list[int]]]:
    """Each tensor that differs between ranks, its name, and the ranks that differ from 0."""
    names: dict[Tensor, str] = {}
    for number, tensor in enumerate(tensors):
        name = f"'{tensor.layer}.{tensor.name}'" if tensor.layer else f"tensor {number}"
        states = sorted(state_of(tensor).items())
        names |= {tensor: name} | {state: f"the '{key}' of {name}" for key, state in states}
    compared = [tensor for tensor in names if tensor.whole_shape is None]
    shapes = [tensor.shape for tensor in compared]
    sums = [_checksum(t.backend.borrow(t.buffer, t.value, t.layout)) for t in compared]
    reports = world().all_gather((shapes, sums), "comparing replicas")
    for rank, (theirs, _) in enumerate(reports):
        if theirs != reports[0][0]:
            raise WorkerError(f"rank {rank} has built another model than rank 0: the shapes differ")
    found = []
    for i, tensor in enumerate(compared):
        if ranks := [rank for rank, (_, sums) in enumerate(reports) if sums[i] != reports[0][1][i]]:
            found.append((tensor, names[tensor], ranks))
    return found

"""A store of tensors by key that all workers share, with MXNet's vocabulary.

>>> store = kvstore.create("dist_sync")
>>> store.init("w", be.zeros((2, 3)))
>>> store.push("w", gradient)  # summed over all workers
>>> store.pull("w", out=total)

There is no server: the workers hold the values themselves, and every one of them must make the
same calls with the same keys and priorities.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from neonish import ops
from neonish.core.context import context, find_backend, scoped
from neonish.core.tensor import Tensor
from neonish.distributed.exchange import Gradient, sum_rows
from neonish.distributed.replicas import copy_from_first_rank
from neonish.errors import BackendUnavailable
from neonish.imperative.hybrid import Hybridized
from neonish.ops.collective import all_reduce, routed
from neonish.ops.indexing import as_indices, require_in_range
from neonish.ops.operands import as_tensor
from neonish.ops.sparse import RowSparse, merge_rows, no_rows, row_sparse, take_rows, write_rows
from neonish.optimizers import Optimizer
from neonish.optimizers.guarded_update import Update
from neonish.optimizers.schedules import Progress
from neonish.workers import World, world

__all__ = ["KVStore", "create"]

#: The kinds of store, and how each one's values travel. "auto" leaves that to their backend.
_ROUTES = {"local": None, "dist_sync": "mpi", "nccl": "nccl", "auto": None}


@dataclass(eq=False)
class _Entry:
    value: Gradient
    is_sparse: bool
    updates: int = 0


@dataclass(eq=False)
class _Push:
    key: Hashable
    value: Gradient
    priority: int


def create(name: str | None = "local") -> KVStore:
    """A store for this process ("local"), or for all workers over MPI ("dist_sync") or NCCL."""
    name = "local" if name is None else name
    if not isinstance(name, str) or name not in _ROUTES:
        raise ValueError(f"there is no kvstore {name!r}; choose local, dist_sync or nccl")
    if name == "nccl" and getattr(find_backend(), "name", None) != "gpu":
        raise BackendUnavailable(
            "the nccl kvstore needs the gpu backend: call gen_backend('gpu'), or use dist_sync"
        )
    return KVStore(name)


class KVStore:
    """Make one with `create`. Each method takes a key and a value, or a list of each."""

    def __init__(self, type: str) -> None:
        self.type = type
        self.route = _ROUTES[type]
        self._entries: dict[Hashable, _Entry] = {}
        self._waiting: list[_Push] = []
        self._optimizer: Optimizer | None = None
        self._updates: dict[Hashable, Any] = {}

    @property
    def _world(self) -> World:
        return World() if self.type == "local" else world()

    @property
    def rank(self) -> int:
        return self._world.rank

    @property
    def num_workers(self) -> int:
        return self._world.size

    def init(self, key: Any, value: Any) -> None:
        """Make a key, with the value that rank 0 gives. A `RowSparse` makes it a sparse key."""
        for name, (given, *more) in _by_key("init", key, value):
            if name in self._entries or more:
                raise ValueError(f"kvstore.init: the key {name!r} gets more than one value")
            if isinstance(given, RowSparse):
                own = given if self.rank == 0 else no_rows(given.shape, given.backend)
                stored = self._summed(name, _copy_of(own))
            else:
                stored = _copy_of(given)
                if self.num_workers > 1 and isinstance(stored, Tensor):
                    copy_from_first_rank(stored)
            self._require_card(stored)
            self._entries[name] = _Entry(stored, isinstance(given, RowSparse))

    def set_optimizer(self, optimizer: Optimizer) -> None:
        """From now on a push is a gradient. Each rank updates a shard of a value from it."""
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"an optimizer is an object such as Adam(), not {optimizer!r}")
        self._flush()
        self._optimizer, self._updates = optimizer, {}

    def push(self, key: Any, value: Any, priority: int = 0) -> None:
        """Replace a key's value with the sum of `value` (or of a list) over all workers.

        Pushes are queued until the next pull or barrier, and then sent by descending `priority`.
        """
        for name, values in _by_key("push", key, value):
            first, *others = (self._fitting("push", name, given) for given in values)
            with scoped(recording=False):
                total = _copy_of(first)
                for other in others:
                    total = other + total if isinstance(other, RowSparse) else total + other
            self._waiting.append(_Push(name, total, priority))

    def pull(self, key: Any, out: Any, priority: int = 0, ignore_sparse: bool = True) -> None:
        """Copy a key's value into `out`, or into each of a list.

        Sparse keys and sparse `out`s are skipped, unless `ignore_sparse` is False. `priority`
        raises that of the pushes to these keys that are still waiting.
        """
        pairs = list(_by_key("pull", key, out))
        self._flush({name for name, _ in pairs}, priority)
        for name, targets in pairs:
            for target in targets:
                entry = self._entry_for("pull", name, target)
                if not (ignore_sparse and (entry.is_sparse or isinstance(target, RowSparse))):
                    _deliver(entry.value, target)

    def row_sparse_pull(self, key: Any, out: Any, priority: int = 0, row_ids: Any = None) -> None:
        """Copy the rows `row_ids` of a key's value, which may differ from rank to rank.

        A `RowSparse` `out` then has just those rows. A dense one keeps its other rows.
        """
        if row_ids is None:
            raise ValueError("kvstore.row_sparse_pull needs row_ids")
        pairs = [(name, one) for name, outs in _by_key("row_sparse_pull", key, out) for one in outs]
        one_each = isinstance(row_ids, (list, tuple)) and len(row_ids) and np.shape(row_ids[0])
        wanted = row_ids if one_each else [row_ids] * len(pairs)
        if len(wanted) != len(pairs):
            raise ValueError(
                f"kvstore.row_sparse_pull: {len(wanted)} row_ids for {len(pairs)} outs"
            )
        self._flush({name for name, _ in pairs}, priority)
        for (name, target), ids in zip(pairs, wanted, strict=True):
            rows = _rows_of(self._entry_for("row_sparse_pull", name, target).value, ids)
            if isinstance(target, RowSparse):
                _deliver(rows, target)
            else:
                with scoped(recording=False):
                    write_rows(target, rows.ids, rows.rows)

    def barrier(self) -> None:
        """Carry out the waiting pushes, and wait for all workers."""
        self._flush()
        self._world.barrier()

    def _flush(self, urgent: set[Hashable] | None = None, priority: int = 0) -> None:
        """Carry out the waiting pushes. Those to one key stay in their order."""
        waiting = self._waiting
        ranks = dict.fromkeys(urgent or (), priority)
        for push in waiting:
            ranks[push.key] = max(ranks.get(push.key, push.priority), push.priority)
        self._waiting = sorted(waiting, key=lambda push: -ranks[push.key])
        while self._waiting:  # if one raises, the others stay queued
            push = self._waiting.pop(0)
            self._world.meet(f"kvstore.push({push.key!r})")
            if self._optimizer:
                self._update(push.key, push.value, self._optimizer)
            else:
                self._entries[push.key].value = self._summed(push.key, push.value)

    def _summed(self, key: Hashable, value: Gradient) -> Gradient:
        if self.num_workers == 1:
            return value
        with value.backend, routed(self.route), scoped(recording=False):
            return (
                sum_rows(value, repr(key)) if isinstance(value, RowSparse) else all_reduce(value)[0]
            )

    def _update(self, key: Hashable, gradient: Gradient, optimizer: Optimizer) -> None:
        optimizer.refuse_own_optimize("a KVStore")
        entry = self._entries[key]
        weight = entry.value.to_dense() if isinstance(entry.value, RowSparse) else entry.value
        entry.value = weight

        def apply(sums: Any) -> None:
            optimizer.update(list(sums), list(sums.values()))

        def update(*parts: Tensor) -> None:
            given = row_sparse(parts[0], parts[1], weight.shape) if parts[1:] else parts[0]
            Update({weight: given}, "sharded" if self.num_workers > 1 else "none").commit(apply)

        optimizer.advance_to(Progress(0, entry.updates))
        parts = (gradient.ids, gradient.rows) if isinstance(gradient, RowSparse) else (gradient,)
        with routed(self.route):
            self._updates.setdefault(key, Hybridized(update, f"kvstore.push({key!r})"))(*parts)
        entry.updates += 1

    def _fitting(self, call: str, key: Hashable, value: Any) -> Gradient:
        if key not in self._entries:
            raise ValueError(f"kvstore.{call}: there is no key {key!r}; init it first")
        stored = self._entries[key].value
        if not isinstance(value, RowSparse):
            value = as_tensor(value, stored.backend, stored.dtype)
        if value.shape != stored.shape:
            raise ValueError(
                f"kvstore.{call}: the key {key!r} has the shape {stored.shape}, not {value.shape}"
            )
        return value

    def _entry_for(self, call: str, key: Hashable, target: Any) -> _Entry:
        if not isinstance(target, (Tensor, RowSparse)):
            raise TypeError(f"kvstore.{call}: out is a tensor, not a {type(target).__name__}")
        self._fitting(call, key, target)
        return self._entries[key]

    def _require_card(self, value: Gradient) -> None:
        if self.route == "nccl" and value.backend.name != "gpu":
            raise ValueError(f"the nccl kvstore holds tensors of gpu, not of {value.backend.name}")


def _by_key(call: str, key: Any, value: Any) -> Iterator[tuple[Hashable, list[Any]]]:
    if context.trace:
        raise RuntimeError(f"kvstore.{call} cannot be hybridized, but Trainer.step can")
    keys, values = (key, value) if isinstance(key, (list, tuple)) else ([key], [value])
    if not isinstance(values, (list, tuple)) or len(values) != len(keys):
        raise ValueError(f"kvstore.{call}: {len(keys)} keys need a list of as many values")
    for name, given in zip(keys, values, strict=True):
        if not isinstance(name, (int, str)):
            raise TypeError(f"kvstore.{call}: a key is an int or a str, not {name!r}")
        if isinstance(given, (list, tuple)) and not given:
            raise ValueError(f"kvstore.{call}: the list for the key {name!r} is empty")
        yield name, list(given) if isinstance(given, (list, tuple)) else [given]


def _copy_of(value: Any) -> Gradient:
    if isinstance(value, RowSparse):
        return row_sparse(ops.detach(value.ids), ops.detach(value.rows), value.shape)
    copied = ops.detach(value)
    copied.make_contiguous()
    return copied


def _rows_of(value: Gradient, row_ids: Any) -> RowSparse:
    if not np.size(row_ids):
        return no_rows(value.shape, value.backend)
    with value.backend, scoped(recording=False):
        asked = as_indices(row_ids).reshape(-1).astype("int64")
        require_in_range("row_sparse_pull", "row", asked, value.shape[0])
        # A row of zeros for each id, so that a row which a sparse value lacks arrives as well.
        found = merge_rows(asked, ops.full((len(asked), *value.shape[1:]), 0), value.shape)
        if isinstance(value, Tensor):
            return found.with_rows(take_rows(value, found.ids))
        slots = {row: slot for slot, row in enumerate(value.indices.tolist())}
        places = [slots.get(row, -1) for row in found.ids.get().tolist()]
        return found.with_rows(take_rows(value.rows, value.backend.array(places)))


def _deliver(value: Gradient, target: Gradient) -> None:
    if isinstance(target, Tensor):
        target.set(value.to_dense() if isinstance(value, RowSparse) else value)
        return
    rows: Any = (
        _copy_of(value) if isinstance(value, RowSparse) else _rows_of(value, range(len(value)))
    )
    if hasattr(target, "set"):  # a parameter's gradient, whose memory plans rely on
        target.set(rows)
    else:
        target.ids, target.rows = rows.ids, rows.rows

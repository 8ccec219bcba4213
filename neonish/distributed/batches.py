"""Each rank's share of a global batch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import numpy as np

from neonish import ops
from neonish.compiler.function import CompiledFunction, Program
from neonish.core import replay, tree
from neonish.core.context import context
from neonish.core.tensor import Tensor
from neonish.core.trace import IndexCheck, Trace
from neonish.data.iterator import Batch, Shard, shard_rows
from neonish.ops.operands import backend_of
from neonish.workers import world

if TYPE_CHECKING:
    from neonish.layers import Layer

F = TypeVar("F", bound=CompiledFunction)

_idle: ContextVar[bool] = ContextVar("idle", default=False)


class Share(NamedTuple):
    """`rows` samples, from `first` on, of a batch of `total`."""

    first: int
    rows: int
    total: int


def first_row(program: Program) -> int:
    """The position in the global batch of the first row that `program` takes."""
    return program.about.first if program.about else 0


def is_idle() -> bool:
    """True while tracing on a rank that has no samples.

    Such a rank still has to take part in every collective. So it computes on one dummy sample, and
    must send zeros in place of its results.
    """
    return _idle.get()


def counted(x: Tensor) -> Tensor:
    """What this rank adds to a sum of `x` over all ranks: zeros, if it is idle."""
    return ops.full(x.shape, 0, x.dtype) if is_idle() else x


def shard(batch: Any) -> Any:
    """This rank's rows of an array or tensor, or of each in a tuple, list or dict.

    Dropout then draws the masks that these rows would get on a single worker.
    """
    workers = world()
    if workers.size == 1:
        return batch
    leaves, structure = tree.flatten(batch)
    if len({len(leaf) for leaf in leaves}) != 1:
        raise ValueError(
            f"shard: {[leaf.shape for leaf in leaves]} are not the shapes of one batch"
        )
    own = shard_rows(len(leaves[0]), workers.rank, workers.size)
    backend_of(leaves).first_row.set(own.start)

    def rows_of(leaf: Any) -> Any:
        rows = leaf[own]
        for name in ("labels", "lengths"):
            if (remembered := getattr(leaf, name, None)) is not None:
                setattr(rows, name, remembered[own])
        return rows

    return tree.unflatten(structure, map(rows_of, leaves))


class SharedFunction(Generic[F]):
    """Compiles `function(x, t, *constants, share)`, for this rank's share of a global batch.

    The rows are divided evenly. But if `net` carries state from batch to batch, each row of a short
    batch stays on the rank that had it in the longest batch. A single worker's share is None.
    """

    def __init__(
        self, function: Callable[..., Any], net: Layer, compile: Callable[[Callable[..., Any]], F]
    ) -> None:
        self.function, self.net = function, net
        self.compiled = compile(self._traced)
        self._carries = any(getattr(layer, "reset_cells", None) is False for layer in net.walk())
        self._longest = 0
        # Ranks first trace a shape together, but one may retrace it alone later. So keep what they
        # gathered.
        self._agreements: defaultdict[Hashable, dict[Hashable, Any]] = defaultdict(dict)

    @property
    def rows_are_pinned(self) -> bool:
        """True if each row of the batch must stay on one rank, because of recurrent state."""
        return self._carries or context.stream is not None

    def prepare(self, batch: Batch, *constants: Any) -> tuple[Program, list[Any]]:
        if world().size == 1:
            return self.compiled.prepare(*batch, *constants, None)
        arrays, structure = tree.flatten(tuple(batch))
        if isinstance(batch, Shard):
            share = Share(batch.first_row, len(arrays[0]), batch.global_rows)
            own = [a if share.rows else np.zeros((1, *a.shape[1:]), a.dtype) for a in arrays]
        else:
            share = self._share_of(len(arrays[0]))
            rows = slice(share.first, share.first + share.rows) if share.rows else slice(1)
            own = [array[rows] for array in arrays]
        program, own = self.compiled.prepare(*tree.unflatten(structure, own), *constants, share)
        program.about = share
        return program, own

    def _share_of(self, total: int) -> Share:
        self._longest = max(self._longest, total)
        own = shard_rows(
            self._longest if self.rows_are_pinned else total, world().rank, world().size
        )
        first, stop = min(own.start, total), min(own.stop, total)
        return Share(first, stop - first, total)

    def _traced(self, x: Any, t: Any, *rest: Any) -> Any:
        share: Share | None = rest[-1]
        if share is None:
            return self.function(x, t, *rest)
        key = (
            share.total,
            self.rows_are_pinned and self._longest,
            *(leaf.shape[1:] for leaf in tree.flatten((x, t))[0]),
        )
        replay.current().agreements = self._agreements[key]
        with self._placed(share):
            result = self.function(x, t, *rest)
        trace = context.trace
        assert trace
        if share.rows:
            trace.index_checks[:] = [_of_share(check, share) for check in trace.index_checks]
        else:
            trace.index_checks.clear()
            self._keep_carried_state(trace)
        return result

    def _keep_carried_state(self, trace: Trace) -> None:
        for layer in self.net.walk():
            for name, tensor in layer.tensors().items():
                if name in layer.per_row_state and tensor in trace.captured:
                    trace.assign(tensor, Tensor(trace.backend, trace.captured[tensor]))

    @contextmanager
    def _placed(self, share: Share) -> Iterator[None]:
        backend = self.compiled.backend
        token, usual = _idle.set(not share.rows), backend.first_row
        backend.first_row = ops.full((), share.first, "int64")
        try:
            yield
        finally:
            backend.first_row = usual
            _idle.reset(token)


def _of_share(check: IndexCheck, share: Share) -> IndexCheck:
    note = f" (rank {world().rank} counts from row {share.first} of the global batch)"
    return IndexCheck(check.finding, lambda *finding: check.explain(*finding) + note)

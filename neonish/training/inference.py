"""A model's outputs and metrics over a data set."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np

from neonish import autograd, ops
from neonish.backends.base import Backend, Pending
from neonish.checking.checked import CheckedFunction
from neonish.core import tree
from neonish.core.context import context
from neonish.core.locks import fork_safe_lock
from neonish.core.sequences import Sequences
from neonish.core.tensor import Tensor
from neonish.core.weighted import unweighted
from neonish.data.iterator import Batch
from neonish.distributed.batches import Share, SharedFunction, counted, is_idle
from neonish.distributed.replicas import compared
from neonish.errors import NumericalError
from neonish.layers import GeneralizedCost, GeneralizedCostMask, Layer
from neonish.layers.base import tapped
from neonish.layers.cost import trunk_with_mask
from neonish.training.decoding import Decoding
from neonish.transforms.dataset_metrics import DatasetMetric
from neonish.transforms.metric import batch_totals, pooled
from neonish.transforms.targets import Scored, labels_of
from neonish.workers import world

MAX_BATCHES_AHEAD = 8
_NO_CONTEXT = nullcontext()


class Scores(np.ndarray):
    """One value for each name of a metric. A single one can also be used as a float."""

    def __float__(self) -> float:
        return float(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __round__(self, digits: int | None = None) -> float:
        return round(float(self), digits)


class Inference:
    """Runs a network in inference mode and caches its plans. A lock serialises the batches."""

    def __init__(self, net: Layer, backend: Backend) -> None:
        self.net, self.backend = net, backend
        self._outputs = CheckedFunction(self._batch_outputs, backend, "get_outputs")
        self._trunk = CheckedFunction(self._batch_trunk, backend, "eval")
        self.decoding = Decoding(net, backend, self._run)
        checked = partial(CheckedFunction, backend=backend, name="eval")
        self._sums = SharedFunction(self._batch_sums, net, checked)
        self._rows = SharedFunction(self._batch_rows, net, checked)
        self._lock = fork_safe_lock()  # layers may hold state, and the plans share their arenas

    def outputs(self, inputs: Iterable[Any], layer: str | None = None) -> Any:
        """The outputs for all batches of inputs, joined. Images are flattened."""
        results: list[Any] = []
        try:
            for x in inputs:
                results.append(self._run(self._outputs, x, layer))
        except NumericalError as error:
            _name_the_sample(error, sum(len(tree.flatten(done)[0][0]) for done in results))
            raise
        if len(results) == 1:
            return results[0]
        parts = [tree.flatten(result) for result in results]
        columns = zip(*(arrays for arrays, _ in parts), strict=True)
        return tree.unflatten(parts[0][1], [np.concatenate(column) for column in columns])

    def scored_rows(self, batches: Iterable[Batch]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each batch, the outputs and targets that a metric sees: the trunk's, unpadded."""
        for x, targets in batches:
            y, lengths = self._run(self._trunk, x)
            _, t, mask = trunk_with_mask(self.net, y, unweighted(targets)[0])
            t, lengths = t if isinstance(t, Sequences) else (t, lengths)
            if y.ndim > 3 and y.size > t.size == y[:, 0].size > len(y):  # a label for each pixel
                y, t = y.reshape(*y.shape[:2], -1).swapaxes(1, 2), t.reshape(len(t), -1)
                mask = (t >= 0) & (True if mask is None else np.reshape(mask, t.shape) != 0)
            elif y.ndim > 3:
                y = y.reshape(len(y), -1)
            real = None if mask is None else np.reshape(mask, (*y.shape[:-1], -1)).any(-1)
            if lengths is not None and y.ndim == 3 and t.shape[:2] == y.shape[:2]:
                within = np.arange(y.shape[1]) < np.asarray(lengths)[:, None]
                real = within if real is None else real & within
            if real is not None:
                y, t = y[real], t[real]
            yield y, t

    def scores(self, batches: Iterable[Batch], measure: Callable[..., Any]) -> Scores:
        """The means of a metric, or of a cost layer, over all rows. Workers share the rows."""
        if isinstance(measure, DatasetMetric):
            return measure(*self._all_rows(batches)).astype(self.backend.dtype).view(Scores)
        batch_sums = [sums for (sums,) in self._shared(self._sums, batches, measure)]
        if not batch_sums:
            raise ValueError("there are no batches to evaluate")
        own = np.array(batch_sums, np.float64).sum(axis=0)
        totals = np.sum(world().all_gather(own, "eval"), axis=0)
        if isinstance(measure, GeneralizedCost):
            means = np.sum(totals[::2] / np.where(totals[1::2], totals[1::2], 1), keepdims=True)
        else:
            means = pooled(measure, totals)
        return means.astype(self.backend.dtype).view(Scores)

    def _all_rows(self, batches: Iterable[Batch]) -> list[np.ndarray]:
        """The outputs, targets and any weights of the rows that count, in order, on all workers."""
        own = [
            [array[counts > 0] for array in found]
            for counts, *found in self._shared(self._rows, batches)
        ]
        shares = [s for batch in zip(*world().all_gather(own, "eval"), strict=True) for s in batch]
        if not any(len(share[0]) for share in shares):
            raise ValueError("there are no rows to evaluate")
        y, t, *weights = (np.concatenate(column) for column in zip(*shares, strict=True))
        return [y, t, *(w[:, 0] if (w == w[:, :1]).all() else w for w in weights)]

    def _shared(
        self, function: SharedFunction[CheckedFunction], batches: Iterable[Batch], *constants: Any
    ) -> Iterator[list[np.ndarray]]:
        """The list that `function` returns first, for this worker's share of each batch.

        A device runs some batches ahead of their checks.
        """
        started: deque[tuple[list[Pending], Callable[[], None], int]] = deque()
        rows = 0  # the rows before the oldest batch in `started`

        def oldest() -> list[np.ndarray]:
            nonlocal rows
            results, check, count = started.popleft()
            with self._lock:
                check()
            rows += count
            return [result.get() for result in results]

        try:
            for batch in compared(batches):
                with self._lock, autograd.predict_mode():
                    program, arrays = function.prepare(batch, *constants)
                    function.compiled.launch(program, arrays)
                    results = list(map(self.backend.read_later, program.result(lambda y: y)[0]))
                    check = function.compiled.enforce_later(program, arrays)
                started.append((results, check, len(arrays[0])))
                while started and (len(started) > MAX_BATCHES_AHEAD or results[0].ready()):
                    yield oldest()
            while started:
                yield oldest()
        except NumericalError as error:
            if world().size == 1:
                _name_the_sample(error, rows)
            raise

    def _run(self, function: CheckedFunction, *args: Any) -> Any:
        with self._lock, autograd.predict_mode() if context.training else _NO_CONTEXT:
            return function.run(*args).result(Tensor.get)

    def _batch_trunk(self, x: Any) -> tuple[Tensor, Tensor | None]:
        y, _, _ = trunk_with_mask(self.net, self.net(x), None)
        return y, y.lengths

    def _batch_outputs(self, x: Any, layer: str | None) -> Any:
        with tapped() as by_layer:
            y = self.net(x)
        if layer is not None and layer not in by_layer:
            raise ValueError(f"there is no layer {layer!r}; the layers are {', '.join(by_layer)}")
        chosen = y if layer is None else by_layer[layer]
        return tree.map_leaves(lambda out: ops.flatten(out) if out.ndim > 3 else out, chosen)

    def _batch_rows(self, x: Any, t: Any, share: Share | None) -> tuple[list[Tensor]]:
        """How much each row counts, the outputs, the targets, and the weights if they can vary."""
        scored = Scored.of("the metric", *trunk_with_mask(self.net, self.net(x), t))
        y, mask = scored.y, scored.mask
        counts = counted(scored.weighted(ops.full(y.shape[:-1], 1, y.dtype)))
        found = [counts, counted(y), labels_of(scored.t) if scored.has_labels else scored.t]
        if mask is not None and mask.shape[-1] > 1:  # one for each output
            found.append(ops.where(mask == 0, 0, counts[..., None]))
        elif scored.weights is not None:
            found.append(counts[..., None])
        return (found,)

    def _batch_sums(
        self, x: Any, t: Any, measure: Callable[..., Any], share: Share | None
    ) -> tuple[list[Tensor], Any]:
        """The sums over the batch's rows, with their numbers of rows.

        The outputs are returned too, for the guard, since a metric may hide a NaN.
        """
        y = self.net(x)
        if isinstance(measure, GeneralizedCost):
            sums = ops.stack(measure.terms(y, t).sums(weighted=True))
        else:
            sums = batch_totals(measure, *trunk_with_mask(self.net, y, t))
        if isinstance(measure, GeneralizedCostMask) or not isinstance(measure, GeneralizedCost):
            trunk, t, mask = trunk_with_mask(self.net, y, t)
            y = y if mask is None else Scored.of("eval", trunk, t, mask).y  # 0 where it is masked
        return [counted(sums)], None if is_idle() else y


def _name_the_sample(error: NumericalError, rows_before: int) -> None:
    if error.row is not None and rows_before:
        found = f"The sample is row {rows_before + error.row} of the data, counting from 0."
        error.args = (f"{error.args[0]} {found}",)

"""A model's outputs and metrics over a data set."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np

from neonish import autograd, ops
from neonish.backends.base import Backend
from neonish.compiler.function import CompiledFunction
from neonish.core import tree
from neonish.core.context import context
from neonish.core.sequences import Sequences
from neonish.core.tensor import Tensor
from neonish.core.workers import world
from neonish.data.iterator import Batch
from neonish.distributed.batches import Share, SharedFunction, counted
from neonish.layers import GeneralizedCost, Layer
from neonish.layers.base import tapped
from neonish.transforms.metric import metric_sums, trunk_of

MAX_BATCHES_AHEAD = 8
_AS_IT_IS = nullcontext()


class Scores(np.ndarray):
    """One value for each name of a metric. A single one can also be used as a float."""

    def __float__(self) -> float:
        return float(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __round__(self, digits: int | None = None) -> float:
        return round(float(self), digits)


class Inference:
    """Runs a network in inference mode, and keeps its plans. Threads take turns, by the batch."""

    def __init__(self, net: Layer, backend: Backend) -> None:
        self.net, self.backend = net, backend
        self._outputs = CompiledFunction(self._batch_outputs, backend)
        self._trunk = CompiledFunction(self._batch_trunk, backend)
        self._turn = threading.RLock()  # a plan has one set of buffers
        self._sums = SharedFunction(self._batch_sums, backend, net)

    def outputs(self, inputs: Iterable[Any], layer: str | None = None) -> Any:
        """The outputs for all batches of inputs, joined. Images are flattened."""
        results = [self._run(self._outputs, x, layer) for x in inputs]
        if len(results) == 1:
            return results[0]
        parts = [tree.flatten(result) for result in results]
        columns = zip(*(arrays for arrays, _ in parts), strict=True)
        return tree.unflatten(parts[0][1], [np.concatenate(column) for column in columns])

    def scored_rows(self, batches: Iterable[Batch]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each batch, the outputs and targets that a metric sees: the trunk's, unpadded."""
        for x, targets in batches:
            y, lengths = self._run(self._trunk, x)
            t = trunk_of(targets)
            t, lengths = t if isinstance(t, Sequences) else (t, lengths)
            if lengths is not None and y.ndim == 3 and t.shape[:2] == y.shape[:2]:
                real = np.arange(y.shape[1]) < np.asarray(lengths)[:, None]
                y, t = y[real], t[real]
            yield y, t

    def scores(self, batches: Iterable[Batch], measure: Callable[..., Any]) -> Scores:
        """The means of a metric, or of a cost layer, over all rows. Workers share the rows."""
        pending, checks = [], []
        with autograd.predict_mode():
            for batch in batches:
                with self._turn:
                    program, arrays = self._sums.prepare(batch, measure)
                    program.run(arrays)
                    pending.append(self.backend.read_later(program.results[0]))
                    checks.append(program.check_indices_later())
                if len(checks) > MAX_BATCHES_AHEAD:  # or the batches would pile up in memory
                    pending[-len(checks)].get()
                    checks.pop(0)()
        for check in checks:
            check()
        if not pending:
            raise ValueError("there are no batches to evaluate")
        own = np.array([sums.get() for sums in pending], np.float64).sum(axis=0)
        *totals, count = np.sum(world().all_gather(own, "eval"), axis=0)
        return (np.array(totals) / max(count, 1)).astype(self.backend.dtype).view(Scores)

    def _run(self, function: CompiledFunction, *args: Any) -> Any:
        with self._turn, autograd.predict_mode() if context.training else _AS_IT_IS:
            return function.run(*args).result(Tensor.get)

    def _batch_trunk(self, x: Any) -> tuple[Tensor, Tensor | None]:
        y = trunk_of(self.net(x))
        return ops.flatten(y) if y.ndim > 3 else y, y.lengths

    def _batch_outputs(self, x: Any, layer: str | None) -> Any:
        with tapped() as by_layer:
            y = self.net(x)
        if layer is not None and layer not in by_layer:
            raise ValueError(f"there is no layer {layer!r}; the layers are {', '.join(by_layer)}")
        chosen = y if layer is None else by_layer[layer]
        return tree.map_leaves(lambda out: ops.flatten(out) if out.ndim > 3 else out, chosen)

    def _batch_sums(
        self, x: Any, t: Any, measure: Callable[..., Any], share: Share | None = None
    ) -> Tensor:
        """The sum over the batch's rows of each value, and then the number of rows."""
        y = self.net(x)
        if isinstance(measure, GeneralizedCost):
            terms = measure.terms(y, t)
            sums = ops.stack([terms.total, terms.rows])
        else:
            sums = ops.stack(metric_sums(measure, y, t))
        return counted(sums)

"""Find a model's inference graph for any batch size.

Layers see plain integers for shapes, so a trace holds for one batch size only. Three traces show
which numbers follow it: two give a line through each, and the third has to lie on that line.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from neonish import autograd
from neonish.compiler.simplify import drop_dead_nodes
from neonish.core import tree
from neonish.core.graph import Node, Value
from neonish.core.stateless import stateless
from neonish.core.tensor import Tensor
from neonish.core.trace import Traced, trace
from neonish.formats.graph import ARANGE, PerBatch, PortableGraph, Step
from neonish.ops.operands import INT64, is_float

if TYPE_CHECKING:
    from neonish.models.model import Model

# An op that happens to change nothing is left out of a trace, so a batch size that equals another
# size of the model can give another graph. The second set is for that case.
_BATCH_SIZES = (19, 34, 47), (53, 74, 89)


class BatchDependence(ValueError):
    """A model depends on its batch size in a way that one graph cannot express."""


def capture(model: Model, shape: Any = None) -> PortableGraph:
    """The inference graph of a built model. Carried state starts from zeros in every batch.

    `shape` is that of one sample (a list for several inputs), by default the model's own.
    """
    if not model.is_built:
        raise ValueError("the model has no weights yet: fit it, or call initialize(shape), first")
    shape = model.in_shape if shape is None else shape
    samples = _sample_types(model, shape)
    for sizes in _BATCH_SIZES:
        try:
            return _Fit(model, shape, samples, sizes).graph()
        except BatchDependence as error:
            failure = error
    raise BatchDependence(f"the model cannot be given a free batch size: {failure}")


def fit_line(items: Sequence[Any], sizes: Sequence[int]) -> Any:
    """One attribute or shape that is `items[i]` at the batch size `sizes[i]`."""
    first = items[0]
    if all(repr(item) == repr(first) for item in items):
        return first
    if all(isinstance(item, tuple) and len(item) == len(first) for item in items):
        return tuple(fit_line(column, sizes) for column in zip(*items, strict=True))
    if all(type(item) in (int, float) for item in items):
        rise, run = items[1] - first, sizes[1] - sizes[0]
        times = rise // run if isinstance(rise, int) else rise / run
        plus = first - times * sizes[0]
        points = zip(sizes, items, strict=True)
        if all(math.isclose(times * size + plus, item, rel_tol=1e-12) for size, item in points):
            return PerBatch(times, plus)
    raise BatchDependence(f"{list(items)} do not follow the batch sizes {list(sizes)} in a line")


def _trace(model: Model, shape: Any, samples: Sequence[Value], batch: int) -> Traced:
    parts = (np.broadcast_to(v.dtype.type(0), (batch, *v.shape)) for v in samples)

    def nested(shape: Any) -> Any:
        return [nested(part) for part in shape] if isinstance(shape, list) else next(parts)

    with autograd.predict_mode(), stateless():
        traced = trace(model.be, model, nested(shape))
    traced.graph = drop_dead_nodes(replace(traced.graph, updates={}))
    return traced


def _sample_types(model: Model, shape: Any) -> list[Value]:
    """Inputs are floats, unless the model refuses those or only ever turns them into integers."""

    def leaves(shape: Any) -> list[Any]:
        return [s for part in shape for s in leaves(part)] if isinstance(shape, list) else [shape]

    shapes = leaves(shape)
    refusals = []
    for dtypes in itertools.islice(
        itertools.product((model.be.dtype, INT64), repeat=len(shapes)), 64
    ):
        try:
            traced = _trace(model, shape, list(map(Value, shapes, dtypes)), _BATCH_SIZES[0][0])
        except TypeError as error:
            refusals.append(error)
            continue
        consumers = traced.graph.consumers()

        def holds_ids(value: Value, consumers: Any = consumers) -> bool:
            return bool(consumers[value]) and all(
                (node.op == "cast" and node.output.dtype.kind == "i")
                or (node.op in ("reshape", "transpose", "slice") and holds_ids(node.output))
                for node in consumers[value]
            )

        return [Value(v.shape[1:], INT64 if holds_ids(v) else v.dtype) for v in traced.arguments]
    raise refusals[0]


class _Fit:
    """Walks several traces side by side. A tuple of values, one from each, is one value here."""

    def __init__(
        self, model: Model, shape: Any, samples: Sequence[Value], sizes: Sequence[int]
    ) -> None:
        self.samples, self.sizes = tuple(samples), sizes
        self.traces = [_trace(model, shape, samples, batch) for batch in sizes]
        self.names = {tensor: name for name, tensor in model.named_tensors().items()}
        self.arrays: dict[str, Any] = {}
        self.steps: list[Step] = []
        # Arrays are still being found, so values are numbered at the end. Until then they go by
        # the name of their array, or by a number that leaves the arrays out.
        self.count = len(samples)
        arguments = zip(*(traced.arguments for traced in self.traces), strict=True)
        self.known: dict[tuple[Value, ...], Any] = {v: i for i, v in enumerate(arguments)}

    def graph(self) -> PortableGraph:
        for nodes in itertools.zip_longest(*(traced.graph.nodes for traced in self.traces)):
            where = next(node.origin.describe(node.op) for node in nodes if node)
            try:
                self._add_node(nodes)
            except BatchDependence as error:
                raise BatchDependence(f"{where}: {error}") from None
        first = self.traces[0]
        columns = zip(*(t.graph.outputs[: len(t.results)] for t in self.traces), strict=True)
        outputs = [self._value(column) for column in columns]
        positions = {name: len(self.samples) + i for i, name in enumerate(self.arrays)}

        def number(key: Any) -> int:
            if isinstance(key, str):
                return positions[key]
            return key if key < len(self.samples) else key + len(positions)

        steps = (step._replace(inputs=tuple(map(number, step.inputs))) for step in self.steps)
        results = _plain(tree.unflatten(first.result_structure, map(number, outputs)))
        return PortableGraph(self.samples, self.arrays, tuple(steps), results)

    def _add_node(self, nodes: Sequence[Node]) -> None:
        first = nodes[0]
        if None in nodes or len({(n.op, len(n.inputs), *n.attrs) for n in nodes}) > 1:
            raise BatchDependence("other batch sizes run other ops")
        inputs = [self._value(column) for column in zip(*(n.inputs for n in nodes), strict=True)]
        attrs = {name: fit_line([n.attrs[name] for n in nodes], self.sizes) for name in first.attrs}
        self.steps.append(Step(first.op, tuple(inputs), attrs, first.origin.layer))
        for column in zip(*(node.outputs for node in nodes), strict=True):
            self.known[column], self.count = self.count, self.count + 1

    def _add_step(self, op: str, *inputs: Any, **attrs: Any) -> int:
        self.steps.append(Step(op, inputs, attrs))
        self.count += 1
        return self.count - 1

    def _add_array(self, array: Any, name: str | None = None) -> str:
        name = name or next(
            n for i in itertools.count() if (n := f"constant_{i}") not in self.arrays
        )
        self.arrays[name] = array
        return name

    def _value(self, column: tuple[Value, ...]) -> Any:
        if column not in self.known:
            pairs = list(zip(self.traces, column, strict=True))
            if not all(value in traced.captured for traced, value in pairs):
                raise BatchDependence("other batch sizes give it other inputs")
            self.known[column] = self._constant([traced.captured[value] for traced, value in pairs])
        return self.known[column]

    def _constant(self, tensors: list[Tensor]) -> Any:
        """A weight, a fixed array, or one made for the batch: of equal rows, or of row numbers."""
        if all(tensor is tensors[0] for tensor in tensors):
            return self._add_array(tensors[0], self.names.get(tensors[0]))
        arrays = [tensor.get() for tensor in tensors]
        first, shape = arrays[0], fit_line([array.shape for array in arrays], self.sizes)
        one = first[tuple(slice(1 if isinstance(size, PerBatch) else None) for size in shape)]
        has_nan = is_float(first.dtype)
        if all(np.array_equal(a, np.broadcast_to(one, a.shape), has_nan) for a in arrays):
            name = self._add_array(np.array(one))
            return (
                name if shape == first.shape else self._add_step("broadcast_to", name, shape=shape)
            )
        if all(np.array_equal(array.ravel(), np.arange(array.size)) for array in arrays):
            rows = self._add_step(ARANGE, count=fit_line([a.size for a in arrays], self.sizes))
            shaped = self._add_step("reshape", rows, shape=shape)
            return self._add_step("cast", shaped, dtype=first.dtype.name)
        raise BatchDependence("it uses an array that is different for each batch")


def _plain(results: Any) -> Any:
    if isinstance(results, dict):
        return {str(name): _plain(part) for name, part in results.items()}
    return [_plain(part) for part in results] if isinstance(results, (list, tuple)) else results

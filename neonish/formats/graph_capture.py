"""Find a model's inference graph for any batch size.

Layers see concrete integers for shapes, so a trace holds for one batch size only. Three traces show
which numbers depend on it: two fit a line to each number, and the third must lie on that line. The
result is then compared with the model at batch sizes 1 and 2, which code most often special-cases.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from neonish import autograd
from neonish.backends import reference
from neonish.compiler.simplify import drop_dead_nodes
from neonish.core import tree
from neonish.core.context import stateless
from neonish.core.decomposition import expand_composites
from neonish.core.dtypes import INT32, INT64, is_float
from neonish.core.graph import Node, Value
from neonish.core.sequences import Sequences
from neonish.core.tensor import Tensor
from neonish.core.trace import Traced, trace
from neonish.formats.graph import ARANGE, GraphLayer, PerBatch, PortableGraph, Step
from neonish.layers import Layer, TextEmbedding
from neonish.layers.recurrent import Recurrent, recurrent_states

if TYPE_CHECKING:
    from neonish.models.model import Model

# An op that happens to change nothing is left out of a trace, so a batch size that equals another
# size of the model can give another graph. The second set is the fallback for that case.
_BATCH_SIZES = (19, 34, 47), (53, 74, 89)
_SMALL_BATCHES = 1, 2
_MOST_MIXTURES = 64  # combinations of float and integer inputs to try


class BatchDependence(ValueError):
    """A model depends on its batch size in a way that one graph cannot express."""


class _Inputs(NamedTuple):
    """What a model is traced on."""

    shape: Any  # of one sample, or a list for several inputs
    samples: tuple[Value, ...]
    padded: tuple[int, ...] = ()

    def batch(self, rows: int) -> Any:
        def part(i: int, sample: Value) -> Any:
            values = np.broadcast_to(sample.dtype.type(0), (rows, *sample.shape))
            return Sequences(values, np.zeros(rows, INT32)) if i in self.padded else values

        def nested(shape: Any) -> Any:
            return [nested(inner) for inner in shape] if isinstance(shape, list) else next(parts)

        parts = itertools.starmap(part, enumerate(self.samples))
        return nested(self.shape)

    def arguments(self, traced: Traced) -> list[Value]:
        """A trace's arguments, with the lengths moved behind all the rest."""
        given = iter(traced.arguments)
        groups = [
            list(itertools.islice(given, 1 + (i in self.padded))) for i in range(len(self.samples))
        ]
        return [group[0] for group in groups] + [groups[i][1] for i in self.padded]


class _WithStates:
    """A model as a function from its input and its layers' states to its output and next states."""

    def __init__(self, model: Model, layers: Sequence[Recurrent]) -> None:
        self.model, self.layers = model, layers
        self.be, self.named_tensors = model.be, model.named_tensors

    def __call__(self, inputs: list[Any]) -> list[Any]:
        x, *starts = inputs
        with recurrent_states(dict(zip(self.layers, starts, strict=True))) as states:
            y = self.model(x)
        for layer, start in zip(self.layers, starts, strict=True):
            if states[layer] is start:
                raise ValueError(
                    f"the state of layer '{layer.label}' cannot be exported, since the model does "
                    "not run it or sets it itself; give --no-state (in Python, state=False)"
                )
        return [y, *(states[layer] for layer in self.layers)]


def capture(
    model: Model, shape: Any = None, lengths: bool | None = None, carrying: Sequence[Recurrent] = ()
) -> PortableGraph:
    """The inference graph of a built model.

    `shape` is that of one sample (a list for several inputs), by default the model's own. With
    `lengths`, the inputs that are sequences come with theirs; by default, if the model takes them.
    The states of the layers in `carrying` are further inputs and outputs; others start from zeros.
    """
    if not model.is_built:
        raise ValueError("the model has no weights yet: fit it, or call initialize(shape), first")
    inputs = _typed_inputs(model, model.in_shape if shape is None else shape)
    is_sequence = (v.ndim == 2 or (v.ndim == 1 and not is_float(v.dtype)) for v in inputs.samples)
    padded = inputs._replace(padded=tuple(i for i, found in enumerate(is_sequence) if found))
    if len(inputs.samples) == 2 and isinstance(_first_with_weights(model), TextEmbedding):
        padded = inputs._replace(padded=(0,))  # the token types have the lengths of the ids
    if lengths and not padded.padded:
        raise ValueError(f"lengths go with sequences, but the samples are of {inputs.shape}")
    if carrying:
        with model.be:
            states = [Value(layer.state_from(1).shape[1:], model.be.dtype) for layer in carrying]
        inputs = _Inputs([inputs.shape, *(v.shape for v in states)], (*inputs.samples, *states))
        padded = inputs._replace(padded=padded.padded)
        model = cast("Model", _WithStates(model, carrying))
    if lengths is None and padded.padded:
        with suppress(ValueError, TypeError):
            return _generalize(model, padded)
    return _generalize(model, padded if lengths else inputs)


def _first_with_weights(model: Model) -> Layer | None:
    return next((layer for layer in model.walk() if layer.has_params), None)


def _generalize(model: Model, inputs: _Inputs) -> PortableGraph:
    for sizes in _BATCH_SIZES:
        try:
            graph = _Fit(model, inputs, sizes).graph()
            for rows in _SMALL_BATCHES:
                _compare(model, inputs, graph, rows)
            return graph
        except BatchDependence as error:
            failure = error
    raise BatchDependence(f"the model cannot be given a free batch size: {failure}")


def _compare(model: Model, inputs: _Inputs, graph: PortableGraph, rows: int) -> None:
    """Raise if the model takes a batch of `rows`, and computes something else than `graph`."""
    try:
        graph.values(rows)
        own = _trace(model, inputs, rows)
    except (ValueError, IndexError):  # one of the two refuses such a batch, and says so
        return
    expected = [(step.op, step.attrs_at(rows)) for step in graph.steps]
    if _work_of((node.op, node.attrs) for node in own.graph.nodes) == _work_of(expected):
        return
    with model.be:
        layer = GraphLayer(graph)
        layer.build_for(inputs.shape)
    rng = np.random.default_rng(0)
    batch = [rng.random((rows, *x.shape)).astype(x.dtype) for x in inputs.samples]
    batch += [np.full(rows, inputs.samples[i].shape[0], INT32) for i in inputs.padded]

    def results(traced: Traced) -> list[np.ndarray]:
        known = dict(zip(inputs.arguments(traced), batch, strict=True))
        known |= {value: tensor.get() for value, tensor in traced.captured.items()}
        known = reference.interpret(traced.graph.nodes, known, widen=True)
        return [known[value] for value in traced.graph.outputs[: len(traced.results)]]

    wanted, found = results(own), results(_trace(model, inputs, rows, layer))
    if [y.shape for y in wanted] != [y.shape for y in found] or not all(
        np.allclose(a, b, equal_nan=True) for a, b in zip(wanted, found, strict=True)
    ):
        raise BatchDependence(f"for a batch of {rows} it computes something else than for others")


def _work_of(steps: Iterable[tuple[str, Mapping[str, Any]]]) -> str:
    """The ops and their attributes, except those that a batch of one row can optimise away."""
    return repr([(op, dict(attrs)) for op, attrs in steps if op not in ("reshape", "broadcast_to")])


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


def _trace(model: Model, inputs: _Inputs, rows: int, stored: GraphLayer | None = None) -> Traced:
    with autograd.predict_mode(), stateless():
        traced = trace(model.be, stored or model, inputs.batch(rows))
    traced.graph = drop_dead_nodes(expand_composites(replace(traced.graph, updates={})))
    return traced


def _typed_inputs(model: Model, shape: Any) -> _Inputs:
    """Inputs are floats, unless the model refuses those or only ever turns them into integers."""

    def leaves(shape: Any) -> list[Any]:
        return [s for part in shape for s in leaves(part)] if isinstance(shape, list) else [shape]

    shapes = [tuple(np.atleast_1d(leaf).tolist()) for leaf in leaves(shape)]
    mixtures = itertools.product((model.be.dtype, INT64), repeat=len(shapes))
    refusals = []
    for dtypes in itertools.islice(mixtures, _MOST_MIXTURES):
        inputs = _Inputs(shape, tuple(map(Value, shapes, dtypes)))
        try:
            traced = _trace(model, inputs, _BATCH_SIZES[0][0])
        except TypeError as error:
            refusals.append(error)
            continue
        unchecked = replace(traced.graph, outputs=traced.graph.outputs[: len(traced.results)])
        users = drop_dead_nodes(unchecked).consumers()
        found = (INT64 if _holds_ids(value, users) else value.dtype for value in traced.arguments)
        return _Inputs(shape, tuple(map(Value, shapes, found)))
    raise refusals[0]


def _holds_ids(value: Value, users: Mapping[Value, list[Node]]) -> bool:
    return bool(users[value]) and all(
        (node.op == "cast" and node.output.dtype.kind == "i")
        or (node.op in ("reshape", "transpose", "slice") and _holds_ids(node.output, users))
        for node in users[value]
    )


class _Fit:
    """Walks several traces in step, treating a tuple of corresponding values as one value."""

    def __init__(self, model: Model, inputs: _Inputs, sizes: Sequence[int]) -> None:
        self.inputs, self.sizes = inputs, sizes
        self.traces = [_trace(model, inputs, batch) for batch in sizes]
        self.names = {tensor: name for name, tensor in model.named_tensors().items()}
        self.arrays: dict[str, Any] = {}
        self.steps: list[Step] = []
        # Arrays are still being found, so values are numbered at the end. Until then a value is
        # identified by its array's name, or by a number that does not count the arrays.
        self.count = self.input_count = len(inputs.samples) + len(inputs.padded)
        arguments = zip(*map(inputs.arguments, self.traces), strict=True)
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
        positions = {name: self.input_count + i for i, name in enumerate(self.arrays)}

        def number(key: Any) -> int:
            if isinstance(key, str):
                return positions[key]
            return key if key < self.input_count else key + len(positions)

        steps = (step._replace(inputs=tuple(map(number, step.inputs))) for step in self.steps)
        results = _plain(tree.unflatten(first.result_structure, map(number, outputs)))
        return PortableGraph(
            self.inputs.samples, self.arrays, tuple(steps), results, self.inputs.padded
        )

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
        """Add a weight, a fixed array, or a batch-sized array of equal rows or of row numbers."""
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

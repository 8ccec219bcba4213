"""`Model.summary`: each layer's output shape, parameters and arithmetic."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from neonish import autograd
from neonish.core.context import stateless
from neonish.core.op import count_flops
from neonish.core.tensor import Tensor
from neonish.core.trace import Traced, trace
from neonish.display import Displayed, Table, as_text
from neonish.layers import Layer
from neonish.terminal import printable

if TYPE_CHECKING:
    from neonish.models.model import Model


class Row(NamedTuple):
    name: str
    kind: str
    out_shape: Any
    parameters: int
    flops: int


class Summary(Displayed, str):
    """The table as text, which also has its figures as attributes.

    FLOPs are those of one sample's forward pass through the GEMMs and convolutions, counted
    for the direct algorithm, with two for a multiply-add.
    """

    rows: list[Row]
    parameters: int
    trainable: int
    flops: int
    _shown: list[Table | str]

    def _display_parts(self) -> list[Table | str]:
        return self._shown


def trace_sample(model: Model, shape: Any, training: bool = False) -> Traced:
    """Trace a batch of one. A shape does not tell floats from ids, so both are tried."""

    def sample(shape: Any, dtype: type) -> Any:
        sizes = shape if isinstance(shape, (tuple, list)) else (shape,)
        if isinstance(shape, list) or not all(map(np.isscalar, sizes)):
            return [sample(part, dtype) for part in sizes]
        return np.broadcast_to(dtype(0), (1, *sizes))

    with autograd.train_mode() if training else autograd.predict_mode(), stateless():
        try:
            return trace(model.be, model, sample(shape, np.float32))
        except TypeError as refusal:
            try:
                return trace(model.be, model, sample(shape, np.int32))
            except TypeError:
                raise refusal from None


def summarise(model: Model) -> Summary:
    if not model.is_built:
        raise ValueError("summary: the shapes follow from the input; call model.initialize first")
    flops: Counter[str] = Counter()
    for node in trace_sample(model, model.in_shape).graph.nodes:
        flops[node.origin.layer] += count_flops(node)
    total_flops = sum(flops.values())
    counted: dict[Tensor, None] = {}

    def row(layer: Layer) -> Row:
        own = [t for t in layer.tensors().values() if t.grad_mode and t not in counted]
        counted.update(dict.fromkeys(own))
        size, work = sum(tensor.size for tensor in own), flops.pop(layer.label, 0)
        return Row(printable(layer.label), type(layer).__name__, layer.out_shape, size, work)

    rows = [
        found
        for layer in model.walk()
        if (found := row(layer)).parameters or found.flops or not layer.sublayers()
    ]
    parameters = sum(tensor.size for tensor in counted)
    trainable = sum(tensor.size for tensor in counted if not tensor.frozen)
    body = [("(input)", "", model.in_shape, 0, 0), *rows]
    total = ("Total", "", "", parameters, total_flops)
    titles = "Layer", "Kind", "Output", "Parameters", "FLOPs"
    shown: list[Table | str] = [Table(titles, list(map(_cells, body)), "<<<>>", _cells(total))]
    if trainable < parameters:
        shown.append(f"{trainable:,} parameters are trained, and the others are frozen.")
    summary = Summary(as_text(shown, "\n"))
    summary.rows, summary.flops, summary._shown = rows, total_flops, shown
    summary.parameters, summary.trainable = parameters, trainable
    return summary


def overview(model: Model) -> list[Table | str]:
    """A model's display. Unlike the summary it traces nothing, so it needs no data or backend."""
    counted: set[Tensor] = set()
    rows = []
    for layer in model.walk():
        own = {t for t in layer.tensors().values() if t.grad_mode} - counted
        counted |= own
        if own or not layer.sublayers():
            rows.append(
                (layer.label, type(layer).__name__, layer.out_shape, sum(t.size for t in own))
            )
    total = "Total", "", "", sum(tensor.size for tensor in counted)
    titles = "Layer", "Kind", "Output", "Parameters"
    table = Table(titles, list(map(_cells, rows)), "<<<>", _cells(total) if counted else None)
    state = f"epochs done: {model.epoch_index}" if model.is_built else "not initialized yet"
    return [f"{type(model).__name__} {printable(model.label)!r}, {state}", table]


def _cells(row: Iterable[Any]) -> list[str]:
    return [f"{item:,}" if item and isinstance(item, int) else str(item or "") for item in row]

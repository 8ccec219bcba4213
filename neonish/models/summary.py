"""`Model.summary`: each layer's output shape, parameters and arithmetic."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from neonish import autograd
from neonish.core.context import stateless
from neonish.core.op import count_flops
from neonish.core.tensor import Tensor
from neonish.core.trace import Traced, trace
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


class Summary(str):
    """The table as text, which also has its figures as attributes.

    FLOPs are those of one sample's forward pass through the products and convolutions, counted
    for the direct algorithm, with two for a multiply-add.
    """

    rows: list[Row]
    parameters: int
    trainable: int
    flops: int

    def __repr__(self) -> str:
        return str(self)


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
    lines = _table(("Layer", "Kind", "Output", "Parameters", "FLOPs"), body, total)
    if trainable < parameters:
        lines.append(f"{trainable:,} parameters are trained, and the others are frozen.")
    summary = Summary("\n".join(lines))
    summary.rows, summary.flops = rows, total_flops
    summary.parameters, summary.trainable = parameters, trainable
    return summary


def _table(titles: tuple[str, ...], body: list[Any], total: Any) -> list[str]:
    def cell(item: Any) -> str:
        return (f"{item:,}" if item else "") if isinstance(item, int) else str(item or "")

    cells = [[cell(item) for item in line] for line in (titles, *body, total)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    first, *middle, last = (
        "  ".join(map("{:{}{}}".format, line, "<<<>>", widths)).rstrip() for line in cells
    )
    rule = "-" * len(first)
    return [first, rule, *middle, rule, last]

"""Parts of tensors: which part of its inputs a part of an op's output needs, and how to read one.

This is what makes an audit cheap. A few rows of a convolution's output need only those rows of its
input, and a few filters' gradients only those channels.
"""

from __future__ import annotations

import math
import string
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from neonish.core.buffer import Buffer
from neonish.core.graph import Node, Value
from neonish.core.layout import Layout, Shape, ceil_div
from neonish.core.op import OPS
from neonish.ops.attention import ATTENTION, ATTENTION_GRAD
from neonish.ops.conv import CONVOLUTIONS, TRANSPOSED_CONVOLUTIONS
from neonish.ops.pool import AVG_POOLS, MAX_POOLS

if TYPE_CHECKING:
    from neonish.backends.base import Backend

Region = tuple[range, ...]  # the positions along each axis

#: As for `einsum`, from the first axis on: along the axes that share a letter, an op treats each
#: position alone. An axis with a dot or without a letter, and any op not listed, is taken whole.
_AXES = {
    **dict.fromkeys(CONVOLUTIONS, "n,k,k->nk"),
    **dict.fromkeys(TRANSPOSED_CONVOLUTIONS, "n,.k,k->nk"),
    **dict.fromkeys((*MAX_POOLS, *AVG_POOLS, "max_pool_index", "avg_pool_grad"), "nc->nc"),
    "conv_input_grad": "n,.k->nk",
    "conv_weight_grad": ".c,.k->kc",
    "max_pool_grad": "nc,nc->nc",
    "batch_moments": ".c->c,c",
    "batch_norm": "nc,c,c,c,c->nc",
    "batch_norm_param_grads": ".c,.c,c,c->c,c",
    "batch_norm_input_grad": "nc,nc,c,c,c,c,c->nc",
    "convert": "nc->nc",
    "embedding": "n->n",
    "put_rows": ".c,,.c->.c",
    "recurrent": "n,,n,n->n,n,n",
    "recurrent_grad": "n,n,,n,n,n,n->n,n,n,n",
}


class Stored(NamedTuple):
    """A tensor in a backend's memory."""

    backend: Backend
    buffer: Buffer
    value: Value
    layout: Layout

    def raw(self) -> np.ndarray:
        """The elements as they lie, padding included. It may be a view."""
        stored = Value(self.layout.stored_shape(self.value.shape), self.value.dtype)
        return self.backend.borrow(self.buffer, stored)

    def read(self, region: Region) -> np.ndarray:
        """A part of the logical tensor, without unpacking the rest. It may be a view."""
        layout, (backend, buffer, value, _) = self.layout, self
        if region and 0 < len(region[0]) < value.shape[0]:  # in every layout, rows lie in one piece
            rows, row_bytes = region[0], value.nbytes(layout) // value.shape[0]
            buffer = buffer.part(rows.start * row_bytes, len(rows) * row_bytes)
            value = Value((len(rows), *value.shape[1:]), value.dtype)
            region = (range(len(rows)), *region[1:])
        raw = Stored(backend, buffer, value, layout).raw()
        if layout.kind == "plain":
            return crop(raw, region)
        if layout.kind == "channels_last":
            return crop(np.moveaxis(raw, -1, 1), region)
        channels, block = region[1], layout.block
        first = channels.start // block
        blocks = raw[:, first : ceil_div(channels.stop, block)]
        wanted = range(channels.start - first * block, channels.stop - first * block)
        if blocks.shape[1] == 1:
            unpacked = np.moveaxis(blocks[:, 0], -1, 1)
        else:
            unpacked = layout.unpack(blocks, (len(raw), blocks.shape[1] * block, *value.shape[2:]))
        return crop(unpacked, (region[0], wanted, *region[2:]))


def whole(value: Value) -> Region:
    return tuple(map(range, value.shape))


def shape_of(region: Region) -> Shape:
    return tuple(map(len, region))


def crop(array: np.ndarray, region: Region, within: Region | None = None) -> np.ndarray:
    """The `region` of a tensor, from an array that holds all of it, or the part `within`."""
    if shape_of(region) == array.shape:
        return array
    starts = [span.start for span in within] if within else [0] * len(region)
    spans = zip(region, starts, strict=True)
    return array[tuple(slice(span.start - start, span.stop - start) for span, start in spans)]


def needed_for(node: Node, output: Value, region: Region) -> tuple[list[Region], list[Region]]:
    """The parts of a table op's inputs that give `region` of `output`, and all that they give."""
    if shape_of(region) == output.shape:
        return list(map(whole, node.inputs)), list(map(whole, node.outputs))
    inputs, _, outputs = _axes(node).partition("->")
    letters = _one_each(outputs, node.outputs)[node.outputs.index(output)]
    spans = {letter: span for letter, span in zip(letters, region, strict=False) if letter != "."}
    return _regions(inputs, node.inputs, spans), _regions(outputs, node.outputs, spans)


def _one_each(letters: str, values: Sequence[Value]) -> list[str]:
    return (letters.split(",") + [""] * len(values))[: len(values)]


def _regions(letters: str, values: Sequence[Value], spans: Mapping[str, range]) -> list[Region]:
    return [
        tuple(spans.get(own[axis : axis + 1], range(size)) for axis, size in enumerate(value.shape))
        for own, value in zip(_one_each(letters, values), values, strict=True)
    ]


def _axes(node: Node) -> str:
    if node.attrs.get("groups", 1) > 1:
        return "" if node.op == "conv_weight_grad" else "n->n"
    if node.op in _AXES:
        return _AXES[node.op]
    result = node.output.shape
    letters = string.ascii_letters[: len(result)]
    if OPS[node.op].elementwise:
        return ",".join(_broadcast(v.shape, result, letters) for v in node.inputs) + f"->{letters}"
    if node.op in ("sum", "max", "argmax", "softmax", "log_softmax"):
        along = np.atleast_1d(node.attrs["axis"]).tolist()
        kept = "".join("." if axis in along else letter for axis, letter in enumerate(letters))
        return f"{kept}->{kept}"
    if node.op == "linear":
        return f"{letters[:-1]},Z,Z->{letters[:-1]}Z"
    if node.op == "matmul":
        stack = letters[:-2]
        a, b = (".M" if node.attrs["transpose_a"] else "M", ".N")
        return f"{stack}{a},{stack}{'N' if node.attrs['transpose_b'] else b}->{stack}MN"
    if node.op in ("cross_entropy", "cross_entropy_grad") and node.inputs[1].ndim:
        return "n,n,n->n"
    if node.op in ("layer_norm", "layer_norm_grad") and node.output.ndim > 1:
        return "n->n" if node.op == "layer_norm" else "n,n->n"
    if node.op in (ATTENTION, ATTENTION_GRAD) and node.attrs["keep"] == 1:
        return ",".join("n" * (v.shape[:1] == result[:1]) for v in node.inputs) + "->n,n,n"
    if node.op in ("take", "take_grad") and node.attrs["axis"] == 0:  # of a table's columns
        by_column = "." * node.inputs[1].ndim + "c"
        return f".c->{by_column}" if node.op == "take" else f"{by_column}->.c"
    if node.op == "reshape":
        return _first_kept_axis(node.inputs[0].shape, result)
    return ""


def _broadcast(shape: Shape, result: Shape, letters: str) -> str:
    skipped = len(result) - len(shape)
    axes = zip(shape, result[skipped:], letters[skipped:], strict=True)
    return "".join(letter if size == full else "." for size, full, letter in axes)


def _first_kept_axis(before: Shape, after: Shape) -> str:
    """A reshape keeps the first axis that is longer than 1, if that keeps its length."""
    if math.prod(before) <= 1:
        return ""
    old, new = (next(i for i, size in enumerate(shape) if size > 1) for shape in (before, after))
    return f"{'.' * old}n->{'.' * new}n" if before[old] == after[new] else ""

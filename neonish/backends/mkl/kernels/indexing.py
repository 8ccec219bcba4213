"""Gathers (`take`, `embedding`), their gradient, and the check of their indices."""

from __future__ import annotations

import numpy as np

from neonish.backends.codegen.expressions import C_TYPES
from neonish.backends.mkl.backend import MklBackend
from neonish.backends.mkl.kernels import KERNELS
from neonish.backends.mkl.kernels.reduce import around
from neonish.backends.table import require
from neonish.compiler.kernel import Call, Kernel, Operands
from neonish.core.graph import Node, Value
from neonish.core.layout import CONTIGUOUS, Layouts

SPILL_TERMS = 64  # indexing.c's


@KERNELS.register("take", "embedding", "take_grad")
def take(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    position = 0 if node.op == "embedding" else 1
    indices, other = node.inputs[position], node.inputs[1 - position]
    backward = node.op == "take_grad"
    require(not backward or other.dtype == np.float32, "it is not float32")
    source = backend.source("indexing.c", INDEX=C_TYPES[indices.dtype.name])
    skip = node.attrs.get("skip")
    table, axis = node.output if backward else other, node.attrs.get("axis", 0)
    # Rows or columns of an image are picked in its own layout, a vector of channels at a time.
    is_image = axis > 1 and indices.ndim == 1 and offered[1 - position] == backend.blocked
    layout = backend.blocked if is_image else CONTIGUOUS
    arguments = around(Value(layout.stored_shape(table.shape), table.dtype), axis)
    arguments.update(
        count=indices.size, itemsize=other.dtype.itemsize, skip=-1 if skip is None else skip
    )
    entry = "take_grad" if backward else "take"
    tally_bytes = spill_bytes = 0
    if backward and indices.size > SPILL_TERMS:
        outer, length, inner = (arguments[name] for name in ("outer", "length", "inner"))
        tally_bytes = 8 * outer * length
        spill_bytes = 8 * outer * min(length, indices.size // SPILL_TERMS) * inner

    def bind(o: Operands) -> list[Call]:
        table, picked = (o.inputs[1 - position], o.outputs[0])[:: -1 if backward else 1]
        buffers = {"table": table, "picked": picked, "indices": o.inputs[position]}
        buffers.update(tallies=o.scratch, spills=o.scratch.part(tally_bytes, spill_bytes))
        return [backend.call(source, entry, **buffers, **arguments)]

    return Kernel(entry, bind, [layout], [layout], tally_bytes + spill_bytes, sources=[source])


@KERNELS.register("find_invalid")
def find_invalid(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    (indices,), attrs = node.inputs, dict(node.attrs)
    source = backend.source("indexing.c", INDEX=C_TYPES[indices.dtype.name])
    if attrs["ignore"] is None:
        attrs["ignore"] = attrs["low"] if attrs["low"] < attrs["high"] else -(2**63)

    def bind(o: Operands) -> list[Call]:
        buffers = {"indices": o.inputs[0], "finding": o.outputs[0]}
        return [backend.call(source, "find_invalid", count=indices.size, **buffers, **attrs)]

    return Kernel("find_invalid", bind, sources=[source])

"""Attention to a KV cache, and the rotary positions that go before it."""

from __future__ import annotations

import numpy as np

from neonish.backends.codegen.loops import broadcast_strides
from neonish.backends.mkl.backend import MklBackend
from neonish.backends.mkl.kernels import KERNELS
from neonish.backends.table import require
from neonish.compiler.kernel import Call, Kernel, Operands
from neonish.core.graph import Node
from neonish.core.layout import Layouts, round_up
from neonish.ops.cached_attention import CACHED_ATTENTION
from neonish.ops.rotary import ROTATE_HALVES


@KERNELS.register(CACHED_ATTENTION)
def cached_attention(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    require(node.output.dtype == np.float32, "it is not float32")
    batch, steps, heads, group, size = node.output.shape
    slot_count, _, capacity, _ = node.inputs[1].shape
    source = backend.source("cached_attention.c")
    if steps == 1:
        entry, part_floats = "attend_one_step", capacity + 2 * backend.lanes
    else:  # a panel's queries and its scores, each with room for a last tile
        entry, part_floats = "attend_many_steps", (size + capacity + 8) * 3 * backend.lanes
    parts, part_floats = backend.threads, round_up(part_floats, 16)
    sizes = {"batch": batch, "steps": steps, "heads": heads, "group": group, "size": size}
    sizes.update(slot_count=slot_count, capacity=capacity, parts=parts, part_floats=part_floats)

    def bind(o: Operands) -> list[Call]:
        inputs = dict(zip(("q", "keys", "values", "positions", "slots"), o.inputs, strict=False))
        return [backend.call(source, entry, y=o.outputs[0], scratch=o.scratch, **inputs, **sizes)]

    return Kernel(entry, bind, scratch_bytes=4 * parts * part_floats, sources=[source])


@KERNELS.register(ROTATE_HALVES)
def rotate_halves(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    x, table, _ = node.inputs
    require(x.dtype == np.float32, "it is not float32")
    source = backend.source("rotary.c")
    sizes = {"shape": x.shape[:3], "strides": broadcast_strides(table.shape, 4)[:3]}

    def bind(o: Operands) -> list[Call]:
        buffers = dict(zip(("x", "cos", "sin", "y"), (*o.inputs, *o.outputs), strict=True))
        widths = {"features": x.shape[3], "pairs": table.shape[3]}
        return [backend.call(source, "rotate_halves", **buffers, **sizes, **widths)]

    return Kernel("rotate_halves", bind, sources=[source])

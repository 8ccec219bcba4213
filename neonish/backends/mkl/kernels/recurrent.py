"""Recurrences: the whole time loop is one call into `recurrent.c`."""

from __future__ import annotations

import numpy as np

from neonish.backends.mkl.backend import MklBackend
from neonish.backends.mkl.kernels import KERNELS
from neonish.backends.table import require
from neonish.compiler.kernel import Call, Kernel, Operands, Packing
from neonish.core.graph import Node
from neonish.core.layout import Layouts, ceil_div, round_up
from neonish.ops.recurrent import CELLS, Sizes, named_operands

MOST_ROWS_PER_TASK = 64  # enough to reuse the weights well, and few enough to stay in the cache
PARALLEL_MULTIPLICATIONS = 1 << 18


@KERNELS.register("recurrent", "recurrent_grad")
def recurrent(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    require(node.output.dtype == np.float32, "it is not float32")
    choices = ("cell", "activation", "gate_activation")
    source = backend.source("recurrent.c", **{k.upper(): node.attrs[k].upper() for k in choices})
    weight_at = named_operands(node, range(len(node.inputs)), range(len(node.outputs)))["weight"]
    (N, T, H), gates = Sizes.of(node), CELLS[node.attrs["cell"]].gates
    padded = round_up(H, backend.lanes)
    # The spare vector keeps rows from sharing the same few sets of the cache.
    row_floats = (2 + gates) * padded + backend.lanes
    threads = backend.threads if N * T * gates * H * H >= PARALLEL_MULTIPLICATIONS else 1
    tasks = min(N, round_up(ceil_div(N, MOST_ROWS_PER_TASK), threads))
    sizes = {"N": N, "T": T, "H": H, "tasks": tasks, "row_floats": row_floats}

    def pack(o: Operands) -> list[Call]:
        buffers = {"weight": o.inputs[weight_at], "packed": o.packed}
        backward = node.op == "recurrent_grad"
        return [backend.call(source, "pack_weights", **buffers, H=H, backward=backward)]

    def bind(o: Operands) -> list[Call]:
        buffers = dict(
            named_operands(node, o.inputs, o.outputs), packed=o.packed, scratch=o.scratch
        )
        del buffers["weight"]
        return [backend.call(source, node.op, **buffers, **sizes, reverse=node.attrs["reverse"])]

    return Kernel(
        "time_loop",
        bind,
        scratch_bytes=4 * N * row_floats,
        packing=Packing((weight_at,), 4 * gates * padded * H, pack, (node.op, gates, H)),
        sources=[source],
    )

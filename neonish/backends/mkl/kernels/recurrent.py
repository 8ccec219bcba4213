"""Recurrences: the whole time loop is one call into `recurrent.c`."""

from __future__ import annotations

import numpy as np

from neonish.backends.mkl.backend import MklBackend
from neonish.backends.mkl.kernels import KERNELS
from neonish.backends.table import require
from neonish.compiler.kernel import Call, Kernel, Operands, Packing
from neonish.core.graph import Node
from neonish.core.layout import Layouts, ceil_div, round_up
from neonish.ops.recurrent import CELLS

MOST_ROWS_PER_TASK = 64  # enough to reuse the weights well, and few enough to stay in the cache
PARALLEL_MULTIPLICATIONS = 1 << 18

#: The fields of `recurrent_args` that each op's inputs, and then its outputs, go to.
_FIELDS = {
    "recurrent": ("a weight state lengths bias", "y final tape"),
    "recurrent_grad": ("dy dfinal weight state lengths y tape", "da dstate previous reset"),
}


@KERNELS.register(*_FIELDS)
def recurrent(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    require(node.output.dtype == np.float32, "it is not float32")
    choices = ("cell", "activation", "gate_activation")
    source = backend.source("recurrent.c", **{k.upper(): node.attrs[k].upper() for k in choices})
    inputs, outputs = (names.split() for names in _FIELDS[node.op])
    weight_at, gates = inputs.index("weight"), CELLS[node.attrs["cell"]].gates
    (N, T, _), H = node.inputs[0].shape, node.inputs[weight_at].shape[1]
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
        buffers = dict(zip(inputs, o.inputs, strict=False), packed=o.packed, scratch=o.scratch)
        buffers.update(zip(outputs, o.outputs, strict=True))
        del buffers["weight"]
        return [backend.call(source, node.op, **buffers, **sizes, reverse=node.attrs["reverse"])]

    return Kernel(
        "time_loop",
        bind,
        scratch_bytes=4 * N * row_floats,
        packing=Packing((weight_at,), 4 * gates * padded * H, pack),
        sources=[source],
    )

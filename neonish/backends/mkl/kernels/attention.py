"""Attention, in memory that grows only in proportion to the length."""

from __future__ import annotations

import numpy as np

from neonish.backends.mkl.backend import MklBackend
from neonish.backends.mkl.bf16 import Bf16
from neonish.backends.mkl.kernels import KERNELS
from neonish.backends.table import require
from neonish.compiler.kernel import Call, Kernel, Operands
from neonish.core.graph import Node
from neonish.core.layout import Layouts, round_up
from neonish.ops.attention import (
    ATTENTION,
    ATTENTION_GRAD,
    Sizes,
    kernel_settings,
    operand_names,
    sizes_of,
)


def _workspace_floats(sizes: Sizes, lanes: int) -> int:
    """Of `workspace` in attention.c."""
    keys, key_width, value_width = (round_up(size, lanes) for size in sizes[3:])
    block = 3 * lanes
    per_key = 2 * (key_width + value_width) + 3 * block + block // 4
    return keys * per_key + 4 * block * max(key_width, value_width) + lanes


@KERNELS.register(ATTENTION, ATTENTION_GRAD)
def attention(
    backend: MklBackend, node: Node, offered: Layouts, bf16: Bf16 | None = None
) -> Kernel:
    require(node.output.dtype == np.float32, "it is not float32")
    sizes, names = sizes_of(node), operand_names(node)
    source = backend.source("attention.c", DROPOUT="state" in names, **bf16.macros if bf16 else {})
    entry = "attention_grad" if node.op == ATTENTION_GRAD else "attention"
    parts = min(backend.threads, sizes.batch * sizes.heads)
    settings = kernel_settings(node) | {"parts": parts}

    def bind(o: Operands) -> list[Call]:
        buffers = dict(zip(names, (*o.inputs, *o.outputs), strict=True))
        own = {"scratch": o.thread_scratch, "thread_bytes": backend.thread_bytes(o.thread_scratch)}
        return [backend.call(source, entry, **buffers, **own, **settings)]

    return Kernel(
        "blocked_attention" + ":bf16" * bool(bf16),
        bind,
        thread_scratch_bytes=backend.for_each_thread(4 * _workspace_floats(sizes, backend.lanes)),
        sources=[source],
        rounds_operands=bool(bf16),
    )

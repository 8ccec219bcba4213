"""Reductions."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING

import numpy as np

from neonish.backends.gpu.calls import THREADS
from neonish.backends.gpu.reduction import reduction
from neonish.backends.gpu.source import cuda_type
from neonish.backends.gpu.table import kernels
from neonish.backends.gpu.walks import strided
from neonish.compiler.kernel import Call, Kernel, Operands
from neonish.core.dtypes import is_float
from neonish.core.graph import Node
from neonish.core.layout import Layout, ceil_div

if TYPE_CHECKING:
    from neonish.backends.gpu.backend import GpuBackend

TENSORS_PER_LAUNCH = 128
MOST_BLOCKS_PER_TENSOR = 128


@kernels.register("sum")
def total(backend: GpuBackend, node: Node, offered: tuple[Layout, ...]) -> Kernel:
    (x,) = node.inputs
    return reduction(
        backend,
        "reduce.cu",
        "sum",
        x,
        node.attrs["axis"],
        [strided(offered[0])],
        X=cuda_type(x),
        Y=cuda_type(node.output),
        WIDE="float" if is_float(x.dtype) else "long long",
    )


@kernels.register("max", "argmax")
def best(backend: GpuBackend, node: Node, offered: tuple[Layout, ...]) -> Kernel:
    (x,) = node.inputs
    return reduction(
        backend,
        "reduce.cu",
        "best",
        x,
        node.attrs["axis"],
        [strided(offered[0])],
        X=cuda_type(x),
        Y=cuda_type(node.output),
        WIDE="float" if is_float(x.dtype) else cuda_type(x),
        ARGMAX=node.op == "argmax",
    )


@kernels.register("all_finite")
def all_finite(backend: GpuBackend, node: Node, offered: tuple[Layout, ...]) -> Kernel:
    """One launch checks many tensors, such as all the gradients of a step."""
    by_type = defaultdict(list)
    for i, value in enumerate(node.inputs):
        by_type[cuda_type(value)].append(i)
    functions = {
        c_type: backend.function(
            "all_finite.cu", "all_finite", T=c_type, TENSORS=TENSORS_PER_LAUNCH
        )
        for c_type in by_type
    }

    def bind(operands: Operands) -> list[Call]:
        (flag,) = operands.outputs
        calls: list[Call] = [backend.filling(flag, 1)]
        for c_type, positions in by_type.items():
            for first in range(0, len(positions), TENSORS_PER_LAUNCH):
                chosen = positions[first : first + TENSORS_PER_LAUNCH]
                table = np.zeros((TENSORS_PER_LAUNCH, 2), np.uint64)
                for row, i in enumerate(chosen):
                    table[row] = operands.inputs[i].address, node.inputs[i].size
                blocks = min(ceil_div(int(table[:, 1].max()), 16 * THREADS), MOST_BLOCKS_PER_TENSOR)
                calls.append(functions[c_type].launch((blocks, len(chosen)), THREADS, flag, table))
        return calls

    return Kernel("cuda:all_finite", bind, sources=list(functions.values()))

"""Gather, scatter-add and index validation."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from neonish.backends.gpu.kernels.movement import word_type
from neonish.backends.gpu.reduction import reduction
from neonish.backends.gpu.source import cuda_type
from neonish.backends.gpu.table import kernels
from neonish.backends.table import require
from neonish.compiler.kernel import Call, Kernel, Operands
from neonish.core.graph import Node
from neonish.core.layout import CONTIGUOUS, Layout

if TYPE_CHECKING:
    from neonish.backends.gpu.backend import GpuBackend

SATURATING_THREADS = 1 << 16
SPILL_TERMS = 64  # as in indexing.cu


@kernels.register("take", "embedding")
def take(backend: GpuBackend, node: Node, offered: tuple[Layout, ...]) -> Kernel:
    order = -1 if node.op == "embedding" else 1  # its ids come first
    table, indices = node.inputs[::order]
    axis, count = node.attrs.get("axis", 0), node.output.size
    geometry = count, table.shape[axis], indices.size, math.prod(table.shape[axis + 1 :])
    function = backend.function("indexing.cu", "take", T=word_type(table), INDEX=cuda_type(indices))

    def bind(operands: Operands) -> list[Call]:
        return [function.over(count, *operands.inputs[::order], *operands.outputs, *geometry)]

    return Kernel("cuda:take", bind, sources=[function])


@kernels.register("take_grad")
def take_grad(backend: GpuBackend, node: Node, offered: tuple[Layout, ...]) -> Kernel:
    (dy, indices), table, axis = node.inputs, node.output, node.attrs["axis"]
    require(dy.dtype == "float32", f"no CUDA kernel adds up rows of {dy.dtype}")
    outer, size, inner = (
        math.prod(table.shape[:axis]),
        table.shape[axis],
        math.prod(table.shape[axis + 1 :]),
    )
    skip, columns = -1 if node.attrs["skip"] is None else node.attrs["skip"], outer * inner
    geometry = [size, indices.size, inner, columns, skip]
    name, count = "scatter_add", dy.size
    if backend.deterministic and count:
        shares = 1 << (max(min(size, SATURATING_THREADS // columns), 1).bit_length() - 1)
        name, count = "scatter_add_in_order", columns * shares
        geometry.append(shares)
    most_spills = min(size, indices.size // (SPILL_TERMS + 1))
    spill_count = most_spills * columns
    names = [name, "find_frequent", "store_spills"] if most_spills else [name]
    functions = [backend.function("indexing.cu", each, INDEX=cuda_type(indices)) for each in names]
    nbytes = [8 * spill_count, 8 * (size + 1) * bool(most_spills), 4 * most_spills]

    def bind(operands: Operands) -> list[Call]:
        (dtable,), scratch = operands.outputs, operands.scratch
        spills, tallies, spilled = (scratch.part(sum(nbytes[:i]), nbytes[i]) for i in range(3))
        add = functions[0].over(count, *operands.inputs, dtable, tallies, spills, count, *geometry)
        if not most_spills:
            return [backend.filling(dtable), add]
        find, store, picks = *functions[1:], indices.size
        return [
            backend.filling(dtable),
            backend.filling(scratch),
            find.over(picks, operands.inputs[1], tallies, spilled, picks, size, skip),
            add,
            store.over(
                spill_count, spills, tallies, spilled, dtable, spill_count, size, outer, inner
            ),
        ]

    return Kernel(f"cuda:{name}", bind, scratch_bytes=sum(nbytes), sources=functions)


@kernels.register("find_invalid")
def find_invalid(backend: GpuBackend, node: Node, offered: tuple[Layout, ...]) -> Kernel:
    (indices,), low, ignore = node.inputs, node.attrs["low"], node.attrs["ignore"]
    return reduction(
        backend,
        "reduce.cu",
        "find_invalid",
        indices,
        range(indices.ndim),
        [CONTIGUOUS],
        low,
        node.attrs["high"],
        low if ignore is None else ignore,
        X=cuda_type(indices),
    )

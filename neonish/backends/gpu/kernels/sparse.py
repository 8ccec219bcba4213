"""Row-sparse gradients and updates."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from neonish.backends.gpu.source import cuda_type
from neonish.backends.gpu.table import kernels
from neonish.compiler.kernel import Call, Kernel, Operands
from neonish.core.graph import Node
from neonish.core.layout import Layouts, ceil_div

if TYPE_CHECKING:
    from neonish.backends.gpu.backend import GpuBackend

_STAGES = "make_keys", "merge_runs", "count_groups", "number_groups", "find_slots"


@kernels.register("unique_ids")
def unique_ids(backend: GpuBackend, node: Node, offered: Layouts) -> Kernel:
    count, skip = node.inputs[0].size, node.attrs["skip"]
    valid = node.attrs["limit"], -1 if skip is None else skip
    chunk = max(math.isqrt(count), 1)  # a thread adds up the chunks before it, and part of its own
    chunks, key_bytes = ceil_div(count, chunk), 8 * count
    functions = [backend.function("sparse.cu", stage, T="float") for stage in _STAGES]
    make_keys, merge_runs, count_groups, number_groups, find_slots = functions

    def bind(operands: Operands) -> list[Call]:
        (ids,), (distinct, slots) = operands.inputs, operands.outputs
        keys, spare = (operands.scratch.part(i * key_bytes, key_bytes) for i in range(2))
        groups = operands.scratch.part(2 * key_bytes, 4 * chunks)
        calls: list[Call] = [make_keys.over(count, ids, keys, count, *valid)]
        for doubling in range((count - 1).bit_length()):
            calls.append(merge_runs.over(count, keys, spare, count, 1 << doubling))
            keys, spare = spare, keys
        return [
            *calls,
            backend.filling(distinct, 0xFF),
            count_groups.over(chunks, keys, groups, count, chunk),
            number_groups.over(count, keys, groups, spare, distinct, count, chunk),
            find_slots.over(count, ids, keys, spare, slots, count, *valid),
        ]

    scratch_bytes = 2 * key_bytes + 4 * chunks
    return Kernel("cuda:merge_unique", bind, scratch_bytes=scratch_bytes, sources=functions)


@kernels.register("put_rows")
def put_rows(backend: GpuBackend, node: Node, offered: Layouts) -> Kernel:
    whole, count = node.output, node.inputs[2].size
    sizes = count, math.prod(whole.shape[1:]), whole.shape[0]
    function = backend.function("sparse.cu", "put_rows", T=cuda_type(whole))

    def bind(operands: Operands) -> list[Call]:
        (table, ids, rows), (result,) = operands.inputs, operands.outputs
        putting = function.over(count, ids, rows, result, *sizes)
        if result.address == table.address:
            return [putting]
        return [backend.copying(result, table, whole.nbytes()), putting]

    return Kernel("cuda:put_rows", bind, in_place=frozenset({(0, 0)}), sources=[function])

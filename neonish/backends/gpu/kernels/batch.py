"""Horizontally fused nodes: one launch for all the parts that share a kernel."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from neonish.backends.gpu.calls import THREADS, FlatKernel, Function
from neonish.backends.gpu.source import batched, pack_arguments
from neonish.backends.gpu.table import kernels
from neonish.backends.table import require
from neonish.compiler.fuse_horizontally import FUSED_HORIZONTALLY, parts_of
from neonish.compiler.kernel import Call, Kernel, Operands, Unsupported
from neonish.core.graph import Node, Value
from neonish.core.layout import Layout, Layouts, ceil_div, round_up

if TYPE_CHECKING:
    from neonish.backends.gpu.backend import GpuBackend


@kernels.register(FUSED_HORIZONTALLY)
def batch(backend: GpuBackend, node: Node, offered: Layouts) -> Kernel:
    given = dict(zip(node.inputs, offered, strict=True))
    layouts: dict[Value, Layout] = {}
    by_function: defaultdict[Function, list[tuple[Node, FlatKernel]]] = defaultdict(list)
    for part in parts_of(node):
        kernel = backend.kernel_for(part, tuple(given[value] for value in part.inputs))
        if not isinstance(kernel, FlatKernel):
            raise Unsupported(f"{kernel.name} cannot share a launch")
        needed = *kernel.input_layouts, *kernel.output_layouts
        for value, layout in zip((*part.inputs, *part.outputs), needed, strict=True):
            require(layouts.setdefault(value, layout) == layout, "its parts need different layouts")
        by_function[kernel.sources[0]].append((part, kernel))
    batches = {Function(f.device, batched(f.source)): jobs for f, jobs in by_function.items()}

    def bind(operands: Operands) -> list[Call]:
        values, buffers = (*node.inputs, *node.outputs), (*operands.inputs, *operands.outputs)
        buffer_of = dict(zip(values, buffers, strict=True))

        def job(part: Node, kernel: FlatKernel) -> tuple[int, bytes]:
            inputs, outputs = ([buffer_of[v] for v in side] for side in (part.inputs, part.outputs))
            arguments = kernel.arguments(operands._replace(inputs=inputs, outputs=outputs))
            return kernel.threads, pack_arguments(kernel.sources[0].source, arguments)

        return [_launch(backend, f, [job(*one) for one in jobs]) for f, jobs in batches.items()]

    return Kernel(
        "+".join(dict.fromkeys(f"{k.name}_batch" for jobs in batches.values() for _, k in jobs)),
        bind,
        [layouts[value] for value in node.inputs],
        [layouts[value] for value in node.outputs],
        in_place=_in_place(node, [job for jobs in batches.values() for job in jobs]),
        sources=list(batches),
    )


def _in_place(node: Node, jobs: Sequence[tuple[Node, FlatKernel]]) -> frozenset[tuple[int, int]]:
    """The in-place pairs. The parts run concurrently, so none may overwrite what another reads."""
    readers = Counter(value for part, _ in jobs for value in set(part.inputs))
    place = {value: i for side in (node.inputs, node.outputs) for i, value in enumerate(side)}
    return frozenset(
        (place[part.outputs[o]], place[part.inputs[i]])
        for part, kernel in jobs
        for o, i in kernel.in_place
        if readers[part.inputs[i]] == 1
    )


def _launch(backend: GpuBackend, function: Function, jobs: Sequence[tuple[int, bytes]]) -> Call:
    """A job is (thread count, packed parameters). The tables of `batch.cu` stay on the card."""
    stride = round_up(len(jobs[0][1]), 8)
    parameters = np.frombuffer(b"".join(block.ljust(stride) for _, block in jobs), np.uint8)
    blocks = [ceil_div(threads, THREADS) for threads, _ in jobs]
    owners = np.repeat(np.arange(len(jobs)), blocks)
    assignments = np.stack([owners, np.concatenate(list(map(np.arange, blocks)))], axis=1)
    tables = [backend.array(parameters), backend.array(assignments, np.uint32)]
    return function.launch(sum(blocks), THREADS, *(table.buffer for table in tables))

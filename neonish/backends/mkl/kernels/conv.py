"""Our own convolutions. The estimated cost decides which method a node gets."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from neonish.backends.mkl import machine
from neonish.backends.mkl.backend import MklBackend
from neonish.backends.mkl.conv.bf16 import bf16_methods
from neonish.backends.mkl.conv.fusions import FUSED_CONV
from neonish.backends.mkl.conv.grouped import grouped_method
from neonish.backends.mkl.conv.methods import (
    Method,
    direct_method,
    winograd_methods,
    zero_skipping_methods,
)
from neonish.backends.mkl.conv.planar import planar_methods
from neonish.backends.mkl.conv.problem import CONV_OPS, convolution_of, has_own_kernel, read
from neonish.backends.mkl.conv.schedule import Target, schedule
from neonish.backends.mkl.conv.sparse import sparse_methods, sparse_planar_methods
from neonish.backends.mkl.conv.stages import Stages
from neonish.backends.mkl.kernels import KERNELS
from neonish.backends.mkl.microkernel import microkernel_source, panel_vectors
from neonish.backends.mkl.toolchain import Source
from neonish.backends.table import require
from neonish.compiler.kernel import Call, Kernel, Operands, Packing
from neonish.core.buffer import Buffer
from neonish.core.graph import Node, Value
from neonish.core.layout import CONTIGUOUS, Layouts

MOST_PLANAR_CHANNELS = 8
MOST_FASTER_CANDIDATES = 3
_PACKING_SIZES = (
    "channels",
    "filters",
    "taps",
    "transposed",
    "points",
    "depth_taps",
    "panels",
    "group",
)


def target_of(backend: MklBackend) -> Target:
    return Target(
        backend.lanes,
        backend.isa.registers,
        panel_vectors(backend),
        machine.l2_bytes(),
        backend.threads,
    )


@KERNELS.register(*CONV_OPS, FUSED_CONV)
def by_estimated_cost(backend: MklBackend, node: Node, offered: Layouts) -> Iterator[Kernel]:
    """The methods that are estimated to be faster than the direct one, and then the direct one."""
    require(
        has_own_kernel(convolution_of(node), backend.lanes),
        "it is empty, not float32, or has a rank, a filter size or groups that are left to oneDNN",
    )
    (problem, pointers, _), target = read(node), target_of(backend)
    if problem.groups > 1:
        yield convolution(backend, node, grouped_method(problem, target))
        return
    x = pointers["x"]
    is_contiguous = (
        x in node.inputs and offered[node.inputs.index(x)] == CONTIGUOUS and _reads(node, x) == 1
    )
    planar = is_contiguous and problem.channels <= MOST_PLANAR_CHANNELS and not problem.transposed
    direct = direct_method(problem, planar, backend.lanes)
    if backend.bf16 and backend.bf16.is_forced:
        methods = [direct]
    elif planar:
        methods = [direct, *planar_methods(problem), *sparse_planar_methods(problem, target)]
    else:
        methods = [direct, *winograd_methods(problem), *sparse_methods(problem, target)]
        methods += zero_skipping_methods(problem, direct, backend.lanes)
    methods += bf16_methods(problem, direct, target, backend.bf16)
    methods.sort(key=lambda method: schedule(problem, method, target).cycles)
    for method in [*methods[: methods.index(direct)][:MOST_FASTER_CANDIDATES], direct]:
        yield convolution(backend, node, method)


def convolution(backend: MklBackend, node: Node, method: Method) -> Kernel:
    values, binder = (*node.inputs, *node.outputs), _Binder(backend, node, method)
    problem, pointers, plan = binder.problem, binder.pointers, binder.plan
    require(
        _reads(node, pointers["w"]) <= 1 and len(set(values)) == len(values),
        "it has the same value as two of its inputs",
    )
    wanted = {value: backend.blocked for value in pointers.values() if value.ndim > 1}
    wanted |= dict.fromkeys((pointers["w"], *[pointers["x"]] * method.planar), CONTIGUOUS)
    for value, layout in (item for code in binder.stages.codes for item in code.layouts.items()):
        require(wanted.setdefault(value, layout) == layout, "it reads an input in two layouts")
    layouts = [
        wanted.get(value, backend.blocked if value.ndim > 2 else CONTIGUOUS) for value in values
    ]
    packing = Packing((values.index(pointers["w"]),), plan.packed_bytes, binder.pack, binder.format)
    return Kernel(
        method.name,
        binder.convolve,
        layouts[: len(node.inputs)],
        layouts[len(node.inputs) :],
        scratch_bytes=binder.partial_bytes,
        thread_scratch_bytes=backend.for_each_thread(plan.workspace_bytes),
        packing=packing if plan.packed_bytes and not problem.is_weight_grad else None,
        in_place=_in_place(node, binder.stages),
        sources=binder.sources,
        tile=method.tile,
        rounds_operands=method.bf16 is not None,
    )


class _Binder:
    """Fills conv.h's arguments.

    Those also link the libraries: the loops call the method's stages, which call the microkernel.
    """

    def __init__(self, backend: MklBackend, node: Node, method: Method) -> None:
        self._backend, self._node, self._method = backend, node, method
        self.problem, self.pointers, flags = read(node)
        self.plan = schedule(self.problem, method, target_of(backend))
        self.stages = Stages(backend, node, self.problem)
        self.partial_bytes = self.plan.partial_bytes or self.stages.scratch_bytes
        self._tables = {name: np.array(table, np.int64) for name, table in method.tables.items()}
        self._constants = method.arguments | self.plan.arguments | flags
        self._constants |= {"points": method.points, "depth_taps": method.depth_taps}
        self._constants |= {name: table.ctypes.data for name, table in self._tables.items()}

        is_weight_grad = self.problem.is_weight_grad
        self._loops = backend.source(method.file, **method.macros)
        self._links: dict[str, tuple[Source, str]] = {}
        if not method.has_loops:
            self._links["method"] = self._loops, "the_method"
            usual = "conv_weight_gradient.c" if is_weight_grad else "conv.c"
            self._loops = backend.source(method.loops_file or usual)
        if method.bf16:
            microkernel = backend.source("bf16_microkernel.c", **method.bf16.macros)
            self._links["multiply"] = microkernel, "multiply"
        elif method.sparse_panel:
            microkernel = backend.source("sparse_microkernel.c", ADJACENT=is_weight_grad)
            self._links["multiply"] = microkernel, "multiply"
        elif not method.planner:
            microkernel = microkernel_source(
                backend, rows_are_adjacent=method.planar != is_weight_grad
            )
            self._links["multiply"] = microkernel, "multiply"
        self.sources = [self._loops, *(source for source, _ in self._links.values())]
        self.sources += [code.source for code in self.stages.codes]

    @property
    def format(self) -> Hashable:
        """All that `pack` reads, besides the filters."""
        method, sizes = self._method, tuple(map(self._constants.get, _PACKING_SIZES))
        tap_order = tuple(method.tables.get("tap_table", ())[::3])
        return self._backend.source(method.file, **method.macros), sizes, tap_order

    def pack(self, o: Operands) -> list[Call]:
        return [self._backend.call(self._loops, "pack", self._tables, **self._arguments(o))]

    def convolve(self, o: Operands) -> list[Call]:
        entry = "weight_gradient" if self.problem.is_weight_grad else "convolve"
        arguments = self._arguments(o)
        first, links, kept = self.stages.bind(
            self._method, self.plan, self._buffers(o), arguments["partial"]
        )
        return [
            *first,
            self._backend.call(self._loops, entry, (self._tables, kept), **arguments, **links),
        ]

    def _buffers(self, o: Operands) -> dict[Value, Buffer]:
        values = *self._node.inputs, *self._node.outputs
        return dict(zip(values, (*o.inputs, *o.outputs), strict=True))

    def _arguments(self, o: Operands) -> dict[str, Any]:
        buffers = self._buffers(o)
        return {
            **self._constants,
            **{name: buffers[value] for name, value in self.pointers.items()},
            **{name: self._backend.symbol(*link) for name, link in self._links.items()},
            "workspace": o.thread_scratch,
            "workspace_bytes": self._backend.thread_bytes(o.thread_scratch),
            "partial": o.scratch,
            "packed": o.packed,
        }


def _in_place(node: Node, stages: Stages) -> frozenset[tuple[int, int]]:
    """The inputs that only one stage reads, each pixel just before it writes that of an output."""
    read = Counter((*convolution_of(node).inputs, *(x for c in stages.codes for x in c.operands)))
    read.update(x for member in node.members if member.op == "max_pool_grad" for x in member.inputs)
    return frozenset(
        (node.outputs.index(y), node.inputs.index(x))
        for code in stages.codes
        for y, x in code.in_place
        if read[x] == 1
    )


def _reads(node: Node, value: Value) -> int:
    return sum(member.inputs.count(value) for member in node.members)

"""Our own 2-D convolutions. The estimated cost decides which method a node gets."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from neonish.backends.mkl import machine
from neonish.backends.mkl.backend import MklBackend
from neonish.backends.mkl.conv.methods import Method, direct_method, winograd_methods
from neonish.backends.mkl.conv.problem import CONV_OPS, read
from neonish.backends.mkl.conv.schedule import Target, schedule
from neonish.backends.mkl.conv.sparse import sparse_methods
from neonish.backends.mkl.fusions import FUSED_CONV
from neonish.backends.mkl.kernels import KERNELS
from neonish.backends.mkl.kernels.norm import sums_bytes
from neonish.backends.mkl.products import panel_vectors, product_source
from neonish.backends.table import require
from neonish.compiler.kernel import Call, Kernel, Operands, Packing
from neonish.core.graph import Node
from neonish.core.layout import PLAIN, Layouts

MOST_PLANAR_CHANNELS = 8
MOST_FASTER_CANDIDATES = 3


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
    """The methods that promise to beat the direct one, and then that."""
    (problem, pointers, _), target = read(node), target_of(backend)
    x = pointers["x"]
    is_plain = offered[node.inputs.index(x)] == PLAIN and list(pointers.values()).count(x) == 1
    planar = is_plain and problem.channels <= MOST_PLANAR_CHANNELS and not problem.transposed
    direct = direct_method(problem, planar, backend.lanes)
    faster = [] if planar else [*winograd_methods(problem), *sparse_methods(problem, target)]
    methods = [direct, *faster]
    methods.sort(key=lambda method: schedule(problem, method, target).cycles)
    for method in [*methods[: methods.index(direct)][:MOST_FASTER_CANDIDATES], direct]:
        yield convolution(backend, node, method)


def convolution(backend: MklBackend, node: Node, method: Method) -> Kernel:
    problem, pointers, flags = read(node)
    plan = schedule(problem, method, target_of(backend))
    stages = backend.source(method.file, **method.macros)
    has_own_loops = method.planner and problem.is_weight_grad
    loops = stages if has_own_loops else backend.source("conv.c")
    products = product_source(backend, rows_are_adjacent=method.planar != problem.is_weight_grad)
    tables = {name: np.array(table, np.int64) for name, table in method.tables.items()}
    constants = method.arguments | plan.arguments | flags
    constants |= {"points": method.points, "depth_taps": method.depth_taps}
    constants |= {name: table.ctypes.data for name, table in tables.items()}
    partial_bytes = plan.partial_bytes or sums_bytes(backend, problem.filters)

    values = (*node.inputs, *node.outputs)
    positions = {name: values.index(value) for name, value in pointers.items() if value in values}
    plain = {"w", "y_sum", "x"} if method.planar else {"w", "y_sum"}
    blocked = {i for name, i in positions.items() if values[i].ndim == 4 and name not in plain}
    require(
        positions["w"] not in blocked and len(set(values)) == len(values),
        "two of its inputs are one",
    )
    layouts = [backend.blocked if i in blocked else PLAIN for i in range(len(values))]

    # The epilogue reads each pixel of these just before it writes that pixel of y.
    overwritable = [
        positions[name]
        for name in ("residual", "rectified")
        if name in positions and list(pointers.values()).count(pointers[name]) == 1
    ]

    def calls(entry: str) -> Callable[[Operands], list[Call]]:
        def bind(o: Operands) -> list[Call]:
            buffers = (*o.inputs, *o.outputs)
            arguments = constants | {name: buffers[i] for name, i in positions.items()}
            arguments["method"] = backend.symbol(stages, "the_method")
            arguments["multiply"] = backend.symbol(products, "multiply")
            arguments["partial"] = o.scratch.part(plan.workspace_bytes, partial_bytes)
            return [
                backend.call(
                    loops, entry, tables, packed=o.packed, workspace=o.scratch, **arguments
                )
            ]

        return bind

    return Kernel(
        method.name,
        calls("weight_gradient" if problem.is_weight_grad else "convolve"),
        layouts[: len(node.inputs)],
        layouts[len(node.inputs) :],
        plan.workspace_bytes + partial_bytes,
        None
        if problem.is_weight_grad
        else Packing((positions["w"],), plan.packed_bytes, calls("pack")),
        in_place=frozenset((positions["y"] - len(node.inputs), i) for i in overwritable),
        sources=[stages, loops, products],
        tile=method.tile,
    )

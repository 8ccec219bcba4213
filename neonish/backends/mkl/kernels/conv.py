"""Our own 2-D convolutions. The estimated cost decides which method a node gets."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from neonish.backends.mkl import machine
from neonish.backends.mkl.backend import MklBackend
from neonish.backends.mkl.conv.methods import Method, direct_method, winograd_methods
from neonish.backends.mkl.conv.problem import CONV_OPS, prologue_of, read
from neonish.backends.mkl.conv.prologue import Prologue, runs_in_pieces
from neonish.backends.mkl.conv.schedule import Target, schedule
from neonish.backends.mkl.conv.sparse import sparse_methods, sparse_planar_methods
from neonish.backends.mkl.fusions import FUSED_CONV
from neonish.backends.mkl.kernels import KERNELS
from neonish.backends.mkl.kernels.norm import sums_bytes
from neonish.backends.mkl.products import panel_vectors, product_source
from neonish.backends.table import require
from neonish.compiler.kernel import Call, Kernel, Operands, Packing
from neonish.core.graph import Node, Value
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
    is_plain = x in node.inputs and offered[node.inputs.index(x)] == PLAIN and _reads(node, x) == 1
    planar = is_plain and problem.channels <= MOST_PLANAR_CHANNELS and not problem.transposed
    direct = direct_method(problem, planar, backend.lanes)
    if planar:
        methods = [direct, *sparse_planar_methods(problem, target)]
    else:
        methods = [direct, *winograd_methods(problem), *sparse_methods(problem, target)]
    methods.sort(key=lambda method: schedule(problem, method, target).cycles)
    for method in [*methods[: methods.index(direct)][:MOST_FASTER_CANDIDATES], direct]:
        yield convolution(backend, node, method)


def convolution(backend: MklBackend, node: Node, method: Method) -> Kernel:
    problem, pointers, flags = read(node)
    plan = schedule(problem, method, target_of(backend))
    stages = backend.source(method.file, **method.macros)
    if not problem.is_weight_grad:
        loops = backend.source("conv.c")
    else:
        loops = stages if method.planner else backend.source("conv_weight_gradient.c")
    products = product_source(backend, rows_are_adjacent=method.planar != problem.is_weight_grad)
    tables = {name: np.array(table, np.int64) for name, table in method.tables.items()}
    constants = method.arguments | plan.arguments | flags
    constants |= {"points": method.points, "depth_taps": method.depth_taps}
    constants |= {name: table.ctypes.data for name, table in tables.items()}
    partial_bytes = plan.partial_bytes or sums_bytes(backend, problem.filters)

    values = (*node.inputs, *node.outputs)
    plain = pointers["w"], pointers.get("y_sum"), pointers["x"] if method.planar else None
    require(
        _reads(node, pointers["w"]) <= 1 and len(set(values)) == len(values),
        "two of its inputs are one",
    )
    layouts = [PLAIN if value.ndim < 4 or value in plain else backend.blocked for value in values]
    prologue = Prologue(backend, members) if (members := prologue_of(node)) else None

    def calls(entry: str) -> Callable[[Operands], list[Call]]:
        def bind(o: Operands) -> list[Call]:
            buffers = dict(zip(values, (*o.inputs, *o.outputs), strict=True))
            arguments = constants | {
                name: buffers[v] for name, v in pointers.items() if v in buffers
            }
            arguments |= {
                "method": backend.symbol(stages, "the_method"),
                "multiply": backend.symbol(products, "multiply"),
                "partial": o.scratch.part(plan.workspace_bytes, partial_bytes),
                "packed": o.packed,
                "workspace": o.scratch,
            }
            if not prologue or entry == "pack":
                return [backend.call(loops, entry, tables, **arguments)]
            whole = prologue.call(buffers)
            if not runs_in_pieces(problem, method, plan, backend.lanes):
                return [whole, backend.call(loops, entry, tables, **arguments)]
            arguments |= prologue.arguments(whole, method, buffers)
            return [backend.call(loops, entry, (tables, whole), **arguments)]

        return bind

    in_place = [(pointers["y"], pointers.get(name)) for name in ("residual", "rectified")]
    if prologue:
        in_place += [(prologue.image, value) for value in prologue.ingredients]
    packing = Packing((values.index(pointers["w"]),), plan.packed_bytes, calls("pack"))
    return Kernel(
        method.name,
        calls("weight_gradient" if problem.is_weight_grad else "convolve"),
        layouts[: len(node.inputs)],
        layouts[len(node.inputs) :],
        plan.workspace_bytes + partial_bytes,
        None if problem.is_weight_grad else packing,
        frozenset(  # each pixel of these inputs is read just before that of the output is written
            (node.outputs.index(output), node.inputs.index(value))
            for output, value in in_place
            if value and _reads(node, value) == 1
        ),
        [stages, loops, products, *([prologue.source] if prologue else [])],
        method.tile,
    )


def _reads(node: Node, value: Value) -> int:
    return sum(member.inputs.count(value) for member in node.members)

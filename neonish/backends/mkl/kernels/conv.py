"""Our own 2-D convolutions. The estimated cost decides between Winograd's and the direct one."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from neonish.backends.mkl import machine
from neonish.backends.mkl.backend import MklBackend
from neonish.backends.mkl.conv.methods import Method, direct_method, winograd_methods
from neonish.backends.mkl.conv.problem import CONV_OPS, read
from neonish.backends.mkl.conv.schedule import Target, schedule
from neonish.backends.mkl.fusions import FUSED_CONV
from neonish.backends.mkl.kernels import KERNELS
from neonish.backends.mkl.kernels.norm import sums_bytes
from neonish.backends.mkl.products import panel_vectors, product_source
from neonish.backends.table import require
from neonish.compiler.kernel import Call, Kernel, Operands, Packing
from neonish.core.graph import Node
from neonish.core.layout import PLAIN, Layouts

MOST_PLANAR_CHANNELS = 8


def _target(backend: MklBackend) -> Target:
    return Target(backend.lanes, panel_vectors(backend), machine.l2_bytes(), backend.threads)


def _direct(backend: MklBackend, node: Node, offered: Layouts) -> Method:
    problem, pointers, _ = read(node)
    is_plain = offered[node.inputs.index(pointers["x"])] == PLAIN
    planar = is_plain and problem.channels <= MOST_PLANAR_CHANNELS and not problem.transposed
    is_shared = list(pointers.values()).count(pointers["x"]) > 1
    return direct_method(problem, planar and not is_shared, backend.lanes)


@KERNELS.register(*CONV_OPS, FUSED_CONV)
def winograd(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    problem, target = read(node)[0], _target(backend)
    methods = list(winograd_methods(problem))
    require(methods, "Winograd's method does not apply")
    rival = _direct(backend, node, offered)
    require(not rival.planar, "there are too few channels to pay for the transforms")
    if not backend.tune:
        methods.append(rival)
    best = min(methods, key=lambda method: schedule(problem, method, target).cycles)
    require(best.tile > 1, "the direct method is faster")
    return convolution(backend, node, best)


@KERNELS.register(*CONV_OPS, FUSED_CONV, rank=1)
def direct(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    return convolution(backend, node, _direct(backend, node, offered))


def convolution(backend: MklBackend, node: Node, method: Method) -> Kernel:
    problem, pointers, flags = read(node)
    plan = schedule(problem, method, _target(backend))
    source, stages = backend.source("conv.c"), backend.source(method.file, **method.macros)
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

    def calls(entry: str) -> Callable[[Operands], list[Call]]:
        def bind(o: Operands) -> list[Call]:
            buffers = (*o.inputs, *o.outputs)
            arguments = constants | {name: buffers[i] for name, i in positions.items()}
            arguments["method"] = backend.symbol(stages, "the_method")
            arguments["multiply"] = backend.symbol(products, "multiply")
            arguments["partial"] = o.scratch.part(plan.workspace_bytes, partial_bytes)
            return [
                backend.call(
                    source, entry, tables, packed=o.packed, workspace=o.scratch, **arguments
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
        sources=[stages, source, products],
        tile=method.tile,
    )

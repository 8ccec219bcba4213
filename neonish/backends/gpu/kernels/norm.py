"""The reductions of batch normalisation. Its other ops are generated in `elementwise`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from neonish.backends.gpu.passes import FUSED_PARAM_GRADS
from neonish.backends.gpu.reduction import reduction
from neonish.backends.gpu.source import cuda_type
from neonish.backends.gpu.table import kernels
from neonish.backends.gpu.walks import strided
from neonish.compiler.kernel import Call, Kernel, Operands
from neonish.core.graph import Node, Value
from neonish.core.layout import CONTIGUOUS, Layout, Shape

if TYPE_CHECKING:
    from neonish.backends.gpu.backend import GpuBackend


def _all_but_channels(x: Value) -> Shape:
    return (0, *range(2, x.ndim))


@kernels.register("batch_moments")
def batch_moments(backend: GpuBackend, node: Node, offered: tuple[Layout, ...]) -> Kernel:
    (x,), layouts = node.inputs, [strided(offered[0])]
    types = {"X": cuda_type(x), "V": cuda_type(node.output)}
    return reduction(backend, "norm.cu", node.op, x, _all_but_channels(x), layouts, **types)


@kernels.register("batch_norm_param_grads", FUSED_PARAM_GRADS)
def batch_norm_param_grads(backend: GpuBackend, node: Node, offered: tuple[Layout, ...]) -> Kernel:
    sums, *divisions = node.members
    dy, x = sums.inputs[:2]
    layout = strided(offered[node.inputs.index(x)])
    kernel = reduction(
        backend,
        "norm.cu",
        sums.op,
        x,
        _all_but_channels(x),
        [layout if value in (dy, x) else CONTIGUOUS for value in node.inputs],
        sums.attrs["eps"],
        DY=cuda_type(dy),
        X=cuda_type(x),
        V=cuda_type(sums.output),
    )
    means = {division.inputs[0]: division.output for division in divisions}
    inputs = *sums.inputs, divisions[0].inputs[1] if divisions else None
    outputs = *sums.outputs, *map(means.get, sums.outputs)

    def bind(operands: Operands) -> Sequence[Call]:
        values, buffers = (*node.inputs, *node.outputs), (*operands.inputs, *operands.outputs)
        find: Any = dict(zip(values, buffers, strict=True)).get
        return kernel.bind(
            operands._replace(inputs=list(map(find, inputs)), outputs=list(map(find, outputs)))
        )

    return replace(kernel, bind=bind)

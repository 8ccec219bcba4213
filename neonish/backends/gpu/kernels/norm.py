"""The reductions of batch normalisation. Its sweeps are generated in `elementwise`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from neonish.backends.gpu.reduction import reduction
from neonish.backends.gpu.source import cuda_type
from neonish.backends.gpu.table import kernels
from neonish.backends.gpu.walks import element_strides, strided
from neonish.compiler.kernel import Kernel
from neonish.core.graph import Node, Value
from neonish.core.layout import Layout, Shape

if TYPE_CHECKING:
    from neonish.backends.gpu.backend import GpuBackend


def _all_but_channels(x: Value) -> Shape:
    return (0, *range(2, x.ndim))


@kernels.register("batch_moments")
def batch_moments(backend: GpuBackend, node: Node, offered: tuple[Layout, ...]) -> Kernel:
    (x,), layout = node.inputs, strided(offered[0])
    return reduction(
        backend,
        "norm.cu",
        node.op,
        x.shape,
        _all_but_channels(x),
        [layout],
        element_strides(x.shape, layout)[1],
        x.size // x.shape[1],
        X=cuda_type(x),
        V=cuda_type(node.output),
    )


@kernels.register("batch_norm_param_grads")
def batch_norm_param_grads(backend: GpuBackend, node: Node, offered: tuple[Layout, ...]) -> Kernel:
    dy, x = node.inputs[:2]
    return reduction(
        backend,
        "norm.cu",
        node.op,
        x.shape,
        _all_but_channels(x),
        [strided(offered[1])] * 2,
        node.attrs["eps"],
        DY=cuda_type(dy),
        X=cuda_type(x),
        V=cuda_type(node.output),
    )

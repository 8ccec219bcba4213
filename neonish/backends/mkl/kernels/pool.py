"""Pooling. oneDNN's maximum drops NaNs, so only its average is used."""

from __future__ import annotations

import math

import numpy as np

from neonish.backends.mkl import dnnl
from neonish.backends.mkl.backend import MklBackend
from neonish.backends.mkl.dnnl import Arg, dims
from neonish.backends.mkl.dnnl_kernel import dnnl_kernel
from neonish.backends.mkl.kernels import KERNELS
from neonish.backends.mkl.long_sums import LONGEST_LIBRARY_CHAIN
from neonish.backends.table import require
from neonish.compiler.fuse_norms_and_pools import FUSED_POOL
from neonish.compiler.kernel import Call, Kernel, Operands
from neonish.core.dtypes import is_float
from neonish.core.graph import Node, Value
from neonish.core.layout import Layouts, Shape, ceil_div
from neonish.ops.pool import AVG_POOLS, MAX_POOLS


def as_3d(sizes: Shape, missing: int = 1) -> Shape:
    """Spatial sizes, padded in front to the three axes that the C kernels loop over."""
    return (missing,) * (3 - len(sizes)) + tuple(sizes)


def _image_and_pooled(node: Node) -> tuple[Value, Value]:
    x, y = node.inputs[0], node.output
    return (y, x) if node.op.endswith("_grad") else (x, y)


@KERNELS.register(
    *MAX_POOLS, *AVG_POOLS, FUSED_POOL, "max_pool_index", "max_pool_grad", "avg_pool_grad"
)
def blocked_pool(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    image, pooled = _image_and_pooled(node)
    require(image.dtype == np.float32, "it is not float32")
    attrs, backward = node.members[0].attrs, node.op.endswith("_grad")
    entry = ("avg_pool" if node.op.startswith("avg") else "max_pool") + "_grad" * backward
    source = backend.source(
        "pool.c", INDEX_BYTES=1 if math.prod(attrs["kernel_size"]) <= 256 else 4
    )

    arguments = {
        "planes": image.shape[0] * ceil_div(image.shape[1], backend.lanes),
        "size": as_3d(image.shape[2:]),
        "count": as_3d(pooled.shape[2:]),
        "taps": as_3d(attrs["kernel_size"]),
        "stride": as_3d(attrs["stride"]),
        "padding": as_3d(attrs["padding"], 0),
        "dilation": as_3d(attrs.get("dilation", ())),
        "divisor": attrs.get("divisor_override") or 0,
        "count_padding": attrs.get("count_include_pad", False),
    }

    def bind(o: Operands) -> list[Call]:
        values = (*node.inputs, *node.outputs)
        buffers = {
            "image" if value is image else "pooled" if is_float(value.dtype) else "index": buffer
            for value, buffer in zip(values, (*o.inputs, *o.outputs), strict=True)
        }
        return [backend.call(source, entry, **buffers, **arguments)]

    return Kernel(entry, bind, [backend.blocked] * 2, [backend.blocked] * 2, sources=[source])


@KERNELS.register(*AVG_POOLS, "avg_pool_grad", rank=1)
def dnnl_average(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    library, attrs, (image, pooled) = backend.need_dnnl(), node.attrs, _image_and_pooled(node)
    require(image.dtype == np.float32 and image.size, "it is empty, or not float32")
    require(not attrs["ceil_mode"] and not attrs["divisor_override"], "oneDNN lacks its options")
    require(
        all(map(int.__lt__, attrs["padding"], attrs["kernel_size"])), "oneDNN lacks its padding"
    )
    is_short = math.prod(attrs["kernel_size"]) <= LONGEST_LIBRARY_CHAIN
    require(is_short or node.op not in AVG_POOLS, "oneDNN would lose digits in so large a window")
    layout = offered[0]
    algorithm = (
        dnnl.AVG_INCLUDING_PADDING if attrs["count_include_pad"] else dnnl.AVG_EXCLUDING_PADDING
    )
    window = attrs["stride"], attrs["kernel_size"], (), attrs["padding"], attrs["padding"]
    common = (
        algorithm,
        *(library.describe(v.shape, layout) for v in (image, pooled)),
        *map(dims, window),
    )
    forward = library.primitive("pooling_forward", dnnl.FORWARD_TRAINING, *common)
    if node.op in AVG_POOLS:
        return dnnl_kernel(forward, [Arg.SRC], [Arg.DST], [layout], [layout])
    backward = library.primitive("pooling_backward", *common, forward.descriptor)
    return dnnl_kernel(backward, [Arg.DIFF_DST], [Arg.DIFF_SRC], [layout], [layout])

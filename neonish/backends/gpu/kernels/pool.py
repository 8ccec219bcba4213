"""Pooling.

These are our own kernels, because cuDNN's pooling lacks dilation, `ceil_mode` and a fixed divisor,
and keeps the whole input for the gradient where one byte for each window will do.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from neonish.backends.gpu.source import cuda_type
from neonish.backends.gpu.table import kernels
from neonish.backends.gpu.walks import CHANNELS_LAST, image, strided, window
from neonish.compiler.fuse_norms_and_pools import FUSED_POOL
from neonish.compiler.kernel import Call, Kernel, Operands
from neonish.core.graph import Node, Value
from neonish.core.layout import Layout
from neonish.ops.pool import AVG_POOLS, MAX_POOLS

if TYPE_CHECKING:
    from neonish.backends.gpu.backend import GpuBackend


def _geometry(node: Node, x: Value, y: Value, layout: Layout) -> list[Any]:
    attrs = node.members[0].attrs
    words: list[Any] = [image(x.shape, layout), image(y.shape, layout)]
    words.append(window(attrs["kernel_size"], attrs))
    if "count_include_pad" in attrs:
        words += [attrs["divisor_override"] or 0, attrs["count_include_pad"]]
    return words


def _stored_count(value: Value, layout: Layout) -> int:
    return math.prod(layout.stored_shape(value.shape))


@kernels.register(*MAX_POOLS, "max_pool_index", FUSED_POOL)
def max_pool(backend: GpuBackend, node: Node, offered: tuple[Layout, ...]) -> Kernel:
    (x,), layout = node.inputs, strided(offered[0])
    index = next((m.output for m in node.members if m.op == "max_pool_index"), None)
    y = next((value for value in node.outputs if value is not index), None)
    index_type = cuda_type(index) if index else "unsigned char"
    function = backend.function("pool.cu", "max_pool", T=cuda_type(x), INDEX=index_type)
    geometry, count = _geometry(node, x, node.output, layout), _stored_count(node.output, layout)

    def bind(operands: Operands) -> list[Call]:
        buffers: dict[Value | None, Any] = dict(zip(node.outputs, operands.outputs, strict=True))
        results = buffers.get(y), buffers.get(index)
        return [function.over(count, *operands.inputs, *results, *geometry)]

    return Kernel("cuda:max_pool", bind, [layout], [layout] * len(node.outputs), sources=[function])


@kernels.register(*AVG_POOLS, "avg_pool_grad", "max_pool_grad")
def pool(backend: GpuBackend, node: Node, offered: tuple[Layout, ...]) -> Kernel:
    given, result = node.inputs[0], node.output
    forward = node.op in AVG_POOLS
    name = "avg_pool" if forward else node.op
    layout = strided(offered[-1])  # the index, if there is one, has the image's layout
    if node.op == "avg_pool_grad" and math.prod(given.shape[2:]) == 1:
        # A global pool's gradient arrives contiguous, but its consumers are convolutions.
        layout = CHANNELS_LAST
    indices = {"INDEX": cuda_type(node.inputs[1])} if len(node.inputs) > 1 else {}
    function = backend.function("pool.cu", name, T=cuda_type(given), **indices)
    x, y = (given, result) if forward else (result, given)
    geometry, count = _geometry(node, x, y, layout), _stored_count(result, layout)

    def bind(operands: Operands) -> list[Call]:
        return [function.over(count, *operands.inputs, *operands.outputs, *geometry)]

    return Kernel(f"cuda:{name}", bind, [layout] * len(offered), [layout], sources=[function])

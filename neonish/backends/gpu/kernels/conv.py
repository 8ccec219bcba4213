"""Convolution: cuDNN, with the channels last and padded so that they reach the tensor cores.

The filters' padding is zero, so the results' padding is zero too, unless the input has a NaN or an
infinity there. Our own kernels never read padding.
"""

from __future__ import annotations

import math
from functools import partial
from typing import TYPE_CHECKING

from neonish.backends.gpu.calls import DeviceCall, FlatKernel
from neonish.backends.gpu.cudnn import DATA_TYPES, Convolution, Direction, Problem
from neonish.backends.gpu.filters import FUSED_CONVERSION, filter_layout, filters_fit, image_layout
from neonish.backends.gpu.kernels.elementwise import add_bias, bias_adder
from neonish.backends.gpu.native import LibraryError
from neonish.backends.gpu.source import cuda_type
from neonish.backends.gpu.table import kernels
from neonish.backends.gpu.walks import image, window
from neonish.backends.table import require
from neonish.compiler.kernel import Call, Kernel, Operands, Unsupported
from neonish.core.graph import Node
from neonish.core.layout import CONTIGUOUS, Layout, Shape, round_up
from neonish.ops.conv import CONVOLUTIONS, TRANSPOSED_CONVOLUTIONS, conv_values

if TYPE_CHECKING:
    from neonish.backends.gpu.backend import GpuBackend

_DIRECTIONS: dict[str, Direction] = {
    **dict.fromkeys(CONVOLUTIONS, "Forward"),
    **dict.fromkeys((*TRANSPOSED_CONVOLUTIONS, "conv_input_grad"), "BackwardData"),
    "conv_weight_grad": "BackwardFilter",
}
_DIRECT_KERNELS = {
    "Forward": "direct_forward",
    "BackwardData": "direct_input_grad",
    "BackwardFilter": "direct_weight_grad",
}


def _operand_layouts(node: Node, filters: Layout) -> tuple[list[Layout], list[Layout]]:
    images = image_layout(node)
    if node.op == "conv_weight_grad":
        return [images, images], [filters]
    return [images, filters], [images]


def _bias_adder(backend: GpuBackend, node: Node, layout: Layout) -> Kernel | None:
    if len(node.inputs) < 3:
        return None
    return bias_adder(backend, node.output, layout, node.inputs[2], axis=1)


def _problem(node: Node, layout: Layout, tf32: bool) -> Problem:
    """The problem for cuDNN: padding channels count as channels, and 1-D is 2-D of height 1."""
    x, w, y = conv_values(node)
    groups = node.attrs["groups"]
    channels, filters = (round_up(value.shape[1], layout.block) for value in (x, y))

    def planar(per_axis: Shape, missing: int = 1) -> Shape:
        return (missing,) * (2 - len(per_axis)) + tuple(per_axis)

    return Problem(
        x=(x.shape[0], channels, *planar(x.shape[2:])),
        w=(filters, channels // groups, *planar(w.shape[2:])),
        y=(y.shape[0], filters, *planar(y.shape[2:])),
        stride=planar(node.attrs["stride"]),
        padding=planar(node.attrs["padding"], missing=0),
        dilation=planar(node.attrs["dilation"]),
        groups=groups,
        dtype=x.dtype.name,
        tf32=tf32,
    )


@kernels.register(*_DIRECTIONS)
def with_cudnn(backend: GpuBackend, node: Node, offered: tuple[Layout, ...]) -> Kernel:
    x, w, y = conv_values(node)
    require(x.dtype == w.dtype == y.dtype, "its tensors differ in type")
    require(x.dtype.name in DATA_TYPES, f"cuDNN does not take {x.dtype}")
    require(x.size and y.size, "cuDNN takes no empty tensor")
    require(filters_fit(node), "its padded filters have 2^31 elements or more")
    direction, layout = _DIRECTIONS[node.op], image_layout(node)
    problem = _problem(node, layout, tf32=backend.precision == "tf32")
    try:
        plan = Convolution(backend.cudnn, direction, problem, backend.deterministic, backend.tune)
    except LibraryError as error:
        raise Unsupported(str(error)) from error
    adder = _bias_adder(backend, node, layout)

    def bind(operands: Operands) -> list[Call]:
        inputs = operands.inputs[1::-1] if direction == "BackwardData" else operands.inputs[:2]
        addresses = (buffer.address for buffer in (*inputs, *operands.outputs, operands.scratch))
        call = DeviceCall(backend.device, partial(plan.enqueue, backend.allocate, *addresses))
        return [call, *add_bias(adder, operands)]

    return Kernel(
        f"cudnn:{direction}",
        bind,
        *_operand_layouts(node, filter_layout(node)),
        plan.workspace_bytes,
        sources=adder.sources if adder else (),
    )


@kernels.register("convert", FUSED_CONVERSION, rank=-1)
def convert_filters(backend: GpuBackend, node: Node, offered: tuple[Layout, ...]) -> Kernel:
    (x,), (given,), y = node.inputs, offered, node.output
    (wanted,) = (member.attrs["layout"] for member in node.members if member.op == "convert")
    require({given.kind, wanted.kind} == {"contiguous", "filters"}, "it converts no filters")
    require(x.dtype.name in DATA_TYPES and y.dtype.name in DATA_TYPES, "they are not floats")
    cells, count = math.prod(x.shape[2:]), math.prod(wanted.stored_shape(x.shape))
    if given == CONTIGUOUS:
        name, types = "pack_filter", {"W": cuda_type(x), "T": cuda_type(y)}
        sizes: Shape = count, *x.shape[:2], cells, wanted.stored_shape(x.shape)[-1]
    else:
        name, types = "unpack_filter", {"T": cuda_type(x), "W": cuda_type(y)}
        sizes = count, x.shape[1], cells, given.stored_shape(x.shape)[-1]
    return FlatKernel.of(
        backend.function("conv.cu", name, **types),
        count,
        lambda operands: (*operands.inputs, *operands.outputs, *sizes),
        input_layouts=offered,
        output_layouts=[wanted],
    )


@kernels.register(*_DIRECTIONS, rank=1)
def direct(backend: GpuBackend, node: Node, offered: tuple[Layout, ...]) -> Kernel:
    x, w, y = conv_values(node)
    require(x.dtype == y.dtype, "its tensors differ in type")
    layout, name = image_layout(node), _DIRECT_KERNELS[_DIRECTIONS[node.op]]
    function = backend.function("conv.cu", name, T=cuda_type(x), W=cuda_type(w))
    inputs, outputs = _operand_layouts(node, CONTIGUOUS)
    count = math.prod(outputs[0].stored_shape(node.output.shape))
    geometry = image(x.shape, layout), image(y.shape, layout), window(w.shape[2:], node.attrs)
    adder = _bias_adder(backend, node, layout)

    def bind(operands: Operands) -> list[Call]:
        tensors = *operands.inputs[:2], *operands.outputs
        call = function.over(count, *tensors, *geometry, node.attrs["groups"])
        return [call, *add_bias(adder, operands)]

    slow = "cuDNN has no usable algorithm for it, so it runs on a naive CUDA kernel"
    return Kernel(
        f"cuda:{name}",
        bind,
        inputs,
        outputs,
        sources=[function, *(adder.sources if adder else ())],
        slow_because=slow if x.size and y.size else None,
    )

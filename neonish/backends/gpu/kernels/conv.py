"""Convolution: cuDNN, with the channels last and padded so that they reach the tensor cores.

The padded filters are zeros, so the results' padding is too, except beside an input that is not
finite. Our own kernels never read padding.
"""

from __future__ import annotations

import math
from functools import partial
from typing import TYPE_CHECKING

from neonish.backends.gpu.calls import DeviceCall
from neonish.backends.gpu.cudnn import DATA_TYPES, Convolution, Direction, Problem
from neonish.backends.gpu.kernels.elementwise import add_bias, bias_adder
from neonish.backends.gpu.native import LibraryError
from neonish.backends.gpu.source import MAX_ELEMENTS, cuda_type
from neonish.backends.gpu.table import kernels
from neonish.backends.gpu.walks import CHANNELS_LAST, image, window
from neonish.backends.table import require
from neonish.compiler.kernel import Call, Kernel, Operands, Packing, Unsupported
from neonish.compiler.plan_arena import ALIGNMENT_BYTES
from neonish.core.graph import Node
from neonish.core.layout import PLAIN, Layout, Shape, round_up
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


def _layout(node: Node) -> Layout:
    """Padding would move the borders between groups, so their channels go without."""
    x, _, y = conv_values(node)
    whole = x.shape[1] % CHANNELS_LAST.block == 0 == y.shape[1] % CHANNELS_LAST.block
    return CHANNELS_LAST if whole or node.attrs["groups"] == 1 else Layout("channels_last")


def _operand_layouts(node: Node, layout: Layout) -> tuple[list[Layout], list[Layout]]:
    return ([layout, layout], [PLAIN]) if node.op == "conv_weight_grad" else ([layout], [layout])


def _bias_adder(backend: GpuBackend, node: Node, layout: Layout) -> Kernel | None:
    if len(node.inputs) < 3:
        return None
    return bias_adder(backend, node.output, layout, node.inputs[2], axis=1)


def _problem(node: Node, layout: Layout, tf32: bool) -> Problem:
    """What cuDNN is told: padding channels count as channels, and a line as an image one high."""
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
    require(x.dtype == y.dtype and x.dtype.name in DATA_TYPES, f"cuDNN does not take {x.dtype}")
    require(x.size and y.size, "cuDNN takes no empty tensor")
    direction, layout = _DIRECTIONS[node.op], _layout(node)
    problem = _problem(node, layout, tf32=backend.precision == "tf32")
    require(math.prod(problem.w) <= MAX_ELEMENTS, "its padded filters have 2^31 elements or more")
    try:
        plan = Convolution(backend.cudnn, direction, problem, backend.deterministic, backend.tune)
    except LibraryError as error:
        raise Unsupported(str(error)) from error

    name, layouts = f"cudnn:{direction}:{plan.algorithm}", _operand_layouts(node, layout)
    cells, packed_count = math.prod(w.shape[2:]), math.prod(problem.w)
    packed_bytes = round_up(packed_count * x.dtype.itemsize, ALIGNMENT_BYTES)
    types = {"T": cuda_type(x), "W": cuda_type(w)}

    def convolving(*addresses: int) -> DeviceCall:
        return DeviceCall(backend.device, partial(plan.enqueue, *addresses))

    if direction == "BackwardFilter":
        unpack = backend.function("conv.cu", "unpack_filter", **types)

        def bind_weight_grad(operands: Operands) -> list[Call]:
            packed, sizes = operands.scratch.address, (w.size, w.shape[1], cells, problem.w[1])
            return [
                convolving(*(b.address for b in operands.inputs), packed, packed + packed_bytes),
                unpack.over(w.size, packed, *operands.outputs, *sizes),
            ]

        scratch_bytes = packed_bytes + plan.workspace_bytes
        return Kernel(name, bind_weight_grad, *layouts, scratch_bytes, sources=[unpack])

    pack = backend.function("conv.cu", "pack_filter", **types)
    adder = _bias_adder(backend, node, layout)

    def bind_packing(operands: Operands) -> list[Call]:
        sizes = packed_count, *w.shape[:2], cells, problem.w[1]
        return [pack.over(packed_count, operands.inputs[1], operands.packed, *sizes)]

    def bind(operands: Operands) -> list[Call]:
        data, packed = operands.inputs[0].address, operands.packed.address
        inputs = (data, packed) if direction == "Forward" else (packed, data)
        call = convolving(*inputs, operands.outputs[0].address, operands.scratch.address)
        return [call, *add_bias(adder, operands)]

    packing = Packing((1,), packed_bytes, bind_packing)
    sources = [pack, *(adder.sources if adder else ())]
    return Kernel(name, bind, *layouts, plan.workspace_bytes, packing, sources=sources)


@kernels.register(*_DIRECTIONS, rank=1)
def direct(backend: GpuBackend, node: Node, offered: tuple[Layout, ...]) -> Kernel:
    x, w, y = conv_values(node)
    require(x.dtype == y.dtype, "its tensors differ in type")
    layout, name = _layout(node), _DIRECT_KERNELS[_DIRECTIONS[node.op]]
    function = backend.function("conv.cu", name, T=cuda_type(x), W=cuda_type(w))
    inputs, outputs = _operand_layouts(node, layout)
    count = math.prod(outputs[0].stored_shape(node.output.shape))
    geometry = image(x.shape, layout), image(y.shape, layout), window(w.shape[2:], node.attrs)
    adder = _bias_adder(backend, node, layout)

    def bind(operands: Operands) -> list[Call]:
        tensors = *operands.inputs[:2], *operands.outputs
        call = function.over(count, *tensors, *geometry, node.attrs["groups"])
        return [call, *add_bias(adder, operands)]

    slow = "cuDNN has no usable algorithm for it, so it runs on a plain CUDA kernel"
    return Kernel(
        f"cuda:{name}",
        bind,
        inputs,
        outputs,
        sources=[function, *(adder.sources if adder else ())],
        slow_because=slow if x.size and y.size else None,
    )

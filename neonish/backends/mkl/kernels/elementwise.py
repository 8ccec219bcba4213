"""Elementwise nodes, fused or not: generated C, or oneMKL's vector maths."""

from __future__ import annotations

import numpy as np

from neonish.backends.codegen.expressions import EXPRESSIONS, is_supported
from neonish.backends.codegen.loops import broadcast_strides
from neonish.backends.mkl.backend import MklBackend
from neonish.backends.mkl.calls import NativeCall, address_of
from neonish.backends.mkl.elementwise_loop import ElementwiseLoop
from neonish.backends.mkl.kernels import KERNELS
from neonish.backends.table import require
from neonish.compiler.fuse_elementwise import FUSED_ELEMENTWISE
from neonish.compiler.kernel import Call, Kernel, Operands
from neonish.core.graph import Node, Value
from neonish.core.layout import CONTIGUOUS, Layout, Layouts, Shape, round_up

_VECTOR_MATHS = {
    "exp": "Exp",
    "expm1": "Expm1",
    "log": "Ln",
    "log1p": "Log1p",
    "sqrt": "Sqrt",
    "sin": "Sin",
    "cos": "Cos",
    "tanh": "Tanh",
    "power": "Pow",
}
_HIGH_ACCURACY_QUIETLY = 0x2 | 0x100  # VML_HA | VML_ERRMODE_IGNORE
_KEEP_ZEROS = frozenset(
    ("add", "subtract", "multiply", "negative", "copy", "relu", "relu_grad", "dropout")
)


@KERNELS.register(*_VECTOR_MATHS, rank=-1)
def vector_maths(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    y = node.output
    dense = all(x.shape == y.shape for x in node.inputs) and set(offered) == {CONTIGUOUS}
    require(dense and y.dtype == np.float32 and y.size < 2**31, "it is not one dense float32 array")
    name = f"vms{_VECTOR_MATHS[node.op]}"
    function = address_of(getattr(backend.need_mkl().library, name))

    def bind(o: Operands) -> list[Call]:
        pointers = [buffer.address for buffer in (*o.inputs, *o.outputs)]
        return [NativeCall(function, [y.size, *pointers, _HIGH_ACCURACY_QUIETLY])] if y.size else []

    return Kernel(f"mkl:{name}", bind)


@KERNELS.register(FUSED_ELEMENTWISE, *EXPRESSIONS)
def generated(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    """One fused loop, in the layout of the first full-size input that is not contiguous."""
    require(is_supported(node), "it has a type that mkl does not compute in")
    shape = node.output.shape
    layout = _loop_layout(node, offered)
    wanted = [layout if _is_image(x, shape) else CONTIGUOUS for x in node.inputs]
    strides = [_strides(x, own, shape, layout) for x, own in zip(node.inputs, wanted, strict=True)]
    members, inputs, outputs = list(node.members), list(node.inputs), list(node.outputs)

    real_channels = None
    if layout != CONTIGUOUS and shape[1] % layout.block and not _keeps_padding_zero(node):
        real_channels = (np.arange(round_up(shape[1], layout.block)) < shape[1]).astype(np.int32)
        is_real = Value(real_channels.shape + (1,) * (len(shape) - 2), real_channels.dtype)
        inputs.append(is_real)
        strides.append(_strides(is_real, CONTIGUOUS, shape, layout))
        for i, y in enumerate(node.outputs):
            zero, outputs[i] = Value((), y.dtype), Value(shape, y.dtype)
            members.append(Node("full", (), (zero,), {"value": 0}))
            members.append(Node("where", (is_real, y, zero), (outputs[i],)))

    stored = layout.stored_shape(shape)
    strides += [broadcast_strides(stored, len(stored))] * len(outputs)
    loop = ElementwiseLoop(backend, members, inputs, outputs, stored, strides)

    def bind(o: Operands) -> list[Call]:
        mask = [] if real_channels is None else [real_channels.ctypes.data]
        addresses = [x.address for x in o.inputs] + mask + [y.address for y in o.outputs]
        return [loop.bind(addresses, real_channels)]

    in_place = frozenset(
        (i, j)
        for i, y in enumerate(node.outputs)
        for j, x in enumerate(node.inputs)
        if (x.shape, x.dtype, wanted[j]) == (y.shape, y.dtype, layout)
    )
    layouts = [layout] * len(outputs)
    return Kernel("generated", bind, wanted, layouts, in_place=in_place, sources=[loop.source])


def _channels(x: Value, shape: Shape) -> int:
    """The size of the axis of `x` that lines up with the channels of `shape`."""
    axis = x.ndim - len(shape) + 1
    return x.shape[axis] if axis >= 0 and len(shape) > 1 else 1


def _is_image(x: Value, shape: Shape) -> bool:
    """True if `x` has the full shape, or varies along the channels and some other axis."""
    return x.shape == shape or 1 < _channels(x, shape) < x.size


def _loop_layout(node: Node, offered: Layouts) -> Layout:
    shape = node.output.shape
    if any(_is_image(x, shape) and x.ndim < len(shape) for x in node.inputs):
        return CONTIGUOUS
    if any(x.dtype.itemsize > 4 and 1 < _channels(x, shape) == x.size for x in node.inputs):
        return CONTIGUOUS  # a whole block of such numbers would reach past the slack
    own = (layout for x, layout in zip(node.inputs, offered, strict=True) if x.shape == shape)
    return next((layout for layout in own if layout != CONTIGUOUS), CONTIGUOUS)


def _strides(x: Value, own: Layout, shape: Shape, layout: Layout) -> Shape:
    """The strides of `x` in a loop over `shape` as `layout` stores it."""
    if own != CONTIGUOUS or layout == CONTIGUOUS:
        return broadcast_strides(own.stored_shape(x.shape), len(layout.stored_shape(shape)))
    # One number for each channel (read past its end, into the slack), or the same for all.
    sample, channel, *spatial = broadcast_strides(x.shape, len(shape))
    if layout.kind == "channels_last":
        return sample, *spatial, channel
    return sample, channel * layout.block, *spatial, channel


def _keeps_padding_zero(node: Node) -> bool:
    whole = all(x.shape == node.output.shape for x in node.inputs)
    return whole and all(member.op in _KEEP_ZEROS for member in node.members)

"""Convolution on oneDNN: any rank, grouping, stride and dilation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from neonish.backends.mkl import dnnl
from neonish.backends.mkl.backend import MklBackend
from neonish.backends.mkl.dnnl import Arg, dims
from neonish.backends.mkl.kernels import KERNELS
from neonish.backends.mkl.long_sums import LONGEST_LIBRARY_CHAIN
from neonish.backends.table import require
from neonish.compiler.kernel import Call, Kernel, Operands, Packing, Unsupported
from neonish.core.graph import Node, Value
from neonish.core.layout import CONTIGUOUS, Layout, Layouts, Shape, round_up
from neonish.ops.conv import CONVOLUTIONS, TRANSPOSED_CONVOLUTIONS, conv_values

CHANNELS_LAST = Layout("channels_last")


def _primitive(backend: MklBackend, node: Node, layouts: Sequence[Layout | None]) -> dnnl.Primitive:
    """The primitive for `node`, with x and y in `layouts` and the weights left to oneDNN."""
    library, attrs = backend.need_dnnl(), node.attrs
    x, w, y = conv_values(node)
    source, target = map(library.describe, (x.shape, y.shape), layouts)
    weights = library.describe(_grouped(w, attrs["groups"]), None)
    gaps = dims([step - 1 for step in attrs["dilation"]])
    window = dims(attrs["stride"]), gaps, dims(attrs["padding"]), dims(attrs["padding"])
    biased = node.op in CONVOLUTIONS and len(node.inputs) == 3
    bias = library.describe(w.shape[:1], CONTIGUOUS) if biased else None
    direct = dnnl.CONVOLUTION_DIRECT
    forward = library.primitive(
        "convolution_forward", dnnl.FORWARD_TRAINING, direct, source, weights, bias, target, *window
    )
    if node.op in CONVOLUTIONS:
        return forward
    if node.op == "conv_weight_grad":
        tensors = source, weights, None, target
        return library.primitive(
            "convolution_backward_weights", direct, *tensors, *window, forward.descriptor
        )
    return library.primitive(
        "convolution_backward_data", direct, source, weights, target, *window, forward.descriptor
    )


def _grouped(w: Value, groups: int) -> Shape:
    return (groups, w.shape[0] // groups, *w.shape[1:]) if groups > 1 else w.shape


def _roles(node: Node) -> tuple[Arg, Arg, Arg]:
    """oneDNN's names for the x, w and y of `conv_values`."""
    if node.op in CONVOLUTIONS:
        return Arg.SRC, Arg.WEIGHTS, Arg.DST
    if node.op == "conv_weight_grad":
        return Arg.SRC, Arg.DIFF_WEIGHTS, Arg.DIFF_DST
    return Arg.DIFF_SRC, Arg.WEIGHTS, Arg.DIFF_DST


def _layout_of(backend: MklBackend, memory: dnnl.Handle, shape: Shape) -> Layout | None:
    library, known = backend.need_dnnl(), (backend.blocked, CHANNELS_LAST, CONTIGUOUS)
    return next((own for own in known if library.same(memory, library.describe(shape, own))), None)


def _choose(backend: MklBackend, node: Node) -> tuple[dnnl.Primitive, list[Layout]]:
    """Let oneDNN pick the layouts. If it picks one that our kernels lack, or one in which it has no
    direct kernel, offer it ours."""
    (x, _, y), (x_role, _, y_role) = conv_values(node), _roles(node)
    found, cause = [], "oneDNN wants a layout that mkl lacks"
    for asked in (None, CHANNELS_LAST, CONTIGUOUS):
        try:
            primitive = _primitive(backend, node, (asked, asked))
        except Unsupported as error:
            cause = str(error)
            continue
        x_layout = _layout_of(backend, primitive.memory(x_role), x.shape)
        y_layout = _layout_of(backend, primitive.memory(y_role), y.shape)
        if x_layout and y_layout:
            found.append((primitive, [x_layout, y_layout]))
            if not any(_drawbacks(primitive)):
                break
    require(found, cause)
    return min(found, key=lambda option: _drawbacks(option[0]))


def _drawbacks(primitive: dnnl.Primitive) -> tuple[bool, bool]:
    return bool(primitive.slow_because), ":gemm:" in primitive.implementation


@KERNELS.register(
    *CONVOLUTIONS, *TRANSPOSED_CONVOLUTIONS, "conv_input_grad", "conv_weight_grad", rank=5
)
def dnnl_convolution(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    library = backend.need_dnnl()
    (x, w, y), (x_role, w_role, y_role) = conv_values(node), _roles(node)
    require(x.dtype == np.float32, "it is not float32")
    require(x.size, "it is empty")
    if node.op == "conv_weight_grad" and y.size > LONGEST_LIBRARY_CHAIN * y.shape[1]:
        raise Unsupported("oneDNN would add up too many pixels in one running sum")
    primitive, (x_layout, y_layout) = _choose(backend, node)
    contiguous = library.describe(_grouped(w, node.attrs["groups"]), CONTIGUOUS)
    own = primitive.memory(w_role)
    name, weight_bytes = f"onednn:{primitive.implementation}", round_up(library.nbytes(own), 64)
    reorder = library.reorder(
        *((own, contiguous) if node.op == "conv_weight_grad" else (contiguous, own))
    )
    scratch_bytes = max(primitive.scratch_bytes, reorder.scratch_bytes)
    common: dict[str, Any] = {
        "sources": [primitive, reorder],
        "slow_because": primitive.slow_because,
    }

    if node.op == "conv_weight_grad":

        def bind_weight_grad(o: Operands) -> list[Call]:
            dw, scratch = o.scratch, o.scratch.part(weight_bytes, scratch_bytes)
            return [
                primitive.bind({x_role: o.inputs[0], y_role: o.inputs[1], w_role: dw}, scratch),
                reorder.bind({Arg.SRC: dw, Arg.DST: o.outputs[0]}, scratch),
            ]

        return Kernel(
            name, bind_weight_grad, [x_layout, y_layout], [], weight_bytes + scratch_bytes, **common
        )

    forward = node.op in CONVOLUTIONS
    roles = (x_role, y_role) if forward else (y_role, x_role)
    layouts = (x_layout, y_layout) if forward else (y_layout, x_layout)
    add_bias = None
    if not forward and len(node.inputs) == 3:  # a transposed convolution's, which is added after
        vector = Value(x.shape[1:2] + (1,) * (x.ndim - 2), x.dtype)
        addition = Node("add", (Value(x.shape, x.dtype), vector), (x,))
        add_bias = backend.kernel_for(addition, (x_layout, CONTIGUOUS))
        require(add_bias.output_layouts[0] == x_layout, "the C compiler is missing")
        common["sources"] += add_bias.sources

    def pack(o: Operands) -> list[Call]:
        return [reorder.bind({Arg.SRC: o.inputs[1], Arg.DST: o.packed}, o.scratch)]

    def bind(o: Operands) -> list[Call]:
        buffers = {roles[0]: o.inputs[0], roles[1]: o.outputs[0], w_role: o.packed}
        if forward and len(o.inputs) == 3:
            buffers[Arg.BIAS] = o.inputs[2]
        after = add_bias.bind(o._replace(inputs=[o.outputs[0], o.inputs[2]])) if add_bias else []
        return [primitive.bind(buffers, o.scratch), *after]

    packing = Packing(
        (1,), weight_bytes, pack, library.format_of(own, _grouped(w, node.attrs["groups"]))
    )
    return Kernel(name, bind, layouts[:1], layouts[1:], scratch_bytes, packing, **common)

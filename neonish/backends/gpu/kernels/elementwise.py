"""Elementwise ops and the sweeps of batch normalisation, alone or fused: generated kernels.

Sizes and strides are arguments, so one build serves every shape.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from string import Template
from typing import TYPE_CHECKING, Any

from neonish.backends.codegen.expressions import EXPRESSIONS, statements
from neonish.backends.codegen.loops import Loop, broadcast_strides, collapse
from neonish.backends.gpu.calls import FlatKernel, Function
from neonish.backends.gpu.source import CUDA_TYPES, cuda_type, read_file, specialise
from neonish.backends.gpu.table import kernels
from neonish.backends.gpu.walks import in_stored_order, pack_size, walk, walk_axes
from neonish.compiler.fuse_elementwise import FUSED_ELEMENTWISE
from neonish.compiler.fuse_norms_and_pools import FUSED_NORM
from neonish.compiler.kernel import Call, Kernel, Operands
from neonish.core.graph import Node, Value
from neonish.core.layout import PLAIN, Layout, ceil_div

if TYPE_CHECKING:
    from neonish.backends.gpu.backend import GpuBackend

#: For each sweep, the position of its first input that has one number for each channel
_SWEEPS = {"batch_norm": 1, "batch_norm_input_grad": 2}


@kernels.register(*EXPRESSIONS, *_SWEEPS, FUSED_ELEMENTWISE, FUSED_NORM)
def sweep(backend: GpuBackend, node: Node, offered: tuple[Layout, ...]) -> Kernel:
    shape = node.output.shape
    head = node.members[0]
    vectors = head.inputs[_SWEEPS[head.op] :] if head.op in _SWEEPS else ()
    shapes = [v.shape + (1,) * (len(shape) - 2) if v in vectors else v.shape for v in node.inputs]
    whole = (given for s, given in zip(shapes, offered, strict=True) if s == shape)
    layout = next((given for given in whole if given.kind == "channels_last"), PLAIN)
    layouts = [layout if s == shape else PLAIN for s in shapes]

    dense = [i for i, s in enumerate(shapes) if s == shape]
    walked = [i for i, s in enumerate(shapes) if s != shape and math.prod(s) != 1]
    stored = layout.stored_shape(shape)
    strides = [in_stored_order(broadcast_strides(shapes[i], len(shape)), layout) for i in walked]
    loops = collapse(stored, strides or [(0,) * len(stored)])
    axes, count = walk_axes(loops), math.prod(stored)
    channels = (stored[-1], shape[1]) if layout != PLAIN else (1, 1)

    pack = pack_size([*(node.inputs[i] for i in dense), *node.outputs])
    in_rows = bool(walked) and _stays_in_rows(loops, pack)
    packs = dict.fromkeys(dense, "first")
    elements: dict[int, str] = {}
    for k, i in enumerate(walked):
        (packs if in_rows and loops[-1].strides[k] else elements)[i] = f"at[{k}]"
    text, constants = _generate(node, packs, elements)
    macros = {"AXES": axes, "PACK": pack, "WALKED": len(walked), "IN_ROWS": in_rows}
    macros["PADDED"] = channels[0] != channels[1]
    # With contraction, a * b - a * b is not 0, and a fused kernel would differ from its parts.
    function = Function(backend.device, specialise(text, "sweep", contract=False, **macros))
    geometry = count, *channels, walk(loops, axes)

    def arguments(operands: Operands) -> tuple[Any, ...]:
        return *geometry, *operands.inputs, *operands.outputs, *constants

    in_place = frozenset(
        (o, i)
        for o, output in enumerate(node.outputs)
        for i in dense
        if node.inputs[i].dtype.itemsize == output.dtype.itemsize
    )
    return FlatKernel.of(
        function,
        ceil_div(count, pack),
        arguments,
        input_layouts=layouts,
        output_layouts=[layout] * len(node.outputs),
        in_place=in_place,
    )


def _stays_in_rows(loops: Sequence[Loop], pack: int) -> bool:
    """Does each pack of the outputs need one element, or one aligned pack, of each walked input?"""
    *outer, inner = loops
    return not inner.length % pack and all(
        step == 0 or (step == 1 and not any(loop.strides[k] % pack for loop in outer))
        for k, step in enumerate(inner.strides)
    )


def _generate(
    node: Node, packs: Mapping[int, str], elements: Mapping[int, str]
) -> tuple[str, list[float]]:
    """The source for a node, and the values of its trailing parameters.

    The mappings give the offsets at which inputs are read. An input that is in neither is a scalar.
    """
    for member in node.members:
        for value in member.outputs:
            cuda_type(value)
    parameters, loads, lines, stores = [], [], [], []
    for i, value in enumerate(node.inputs):
        parameters.append(f"const {cuda_type(value)}* in{i}")
        if i in packs:
            loads.append(f"const auto pack{i} = load<PACK>(in{i} + {packs[i]});")
            element = f"pack{i}.items[lane]"
        else:
            element = f"in{i}[{elements.get(i, 0)}]"
        lines.append(f"const {cuda_type(value)} x{i} = {element};")

    members, known = node.members, list(node.inputs)
    constants: list[tuple[str, str, float]] = []
    if (head := members[0]).op in _SWEEPS:  # its result is one more input for the others
        operands = "".join(f"x{known.index(value)}, " for value in head.inputs)
        lines.append(f"const {cuda_type(head.output)} x{len(known)}({head.op}({operands}eps));")
        constants.append(("float", "eps", head.attrs["eps"]))
        members, known = members[1:], [*known, head.output]
    code = statements(members, known, node.outputs, CUDA_TYPES)
    lines += code.lines
    for i, (c_type, number) in enumerate(code.constants):
        constants.append(("float" if c_type in ("Half", "BFloat") else c_type, f"k{i}", number))

    for i, value in enumerate(node.outputs):
        parameters.append(f"{cuda_type(value)}* out{i}")
        loads.append(f"Pack<{cuda_type(value)}, PACK> result{i} = {{}};")
        lines.append(f"result{i}.items[lane] = y{i};")
        stores.append(f"store(out{i} + first, left, result{i});")
    text = Template(read_file("elementwise.cu")).safe_substitute(
        parameters=", ".join(parameters + [f"{c_type} {name}" for c_type, name, _ in constants]),
        loads="\n    ".join(loads),
        statements="\n            ".join(lines),
        stores="\n    ".join(stores),
    )
    return text, [number for _, _, number in constants]


def bias_adder(backend: GpuBackend, y: Value, layout: Layout, bias: Value, axis: int) -> Kernel:
    """A kernel of the inputs (y, bias) that adds the bias along an axis of y, in place."""
    column = Value(bias.shape + (1,) * (y.ndim - 1 - axis), bias.dtype)
    return sweep(backend, Node("add", (y, column), (Value(y.shape, y.dtype),)), (layout, PLAIN))


def add_bias(adder: Kernel | None, operands: Operands) -> Sequence[Call]:
    """The calls of a `bias_adder`, if any, for the operands of a product whose bias comes last."""
    if adder is None:
        return []
    return adder.bind(operands._replace(inputs=[operands.outputs[0], operands.inputs[-1]]))

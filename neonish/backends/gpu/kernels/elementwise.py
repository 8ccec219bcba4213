"""Generated kernels for elementwise ops, alone or fused, including those of batch norm.

Sizes and strides are arguments, so one build serves every shape.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from string import Template
from typing import TYPE_CHECKING, Any, NamedTuple

from neonish.backends.codegen.expressions import EXPRESSIONS, statements
from neonish.backends.codegen.loops import Loop, broadcast_strides, collapse
from neonish.backends.gpu.calls import FlatKernel, Function
from neonish.backends.gpu.source import CUDA_TYPES, cuda_type, divisor, read_file, specialise
from neonish.backends.gpu.table import kernels
from neonish.backends.gpu.walks import in_stored_order, pack_size, walk, walk_axes
from neonish.backends.table import require
from neonish.compiler.carry_copies import FUSED_UPDATE
from neonish.compiler.fuse_elementwise import FUSED_ELEMENTWISE
from neonish.compiler.fuse_norms_and_pools import FUSED_NORM
from neonish.compiler.fusion import fused_node
from neonish.compiler.kernel import Call, Kernel, Operands
from neonish.core.dtypes import half_type
from neonish.core.graph import Node, Value
from neonish.core.layout import CONTIGUOUS, Layout, ceil_div

if TYPE_CHECKING:
    from neonish.backends.gpu.backend import GpuBackend

#: Batch norm's elementwise ops, each with the position of its first per-channel input
_NORM_OPS = {"batch_norm": 1, "batch_norm_input_grad": 2}


class _Copy(NamedTuple):
    """The 16-bit copy of a weight that an update may write as its last output."""

    c_type: str
    layouts: list[Layout]  # empty if there is no copy
    stored_count: int
    shape: list[int]  # the words of elementwise.cu's `CopyShape`


@kernels.register(*EXPRESSIONS, *_NORM_OPS, FUSED_ELEMENTWISE, FUSED_NORM)
def elementwise(
    backend: GpuBackend, node: Node, offered: tuple[Layout, ...], copy: _Copy | None = None
) -> Kernel:
    shape = node.output.shape
    head = node.members[0]
    vectors = head.inputs[_NORM_OPS[head.op] :] if head.op in _NORM_OPS else ()
    shapes = [v.shape + (1,) * (len(shape) - 2) if v in vectors else v.shape for v in node.inputs]
    whole = (given for s, given in zip(shapes, offered, strict=True) if s == shape)
    layout = next((given for given in whole if given.kind == "channels_last"), CONTIGUOUS)
    layouts = [layout if s == shape else CONTIGUOUS for s in shapes]

    dense = [i for i, s in enumerate(shapes) if s == shape]
    walked = [i for i, s in enumerate(shapes) if s != shape and math.prod(s) != 1]
    stored = layout.stored_shape(shape)
    strides = [in_stored_order(broadcast_strides(shapes[i], len(shape)), layout) for i in walked]
    loops = collapse(stored, strides or [(0,) * len(stored)])
    axes, count = walk_axes(loops), math.prod(stored)
    channels = (stored[-1], shape[1]) if layout != CONTIGUOUS else (1, 1)

    pack = pack_size([*(node.inputs[i] for i in dense), *node.outputs])
    in_rows = bool(walked) and _stays_in_rows(loops, pack)
    packs = dict.fromkeys(dense, "first")
    elements: dict[int, str] = {}
    for k, i in enumerate(walked):
        (packs if in_rows and loops[-1].strides[k] else elements)[i] = f"at[{k}]"
    text, constants = _generate(node, packs, elements, copy is not None)
    macros: dict[str, Any] = {"AXES": axes, "PACK": pack, "WALKED": len(walked), "IN_ROWS": in_rows}
    macros["PADDED"] = channels[0] != channels[1]
    macros |= {"COPIES": True, "Copy": copy.c_type} if copy else {"COPIES": False}
    # With FMA contraction, a * b - a * b is not 0, so fusion would change the results.
    function = Function(backend.device, specialise(text, "elementwise", contract=False, **macros))
    geometry = count, *channels, walk(loops, axes)

    def arguments(operands: Operands) -> tuple[Any, ...]:
        outputs = operands.outputs[: len(node.outputs)]
        copying = (operands.outputs[-1], copy.shape) if copy else ()
        return *geometry, *operands.inputs, *outputs, *copying, *constants

    in_place = frozenset(
        (o, i)
        for o, output in enumerate(node.outputs)
        for i in dense
        if node.inputs[i].dtype.itemsize == output.dtype.itemsize
    )
    return FlatKernel.of(
        function,
        ceil_div(max(count, copy.stored_count if copy else 0), pack),
        arguments,
        input_layouts=layouts,
        output_layouts=[layout] * len(node.outputs) + (copy.layouts if copy else []),
        in_place=in_place,
    )


@kernels.register(FUSED_UPDATE)
def update(backend: GpuBackend, node: Node, offered: tuple[Layout, ...]) -> Kernel:
    """Updates with and without a 16-bit copy have one source, so that they can share a launch."""
    c_type = CUDA_TYPES[str(half_type(backend.precision) or "float16")]
    members, copy = list(node.body), _Copy(c_type, [], 0, [-1, 0, 0, 0, *divisor(1) * 3])
    if (made := node.outputs[-1]).dtype.itemsize == 2:
        layout = members.pop().attrs["layout"] if members[-1].op == "convert" else CONTIGUOUS
        require(layout.kind in ("contiguous", "filters"), f"it makes no copy that is {layout}")
        copied = node.outputs.index(members.pop().inputs[0])
        filters, channels = (1, made.size) if layout == CONTIGUOUS else made.shape[:2]
        stored = (made.size,) if layout == CONTIGUOUS else layout.stored_shape(made.shape)
        lengths = channels, math.prod(stored[1:-1]), stored[-1]
        shape = [copied, filters, made.size, math.prod(stored)]
        shape += [word for length in lengths for word in divisor(length)]
        copy = _Copy(cuda_type(made), [layout], math.prod(stored), shape)
    inner = fused_node(FUSED_ELEMENTWISE, members, set(node.outputs).__contains__)
    return elementwise(backend, inner, (CONTIGUOUS,) * len(offered), copy)


def _stays_in_rows(loops: Sequence[Loop], pack: int) -> bool:
    """True if each output pack needs one element, or one aligned pack, of each broadcast input."""
    *outer, inner = loops
    return not inner.length % pack and all(
        step == 0 or (step == 1 and not any(loop.strides[k] % pack for loop in outer))
        for k, step in enumerate(inner.strides)
    )


def _generate(
    node: Node, packs: Mapping[int, str], elements: Mapping[int, str], copies: bool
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
    if (head := members[0]).op in _NORM_OPS:  # its result is one more input for the others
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
    if copies:
        parameters += ["Copy* copy", "CopyShape copy_shape"]
        stores += [
            f"if (copy_shape.output == {i}) write_copy(copy, copy_shape, first, result{i});"
            for i in range(len(node.outputs))
        ]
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
    return elementwise(
        backend, Node("add", (y, column), (Value(y.shape, y.dtype),)), (layout, CONTIGUOUS)
    )


def add_bias(adder: Kernel | None, operands: Operands) -> Sequence[Call]:
    """The calls of a `bias_adder`, if any, for a GEMM or convolution whose bias comes last."""
    if adder is None:
        return []
    return adder.bind(operands._replace(inputs=[operands.outputs[0], operands.inputs[-1]]))

"""Row-sparse gradients and updates."""

from __future__ import annotations

import math
from functools import partial

from neonish.backends.codegen.expressions import C_TYPES, is_supported, statements
from neonish.backends.mkl.backend import MklBackend
from neonish.backends.mkl.elementwise_loop import constant_fields, declare_constants
from neonish.backends.mkl.kernels import KERNELS
from neonish.backends.table import require
from neonish.compiler.fuse_row_updates import FUSED_ROW_UPDATE
from neonish.compiler.kernel import Call, Kernel, Operands
from neonish.core.graph import Node
from neonish.core.layout import Layouts

_ENTRY_BYTES = 16


@KERNELS.register("unique_ids")
def unique_ids(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    source, count, skip = backend.source("sparse.c"), node.inputs[0].size, node.attrs["skip"]
    sizes = {
        "count": count,
        "capacity": node.output.size,
        "limit": node.attrs["limit"],
        "skip": -1 if skip is None else skip,
    }

    def bind(o: Operands) -> list[Call]:
        buffers = {"ids": o.inputs[0], "distinct": o.outputs[0], "slots": o.outputs[1]}
        return [backend.call(source, "unique_ids", scratch=o.scratch, **buffers, **sizes)]

    return Kernel("radix_unique", bind, scratch_bytes=2 * count * _ENTRY_BYTES, sources=[source])


@KERNELS.register("put_rows")
def put_rows(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    source, table = backend.source("sparse.c"), node.output
    sizes = {
        "count": node.inputs[1].size,
        "table_rows": table.shape[0],
        "row_bytes": math.prod(table.shape[1:]) * table.dtype.itemsize,
    }

    def bind(o: Operands) -> list[Call]:
        buffers = dict(zip(("table", "ids", "rows"), o.inputs, strict=True))
        return [backend.call(source, "put_rows", result=o.outputs[0], **buffers, **sizes)]

    return Kernel("put_rows", bind, in_place=frozenset({(0, 0)}), sources=[source])


@KERNELS.register(FUSED_ROW_UPDATE)
def update_rows(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    takes, puts = ([m for m in node.body if m.op == op] for op in ("take", "put_rows"))
    rule = [member for member in node.body if member.op not in ("take", "put_rows")]
    table, ids = puts[0].inputs[:2]
    require(table.dtype == "float32" and all(map(is_supported, rule)), "it is not all float32")
    made = {member.output for member in node.body}
    others = list(dict.fromkeys(x for member in rule for x in member.inputs if x not in made))
    code = statements(rule, [t.output for t in takes] + others, [put.inputs[2] for put in puts])
    operands = [take.inputs[0] for take in takes] + others + [put.output for put in puts]

    before = declare_constants(code)
    loads: list[str] = []
    stores, first_output = [], len(takes) + len(others)
    for j, value in enumerate(operands):
        c_type, row = C_TYPES[value.dtype.name], "slot" if len(takes) <= j < first_output else "id"
        element = f"(({c_type} *)data[{j}])[{f'{row} * width + i' if value.shape else 0}]"
        if j >= first_output:
            stores.append(f"{element} = y{j - first_output};")
        else:
            (loads if value.shape else before).append(f"const {c_type} x{j} = {element};")
    source = backend.source(
        "row_update.c",
        OPERANDS=len(operands),
        CONSTANTS=max(1, len(code.constants)),
        TABLES=len(takes),
        BEFORE=" ".join(before),
        ELEMENT=" ".join([*loads, *code.lines, *stores]),
    )
    fixed = {
        "count": ids.size,
        "table_rows": table.shape[0],
        "width": math.prod(table.shape[1:]),
        **constant_fields(code),
    }

    def bind(o: Operands) -> list[Call]:
        memory = dict(zip((*node.inputs, *node.outputs), (*o.inputs, *o.outputs), strict=True))
        pairs = ((memory[put.output], memory[put.inputs[0]]) for put in puts)
        copies: list[Call] = [
            partial(backend.copy, new, old, table.nbytes())
            for new, old in pairs
            if new.address != old.address
        ]
        data = [memory[value] for value in operands]
        return [*copies, backend.call(source, "update_rows", data=data, ids=memory[ids], **fixed)]

    in_place = frozenset(
        (node.outputs.index(put.output), node.inputs.index(put.inputs[0])) for put in puts
    )
    return Kernel("update_rows", bind, in_place=in_place, sources=[source])

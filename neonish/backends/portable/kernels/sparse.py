"""Replace rows in place, which the reference, as a pure function, cannot."""

from __future__ import annotations

from neonish.backends.base import Backend
from neonish.backends.host import HostBackend, view
from neonish.backends.portable import KERNELS
from neonish.backends.table import require
from neonish.compiler.kernel import Call, Kernel, Operands
from neonish.core.graph import Node
from neonish.core.layout import Layout


@KERNELS.register("put_rows")
def put_rows(backend: Backend, node: Node, offered: tuple[Layout, ...]) -> Kernel:
    require(isinstance(backend, HostBackend), "NumPy cannot reach the table")

    def bind(operands: Operands) -> list[Call]:
        table, ids, rows = map(view, operands.inputs, node.inputs)
        result = view(operands.outputs[0], node.output)
        in_place = operands.outputs[0].address == operands.inputs[0].address

        def call() -> None:
            if not in_place:
                result[...] = table
            valid = (ids >= 0) & (ids < len(table))
            result[ids[valid]] = rows[valid]

        return [call]

    return Kernel("numpy_put_rows", bind, in_place=frozenset({(0, 0)}))

"""Generate a fused elementwise loop over strided operands, from nodes and `elementwise.c`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from neonish.backends.codegen.expressions import C_TYPES, Statements, statements
from neonish.backends.codegen.loops import Loop, collapse
from neonish.backends.mkl.calls import NativeCall
from neonish.backends.table import require
from neonish.core.dtypes import name_of
from neonish.core.graph import Node, Value
from neonish.core.layout import Shape, ceil_div, round_up

if TYPE_CHECKING:
    from neonish.backends.mkl.backend import MklBackend

TASK_ELEMENTS = 8192
MAX_OUTER_LOOPS = 8
_STRIP_COLUMNS = 128
_GATHER_COLUMNS = 64  # so many cache lines stay in L1 while a transposition reads across them


def declare_constants(code: Statements) -> list[str]:
    """C that reads the constants of generated code from the `constant_fields` of its arguments."""
    return [
        f"const {c_type} k{i} = a->{'real' if c_type == 'float' else 'whole'}[{i}];"
        for i, (c_type, _) in enumerate(code.constants)
    ]


def constant_fields(code: Statements) -> dict[str, list[float]]:
    return {
        "real": [float(number) for _, number in code.constants],
        "whole": [0 if c_type == "float" else int(number) for c_type, number in code.constants],
    }


class ElementwiseLoop:
    """Computes `members` over `shape`. `strides` has a row for each input, then each output.

    With `in_tiles`, `shape` is that of a matrix, and the call is of `elementwise_tile`.
    """

    def __init__(
        self,
        backend: MklBackend,
        members: Sequence[Node],
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        shape: Shape,
        strides: Sequence[Shape],
        in_tiles: bool = False,
    ) -> None:
        self._backend, self._entry = backend, "elementwise_tile" if in_tiles else "elementwise"
        if in_tiles:
            *outer, rows, columns = map(Loop, shape, zip(*strides, strict=True))
        else:
            outer, rows, columns = _arrange(collapse(shape, strides))
        require(len(outer) <= MAX_OUTER_LOOPS, "its tensors have too many axes that do not merge")
        code = statements(members, inputs, outputs)

        loads: list[str] = []
        before_row, stores = [], []
        for j, (value, stride) in enumerate(zip((*inputs, *outputs), columns.strides, strict=True)):
            c_type = C_TYPES[name_of(value.dtype)]
            element = f"p{j}[{ {0: '0', 1: 'i'}.get(stride, f'i * column_stride[{j}]') }]"
            before_row.append(f"{c_type} *p{j} = ROW({c_type}, {j});")
            if j >= len(inputs):
                stores.append(f"{element} = y{j - len(inputs)};")
            else:
                (loads if stride else before_row).append(f"const {c_type} x{j} = {element};")
        prefetches = [
            f"prefetch_for_write(p{j} + end, STRIP * sizeof *p{j});"
            for j in range(len(inputs), len(strides))
            if columns.strides[j] == 1 and columns.length >= TASK_ELEMENTS
        ]
        self.source = backend.source(
            "elementwise.c",
            OPERANDS=len(strides),
            CONSTANTS=max(1, len(code.constants)),
            COLUMNS=backend.lanes if columns.length == backend.lanes and rows.length > 1 else 0,
            BEFORE_TASK=" ".join(declare_constants(code)),
            BEFORE_ROW=" ".join(before_row),
            STRIP=_STRIP_COLUMNS if prefetches else 0,
            PREFETCH_STRIP=" ".join(prefetches),
            ELEMENT=" ".join([*loads, *code.lines, *stores]),
        )

        widest = TASK_ELEMENTS if {*columns.strides} <= {0, 1} else _GATHER_COLUMNS
        tasks_across = ceil_div(columns.length, widest) or 1
        task_columns = round_up(ceil_div(columns.length, tasks_across), 16) or 1
        self._outer_strides = np.array([loop.strides for loop in outer], np.int64)
        self._arguments = {
            "row_stride": rows.strides,
            "column_stride": columns.strides,
            "outer_stride": self._outer_strides.ctypes.data,
            "outer_loops": len(outer),
            "outer_length": [loop.length for loop in outer],
            "outer_count": math.prod(loop.length for loop in outer),
            "rows": rows.length,
            "columns": columns.length,
            "task_rows": ceil_div(TASK_ELEMENTS, task_columns),
            "task_columns": task_columns,
            **constant_fields(code),
        }

    def bind(self, addresses: Sequence[int], keep: object = None) -> NativeCall:
        return self._backend.call(
            self.source, self._entry, (self, keep), data=addresses, **self._arguments
        )


def _arrange(loops: list[Loop]) -> tuple[list[Loop], Loop, Loop]:
    """(outer loops, rows, columns). In a transposition, the rows follow the input's memory."""
    *outer, columns = loops
    if not outer:
        if columns.length <= 1:
            columns = Loop(columns.length, (1,) * len(columns.strides))
        return [], Loop(1, columns.strides), columns
    rows = outer[-1]
    if columns.strides[0] not in (0, 1):
        rows = min(outer, key=lambda loop: abs(loop.strides[0]))
    outer.remove(rows)
    return outer, rows, columns


def strided_copy(
    backend: MklBackend, dtype: np.dtype, shape: Shape, source: Shape, target: Shape
) -> ElementwiseLoop:
    """Copy between two strided views."""
    require(name_of(dtype) in C_TYPES, f"there is no kernel for {dtype}")
    x, y = Value(shape, dtype), Value(shape, dtype)
    return ElementwiseLoop(backend, [Node("copy", (x,), (y,))], [x], [y], shape, [source, target])


def zero_fill(
    backend: MklBackend, dtype: np.dtype, shape: Shape, strides: Shape
) -> ElementwiseLoop:
    """Fill a strided view with zeros."""
    require(name_of(dtype) in C_TYPES, f"there is no kernel for {dtype}")
    y = Value(shape, dtype)
    zeros = Node("full", (), (y,), {"value": 0})
    return ElementwiseLoop(backend, [zeros], [], [y], shape, [strides])

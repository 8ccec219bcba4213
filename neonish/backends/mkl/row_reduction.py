"""Generate a kernel that reduces along rows, from a fused node's members and `row_reduction.c`.

A reduction must have seen its whole row before its result can be used, so a row takes several
passes. A member is computed in the first pass that needs it, and later passes read it from scratch.
If it were recomputed, a multiplication could be contracted into an FMA, round differently, and so
exceed the maximum of its own row.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from neonish.backends.codegen.expressions import C_TYPES, Statements, is_supported, statements
from neonish.backends.mkl.elementwise_loop import constant_fields, declare_constants
from neonish.compiler.kernel import Call, Kernel, Operands
from neonish.compiler.rows import REDUCTIONS, Access, Rows
from neonish.core.graph import Node, Value
from neonish.core.layout import round_up

if TYPE_CHECKING:
    from neonish.backends.mkl.backend import MklBackend

_PARALLEL_ELEMENTS = 8192  # half of vector.h's, since each is visited several times
#: In place, a shorter row's last store would hold up the first load of the next row.
_LEAST_UNEVEN_WIDTH = 256
#: Calls into the C library, which would keep a whole pass from being vectorised.
_SCALAR_ONLY = ("power", "sin", "cos", "erf", "fmod")
#: Applied to one load, these cost less than a trip through scratch, and always round alike.
_CHEAP_OPS = ("add", "subtract", "negative", "copy", "broadcast_to")
#: The types that have as many lanes in a vector as float has.
_COMPUTED_AS = {"float32": "float", "int32": "int", "uint32": "unsigned int", "bool": "int"}
_TILE_ELEMENTS = 1024  # a few such tiles stay in L1
_MOST_TILE_ROWS = 16  # as in row_reduction.c


def can_be_member(node: Node) -> bool:
    if node.op in REDUCTIONS:
        return node.output.dtype == np.float32
    return node.op not in _SCALAR_ONLY and is_supported(_as_elementwise(node), _COMPUTED_AS)


def row_kernel(
    backend: MklBackend,
    rows: Rows,
    members: Sequence[Node],
    inputs: Sequence[Value],
    outputs: Sequence[Value],
) -> Kernel:
    """The kernel that computes `outputs` by `members`, all of which can run on `rows`."""
    code = _TileCode(rows, members, outputs)
    loops = [loop for of_operand in code.loops for loop in of_operand]
    source = backend.source(
        "row_reduction.c",
        OPERANDS=len(code.operands),
        CONSTANTS=max(1, len(code.elementwise.constants)),
        LOOPS=len(loops),
        SAVED=len(code.saved),
        COLUMN_SUMS=len(code.column_sums),
        BEFORE_PART=" ".join(declare_constants(code.elementwise)),
        TILE=" ".join(code.lines),
    )
    is_large = rows.height * rows.width >= _PARALLEL_ELEMENTS
    parts = min(backend.threads, rows.height) if is_large else 1
    pitch = round_up(rows.width, 16)
    tile_rows = min(max(_TILE_ELEMENTS // pitch, 1), _MOST_TILE_ROWS)
    arguments = {
        "rows": rows.height,
        "width": rows.width,
        "pitch": pitch,
        "parts": parts,
        "tile_rows": tile_rows,
        "length": [length for length, _ in loops],
        "stride": [stride for _, stride in loops],
        **constant_fields(code.elementwise),
    }
    positions = [(*inputs, *outputs).index(value) for value in code.operands]

    def bind(o: Operands) -> list[Call]:
        data = [(*o.inputs, *o.outputs)[position] for position in positions]
        return [backend.call(source, "row_reduction", data=data, scratch=o.scratch, **arguments)]

    may_overwrite = rows.width % backend.lanes == 0 or rows.width >= _LEAST_UNEVEN_WIDTH
    in_place = frozenset(
        (i, j)
        for i, y in enumerate(outputs)
        for j, x in enumerate(inputs)
        if may_overwrite and rows.is_wide(x) and rows.is_wide(y) and x.dtype == y.dtype
    )
    scratch_bytes = 4 * parts * pitch * (3 * len(code.column_sums) + tile_rows * len(code.saved))
    return Kernel("rows", bind, scratch_bytes=scratch_bytes, in_place=in_place, sources=[source])


def _as_elementwise(node: Node) -> Node:
    return replace(node, op="copy") if node.op == "reshape" else node


@dataclass
class _Pass:
    """The C of one pass over a row."""

    start: list[str] = field(default_factory=list)  # of each run of a reduction
    before: list[str] = field(default_factory=list)  # each vector
    lines: dict[Value, str] = field(default_factory=dict)  # define an element's values
    sinks: list[tuple[Value, str]] = field(default_factory=list)  # reduce or store those
    after: list[str] = field(default_factory=list)
    finish: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        element = " ".join([*self.lines.values(), *(line for _, line in self.sinks)])
        vector = [*filter(None, self.before), f"EACH_LANE({element})", *self.after]
        # A longer body hides more of the latency itself, and takes longer to compile.
        spread = 4 if self.start and len(self.lines) <= 3 else 2
        return f"PASS({spread}, {', '.join(map(' '.join, (self.start, vector, self.finish)))})"


@dataclass
class _Variable:
    name: str
    c_type: str
    is_wide: bool
    line: str  # which defines it
    inputs: tuple[Value, ...] = ()
    is_cheap: bool = True  # then each pass repeats that line
    before: str = ""  # what that line needs done for its whole vector
    home: _Pass | None = None  # the pass that computes it


class _TileCode:
    """The C `lines` for one tile of rows, and the `operands` that they address.

    A *wide* value has a number for each element, and is a variable of the passes that use it. Any
    other is computed between two passes, and kept in an array with an entry for each row of the
    tile.
    """

    def __init__(self, rows: Rows, members: Sequence[Node], outputs: Sequence[Value]) -> None:
        self._rows = rows
        self.operands: list[Value] = []
        self.loops: list[tuple[tuple[int, int], ...]] = []  # for each operand
        self.saved: list[Value] = []
        self._row_start: list[str] = []  # what each loop over the rows declares, needed or not
        self._variables: dict[Value, _Variable] = {}

        members = self._with_loads(members)
        reductions = [node for node in members if rows.are_reduced_by(node)]
        self.column_sums = [node for node in members if rows.are_added_by(node)]
        self.elementwise = self._define(members, reductions)

        # How many passes must be over before a value can be computed.
        after: defaultdict[Value, int] = defaultdict(int)
        for node in members:
            after[node.output] = max([0, *(after[x] for x in node.inputs)]) + (node in reductions)
        results = [y for y in outputs if y in self._variables]
        stored = [*filter(rows.is_wide, results), *(node.inputs[0] for node in self.column_sums)]
        last = max(after[x] for x in (*stored, *(node.inputs[0] for node in reductions)))
        passes = [_Pass() for _ in range(last + 1)]
        for j, node in enumerate(reductions):
            one, which = passes[after[node.inputs[0]]], f"{node.op.upper()}, {j}"
            one.start.append(f"START({which})")
            one.sinks.append((node.inputs[0], f"TAKE({which}, {self._name(node.inputs[0])})"))
            one.finish.append(f"FINISH({which})")
        row_stores = [line for y in results for line in self._store(y, passes[-1])]
        for j, value in enumerate(self.operands):
            if last and rows.is_wide(value):
                one, hint = (passes[-2], "OUTPUT") if value in outputs else (passes[1], "INPUT")
                one.before.append(f"PREFETCH_{hint}(p{j})")
        for j, node in enumerate(self.column_sums):
            (x,) = node.inputs
            self.operands.append(node.output)
            self._row_start.append(f"float *column{j} = COLUMN_SUM({j});")
            passes[-1].sinks.append((x, f"column{j}[i] += {self._name(x)};"))
        for one in passes:
            for value, _ in one.sinks:
                self._provide(value, one)

        self.lines = [f"double total{j}[MOST_TILE_ROWS];" for j in range(len(reductions))]
        per_row = {value: v for value, v in self._variables.items() if not v.is_wide}
        for k in range(len(passes) + 1):
            fresh = [v for value, v in per_row.items() if after[value] == k]
            self._between_passes(fresh, row_stores if k == len(passes) else [])
            self._each_row(map(str, passes[k : k + 1]))

    def _name(self, value: Value) -> str:
        return self._variables[value].name

    def _pointer(self, value: Value, access: Access) -> str:
        """Add an operand, and return the name of the pointer to its row."""
        j, first = len(self.operands), sum(map(len, self.loops))
        self.operands.append(value)
        self.loops.append(access.loops or ((1, 0),))
        c_type, last = C_TYPES[value.dtype.name], first + len(self.loops[-1]) - 1
        self._row_start.append(f"{c_type} *p{j} = ROW({c_type}, {j}, {first}, {last});")
        return f"p{j}"

    def _add_input(self, value: Value, source: str, is_wide: bool, before: str = "") -> None:
        """To the elementwise generator, the loads and the reductions' results are the inputs."""
        name, c_type = f"x{len(self._variables)}", _COMPUTED_AS[value.dtype.name]
        line = f"const {c_type} {name} = {source};"
        self._variables[value] = _Variable(name, c_type, is_wide, line, before=before)

    def _with_loads(self, members: Sequence[Node]) -> list[Node]:
        """The members, reading a value of its own for each way in which an input is accessed."""
        made = {node.output for node in members}

        @cache
        def load(x: Value, access: Access) -> Value:
            if x in made:
                return x
            loaded, p = Value(x.shape, x.dtype), self._pointer(x, access)
            if not access.step:
                self._add_input(loaded, f"*{p}", False)
            elif x.dtype == bool:
                widen = f"const booleans of_{p} = {{.vector = load_bytes({p} + at)}};"
                self._add_input(loaded, f"of_{p}.lane[lane]", True, widen)
            else:
                self._add_input(loaded, f"{p}[i]", True)
            return loaded

        return [
            replace(node, inputs=tuple(map(load, node.inputs, self._rows.accesses(node) or ())))
            for node in members
        ]

    def _define(self, members: Sequence[Node], reductions: Sequence[Node]) -> Statements:
        for j, node in enumerate(reductions):
            self._add_input(node.output, f"total{j}[r]", False)
        others = [_as_elementwise(node) for node in members if node.op not in REDUCTIONS]
        code = statements(others, list(self._variables), [], _COMPUTED_AS)
        for i, (node, line) in enumerate(zip(others, code.lines, strict=True)):
            y = node.output
            c_type, is_wide = _COMPUTED_AS[y.dtype.name], self._rows.is_wide(y)
            wide = [self._variables[x] for x in node.inputs if self._variables[x].is_wide]
            is_cheap = node.op in _CHEAP_OPS and len(wide) <= 1 and not any(x.inputs for x in wide)
            self._variables[y] = _Variable(f"t{i}", c_type, is_wide, line, node.inputs, is_cheap)
        return code

    def _store(self, y: Value, last: _Pass) -> list[str]:
        """Have the last pass store a wide output. For any other, return the C that does."""
        p, name = self._pointer(y, self._rows.own_access(y)), self._name(y)
        if not self._rows.is_wide(y):
            return [f"*{p} = {name};"]
        if y.dtype == bool:
            last.before.append(f"booleans of_{p};")
            last.sinks.append((y, f"of_{p}.lane[lane] = {name};"))
            last.after.append(f"store_booleans({p} + at, of_{p}, left);")
        else:
            last.sinks.append((y, f"if (is_inside) {p}[i] = {name};"))
        return []

    def _provide(self, value: Value, one: _Pass) -> None:
        """Define a wide value in a pass: by its own line, or from what an earlier pass saves."""
        v = self._variables[value]
        if not v.is_wide or value in one.lines:
            return
        if v.home is None:
            for x in v.inputs:
                self._provide(x, one)
            one.before.append(v.before)
            one.lines[value] = v.line
            v.home = None if v.is_cheap else one
            return
        if value not in self.saved:
            row = f"SAVED_ROW({v.c_type}, {len(self.saved)})"
            self._row_start.append(f"{v.c_type} *saved_{v.name} = {row};")
            self.saved.append(value)
            v.home.lines[value] += f" saved_{v.name}[i] = {v.name};"
        one.lines[value] = f"const {v.c_type} {v.name} = saved_{v.name}[i];"

    def _between_passes(self, fresh: Sequence[_Variable], stores: Sequence[str]) -> None:
        self.lines += [f"{v.c_type} all_{v.name}[MOST_TILE_ROWS];" for v in fresh]
        self._each_row([*(f"{v.line} all_{v.name}[r] = {v.name};" for v in fresh), *stores])
        self._row_start += [f"const {v.c_type} {v.name} = all_{v.name}[r];" for v in fresh]

    def _each_row(self, lines: Iterable[str]) -> None:
        if body := list(lines):
            self.lines += ["EACH_ROW {", *self._row_start, *body, "}"]

"""Turn elementwise nodes into C statements for one element.

The statements are the same for the host and for CUDA. The loop around them, and the `nn_`
functions that they call, come from the backend.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from neonish.core.dtypes import is_integer, name_of
from neonish.core.graph import Node, Value

C_TYPES = {
    "bool": "unsigned char",
    "int8": "signed char",
    "uint8": "unsigned char",
    "int16": "short",
    "uint16": "unsigned short",
    "int32": "int",
    "uint32": "unsigned int",
    "int64": "long long",
    "uint64": "unsigned long long",
    "float32": "float",
}

# C leaves these cases undefined: a shift by the whole width, and an integer division by 0 or by -1.
_SHIFTS_ALL = "({1} < 0) | ({1} >= (int)(8 * sizeof({T})))"
_MAY_TRAP = "({1} == 0) | (({1} < 0) & ({1} == ({T})-1))"

# {0}, {1}, ... are the inputs, {T} the result's type, and other names are attributes.
# Comparisons are written so that NaN comes through: `x < 0 ? 0 : x` and not `x > 0 ? x : 0`.
EXPRESSIONS = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "maximum": "({0} > {1}) | ({0} != {0}) ? {0} : {1}",
    "minimum": "({0} < {1}) | ({0} != {0}) ? {0} : {1}",
    "negative": "-{0}",
    "abs": "{0} < 0 ? -{0} : {0}",
    "sign": "{0} > 0 ? ({T})1 : {0} < 0 ? ({T})-1 : {0}",
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "greater": "{0} > {1}",
    "greater_equal": "{0} >= {1}",
    "logical_and": "({0} != 0) & ({1} != 0)",
    "logical_or": "({0} != 0) | ({1} != 0)",
    "logical_not": "{0} == 0",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
    "left_shift": f"{_SHIFTS_ALL} ? 0 : (unsigned long long){{0}} << {{1}}",
    "right_shift": f"{_SHIFTS_ALL} ? -({{0}} < 0) : {{0}} >> {{1}}",
    "fmod": "nn_fmod({0}, {1})",
    "quotient": f"{_MAY_TRAP} ? {{0}} * {{1}} : {{0}} / {{1}}",
    "isfinite": "{0} - {0} == 0",
    "where": "{0} ? {1} : {2}",
    "copy": "{0}",
    "cast": "{0}",
    "broadcast_to": "{0}",
    "full": "{value}",
    "relu": "{0} < 0 ? 0.0f : {0}",
    "relu_grad": "{1} <= 0 ? 0.0f : {0}",
    "dropout": "{0} * ({1} ? {scale} : 0.0f)",
    "power": "nn_power({0}, {1})",
    "gelu": "nn_gelu_{approximate}({0})",
    "gelu_grad": "{0} * nn_gelu_{approximate}_slope({1})",
    **{
        name: f"nn_{name}({{0}})"
        for name in (
            *("floor", "rint", "exp", "expm1", "log", "log1p", "sqrt", "sin", "cos"),
            *("erf", "tanh", "sigmoid", "softplus"),
        )
    },
}
_OF_INTEGERS = {**EXPRESSIONS, "fmod": f"{_MAY_TRAP} ? 0 : {{0}} % {{1}}"}
_RUNTIME_ATTRS = ("value", "scale")  # passed as arguments, so that one build serves all values


@dataclass(frozen=True)
class Statements:
    """C that takes the variables `x0, x1, ...` and `k0, k1, ...` and defines `y0, y1, ...`."""

    lines: tuple[str, ...]  # one for each member, which defines `t0, t1, ...`; then the outputs'
    constants: tuple[tuple[str, float], ...]  # the C type and the value of each `k`


def is_supported(node: Node, c_types: dict[str, str] = C_TYPES) -> bool:
    return all(
        member.op in EXPRESSIONS
        and all(name_of(value.dtype) in c_types for value in (*member.inputs, *member.outputs))
        for member in node.members
    )


def statements(
    members: Sequence[Node],
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    c_types: dict[str, str] = C_TYPES,
) -> Statements:
    """Generate `members`. `c_types` gives the type in which each dtype is computed."""
    names = {value: f"x{i}" for i, value in enumerate(inputs)}
    lines: list[str] = []
    constants: list[tuple[str, float]] = []
    for node in members:
        result = node.output
        c_type = c_types[name_of(result.dtype)]
        attrs = dict(node.attrs)
        for name in _RUNTIME_ATTRS:
            if name in attrs:
                constants.append((c_type, attrs[name]))
                attrs[name] = f"k{len(constants) - 1}"
        table = _OF_INTEGERS if is_integer(result.dtype) else EXPRESSIONS
        expression = table[node.op].format(*(names[v] for v in node.inputs), T=c_type, **attrs)
        if node.op == "cast" and result.dtype == np.dtype(bool):
            expression += " != 0"
        names[result] = f"t{len(lines)}"
        lines.append(f"const {c_type} {names[result]} = ({c_type})({expression});")
    for i, value in enumerate(outputs):
        lines.append(f"const {c_types[name_of(value.dtype)]} y{i} = {names[value]};")
    return Statements(tuple(lines), tuple(constants))

"""The access paths in a function's bytecode, such as `self.config.weights[0]`.

This reads bytecode because a function from the REPL or from `exec` has no source. An unrecognised
pattern ends a path early. The whole object at its end then counts as read, so the analysis errs
towards too many dependencies.
"""

from __future__ import annotations

import dis
from collections.abc import Iterator, Mapping
from functools import lru_cache
from types import CodeType
from typing import Any, Literal, NamedTuple

#: Where a path starts: at a global, in the closure, at the first parameter, at an imported module,
#: or at a value that only the running function knows.
Scope = Literal["global", "closure", "self", "module", "unknown"]
#: How the end of a path is used. "write" changes the value without using it, as `n += 1` does.
Use = Literal["read", "write", "len", "reflect"]

_IGNORED = {"EXTENDED_ARG", "NOP", "PUSH_NULL", "PRECALL", "RESUME"}
_CONSTANTS = {"LOAD_CONST", "LOAD_SMALL_INT"}
_ATTRIBUTES = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"}
_REFLECTING = {"getattr", "hasattr", "vars", "asdict", "astuple"}


class Step(NamedTuple):
    key: Any
    is_item: bool = False  # or else an attribute

    def __str__(self) -> str:
        return f"[{self.key!r}]" if self.is_item else f".{self.key}"


class Access(NamedTuple):
    """One path in the code."""

    scope: Scope
    name: str
    steps: tuple[Step, ...]
    use: Use
    file: str
    line: int
    decides: bool = False  # whether its value can reach a branch or the return value

    def __str__(self) -> str:
        return self.name + "".join(map(str, self.steps))

    @property
    def path(self) -> tuple[Any, ...]:
        return self.scope, self.name, *self.steps


class _Instruction(NamedTuple):
    name: str
    argument: Any = None
    line: int = 0
    offset: int = -1
    jumps_to: int | None = None


@lru_cache(maxsize=4096)
def accesses(code: CodeType, file: str) -> tuple[Access, ...]:
    """The paths in `code`, and in the functions and comprehensions that it defines.

    `file` is part of the key because code objects from different files can be equal.
    """
    scopes: dict[str, Scope] = dict.fromkeys(code.co_freevars, "closure")
    if code.co_argcount:
        scopes[code.co_varnames[0]] = "self"
    return tuple(_scan(code, scopes, file))


def _instructions(code: CodeType) -> Iterator[_Instruction]:
    """Instructions under names that mean the same from Python 3.10 on. A jump ends at a LABEL."""
    lines, line = dict(dis.findlinestarts(code)), code.co_firstlineno
    for one in dis.get_instructions(code):
        line = lines.get(one.offset) or line
        name, argument = one.opname, one.argval
        if one.is_jump_target:
            yield _Instruction("LABEL", offset=one.offset)
        if "_FAST" in name and isinstance(argument, tuple):  # two instructions in one
            parts = [part for part in name.split("_") if part in ("LOAD", "STORE")]
            for part, variable in zip(parts, argument, strict=True):
                yield _Instruction(f"{part}_FAST", variable, line, one.offset)
            continue
        if name.startswith("LOAD_FAST"):
            name = "LOAD_FAST"
        elif name == "BINARY_OP" and one.argrepr == "[]":
            name = "BINARY_SUBSCR"
        elif name.startswith("INPLACE_") or (name == "BINARY_OP" and one.argrepr.endswith("=")):
            name = "INPLACE"
        elif name in ("DUP_TOP", "DUP_TOP_TWO"):
            name, argument = "COPY", 1 if name == "DUP_TOP" else 2
        elif name in ("CALL_FUNCTION", "CALL_METHOD"):
            name = "CALL"
        if name not in _IGNORED:
            jumps = one.opcode in dis.hasjrel or one.opcode in dis.hasjabs
            yield _Instruction(name, argument, line, one.offset, argument if jumps else None)
    yield from [_Instruction("END")] * 4  # so that a pattern can look ahead


def _deciding(program: list[_Instruction]) -> set[int]:
    """The offsets in the statements that branch or return, or assign a variable that those use."""
    offsets, variables, known = set(), set[str](), -1
    while known != len(variables):  # iterate to a fixed point, because of loops
        known, decides = len(variables), False
        for one in reversed(program):
            if one.name == "RETURN_VALUE" or "_IF_" in one.name or one.name == "FOR_ITER":
                decides = True
            elif one.name in ("STORE_FAST", "STORE_DEREF"):
                decides = one.argument in variables
            elif one.name == "POP_TOP" or one.name.startswith("STORE_"):
                decides = False
            if decides:
                offsets.add(one.offset)
                if one.name in ("LOAD_FAST", "LOAD_DEREF"):
                    variables.add(one.argument)
    return offsets


def _scan(code: CodeType, scopes: Mapping[str, Scope], file: str) -> Iterator[Access]:
    program = list(_instructions(code))
    deciding = _deciding(program)
    branch_ends: list[int] = []
    stored: dict[tuple[Any, ...], float] = {}  # up to which offset a path is certain to be assigned
    callee, at = "", 0  # `callee` is the last name of the previous path
    while program[at].name != "END":
        first = program[at]
        if first.jumps_to is not None:
            branch_ends.append(first.jumps_to)
        if isinstance(first.argument, CodeType):
            inherited = {v: scopes[v] for v in first.argument.co_freevars if v in scopes}
            yield from _scan(first.argument, inherited, file)
        if first.name == "MATCH_CLASS":  # a pattern reads attributes of its subject
            yield Access("unknown", "", (), "reflect", file, first.line)
        if first.name in _ATTRIBUTES:
            start = Access("unknown", "", (), "read", file, first.line)
        elif scope := _scope_of(first, scopes):
            start, at = Access(scope, first.argument, (), "read", file, first.line), at + 1
        else:
            callee, at = "", at + 1
            continue
        access, at = _extended(start, program, at, callee)
        callee = str(access.steps[-1].key) if access.steps else access.name
        if program[at - 1].name == "STORE_ATTR":
            ends = (end for end in branch_ends if end > first.offset)
            stored[access.path] = min(ends, default=float("inf"))
        elif stored.get(access.path[:3], 0) > first.offset:  # it reads back what it has just stored
            access = access._replace(scope="unknown", steps=access.steps[1:])
        if access.name == "super" and (own := [v for v in scopes if scopes[v] == "self"]):
            access = access._replace(scope="self", name=own[0])  # any of its methods may be meant
        yield access._replace(decides=first.offset in deciding)


def _scope_of(instruction: _Instruction, scopes: Mapping[str, Scope]) -> Scope | None:
    if instruction.name in ("LOAD_GLOBAL", "LOAD_NAME"):
        return "global"
    if instruction.name in ("LOAD_FAST", "LOAD_DEREF"):
        return scopes.get(instruction.argument, "unknown")
    return "module" if instruction.name == "IMPORT_NAME" else None


def _extended(
    access: Access, program: list[_Instruction], at: int, callee: str
) -> tuple[Access, int]:
    """Extend `access` by the steps from instruction `at` on. Also return the index after them."""
    steps: list[Step] = []

    def ending(use: Use, length: int = 0, *last: Step) -> tuple[Access, int]:
        return access._replace(steps=(*steps, *last), use=use), at + length

    while True:
        first, second, third = program[at : at + 3]
        key, is_constant = first.argument, first.name in _CONSTANTS
        if first.name in _ATTRIBUTES:
            if key == "get" and second.name in _CONSTANTS:  # `options.get("rate", 0)`
                return ending("read", 2, Step(key), Step(second.argument, is_item=True))
            steps.append(Step(key))
            at += 1
        elif is_constant and second.name == "BINARY_SUBSCR":
            steps.append(Step(key, is_item=True))
            at += 2
        else:
            break
    if first.name == "STORE_ATTR":
        return ending("write", 1, Step(key))
    if first[:2] == ("COPY", 1) and second.name == "LOAD_ATTR":  # `x.n += ...`
        return ending("write", 2, Step(second.argument))
    if is_constant and (second.name == "STORE_SUBSCR" or second[:2] == ("COPY", 2)):
        return ending("write", 2, Step(key, is_item=True))
    if is_constant and second.name == "INPLACE" and not steps and third.argument == access.name:
        return ending("write", 3)
    if callee in ("getattr", "hasattr") and is_constant and isinstance(key, str):
        return ending("read", 1, Step(key))
    if callee == "len" and first.name == "CALL":
        return ending("len")
    return ending("reflect" if callee in _REFLECTING else "read")

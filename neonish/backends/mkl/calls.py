"""Calls into native code, in a form that `replay.c` can make without Python."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from neonish.backends.mkl.toolchain import Source, expanded
from neonish.compiler.kernel import Unsupported
from neonish.core.buffer import Buffer

MAX_ARGUMENTS = 13
_SCALARS = {"i64": ctypes.c_int64, "double": ctypes.c_double}
_OPTIONAL = r"OPTIONAL\(([\w\s,]*)\)"


class MissingOperand(RuntimeError):
    """A call lacks a pointer that its kernel would dereference."""

    def __init__(self, kernel: str, operand: str) -> None:
        super().__init__(
            f"the mkl kernel {kernel} was not launched, because its operand {operand!r} is "
            "missing. This is a bug in neonish: please report it, and use the cpu backend meanwhile"
        )


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class NativeCall:
    """A C function with its arguments, which are all pointers or integers.

    `keep` is whatever the pointers point into. `name` is given if the function returns a status.
    """

    __slots__ = ("arguments", "function", "keep", "name")

    def __init__(
        self, function: int, arguments: Sequence[int], keep: Any = None, name: str | None = None
    ) -> None:
        self.function, self.arguments, self.keep, self.name = function, arguments, keep, name

    def step(self) -> list[int]:
        """The `step` struct of replay.c."""
        unused = [0] * (MAX_ARGUMENTS - len(self.arguments))
        return [self.function, self.name is not None, len(self.arguments), *self.arguments, *unused]

    def check(self, status: int) -> None:
        if status and self.name:
            raise RuntimeError(f"{self.name} failed with status {status}")

    def __call__(self) -> None:
        prototype = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * len(self.arguments))
        self.check(prototype(self.function)(*self.arguments))


class Relocatable(Buffer):
    """A buffer whose address is known only at launch. It notes the `fields` that are to hold it."""

    __slots__ = ("fields",)

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.fields: list[tuple[ctypes.Structure, str]] = []

    @property
    def address(self) -> int:  # type: ignore[override]
        raise Unsupported("it needs the address in advance")


class Signature(NamedTuple):
    struct: type[ctypes.Structure]
    required: dict[str, int]  # each pointer that may not be null, and if it is an array its length


@cache
def _declarations(file: str, entry: str) -> tuple[str, str, list[str], dict[str, str]]:
    """The name and body of an entry point's struct, its optional pointers, and the constants."""
    text = re.sub(r"/\*.*?\*/|//[^\n]*", "", expanded(file), flags=re.DOTALL)
    head = re.search(rf"void {entry}\(const (\w+) \*", text)
    assert head, f"{file} has no entry point `void {entry}(const T *a)`"
    body = re.search(rf"typedef struct \{{([^{{}}]*)\}} {head[1]};", text)
    assert body, f"{file} has no `typedef struct {{...}} {head[1]};`"
    before = re.search(rf"{_OPTIONAL}\s*(?:{_OPTIONAL}\s*)*\Z", text[: head.start()])
    marked = re.findall(_OPTIONAL, (before[0] if before else "") + body[1])
    constants = dict(re.findall(r"^#define (\w+) (\d+)\s*$", text, re.MULTILINE))
    return head[1], body[1], re.findall(r"\w+", " ".join(marked)), constants


@cache
def signature_of(source: Source, entry: str) -> Signature:
    """The struct that `void entry(const T *a)` takes, read from the C as its only definition.

    Its fields are pointers, `i64` or `double`, or arrays of those. See `OPTIONAL` in vector.h.
    """
    type_name, body, optional, constants = _declarations(source.file, entry)
    macros = constants | dict(source.macros)
    fields, required = [], {}
    for declaration in re.sub(_OPTIONAL, "", body).split(";")[:-1]:
        base, names = re.sub(r"\b(const|restrict)\b|(?=\*)", " ", declaration).split(None, 1)
        for declarator in names.split(","):
            field = re.fullmatch(r"([\s*]*)(\w+)(?:\[(\w+)\])?\s*", declarator)
            if not field or not ("*" in field[1] or base in _SCALARS):
                raise TypeError(
                    f"{type_name} of {source.file} declares `{' '.join(declaration.split())}`. A "
                    "field is an i64, a double or a pointer to a type of one word, or an array of "
                    "those whose length is a number or a macro"
                )
            star, name, extent = "*" in field[1], field[2], field[3] or ""
            kind: Any = ctypes.c_void_p if star else _SCALARS[base]
            length = int(macros.get(extent, extent or 0))
            fields.append((name, kind * length if length else kind))
            if star and name not in optional:
                required[name] = length
    struct = type(type_name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})
    return Signature(struct, required)


def is_null(pointer: Buffer | int | None) -> bool:
    """An empty buffer needs no address, since no kernel touches it."""
    if isinstance(pointer, Buffer):
        return type(pointer) is not Relocatable and not pointer.address and pointer.nbytes > 0
    return not pointer


def pack_arguments(source: Source, entry: str, given: Mapping[str, Any]) -> ctypes.Structure:
    """Fill an entry point's struct. Numbers and optional pointers that are left out are 0."""
    struct, required = signature_of(source, entry)
    for name, length in required.items():
        value: Any = given.get(name)
        if (len(value or ()) < length or any(map(is_null, value))) if length else is_null(value):
            raise MissingOperand(f"{entry} of {source.file}", name)
    packed = struct()
    for name, value in given.items():
        if type(value) is int:
            setattr(packed, name, value)
        elif type(value) is Relocatable:
            value.fields.append((packed, name))
        elif isinstance(value, (list, tuple)):
            items = [item.address if isinstance(item, Buffer) else item for item in value]
            setattr(packed, name, tuple(items))
        else:
            setattr(packed, name, value.address if isinstance(value, Buffer) else value)
    return packed

"""Calls into native code, in a form that `replay.c` can make without Python."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from neonish.backends.mkl.toolchain import Source, expanded
from neonish.core.buffer import Buffer

MAX_ARGUMENTS = 13
_SCALARS = {"i64": ctypes.c_int64, "double": ctypes.c_double}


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


@cache
def arguments_type(source: Source, entry: str) -> type[ctypes.Structure]:
    """The struct that `void entry(const T *a)` takes, read from the C so that there is only one.

    Its fields are pointers, `i64` or `double`, or arrays of those.
    """
    text = re.sub(r"/\*.*?\*/", "", expanded(source.file), flags=re.DOTALL)
    signature = re.search(rf"void {entry}\(const (\w+) \*", text)
    assert signature, f"{source.file} has no entry point {entry}"
    body = re.search(rf"typedef struct \{{([^{{}}]*)\}} {signature[1]};", text)
    assert body, f"{source.file} has no struct {signature[1]}"
    macros = dict(re.findall(r"^#define (\w+) (\d+)\s*$", text, re.MULTILINE)) | dict(source.macros)
    fields = []
    for declaration in body[1].split(";")[:-1]:
        base, names = re.sub(r"\b(const|restrict)\b", "", declaration).split(None, 1)
        for star, name, length in re.findall(r"(\**)\s*(\w+)(?:\[(\w+)\])?", names):
            kind: Any = ctypes.c_void_p if star else _SCALARS[base]
            fields.append((name, kind * int(macros.get(length, length)) if length else kind))
    return type(signature[1], (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})


def pack_arguments(source: Source, entry: str, given: Mapping[str, Any]) -> ctypes.Structure:
    """Fill an entry point's struct. Fields that are left out are 0, and array tails too."""
    packed = arguments_type(source, entry)()
    for name, value in given.items():
        if isinstance(value, (list, tuple)):
            value = tuple([item.address if isinstance(item, Buffer) else item for item in value])
        getattr(type(packed), name).__set__(
            packed, value.address if isinstance(value, Buffer) else value
        )
    return packed

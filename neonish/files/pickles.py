"""Read pickles that hold only data: NumPy arrays, numbers, strings and built-in containers.

A pickle is a program that calls functions by name. Here no name is ever imported: each must be in a
table of stubs that can only build data. NumPy does not see the file's description of a type or an
array until it is checked, since a forged one could point it at arbitrary memory.
"""

from __future__ import annotations

import io
import lzma
import math
import os
import pickle
import pickletools
import re
import zlib
from collections import OrderedDict
from typing import IO, Any

import numpy as np

from neonish.files.compressed import open_bytes

_PLAIN_TYPE = re.compile(r"[biufcSUO]\d{1,9}")
#: Opcodes that declare no size: numbers, appends, and Python 2's quoted strings.
_SIZELESS = re.compile(rb"(?:K.|M..|J....|[ILFS][^\n]*\n|a){1,4096}", re.DOTALL)
_DAMAGE = (
    *(pickle.UnpicklingError, EOFError, zlib.error, lzma.LZMAError, OSError, MemoryError),
    *(OverflowError, ValueError, TypeError, AttributeError, LookupError, RecursionError),
)


class _Refused(Exception):
    """The file asks for something other than data."""


class _Type:
    """The stub for `numpy.dtype`."""

    def __init__(self, code: Any, *flags: Any) -> None:
        if not isinstance(code, str) or not _PLAIN_TYPE.fullmatch(code):
            raise _Refused(f"the NumPy type {code!r}")
        self.dtype = np.dtype(object if code[0] == "O" else code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if state[1] in ("<", ">"):
            self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    """The stub for `numpy.ndarray`, which a pickle creates empty and then fills."""

    def __init__(self, *placeholders: Any) -> None:
        self.contents: np.ndarray | None = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, kind, is_fortran, data = state[-4:]
        self.contents = _array(data, kind, shape, "F" if is_fortran else "C")


def _array(data: Any, kind: _Type, shape: Any, order: Any = "C", axes: Any = None) -> np.ndarray:
    if axes is not None:  # protocol 5 stores a transposed array in the order of its memory
        return _array(data, kind, shape).transpose(axes)
    if kind.dtype.hasobject:
        if not isinstance(data, list) or len(data) != math.prod(shape):
            raise ValueError(f"an array of the shape {shape} lacks its elements")
        return np.fromiter(data, object, len(data)).reshape(shape)
    return np.frombuffer(_bytes(data), kind.dtype).reshape(shape, order=order).copy(order)


def _bytes(data: Any = b"", encoding: str = "latin1") -> bytes:
    """Python 2 wrote bytes as text, and so does protocol 2."""
    if encoding not in ("latin1", "latin-1"):
        raise _Refused(f"the codec {encoding!r}")
    return data.encode("latin1") if isinstance(data, str) else bytes(memoryview(data))


_NUMPY = {
    "multiarray._reconstruct": _Array,
    "multiarray.scalar": lambda kind, data: _array(data, kind, ())[()],
    "numeric._frombuffer": _array,
}
_BUILTINS = {"set": set, "frozenset": frozenset, "complex": complex, "bytes": _bytes}
_STUBS: dict[str, Any] = {
    "numpy.ndarray": _Array,
    "numpy.dtype": _Type,
    "_codecs.encode": _bytes,
    "collections.OrderedDict": OrderedDict,
    **{f"numpy.{core}.{k}": v for core in ("core", "_core") for k, v in _NUMPY.items()},
    **{f"{home}.{k}": v for home in ("builtins", "__builtin__") for k, v in _BUILTINS.items()},
}


class _Stub:
    """What a pickle gets for a name: a callable with no attribute that it could set."""

    __slots__ = ("_name",)

    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, *args: Any) -> Any:
        return _STUBS[self._name](*args)

    def __setstate__(self, state: Any) -> None:
        raise _Refused(f"a change to {self._name}")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> _Stub:
        if f"{module}.{name}" not in _STUBS:
            raise _Refused(f"{module}.{name}")
        return _Stub(f"{module}.{name}")


def _resolved(item: Any, seen: dict[int, tuple[Any, Any]]) -> Any:
    """`item` with real arrays and types in place of the stubs. Shared parts stay shared."""
    if isinstance(item, (int, float, str, bytes)):
        return item
    if id(item) not in seen:
        result = item
        if isinstance(item, _Stub) or (isinstance(item, _Array) and item.contents is None):
            raise ValueError("it holds a class, or an array without contents")
        if isinstance(item, (_Array, _Type)):
            result = _resolved(item.contents, seen) if isinstance(item, _Array) else item.dtype
        elif isinstance(item, np.ndarray) and item.dtype.hasobject:
            elements = (_resolved(element, seen) for element in item.flat)
            result = np.fromiter(elements, object, item.size).reshape(item.shape)
        elif isinstance(item, dict):
            result = type(item)((key, _resolved(value, seen)) for key, value in item.items())
        elif isinstance(item, (list, tuple)):
            result = type(item)(_resolved(element, seen) for element in item)
        seen[id(item)] = item, result
    return seen[id(item)][1]


def _checked_length(content: bytes) -> int:
    """The length of the first pickle. Raise on a size or index that would exhaust memory."""
    stream = io.BytesIO(content)
    for opcode, argument, _ in pickletools.genops(stream):  # this rejects a length beyond the end
        if opcode.name in ("PUT", "LONG_BINPUT") and argument > len(content):  # type: ignore[operator]
            raise ValueError(f"it numbers an object {argument:,} in only {len(content):,} bytes")
        while opcode.name != "STOP" and (run := _SIZELESS.match(content, stream.tell())):
            stream.seek(run.end())
    return stream.tell()


def load(source: str | os.PathLike[str] | IO[bytes]) -> Any:
    """The data in a pickle from Python 2 or 3. Anything else in it is refused by name."""
    if isinstance(source, (str, os.PathLike)):
        with open_bytes(source) as file:
            return _load(file, source)
    return _load(source, getattr(source, "name", "the pickle"))


def _load(source: IO[bytes], name: object) -> Any:
    try:
        content = source.read()
        if (unread := len(content) - _checked_length(content)) and source.seekable():
            source.seek(-unread, os.SEEK_CUR)  # another pickle may follow
        return _resolved(_Unpickler(io.BytesIO(content), encoding="latin1").load(), {})
    except _Refused as refusal:
        raise ValueError(
            f"{name} asks for {refusal}, which is refused: a pickle may hold only NumPy arrays and "
            "plain containers, and nothing in it is ever run"
        ) from None
    except _DAMAGE as error:
        raise ValueError(f"{name} is not a pickle of data, or is damaged: {error}") from error

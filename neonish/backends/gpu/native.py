"""Call one of NVIDIA's C libraries, with every status checked."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from neonish.backends.gpu.device import Device

#: The result's type, and then the parameters'. Enums are ints, and handles are pointers.
Signature = Sequence[Any]


class LibraryError(RuntimeError):
    """A library refused a call."""


class Handle(ctypes.c_void_p):
    """A handle to a library's object, which is destroyed when the handle is garbage-collected."""


def ints(values: Sequence[int]) -> ctypes.Array[ctypes.c_int]:
    return (ctypes.c_int * len(values))(*values)


class Library:
    """Subclasses list their functions in `signatures`, which a test compares with the headers."""

    name: ClassVar[str]
    signatures: ClassVar[Mapping[str, Signature]]

    def __init__(self, device: Device) -> None:
        self.device = device
        loaded = device.library(self.name)
        self.functions = {name: getattr(loaded, name) for name in self.signatures}
        for name, (result, *parameters) in self.signatures.items():
            self.functions[name].restype, self.functions[name].argtypes = result, parameters

    def explain(self, status: int) -> str:
        raise NotImplementedError

    def call(self, function: str, *arguments: Any, about: str = "") -> None:
        if status := self.functions[function](*arguments):
            raise LibraryError(
                f"{function} failed{about and ' for '}{about}: {self.explain(status)}"
            )

    def create(self, constructor: str, destructor: str, *arguments: Any) -> Handle:
        handle = Handle()
        self.call(constructor, ctypes.byref(handle), *arguments)
        cleanup = weakref.finalize(handle, self.functions[destructor], handle.value)
        cleanup.atexit = False  # by then the library may have shut down
        return handle

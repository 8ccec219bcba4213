"""oneDNN's C API, version 3. Every handle has one Python owner, which destroys it."""

from __future__ import annotations

import ctypes
import math
import weakref
from collections.abc import Mapping, Sequence
from ctypes import byref, c_char_p, c_int, c_int64, c_size_t, c_void_p
from enum import IntEnum
from functools import cache
from typing import Any

from neonish.backends.codegen.loops import dense_strides
from neonish.backends.mkl.calls import MissingOperand, NativeCall, address_of
from neonish.backends.mkl.libraries import REMEDY, load_dnnl
from neonish.backends.table import require
from neonish.compiler.kernel import Unsupported
from neonish.core.buffer import Buffer
from neonish.core.layout import Layout, Shape
from neonish.errors import BackendUnavailable

# oneDNN 3.2 takes 64-bit sizes, and its kernels then cut them to 32 bits silently.
MAX_ELEMENTS = 2**31 - 1

# From dnnl_types.h and dnnl_common_types.h.
FORWARD_TRAINING, BACKWARD = 64, 128
CONVOLUTION_DIRECT = 1
AVG_INCLUDING_PADDING, AVG_EXCLUDING_PADDING = 0x2FF, 0x3FF
USE_GLOBAL_STATS, USE_SCALE, USE_SHIFT = 1, 2, 4
_CPU, _STREAM_IN_ORDER, _F32, _TAG_ANY, _UNIMPLEMENTED = 1, 1, 3, 1, 3
_QUERY_IMPLEMENTATION, _QUERY_ARGUMENT = 8, 255
_SCRATCHPAD_USER, _FPMATH_STRICT, _RUNTIME_OPENMP, _ISA_AVX2 = 1, 0, 2, 7
_BLOCKED_TAGS = {  # by block and number of axes: aBc16b and the like
    16: {3: 56, 4: 78, 5: 121},
    8: {3: 69, 4: 102, 5: 142},
    4: {3: 60, 4: 84, 5: 128},
}


class Arg(IntEnum):
    SRC = 1
    DST = 17
    WEIGHTS = 33
    BIAS = 41
    MEAN = 49
    VARIANCE = 50
    SCALE = 51
    SHIFT = 52
    SCRATCHPAD = 80
    DIFF_SRC = 129
    DIFF_DST = 145
    DIFF_WEIGHTS = 161
    DIFF_SCALE = 255
    DIFF_SHIFT = 256


class _Version(ctypes.Structure):
    _fields_ = (
        ("major", c_int),
        ("minor", c_int),
        ("patch", c_int),
        ("hash", c_char_p),
        ("cpu_runtime", ctypes.c_uint),
    )


class _ExecArg(ctypes.Structure):
    _fields_ = (("arg", c_int), ("memory", c_void_p))


class Handle:
    """A pointer to one of oneDNN's objects, which ctypes can pass."""

    def __init__(self, pointer: int | None, destroy: Any = None, keep: Any = None) -> None:
        self._as_parameter_ = c_void_p(pointer)
        self.pointer = pointer or 0
        self._keep = keep
        if destroy:
            weakref.finalize(self, destroy, c_void_p(pointer)).atexit = False


def dims(sizes: Sequence[int]) -> Any:
    return (c_int64 * 12)(*sizes)


class Dnnl:
    """The library, with one engine and one stream."""

    def __init__(self, isa: str | None) -> None:
        self.library, self.path = load_dnnl()
        if not hasattr(self.library, "dnnl_version"):
            raise BackendUnavailable(f"{self.path} is not oneDNN 3; {REMEDY}")
        self.library.dnnl_version.restype = ctypes.POINTER(_Version)
        found = self.library.dnnl_version().contents
        self.version = f"{found.major}.{found.minor}.{found.patch}"
        if found.major != 3 or found.cpu_runtime != _RUNTIME_OPENMP:
            fault = "is not built on OpenMP" if found.major == 3 else "is not a version 3"
            raise BackendUnavailable(f"oneDNN {self.version} ({self.path}) {fault}; {REMEDY}")
        self.library.dnnl_primitive_desc_query_md.restype = c_void_p
        self.library.dnnl_memory_desc_get_size.restype = c_size_t
        if isa == "avx2":
            self.library.dnnl_set_max_cpu_isa(_ISA_AVX2)
        self.library.dnnl_set_primitive_cache_capacity(0)  # the backend keeps what it needs
        self._formats: dict[Shape, list[Handle]] = {}
        self.engine = self.create("engine_create", "engine", _CPU, c_size_t(0))
        self.stream = self.create("stream_create", "stream", self.engine, _STREAM_IN_ORDER)
        self.attributes = self.create("primitive_attr_create", "primitive_attr")
        self.call("primitive_attr_set_scratchpad_mode", self.attributes, _SCRATCHPAD_USER)
        self.call("primitive_attr_set_fpmath_mode", self.attributes, _FPMATH_STRICT)

    def call(self, function: str, *args: Any) -> None:
        status = getattr(self.library, f"dnnl_{function}")(*args)
        if status == _UNIMPLEMENTED:
            raise Unsupported(f"oneDNN {self.version} has no implementation of it")
        if status:
            raise RuntimeError(f"dnnl_{function} failed with status {status}")

    def create(self, function: str, kind: str, *args: Any) -> Handle:
        pointer = c_void_p()
        self.call(function, byref(pointer), *args)
        return Handle(pointer.value, getattr(self.library, f"dnnl_{kind}_destroy"))

    def strided(self, shape: Shape, strides: Shape) -> Handle:
        return self._memory("strides", shape, dims(strides))

    def describe(self, shape: Shape, layout: Layout | None) -> Handle:
        """A descriptor of float32 memory. Without a layout, the primitive chooses one."""
        if layout is None or layout.kind == "blocked":
            tag = _TAG_ANY if layout is None else _BLOCKED_TAGS[layout.block][len(shape)]
            return self._memory("tag", shape, tag)
        strides = dense_strides(layout.stored_shape(shape))
        if layout.kind == "channels_last":
            strides = (strides[0], strides[-1], *strides[1:-1])
        return self.strided(shape, strides)

    def _memory(self, kind: str, shape: Shape, order: Any) -> Handle:
        require(math.prod(shape) <= MAX_ELEMENTS, "oneDNN takes fewer than 2^31 elements")
        arguments = len(shape), dims(shape), _F32, order
        return self.create(f"memory_desc_create_with_{kind}", "memory_desc", *arguments)

    def same(self, a: Handle, b: Handle) -> bool:
        return bool(self.library.dnnl_memory_desc_equal(a, b))

    def format_of(self, descriptor: Handle, shape: Shape) -> Handle:
        """Intern a descriptor, so that equal ones can be compared by identity."""
        known = self._formats.setdefault(shape, [])
        if not any(self.same(descriptor, other) for other in known):
            known.append(descriptor)
        return next(other for other in known if self.same(descriptor, other))

    def nbytes(self, descriptor: Handle) -> int:
        return int(self.library.dnnl_memory_desc_get_size(descriptor))

    def primitive(self, kind: str, *args: Any) -> Primitive:
        """`dnnl_<kind>_primitive_desc_create`, with the engine and the attributes filled in."""
        return self._primitive(kind, self.engine, *args)

    def reorder(self, source: Handle, target: Handle) -> Primitive:
        return self._primitive("reorder", source, self.engine, target, self.engine)

    def _primitive(self, kind: str, *args: Any) -> Primitive:
        function = f"{kind}_primitive_desc_create"
        return Primitive(self, self.create(function, "primitive_desc", *args, self.attributes))


class Primitive:
    """A primitive's descriptor. Its code is generated when it is first needed."""

    def __init__(self, dnnl: Dnnl, descriptor: Handle) -> None:
        self.dnnl, self.descriptor = dnnl, descriptor
        name = c_char_p()
        dnnl.call("primitive_desc_query", descriptor, _QUERY_IMPLEMENTATION, 0, byref(name))
        self.implementation = (name.value or b"").decode()
        self.scratch_bytes = dnnl.nbytes(self.memory(Arg.SCRATCHPAD))
        self._handle: Handle | None = None

    @property
    def slow_because(self) -> str | None:
        if self.implementation.startswith("ref"):
            return f"oneDNN has only its reference implementation for it ({self.implementation})"
        return None

    def memory(self, arg: Arg) -> Handle:
        """The descriptor that the primitive wants for an argument."""
        query = self.dnnl.library.dnnl_primitive_desc_query_md
        return Handle(query(self.descriptor, _QUERY_ARGUMENT, int(arg)), keep=self.descriptor)

    def instantiate(self) -> Handle:
        if self._handle is None:
            self._handle = self.dnnl.create("primitive_create", "primitive", self.descriptor)
        return self._handle

    def bind(self, buffers: Mapping[Arg, Buffer], scratch: Buffer) -> NativeCall:
        dnnl = self.dnnl
        buffers = {**buffers, Arg.SCRATCHPAD: scratch} if self.scratch_bytes else buffers
        for arg, buffer in buffers.items():  # oneDNN counts them itself, but takes a null pointer
            if not buffer.address:
                raise MissingOperand(f"onednn:{self.implementation}", arg.name)
        memories = {
            arg: dnnl.create(
                "memory_create", "memory", self.memory(arg), dnnl.engine, c_void_p(buffer.address)
            )
            for arg, buffer in buffers.items()
        }
        table = (_ExecArg * len(memories))(
            *(_ExecArg(arg, memory.pointer) for arg, memory in memories.items())
        )
        arguments = (
            self.instantiate().pointer,
            dnnl.stream.pointer,
            len(table),
            ctypes.addressof(table),
        )
        execute = address_of(dnnl.library.dnnl_primitive_execute)
        return NativeCall(
            execute, arguments, (self, memories, table), f"oneDNN's {self.implementation}"
        )


@cache
def load(isa: str | None) -> Dnnl:
    """The process's oneDNN. `isa` holds it to an instruction set, if it has not run yet."""
    return Dnnl(isa)

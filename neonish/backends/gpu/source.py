"""Turn a kernel in `cu/` into a translation unit, and Python values into its parameters."""

from __future__ import annotations

import re
from functools import cache, lru_cache
from importlib import resources
from string import Template
from typing import Any, NamedTuple

import numpy as np

from neonish.backends.codegen.expressions import C_TYPES
from neonish.backends.table import require
from neonish.core.buffer import Buffer
from neonish.core.graph import Value

#: The type in which each dtype is stored. `Half` and `BFloat` are computed on as floats.
CUDA_TYPES = {**C_TYPES, "float16": "Half", "bfloat16": "BFloat"}
MAX_ELEMENTS = 2**31 - 1  # of a tensor, or of a kernel's scratch: offsets are ints
MAX_PARAMETER_BYTES = 4096

_SCALARS = {c_type: dtype for dtype, c_type in C_TYPES.items() if dtype != "bool"}
_SCALARS.update({"unsigned": "uint32", "double": "float64", "bool": "bool"})
#: A kernel's definition; the groups are its name and its parameters
KERNEL = re.compile(r"^KERNEL (?:__launch_bounds__\(.*?\)\s+)?(\w+)\((.*?)\).*?^}", re.M | re.S)
_INCLUDE = re.compile(r'^#include "(.+)"$', re.M)


class TranslationUnit(NamedTuple):
    """The source of one kernel, with all that it includes."""

    name: str
    text: str
    parameters: tuple[str, ...]  # their C types
    contract: bool  # whether a * b + c may be contracted to an FMA


def cuda_type(value: Value) -> str:
    """The C type of a tensor's elements. Raises `Unsupported` if the kernels lack that type."""
    require(value.dtype.name in CUDA_TYPES, f"no CUDA kernel takes {value.dtype}")
    return CUDA_TYPES[value.dtype.name]


@cache
def read_file(name: str) -> str:
    """A file of `cu/`, with the files that it includes in place."""
    text = (resources.files("neonish.backends.gpu") / "cu" / name).read_text(encoding="utf-8")
    return _INCLUDE.sub(lambda line: read_file(line[1]), text)


def _definition(name: str, value: object) -> str:
    if value in CUDA_TYPES.values():  # as a macro, `T(x)` would not work for `long long`
        return f"typedef {value} {name};\n"
    return f"#define {name} {int(value) if isinstance(value, bool) else value}\n"


@lru_cache(maxsize=4096)
def specialise(text: str, name: str, contract: bool = True, **defines: object) -> TranslationUnit:
    """The kernel `name` of `text`, after the prelude and with each of `defines` as a macro.

    A kernel starts with `KERNEL name(` and ends with `}`, both in the first column. The others
    are cut out, so that they take no time to compile and need no macros.
    """
    found = {match[1]: match[2] for match in KERNEL.finditer(text)}
    assert name in found, f"there is no kernel {name} among {', '.join(found)}"
    declarations = re.sub(r"//.*|\bconst\b|\b__restrict__\b", "", found[name]).split(",")
    types = tuple(re.sub(r"\w+$", "", " ".join(part.split())).strip() for part in declarations)
    macros = "".join(map(_definition, defines, defines.values()))
    body = KERNEL.sub(lambda match: match[0] if match[1] == name else "", text)
    return TranslationUnit(name, read_file("prelude.cuh") + macros + body, types, contract)


@lru_cache(maxsize=1024)
def batched(source: TranslationUnit) -> TranslationUnit:
    """A kernel that does the work of many launches of `source`; see `batch.cu`."""

    def as_function(kernel: re.Match[str]) -> str:
        rest = kernel[0][kernel.start(2) - kernel.start() :].replace("thread_index()", "in_job")
        return f"__device__ inline void run_job(unsigned in_job, {rest}"

    name, fields = f"{source.name}_batch", list(enumerate(source.parameters))
    frame = Template(read_file("batch.cu")).substitute(
        name=name,
        fields=" ".join(f"{c_type} p{i};" for i, c_type in fields),
        arguments=", ".join(f"in_global(job.p{i})" if "*" in t else f"job.p{i}" for i, t in fields),
    )
    text = KERNEL.sub(as_function, source.text) + frame
    return TranslationUnit(name, text, ("Job*", "Assignment*"), source.contract)


def divisor(length: int) -> tuple[int, int, int]:
    """The prelude's `Divisor`: division as a multiplication (Granlund and Montgomery, 1994)."""
    length = max(int(length), 1)
    shift = (length - 1).bit_length()
    return length, (((1 << shift) - length) << 32) // length + 1, shift


def _as_array(c_type: str, argument: Any) -> np.ndarray:
    if c_type.endswith("*"):
        address = argument.address if isinstance(argument, Buffer) else argument or 0
        return np.array(address, np.uint64)
    if c_type in _SCALARS:
        with np.errstate(over="ignore"):
            return np.array(argument, _SCALARS[c_type])
    if isinstance(argument, (np.ndarray, np.generic)):
        return np.asarray(argument)
    words = divisor(argument) if c_type == "Divisor" else argument
    return np.array(words, np.int64).astype(np.uint32)


def pack_arguments(source: TranslationUnit, arguments: tuple[Any, ...]) -> bytes:
    """The parameter block of a launch, by the types that the kernel declares.

    A pointer takes a `Buffer`, an address or None, and a `Divisor` the number to divide by. A
    struct takes its 32-bit words, or an array whose item size is the struct's alignment.
    """
    assert len(arguments) == len(source.parameters), f"{source.name} takes {source.parameters}"
    block = b""
    for array in map(_as_array, source.parameters, arguments):
        block += bytes(-len(block) % array.itemsize) + array.tobytes()
    assert len(block) <= MAX_PARAMETER_BYTES, f"{source.name} has too many parameters"
    return block

"""Hold every C file to the bundled compiler and to AVX-512, whatever the tests run on.

A file compiles only with its macros, so it is built with those of the first test that loads it.
"""

import platform

from neonish.backends.mkl import machine, toolchain
from neonish.backends.mkl.compilers import bundled_compiler, find_compilers

_AVX512 = machine.ISAS["avx512"]
#: These builds never run. They check the intrinsics and the assembly, which takes no optimiser.
_UNOPTIMISED_AVX512 = _AVX512._replace(compiler_flags=(*_AVX512.compiler_flags, "-O0"))
#: The real instructions, and for a shuffle any list of 16 lanes.
_AVX512_MACROS = {"BF16_IS_EMULATED": 0, "ROTATION": "EVENS"}
_COMPILERS = find_compilers()
_built = set()


def build_new_files_for_other_machines():
    for (_, _, isa), loaded in list(toolchain.LOADED.items()):
        for source in list(loaded):
            if (variant := (source.file, dict(source.macros).get("BF16"))) not in _built:
                _built.add(variant)
                _build_for_other_machines(source, isa)


def _build_for_other_machines(source, isa):
    if bundled := bundled_compiler():
        toolchain.Toolchain(bundled, isa).library(source)
    if platform.machine() == "x86_64":
        macros = {name: _AVX512_MACROS.get(name, value) for name, value in source.macros}
        for compiler in _COMPILERS:
            target = toolchain.Toolchain(compiler, _UNOPTIMISED_AVX512)
            target._file(toolchain.source(source.file, **macros))

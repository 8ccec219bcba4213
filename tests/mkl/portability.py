"""Hold every C file to the bundled compiler, although the tests run on the system's.

A file compiles only with its macros, so it is built with those of the first test that loads it.
"""

from neonish.backends.mkl import toolchain
from neonish.backends.mkl.compilers import bundled_compiler

_built = set()


def build_new_files_with_the_bundled_compiler():
    if not (compiler := bundled_compiler()):
        return
    for (_, _, isa), loaded in list(toolchain.LOADED.items()):
        for source in list(loaded):
            if source.file not in _built:
                _built.add(source.file)
                toolchain.Toolchain(compiler, isa).library(source)

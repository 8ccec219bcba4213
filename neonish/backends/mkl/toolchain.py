"""Compile C sources into shared libraries, once for each machine, and load them."""

from __future__ import annotations

import ctypes
import os
import platform
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import NamedTuple

from neonish.backends.codegen.cache import cached_file
from neonish.backends.mkl.machine import Isa, default_threads

C_FOLDER = Path(__file__).with_name("c")

# Nothing here lets the compiler reorder arithmetic or assume that values are finite.
FLAGS = (
    *("-O2", "-ftree-vectorize", "-std=gnu11", "-fopenmp", "-fPIC", "-shared", "-pipe", "-fwrapv"),
    *("-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast", "-Wno-psabi"),
    *("-Werror=implicit-function-declaration", "-Wl,--wrap=GOMP_parallel"),
)
# A linker needs a file. The shell removes it, even if this process is killed in the meantime.
_COMPILE_TO_STDOUT = '''trap 'rm -f -- "$0"' EXIT; "$@" -o "$0" && cat -- "$0"'''


class CompileError(RuntimeError):
    pass


class Source(NamedTuple):
    """A file of the `c` folder, and the macros that specialise it."""

    file: str
    macros: tuple[tuple[str, str], ...]

    def text(self) -> str:
        defines = "".join(f"#define {name} {value}\n" for name, value in self.macros)
        return f'{defines}#include "{self.file}"\n'


def source(file: str, **macros: object) -> Source:
    """`file` with the given macros. Booleans become 0 and 1."""
    spelled = {name: str(int(v) if isinstance(v, bool) else v) for name, v in macros.items()}
    return Source(file, tuple(sorted(spelled.items())))


@cache
def expanded(file: str) -> str:
    """A C file, after all the files that it includes."""
    text = (C_FOLDER / file).read_text(encoding="utf-8")
    return "".join(map(expanded, re.findall(r'^#include "(.+)"', text, re.MULTILINE))) + text


def find_compiler() -> tuple[str, ...] | None:
    """`$CC`, or else the first of gcc, cc and clang."""
    named = shlex.split(os.environ.get("CC", ""))
    for program, *options in [named] if named else (["gcc"], ["cc"], ["clang"]):
        if path := shutil.which(program):
            return path, *options
    return None


@cache
def _version(compiler: tuple[str, ...]) -> str:
    command = [*compiler, "--version"]
    answer = subprocess.run(
        command, capture_output=True, text=True, check=False, start_new_session=True
    )
    return answer.stdout.partition("\n")[0]


def compiler_is_clang() -> bool:
    compiler = find_compiler()
    return compiler is not None and "clang" in _version(compiler)


_loaded: dict[tuple[tuple[str, ...], Source], ctypes.CDLL] = {}


class Toolchain:
    """A compiler and a target. `NEONISH_CFLAGS` adds flags, such as a sanitizer's."""

    def __init__(self, compiler: tuple[str, ...], isa: Isa) -> None:
        self.version = _version(compiler)
        self.command = (
            *(*compiler, *FLAGS, *isa.compiler_flags),
            *(f"-DLANES={isa.lanes}", f"-DREGISTERS={isa.registers}"),
            *shlex.split(os.environ.get("NEONISH_CFLAGS", "")),
        )

    def build(self, sources: Iterable[Source]) -> None:
        """Load `sources`, and compile side by side those that are not in the cache."""
        missing = [s for s in dict.fromkeys(sources) if (self.command, s) not in _loaded]
        if len(missing) > 1:
            with ThreadPoolExecutor(default_threads()) as pool:
                list(pool.map(self.library, missing))

    def library(self, source: Source) -> ctypes.CDLL:
        key = self.command, source
        if key not in _loaded:
            target = platform.machine(), *platform.libc_ver(), self.version, *self.command
            identity = "\n".join([*target, source.text(), expanded(source.file)])
            name = Path(source.file).with_suffix(".so").name
            path = cached_file(name, identity, lambda path: self._compile(source, path))
            try:
                _loaded[key] = ctypes.CDLL(str(path))
            except OSError as error:
                raise CompileError(
                    f"a compiled kernel does not load: {error}. Set NEONISH_CACHE to a folder "
                    "from which programs may run."
                ) from error
        return _loaded[key]

    def _compile(self, source: Source, path: Path) -> None:
        """In a session of its own, which signals to our process group do not reach."""
        command = [*self.command, f"-I{C_FOLDER}", "-x", "c", "-", "-lm"]
        with subprocess.Popen(
            ["/bin/sh", "-c", _COMPILE_TO_STDOUT, str(path), *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        ) as compiler:
            library, errors = compiler.communicate(source.text().encode())
        if compiler.returncode:
            log = errors.decode(errors="replace")[:4000]
            raise CompileError(f"{self.command[0]} cannot compile {source.file}:\n{log}")
        path.write_bytes(library)

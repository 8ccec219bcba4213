"""Compile C sources into shared libraries, once for each machine, and load them."""

from __future__ import annotations

import ctypes
import os
import platform
import re
import shlex
import sys
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import NamedTuple

from neonish.backends.codegen.cache import any_variant, cached_file
from neonish.backends.mkl.compilers import BundledCompiler, CompileError, Compiler, find_compilers
from neonish.backends.mkl.machine import Isa, default_threads
from neonish.log import logger
from neonish.terminal import in_notebook

C_FOLDER = Path(__file__).with_name("c")

# Nothing here lets the compiler reorder arithmetic or assume that values are finite.
FLAGS = (
    *("-O2", "-ftree-vectorize", "-std=gnu11", "-fPIC", "-pipe", "-fwrapv"),
    *("-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast", "-Wno-psabi"),
    "-Werror=implicit-function-declaration",
)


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


#: The libraries in this process, which all toolchains with the same settings share.
LOADED: dict[tuple[Compiler | None, bool, Isa], dict[Source, ctypes.CDLL]] = {}


_announced = threading.Lock()  # taken for good by the first compilation


def _announce_compilation() -> None:
    """Tell a user who is watching why nothing happens for some seconds, once in a process."""
    is_watched = in_notebook() or (sys.stderr is not None and sys.stderr.isatty())
    if is_watched and _announced.acquire(blocking=False):
        logger.display("Compiling kernels for this CPU. Later runs find them in the cache.")


class Toolchain:
    """A compiler, or none, and a target. `NEONISH_CFLAGS` adds flags, such as a sanitizer's.

    With `any_compiler`, a kernel that another compiler has left in the cache is used as it is.
    """

    def __init__(self, compiler: Compiler | None, isa: Isa, any_compiler: bool = False) -> None:
        self.compiler, self._any_compiler = compiler, any_compiler
        added = shlex.split(os.environ.get("NEONISH_CFLAGS", ""))
        isa = isa._replace(compiler_flags=(*isa.compiler_flags, *added))
        sizes = f"-DLANES={isa.lanes}", f"-DREGISTERS={isa.registers}"
        self.flags = *FLAGS, *sizes, *isa.compiler_flags
        self._loaded = LOADED.setdefault((compiler, any_compiler, isa), {})

    def __str__(self) -> str:
        return str(self.compiler or f"{_why_no_compiler()}; only cached kernels run")

    def can_load(self, source: Source) -> bool:
        return bool(self.compiler or source in self._loaded or any_variant(*self._entry(source)))

    def build(self, sources: Iterable[Source]) -> None:
        """Load `sources`, and compile side by side those that are not in the cache."""
        missing = [source for source in dict.fromkeys(sources) if source not in self._loaded]
        if len(missing) > 1:
            with ThreadPoolExecutor(default_threads()) as pool:
                list(pool.map(self.library, missing))

    def library(self, source: Source) -> ctypes.CDLL:
        if source not in self._loaded:
            path = self._file(source)
            try:
                self._loaded[source] = ctypes.CDLL(str(path))
            except OSError as error:
                remedy = (
                    f'{source.file} must include "vector.h", and use only the OpenMP constructs '
                    "that openmp.h supports"
                    if re.search(r"undefined symbol: (__wrap_GOMP|__kmpc)", str(error))
                    else "If programs may not run from that folder, set NEONISH_CACHE to another"
                )
                message = f"a compiled kernel does not load: {error}. {remedy}."
                raise CompileError(message) from error
        return self._loaded[source]

    def _entry(self, source: Source) -> tuple[str, str]:
        """The name and the identity of a source's library in the cache, whoever compiles it."""
        target = platform.machine(), *platform.libc_ver(), *self.flags
        name = Path(source.file).with_suffix(".so").name
        return name, "\n".join([*target, source.text(), expanded(source.file)])

    def _file(self, source: Source) -> Path:
        name, identity = self._entry(source)
        if self._any_compiler and (found := any_variant(name, identity)):
            return found
        if not (compiler := self.compiler):
            raise CompileError(
                f"{_why_no_compiler()}, and {source.file} is not in the cache; install gcc or "
                "the ziglang package, or name a compiler in CC"
            )

        def compile_to(path: Path) -> None:
            _announce_compilation()
            try:
                compiler.build(source.text(), [*self.flags, f"-I{C_FOLDER}"], path)
            except CompileError as error:
                raise CompileError(f"{compiler} cannot compile {source.file}:\n{error}") from None

        variant = "\n".join([compiler.version, *compiler.command])
        return cached_file(name, identity, compile_to, variant)


def start_toolchain(isa: Isa, first: Source) -> Toolchain:
    """The first toolchain that loads `first`. A system's compiler may lack a linker or OpenMP."""
    is_named = bool(os.environ.get("CC", "").strip())
    errors = []
    compilers: list[Compiler | None] = [*find_compilers()]
    for compiler in compilers or [None]:
        is_last_resort = not compiler or (isinstance(compiler, BundledCompiler) and not is_named)
        toolchain = Toolchain(compiler, isa, any_compiler=is_last_resort)
        try:
            toolchain.library(first)
        except CompileError as error:
            errors.append(error)
        else:
            return toolchain
    raise errors[0]


def _why_no_compiler() -> str:
    named = os.environ.get("CC", "").strip()
    return f"CC names {named!r}, which was not found" if named else "none was found"

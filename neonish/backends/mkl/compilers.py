"""The C compilers that build the kernels: the system's, or the Clang that comes with neonish."""

from __future__ import annotations

import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

#: The package that has the bundled compiler. `CC=ziglang` chooses it over the system's.
BUNDLED = "ziglang"

# See c/openmp.h. Given to Clang's driver, -fopenmp would also link LLVM's runtime.
_GCC_OPENMP = "-fopenmp", "-Wl,--wrap=GOMP_parallel"
_CLANG_OPENMP = "-Xclang", "-fopenmp"
# A linker needs a file. The shell removes it, even if this process is killed in the meantime.
_LINK_TO_STDOUT = '''trap 'command -p rm -f -- "$0"' EXIT; "$@" -o "$0" && command -p cat -- "$0"'''


class CompileError(RuntimeError):
    pass


def _run(command: Sequence[str], given: bytes = b"") -> bytes:
    """The command's output. It runs in a new session, so our group's signals miss it."""
    try:
        done = subprocess.run(command, input=given, capture_output=True, start_new_session=True)
    except OSError as error:
        raise CompileError(f"a compiler does not start: {error}") from error
    if done.returncode:
        log = done.stderr.decode(errors="replace")[:4000]
        raise CompileError(log or f"{command[0]} ended with status {done.returncode}")
    return done.stdout


@cache
def _version(command: tuple[str, ...]) -> str:
    return _run([*command, "--version"]).decode(errors="replace").partition("\n")[0]


@dataclass(frozen=True)
class Compiler:
    """GCC or Clang, with the system's linker."""

    command: tuple[str, ...]

    @property
    def version(self) -> str:
        return _version(self.command)

    def __str__(self) -> str:
        return f"{self.version} ({self.command[0]})"

    def build(self, text: str, flags: Sequence[str], path: Path) -> None:
        """Write the shared library that the C in `text` compiles to."""
        openmp = _CLANG_OPENMP if "clang" in self.version else _GCC_OPENMP
        command = [*self.command, *openmp, *flags, "-shared", "-x", "c", "-", "-lm"]
        shell = "/bin/sh", "-c", _LINK_TO_STDOUT, str(path)
        path.write_bytes(_run([*shell, *command], text.encode()))


class BundledCompiler(Compiler):
    """The Clang and LLD inside Zig's executable, which need no other file of the system.

    They are called directly. `zig cc` would fill a cache of its own, and first build a C library.
    Nothing is linked: the loader finds OpenMP, libc and libm in the process.
    """

    def __str__(self) -> str:
        return f"{self.version}, bundled ({self.command[0]})"

    def build(self, text: str, flags: Sequence[str], path: Path) -> None:
        target = f"--target={platform.machine()}-linux-gnu"
        alone = "-nostdinc", "-mno-outline-atomics", "-Wno-unused-command-line-argument"
        options = target, *alone, *_CLANG_OPENMP, *flags
        compiled = _run([*self.command, *options, "-c", "-x", "c", "-", "-o", "-"], text.encode())
        link = self.command[0], "ld.lld", "-shared", "--threads=1", "/dev/stdin", "-o", "-"
        path.write_bytes(_run(link, compiled))


def bundled_compiler() -> Compiler | None:
    package = importlib.util.find_spec(BUNDLED)
    if package is None or package.origin is None:
        return None
    return BundledCompiler((str(Path(package.origin).with_name("zig")), "clang"))


def _on_the_path(program: str, *options: str) -> Compiler | None:
    path = shutil.which(program)
    return Compiler((path, *options)) if path else None


def find_compilers() -> list[Compiler]:
    """The one that `$CC` names. Or else the first of gcc, cc and clang, then the bundled one."""
    named = shlex.split(os.environ.get("CC", ""))
    if named:
        found = [bundled_compiler() if named == [BUNDLED] else _on_the_path(*named)]
    else:
        found = [_on_the_path("gcc") or _on_the_path("cc") or _on_the_path("clang")]
        found.append(bundled_compiler())
    return [compiler for compiler in found if compiler]

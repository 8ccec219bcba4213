"""Compile kernels with NVRTC. This needs neither a card nor a driver."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import Any

from neonish.backends.codegen.cache import cached_file
from neonish.backends.gpu.source import TranslationUnit


def _call(function: str, *arguments: Any) -> Any:
    from cuda.bindings import nvrtc

    status, *results = getattr(nvrtc, function)(*arguments)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(f"{function} failed with {status.name}")
    return results[0] if len(results) == 1 else tuple(results)


@cache
def version() -> str:
    return "{}.{}".format(*_call("nvrtcVersion"))


def _fetch(program: Any, what: str) -> bytes:
    contents = bytearray(_call(f"nvrtcGet{what}Size", program))
    _call(f"nvrtcGet{what}", program, contents)
    return bytes(contents)


def _compile(source: TranslationUnit, options: list[str]) -> bytes:
    file_name = f"{source.name}.cu".encode()
    program = _call("nvrtcCreateProgram", source.text.encode(), file_name, 0, [], [])
    try:
        _call("nvrtcCompileProgram", program, len(options), [flag.encode() for flag in options])
        return _fetch(program, "CUBIN")
    except RuntimeError as error:
        log = _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        raise RuntimeError(f"NVRTC {version()} cannot compile {source.name}:\n{log}") from error
    finally:
        _call("nvrtcDestroyProgram", program)


def cubin(source: TranslationUnit, architecture: str) -> bytes:
    """Machine code for an architecture such as "sm_90", from the disk cache if it is there."""
    options = [
        f"--gpu-architecture={architecture}",
        f"--fmad={str(source.contract).lower()}",
        "--std=c++17",
    ]

    def make(path: Path) -> None:
        path.write_bytes(_compile(source, options))

    identity = "\n".join([f"nvrtc {version()}", *options, source.text])
    return cached_file(f"{source.name}.cubin", identity, make).read_bytes()

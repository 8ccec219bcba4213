"""Build a kernel's CUDA source for the host, and run it."""

import ctypes
import hashlib
import math
import os
import re
import subprocess
from functools import cache, partial
from pathlib import Path

from neonish.backends.codegen.cache import cached_file
from neonish.backends.gpu.source import read_file

HERE = Path(__file__).parent
MAX_THREADS, MAX_GRID_YZ, MAX_SHARED_BYTES = 1024, 65535, 163 << 10
# A misaligned load stops a kernel on a card, and so it does here.
CHECKS = ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
FLAGS = ["-Og", "-nostdlib", "-fno-exceptions", "-fno-gnu-unique", "-Wl,-Bsymbolic", *CHECKS]
HEADER = (HERE / "cuda_on_host.h").read_text()


def build_library(name, text, *flags):
    command = ["g++", "-std=c++17", "-shared", "-fPIC", "-pipe", "-w", "-x", "c++", "-", *flags]

    def make(path):
        done = subprocess.run([*command, "-o", path], input=text, text=True, capture_output=True)
        assert done.returncode == 0, f"g++ cannot compile {name}:\n{done.stderr}"

    return cached_file(f"emulator-{name}.so", " ".join(command) + text, make)


@cache
def threads():
    text = (HERE / "threads.cpp").read_text()
    path = build_library(
        "threads", text, "-O2", "-fcf-protection=none", "-Wl,--no-as-needed", "-lm"
    )
    library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    library.run_grid.restype = ctypes.c_bool
    library.run_grid.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_uint]
    return library


def symbol(source):
    return f"{source.name}_{hashlib.sha256(source.text.encode()).hexdigest()[:16]}"


def joined(sources):
    """One translation unit, in which each kernel is called `symbol(source)`.

    Starting a compiler takes longer than compiling a kernel.
    """
    parts = [prelude := read_file("prelude.cuh")]
    for source in sources:
        own = source.text.removeprefix(prelude)
        own = re.sub(rf"(?ms)^(KERNEL.*?)\b{source.name}\(", rf"\1{symbol(source)}(", own, count=1)
        parts.append(f"namespace of_{symbol(source)} {{\n{own}\n}}")
        parts += [f"#undef {macro}" for macro in re.findall(r"^#define (\w+)", own, re.M)]
    return "\n".join(parts)


_entries = {}  # for each source that is loaded, the C function that runs one of its threads


def _cached(source, make):
    return cached_file(f"emulator-{source.name}.so", f"{FLAGS}{HEADER}{source.text}", make)


def _is_cached(source):
    try:
        return bool(_cached(source, make=lambda path: None))
    except FileNotFoundError:
        return False


def load(sources):
    """Build the new ones together. The cache has that library under the name of each."""
    new = [source for source in dict.fromkeys(sources) if source not in _entries]
    if missing := [source for source in new if not _is_cached(source)]:
        entries = (
            f'extern "C" unsigned long run_{name}(const char* parameters) '
            f"{{ return call_kernel(of_{name}::{name}, parameters); }}"
            for name in map(symbol, missing)
        )
        library = build_library("kernels", "\n".join([HEADER, joined(missing), *entries]), *FLAGS)
        for source in missing:
            _cached(source, partial(os.link, library))
    threads()
    for source in new:
        entry = ctypes.CDLL(str(_cached(source, None)))[f"run_{symbol(source)}"]
        entry.restype, entry.argtypes = ctypes.c_ulong, [ctypes.c_char_p]
        _entries[source] = entry


def entry_of(source):
    load([source])
    return _entries[source]


def runner(source, grid, block, parameters, shared_bytes):
    """A function that runs the grid. Whatever a card would refuse to launch is refused here."""
    entry = entry_of(source)
    assert entry(None) == len(parameters), f"{source.name} takes {entry(None)} bytes of parameters"
    assert 0 < math.prod(block) <= MAX_THREADS and block[2] <= 64, f"{source.name}: block {block}"
    assert min(grid) > 0 and max(grid[1:]) <= MAX_GRID_YZ, f"{source.name}: grid {grid}"
    assert shared_bytes <= MAX_SHARED_BYTES, f"{source.name}: {shared_bytes} shared bytes"
    sizes = (ctypes.c_uint * 6)(*grid, *block)

    def run():
        finished = threads().run_grid(entry, parameters, sizes, shared_bytes)
        assert finished, f"the threads of {source.name} wait at different barriers"

    return run

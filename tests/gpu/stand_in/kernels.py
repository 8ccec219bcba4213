"""Build a kernel's CUDA source for the host, and run it."""

import ctypes
import math
import subprocess
from functools import cache
from pathlib import Path

from neonish.backends.codegen.cache import cached_file

HERE = Path(__file__).parent
MAX_THREADS, MAX_GRID_YZ, MAX_SHARED_BYTES = 1024, 65535, 163 << 10
# A misaligned load stops a kernel on a card, and so it does here.
CHECKS = ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]


def build_library(name, text, *flags):
    command = ["g++", "-std=c++17", "-shared", "-fPIC", "-pipe", "-w", "-x", "c++", "-", *flags]

    def make(path):
        done = subprocess.run([*command, "-o", path], input=text, text=True, capture_output=True)
        assert done.returncode == 0, f"g++ cannot compile {name}:\n{done.stderr}"

    return cached_file(f"stand-in-{name}.so", " ".join(command) + text, make)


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


@cache
def build(source):
    """The path of a library whose function `entry` runs one thread of the kernel."""
    entry = (
        f'extern "C" unsigned long entry(const char* p) {{ return call_kernel({source.name}, p); }}'
    )
    text = "\n".join([(HERE / "cuda_on_host.h").read_text(), source.text, entry])
    flags = "-Og", "-nostdlib", "-fno-exceptions", "-fno-gnu-unique", "-Wl,-Bsymbolic", *CHECKS
    return build_library(source.name, text, *flags)


@cache
def _entry(source):
    threads()
    entry = ctypes.CDLL(str(build(source))).entry
    entry.restype, entry.argtypes = ctypes.c_ulong, [ctypes.c_char_p]
    return entry


def runner(source, grid, block, parameters, shared_bytes):
    """A function that runs the grid. Whatever a card would refuse to launch is refused here."""
    entry = _entry(source)
    assert entry(None) == len(parameters), f"{source.name} takes {entry(None)} bytes of parameters"
    assert 0 < math.prod(block) <= MAX_THREADS and block[2] <= 64, f"{source.name}: block {block}"
    assert min(grid) > 0 and max(grid[1:]) <= MAX_GRID_YZ, f"{source.name}: grid {grid}"
    assert shared_bytes <= MAX_SHARED_BYTES, f"{source.name}: {shared_bytes} shared bytes"
    sizes = (ctypes.c_uint * 6)(*grid, *block)

    def run():
        finished = threads().run_grid(entry, parameters, sizes, shared_bytes)
        assert finished, f"the threads of {source.name} wait at different barriers"

    return run

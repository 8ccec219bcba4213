"""Run the C kernels of `mkl` under AddressSanitizer and UBSan. It needs GCC.

    python -m tests.mkl.sanitize [pytest's arguments]

This starts pytest with the sanitizer's runtime loaded, and with this module as a plugin. Every
buffer, even a plan's temporary, is then a heap block of its own, which ends with the 64 bytes that
a kernel may read but not write. Overruns from one part of a kernel's scratch into the next part
stay unseen, as do the accesses of oneDNN and oneMKL.
"""

import ctypes
import os
import subprocess
import sys
import weakref
from contextlib import nullcontext

import pytest

from neonish.backends.host import ALIGNMENT_BYTES
from neonish.backends.mkl.backend import MklBackend
from neonish.backends.mkl.compilers import find_compilers
from neonish.core.buffer import Buffer

TESTS = [
    "tests/mkl/sanitizer_sees.py",
    "tests/ops/test_backends.py",
    "tests/mkl/test_gemm.py",
    "tests/mkl/test_attention.py",
    "tests/mkl/test_convolutions.py",
    "tests/mkl/test_bf16.py",
    "tests/generation/test_gemv.py",
    "tests/generation/test_int8.py",
    "tests/generation/test_tokens.py",
    "tests/mkl/test_long_sums.py::test_the_general_weight_gradient_in_each_layout",
]
# Checks that are calls, in code that is not optimised, compile several times faster.
FLAGS = (
    "-O0 -g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all "
    "--param=asan-instrumentation-with-call-threshold=0"
)
SLACK = b"\xff" * 64

_libc = ctypes.CDLL(None)
_blocks = weakref.WeakSet()
_overwritten = []


class Block:
    """`nbytes` and the slack, all filled with NaN, between the sanitizer's red zones."""

    def __init__(self, nbytes):
        self.nbytes, self.start = nbytes, ctypes.c_void_p()
        size = ctypes.c_size_t(nbytes + len(SLACK))
        if _libc.posix_memalign(ctypes.byref(self.start), ctypes.c_size_t(ALIGNMENT_BYTES), size):
            raise MemoryError
        ctypes.memset(self.start, SLACK[0], size)
        _blocks.add(self)

    def check_slack(self):
        end = self.start.value + self.nbytes
        if ctypes.string_at(end, len(SLACK)) != SLACK:
            _overwritten.append(self.nbytes)
            ctypes.memmove(end, SLACK, len(SLACK))

    def __del__(self):
        self.check_slack()
        _libc.free(self.start)


class ScatteredArena(Buffer):
    """Each part is a block of its own. A plan's constants are also made so, and used whole."""

    def part(self, offset, nbytes):
        return allocate(None, nbytes)


def allocate(backend, nbytes, pooled=True):
    block = Block(nbytes)
    return (Buffer if pooled else ScatteredArena)(block.start.value, nbytes, block)


def overwritten_slack():
    """The sizes of the buffers whose slack was written since the last call."""
    for block in list(_blocks):
        block.check_slack()
    found, _overwritten[:] = list(_overwritten), []
    return found


@pytest.fixture(autouse=True)
def _separate_blocks(monkeypatch):
    monkeypatch.setattr(MklBackend, "allocate", allocate)
    # FLAGS are GCC's.
    monkeypatch.setattr("tests.mkl.portability._build_for_other_machines", lambda *_: None)
    # The tests' own guards would take the place of the red zones.
    monkeypatch.setattr("tests.ops.harness.guarded_memory", nullcontext)
    monkeypatch.setattr("tests.mkl.support.FENCE_BYTES", 0)
    yield
    assert not overwritten_slack(), "a kernel wrote just past the end of a buffer"


def main(arguments):
    compiler = find_compilers()[0].command
    command = [*compiler, "-print-file-name=libasan.so"]
    runtime = subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    if not os.path.isabs(runtime):
        sys.exit(f"{command[0]} has no AddressSanitizer runtime; name a GCC that has in CC")
    environment = os.environ | {
        # The runtime wraps C++'s throw, which oneDNN uses, and must find that at the start.
        "LD_PRELOAD": f"{runtime} libstdc++.so.6",
        "CC": " ".join(["env -u LD_PRELOAD", *compiler]),
        "ASAN_OPTIONS": "detect_leaks=0:redzone=256:quarantine_size_mb=64:malloc_context_size=0",
        "NEONISH_CFLAGS": f"{FLAGS} {os.environ.get('NEONISH_CFLAGS', '')}",
    }
    named = any(os.path.exists(argument.partition("::")[0]) for argument in arguments)
    # A report ends the process, so it must not go to a file that pytest has put in stderr's place.
    options = ["-p", __spec__.name, "--capture=sys", "--backends=mkl", *([] if named else TESTS)]
    os.execve(sys.executable, [sys.executable, "-m", "pytest", *options, *arguments], environment)


if __name__ == "__main__":
    main(sys.argv[1:])

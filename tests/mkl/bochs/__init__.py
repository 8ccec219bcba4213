"""`mkl` with its kernels on an emulated Sapphire Rapids, which has AVX-512, its BF16 and AMX.

    export NEONISH_BOCHS=bochs
    pytest tests/mkl/test_bf16.py -k bochs
    pytest -p tests.mkl.bochs tests/generation/test_gemv.py

As a plugin, it takes the place of `mkl` in every test. The test's buffers must fit into 32 MiB, and
its kernels must not call libm.

It takes Bochs 3 and its terminal display (Debian 13: bochs, bochs-term). There is no operating
system: kernels are linked statically, and all memory is one block that each launch loads and saves.
"""

import ctypes
import mmap
import os
import subprocess
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from neonish.backends.codegen.cache import cached_file
from neonish.backends.mkl import machine
from neonish.backends.mkl.backend import MklBackend
from neonish.backends.mkl.bf16 import BY_NAME
from neonish.backends.mkl.calls import NativeCall, pack_arguments
from neonish.backends.mkl.elementwise_loop import ElementwiseLoop
from neonish.backends.mkl.toolchain import C_FOLDER, Toolchain, expanded
from neonish.core.buffer import Buffer
from neonish.core.layout import Layout, round_up
from tests.conftest import FACTORIES

COMMAND = os.environ.get("NEONISH_BOCHS")
HERE, GIB = Path(__file__).parent, 1 << 30
#: Bochs 3.0 loads up to four images, each into one of its blocks of memory.
BLOCK, IMAGES = 8 << 20, 4
FIRST, FIRST_FREE = BLOCK, BLOCK + (1 << 16)
PLACES = {"STACK_TOP": FIRST, "PAGE_TABLES": FIRST, "CALLS": FIRST + 3 * 4096}
SETTINGS = """\
cpu: model=sapphire_rapids, reset_on_triple_fault=0
memory: guest=64, host=64, block_size=8192
romimage: file=rom
vgaromimage: file=/dev/null
display_library: term
magic_break: enabled=1
panic: action=report
sound: driver=dummy
log: log
"""


class BochsBackend(MklBackend):
    """The emulated machine has its memory both at address 0 and at the address that it has here.

    `bf16` names a set of instructions. Without one, the precision is float32.
    """

    def __init__(self, folder, bf16=None):
        with mock.patch.dict(os.environ, NEONISH_BF16="emulated-amx"):
            super().__init__(precision="bf16" if bf16 else "fp32", threads=2, rng_seed=0)
        self.isa, self.bf16 = machine.ISAS["avx512"], bf16 and BY_NAME[bf16]
        self.lanes, self.blocked = 16, Layout("blocked", 16)
        self._mkl = self._dnnl = None
        self._folder, self._symbols, self._end = folder, {}, FIRST_FREE

        reserved = np.frombuffer(mmap.mmap(-1, 2 * GIB), np.uint8)
        self._base = round_up(reserved.ctypes.data, GIB)
        self._memory = reserved[self._base - reserved.ctypes.data :]
        root, low, high = self._memory[FIRST : FIRST + 3 * 4096].view(np.int64).reshape(3, 512)
        root[0], root[self._base >> 39] = FIRST + 4096 | 3, FIRST + 8192 | 3
        low[0] = high[self._base >> 30 & 511] = 0x83  # a writable page of 1 GiB

        places = (f"-D{name}={address}" for name, address in PLACES.items())
        self._run("gcc", "-c", *places, HERE / "reset.S", "-o", "reset.o")
        self._run("objcopy", "-O", "binary", "-j", ".text", "reset.o", "rom")
        self._run("gcc", "-c", "-O1", "-ffreestanding", HERE / "runtime.c", "-o", "runtime.o")

    def _run(self, *command, **options):
        options |= {"cwd": self._folder, "text": True, "check": True, "stdout": subprocess.PIPE}
        return subprocess.run(list(map(str, command)), **options).stdout

    def allocate(self, nbytes, pooled=True):
        start, self._end = self._end, round_up(self._end + nbytes + 64, 64)
        assert self._end < FIRST + IMAGES * BLOCK
        return Buffer(self._base + start, nbytes, self._memory)

    def _placed(self, data):
        address = BochsBackend.allocate(self, len(data)).address  # without a test's guard bytes
        ctypes.memmove(address, data, len(data))
        return address

    def build(self, kernels):
        pass

    def symbol(self, source, name):
        if source not in self._symbols:
            flags = *Toolchain(None, self.isa).flags, "-fopenmp", "-fno-stack-protector"
            text = (HERE / "errata.h").read_text() + source.text()

            def compile_to(path):
                command = "gcc", *flags, f"-I{C_FOLDER}", "-c", "-x", "c", "-", "-o", path
                self._run(*command, input=text)

            identity = " ".join(flags) + text + expanded(source.file)
            objects = cached_file("bochs.o", identity, compile_to), "runtime.o"
            start = self._end = round_up(self._end, 4096)
            options = "-N", "--no-warn-rwx-segments", "-e0", "--wrap=GOMP_parallel"
            self._run("ld", *options, f"-Ttext={start:#x}", *objects, "-o", "linked")
            self._run("objcopy", "-O", "binary", "linked", "image")
            lines = map(str.split, self._run("nm", "linked").splitlines())
            self._symbols[source] = {symbol: int(address, 16) for address, _, symbol in lines}
            self._placed((self._folder / "image").read_bytes())
            self._end = round_up(max(self._end, self._symbols[source]["_end"]), 64)
        return self._symbols[source][name]

    def call(self, source, entry, keep=None, /, **arguments):
        moved = {table.ctypes.data: self._placed(table.tobytes()) for table in _arrays_in(keep)}

        def relocated(value):
            if isinstance(value, (list, tuple)):
                return list(map(relocated, value))
            return moved.get(value, value) if type(value) is int else value

        arguments = {name: relocated(value) for name, value in arguments.items()}
        struct = self._placed(bytes(pack_arguments(source, entry, arguments)))
        return NativeCall(self.symbol(source, entry), [struct])

    def _native_sequence(self, calls):
        words = [word for call in calls for word in (call.function, *call.arguments)] + [0]

        def run():
            listed = self._memory[PLACES["CALLS"] : FIRST_FREE].view(np.int64)
            listed[: len(words)] = words
            used, folder = self._memory[FIRST : self._end], self._folder
            settings = SETTINGS
            for i, start in enumerate(range(0, used.size, BLOCK), 1):
                used[start : start + BLOCK].tofile(folder / f"image{i}")
                settings += f"optramimage{i}: file=image{i}, address={FIRST + start:#x}\n"
            (folder / "settings").write_text(settings)
            (folder / "commands").write_text(f'c\nwritemem "memory" {FIRST} {used.size}\nq\n')
            (folder / "memory").unlink(missing_ok=True)
            command = COMMAND, "-q", "-f", "settings", "-debugger", "-rc", "commands"
            environment = os.environ | {"TERM": "vt100"}
            options = {"stdin": subprocess.DEVNULL, "capture_output": True, "env": environment}
            subprocess.run(command, cwd=folder, check=False, timeout=600, **options)
            assert (folder / "memory").exists(), (folder / "log").read_text()[-3000:]
            used[:] = np.fromfile(folder / "memory", np.uint8)
            assert not listed[0], "a kernel has not returned"

        return run


@pytest.fixture(autouse=True)
def _in_place_of_mkl(monkeypatch, tmp_path_factory):
    def start(**options):
        return BochsBackend(tmp_path_factory.mktemp("bochs"))

    monkeypatch.setitem(FACTORIES, "mkl", start)


def _arrays_in(kept):
    if isinstance(kept, np.ndarray):
        yield kept
    elif isinstance(kept, ElementwiseLoop):
        yield kept._outer_strides
    elif isinstance(kept, (dict, tuple, list)):
        for item in kept.values() if isinstance(kept, dict) else kept:
            yield from _arrays_in(item)

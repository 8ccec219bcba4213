"""What this process may use of its CPU: the instruction set, the caches and the threads."""

from __future__ import annotations

import os
import platform
import re
from functools import cache
from typing import NamedTuple

from neonish.workers import cores_of_this_rank
from neonish.workers.cpus import read_system_file


class Isa(NamedTuple):
    name: str
    lanes: int  # floats in a vector
    registers: int
    needs: frozenset[str]  # CPU flags
    compiler_flags: tuple[str, ...]


_AVX2 = ("avx2", "fma")
_AVX512 = (*_AVX2, "avx512f", "avx512vl", "avx512bw", "avx512dq")


def _x86(name: str, lanes: int, registers: int, features: tuple[str, ...], *tuning: str) -> Isa:
    switches = (f"-m{feature}" for feature in features)
    return Isa(name, lanes, registers, frozenset(features), (*switches, *tuning))


ISAS = {
    "avx512": _x86("avx512", 16, 32, _AVX512, "-mtune=skylake-avx512", "-mprefer-vector-width=512"),
    "avx2": _x86("avx2", 8, 16, _AVX2, "-mtune=skylake"),
    "baseline": Isa("baseline", 4, 32 if platform.machine() == "aarch64" else 16, frozenset(), ()),
    # For tests: the vector width and the tile shapes of AVX-512, with two registers to a vector.
    "emulated-avx512": _x86("emulated-avx512", 16, 32, _AVX2),
}


@cache
def cpu_field(name: str) -> str:
    """A line of /proc/cpuinfo, such as "model name", or nothing."""
    found = re.search(rf"^{name}\s*: (.*)$", read_system_file("/proc/cpuinfo"), re.MULTILINE)
    return found[1] if found else ""


def usable_isas() -> dict[str, Isa]:
    """The fastest first. Under an emulator, /proc/cpuinfo may be that of the host."""
    flags = set(cpu_field("flags").split() if platform.machine() == "x86_64" else ())
    return {name: isa for name, isa in ISAS.items() if isa.needs <= flags}


def choose_isa() -> Isa:
    """The fastest instruction set of this CPU, or the one that `NEONISH_ISA` names."""
    usable = usable_isas()
    asked = os.environ.get("NEONISH_ISA", "").lower()
    if asked and asked not in usable:
        raise ValueError(f"NEONISH_ISA is {asked!r}, but this CPU has only {', '.join(usable)}")
    return usable[asked or next(iter(usable))]


@cache
def _cache_bytes(index: int) -> int:
    size = read_system_file(f"/sys/devices/system/cpu/cpu0/cache/index{index}/size")
    return int(found[1]) * 1024 if (found := re.match(r"(\d+)K", size)) else 0


def l1_bytes() -> int:
    """The size of one core's first-level data cache."""
    return _cache_bytes(0) or 32 * 1024


def l2_bytes() -> int:
    """The size of one core's second-level cache."""
    return _cache_bytes(2) or 512 * 1024


def has_chiplets() -> bool:
    """True if taking a cache line from another core can be slower than reading it from memory."""
    return cpu_field("vendor_id") == "AuthenticAMD"


def default_threads() -> int:
    """`OMP_NUM_THREADS`, or else this rank's share of the cores that affinity and quota allow."""
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if asked.isdigit() and int(asked):
        return int(asked)
    return cores_of_this_rank()

"""What this process may use of its CPU: the instruction set, the caches and the threads."""

from __future__ import annotations

import math
import os
import platform
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

from neonish.core.workers import world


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
}


def _read(path: str | Path) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""


@cache
def cpu_field(name: str) -> str:
    """A line of /proc/cpuinfo, such as "model name", or nothing."""
    found = re.search(rf"^{name}\s*: (.*)$", _read("/proc/cpuinfo"), re.MULTILINE)
    return found[1] if found else ""


def choose_isa() -> Isa:
    """The widest instruction set of this CPU, or the one that `NEONISH_ISA` names."""
    flags = set(cpu_field("flags").split())
    usable = {name: isa for name, isa in ISAS.items() if isa.needs <= flags}
    asked = os.environ.get("NEONISH_ISA", "").lower()
    if asked and asked not in usable:
        raise ValueError(f"NEONISH_ISA is {asked!r}, but this CPU has only {', '.join(usable)}")
    return usable[asked or next(iter(usable))]


@cache
def l2_bytes() -> int:
    """The size of one core's second-level cache."""
    found = re.match(r"(\d+)K", _read("/sys/devices/system/cpu/cpu0/cache/index2/size"))
    return int(found[1]) * 1024 if found else 512 * 1024


def has_chiplets() -> bool:
    """Can taking a line from another core be slower than a trip to memory?"""
    return cpu_field("vendor_id") == "AuthenticAMD"


def default_threads() -> int:
    """`OMP_NUM_THREADS`, or else this rank's share of the cores that affinity and quota allow."""
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if asked.isdigit() and int(asked):
        return int(asked)
    return max(1, math.floor(min(_cores(), cpu_quota())) // world().ranks_sharing_cpus)


def _cores() -> int:
    """Two hardware threads of one core share its vector units, so they count once."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return len({_read(siblings.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)})


def cpu_quota(
    root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> float:
    """The tightest limit, in CPUs, on this process's control groups and on those above them."""
    limits = [math.inf]
    for line in _read(membership).splitlines() or ["0::/"]:
        _, controllers, group = line.split(":", 2)
        for folder in (Path(group), *Path(group).parents):
            base = root / controllers / folder.relative_to("/")
            version_1 = _read(base / "cpu.cfs_quota_us") + " " + _read(base / "cpu.cfs_period_us")
            words = (_read(base / "cpu.max") or version_1).split()
            if len(words) == 2 and words[0].isdigit():
                limits.append(int(words[0]) / int(words[1]))
    return min(limits)

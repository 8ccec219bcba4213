"""The CPUs that this process may use: its affinity, and its container's quota."""

from __future__ import annotations

import ctypes
import os
import re
from contextlib import suppress
from pathlib import Path

#: With any of these, an OpenMP runtime binds the main thread to one place. GNU's does on loading.
_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


def read_system_file(path: str | Path) -> str:
    """A file of /proc or /sys, or nothing if this system lacks it."""
    try:
        return os.fsdecode(Path(path).read_bytes())
    except OSError:
        return ""


def loaded_paths(name: str) -> list[str]:
    """The shared libraries in this process whose file name contains `name`."""
    paths = (line.split(None, 5)[-1] for line in read_system_file("/proc/self/maps").splitlines())
    return list(dict.fromkeys(path for path in paths if name in os.path.basename(path)))


def allowed_cpus() -> set[int]:
    """The affinity that the process had before OpenMP narrowed that of the calling thread."""
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    cpus = os.sched_getaffinity(0)
    if any(name in os.environ for name in _BINDING_VARIABLES):
        for path in loaded_paths("libgomp") + (loaded_paths("libiomp") or loaded_paths("libomp")):
            with suppress(OSError, AttributeError):  # places came with OpenMP 4.5
                cpus |= _cpus_of_places(ctypes.CDLL(path))
    return cpus


def _cpus_of_places(openmp: ctypes.CDLL) -> set[int]:
    cpus: set[int] = set()
    for place in range(openmp.omp_get_num_places()):
        ids = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
        openmp.omp_get_place_proc_ids(place, ids)
        cpus.update(ids)
    return cpus


def physical_cores(cpus: set[int]) -> int:
    """Two hardware threads of one core share its vector units, so they count once."""
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return len({read_system_file(siblings.format(cpu)) or cpu for cpu in cpus})


def cpu_quotas(
    root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> dict[int, float]:
    """The limit, in CPUs, of each control group that this process is in or below.

    The key is the group's inode, which is the same for all processes that share its limit.
    """
    limits = {}
    for line in read_system_file(membership).splitlines() or ["0::/"]:
        _, controllers, group = line.split(":", 2)
        if controllers and not re.search(r"\bcpu\b", controllers):
            continue
        # Version 1 is mounted as cpu, cpu,cpuacct or cpuacct,cpu, whichever order `line` has.
        for mount in root.glob("*cpu*") if controllers else [root]:
            for folder in (Path(group), *Path(group).parents):
                base = mount / folder.relative_to("/")
                for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
                    words = " ".join(read_system_file(base / name) for name in names).split()
                    if len(words) == 2 and words[0].isdigit():
                        limits[base.stat().st_ino] = int(words[0]) / int(words[1])
    return limits

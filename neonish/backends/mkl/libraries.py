"""Find and load oneMKL, oneDNN and the one OpenMP runtime that they share with our kernels."""

from __future__ import annotations

import ctypes
import os
import platform
import site
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

from neonish.backends.codegen.cache import cached_file
from neonish.backends.mkl.elf import empty_library
from neonish.errors import BackendUnavailable
from neonish.workers.cpus import loaded_paths

#: True if `pip install` brings oneMKL and oneDNN to this machine.
HAVE_WHEELS = platform.machine() == "x86_64"
REMEDY = (
    "install neonish again with its dependencies, or run its prepare_mkl.sh"
    if HAVE_WHEELS
    else f"it has no wheel for {platform.machine()}"
)
OLDEST_MKL = 2024
_MKL_THREADING_INTEL, _MKL_SEQUENTIAL, _MKL_THREADING_GNU = 0, 1, 3
_OMP_PAUSE_SOFT = 1
_LIBGOMP = "libgomp.so.1"


class Missing(Exception):
    """A library is not there. `mkl` then runs on the rest."""


def _installed(name: str) -> list[str]:
    """The copies of a library where wheels and conda put it: in `lib`, which is two levels above
    site-packages, or with `pip install --target` inside that folder."""
    prefixes = sys.prefix, f"{sys.prefix}/local", site.getuserbase(), sys.base_prefix
    folders = [os.path.join(prefix, "lib") for prefix in prefixes]
    for entry in filter(os.path.isabs, sys.path):
        if os.path.basename(os.path.normpath(entry)) in ("site-packages", "dist-packages"):
            folders.append(os.path.normpath(f"{entry}/../.."))
        folders.append(os.path.join(entry, "lib"))
    paths = (os.path.join(folder, name) for folder in dict.fromkeys(folders))
    return list(filter(os.path.exists, paths))  # which is false where a folder cannot be entered


@contextmanager
def _environment(**defaults: str) -> Iterator[None]:
    """Set those of the variables that the user has not, while a library reads them."""
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


def _provider(symbol: str) -> str:
    """The library in which the loader finds `symbol` for all that is loaded from now on."""
    process, info = ctypes.CDLL(None), (ctypes.c_char_p * 4)()  # a Dl_info, whose path is first
    process.dladdr(getattr(process, symbol), info)
    return os.path.realpath(os.fsdecode(info[0] or b""))


def _answer_for_libgomp() -> None:
    """Load Intel's runtime, which comes with oneMKL, and make the loader take it for GNU's.

    oneDNN and GCC's kernels load only beside a library that is named libgomp.so.1. An empty one
    will do, since they find their symbols in any library that is global.
    """
    intel = next(iter(loaded_paths("libiomp5") or _installed("libiomp5.so")), "libiomp5.so")
    ctypes.CDLL(intel, ctypes.RTLD_GLOBAL)
    image = empty_library(_LIBGOMP)
    ctypes.CDLL(str(cached_file("empty.so", image.hex(), lambda path: path.write_bytes(image))))


class OpenMp:
    """The runtime that serves the process: GNU's, unless Intel's is loaded or GNU's not installed.

    Intel's and LLVM's implement GNU's ABI as well, and abort if both start in one process. So
    whichever library comes first among the global symbols does the work for everybody. That may be
    PyTorch's copy of GNU's, or Intel's under a NumPy that is built on oneMKL.
    """

    def __init__(self) -> None:
        for path in loaded_paths("libiomp5")[:1]:
            with suppress(OSError):
                ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
        try:
            ctypes.CDLL(_LIBGOMP, ctypes.RTLD_GLOBAL)
        except OSError as error:
            try:
                _answer_for_libgomp()
            except OSError:
                raise Missing(f"{error}; install libgomp1") from error
        self.path = _provider("omp_get_max_threads")
        self.library = ctypes.CDLL(self.path)
        self.is_gnu = not hasattr(self.library, "__kmpc_fork_call")
        # A forked child inherits the pool's bookkeeping but not its threads, and would wait for
        # them for ever. So the pool is disbanded before a fork. It forms again when needed.
        self.broken_by_fork = False
        if hasattr(self.library, "omp_pause_resource_all"):
            os.register_at_fork(before=lambda: self.library.omp_pause_resource_all(_OMP_PAUSE_SOFT))
        else:
            os.register_at_fork(after_in_child=lambda: setattr(self, "broken_by_fork", True))

    def most_threads(self) -> int:
        """The largest team that `OMP_THREAD_LIMIT` and `OMP_MAX_ACTIVE_LEVELS` allow."""
        library = self.library
        return library.omp_get_thread_limit() if library.omp_get_max_active_levels() else 1

    @contextmanager
    def threads(self, count: int) -> Iterator[None]:
        """A block in which teams have exactly `count` threads, whatever `OMP_DYNAMIC` says."""
        library = self.library
        count_before, dynamic_before = library.omp_get_max_threads(), library.omp_get_dynamic()
        library.omp_set_num_threads(count)
        library.omp_set_dynamic(0)
        try:
            yield
        finally:
            library.omp_set_num_threads(count_before)
            library.omp_set_dynamic(dynamic_before)


@cache
def openmp() -> OpenMp:
    return OpenMp()


@dataclass(frozen=True)
class Mkl:
    library: ctypes.CDLL
    path: str
    version: str


@cache
def load_mkl(isa: str | None) -> Mkl:
    """oneMKL on our OpenMP runtime. `isa` holds it to an instruction set, if it has not run yet."""
    runtime = openmp()
    limit = {"MKL_ENABLE_INSTRUCTIONS": "AVX2"} if isa == "avx2" else {}
    with _environment(MKL_THREADING_LAYER="GNU", **limit):
        try:
            import mkl as service
        except ImportError as error:
            raise Missing(f"{error}; {REMEDY}") from error
        found: Any = service.get_version()
    version = f"{found['MajorVersion']}.{found['UpdateVersion']}"
    path = next(iter(loaded_paths("libmkl_rt")), "libmkl_rt.so")
    if found["MajorVersion"] < OLDEST_MKL:
        raise BackendUnavailable(
            f"oneMKL {version} ({path}) is too old: {OLDEST_MKL} or later is needed. "
            f"Take it off LD_LIBRARY_PATH if it is there, or {REMEDY}."
        )
    library = ctypes.CDLL(path)
    layer = library.MKL_Set_Threading_Layer(_MKL_THREADING_GNU)  # it keeps one that it has used
    on_ours = layer == _MKL_THREADING_GNU or (layer == _MKL_THREADING_INTEL and not runtime.is_gnu)
    if not on_ours and layer != _MKL_SEQUENTIAL:
        raise Missing(
            "it already runs on another OpenMP runtime, whose threads would compete with ours; "
            "set MKL_THREADING_LAYER=GNU"
        )
    return Mkl(library, path, version)


def load_dnnl() -> tuple[ctypes.CDLL, str]:
    """The library that `NEONISH_DNNL` names, or else the installed oneDNN, and its path."""
    if named := os.environ.get("NEONISH_DNNL"):
        try:
            return ctypes.CDLL(named), named
        except OSError as error:
            raise BackendUnavailable(
                f"NEONISH_DNNL names no library that loads: {error}"
            ) from error
    openmp()
    problem = "libdnnl.so.3 was not found"
    for path in (*_installed("libdnnl.so.3"), "libdnnl.so.3"):
        try:
            return ctypes.CDLL(path), path
        except OSError as error:
            problem = str(error) if os.path.isabs(path) else problem
    raise Missing(f"{problem}; {REMEDY}")

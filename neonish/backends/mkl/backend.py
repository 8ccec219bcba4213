"""The `mkl` backend."""

from __future__ import annotations

import ctypes
import itertools
import os
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from neonish.backends.host import HostBackend, view
from neonish.backends.mkl import dnnl, fusions, in_place, libraries, machine, peak
from neonish.backends.mkl.bf16 import choose_bf16
from neonish.backends.mkl.calls import NativeCall, address_of, pack_arguments
from neonish.backends.mkl.compilers import CompileError
from neonish.backends.mkl.kernels import KERNELS
from neonish.backends.mkl.normal import NativeNormals
from neonish.backends.mkl.toolchain import Source, Toolchain, source, start_toolchain
from neonish.compiler.kernel import Call, Kernel, Unsupported
from neonish.compiler.plan import InPlaceInput, Launcher, optimise
from neonish.core.buffer import Buffer
from neonish.core.graph import Graph, Node, Value
from neonish.core.layout import Layout, round_up
from neonish.core.tensor import Tensor
from neonish.errors import BackendUnavailable, SlowPathWarning

T = TypeVar("T")

SHARED_COPY_BYTES = 1 << 17  # from here on, all threads copy a batch
SHARED_TENSOR_COPY_BYTES = 1 << 20  # and a tensor, for which they may have to wake up

_COST_OF_MISSING = {
    "the C compiler": "elementwise work, max pooling, costs and updates run on NumPy, and "
    "so do large weight gradients: several times slower in all",
    "oneDNN": "3-D convolutions, and some that are 1-D or grouped, run on NumPy",
    "oneMKL": "GEMMs run on oneDNN, or without it on our own kernel",
}
_said_missing: set[str] = set()
_TEAM_IS_SHORT = -1  # of replay.c


def _available_threads(asked: int | None) -> int:
    """The threads to plan for: no more than OpenMP will give."""
    threads = asked or machine.default_threads()
    with suppress(libraries.Missing):  # the parts that need OpenMP report that
        threads = min(threads, libraries.openmp().most_threads())
    if asked and threads < asked:
        warnings.warn(
            f"mkl runs on {threads} of the {asked} threads that were asked for: OMP_THREAD_LIMIT "
            "or OMP_MAX_ACTIVE_LEVELS allows no more",
            stacklevel=2,
        )
    return threads


def _on_a_new_thread(attempt: Callable[[], bool], threads: int) -> None:
    """Retry on a new thread, which is outside any parallel region and so gets a full team."""
    with ThreadPoolExecutor(1) as outside:
        if not outside.submit(attempt).result():
            raise RuntimeError(
                f"OpenMP no longer gives mkl the {threads} threads that it has planned for; "
                "start the backend with fewer, by threads= or OMP_NUM_THREADS"
            )


class MklBackend(HostBackend):
    """Uses whichever of oneMKL, oneDNN and a C compiler it finds, and warns once of the others.

    A kernel's factory asks for one through `need_compiler`, `need_dnnl` or `need_mkl`, which
    decline the node if it is not there. With `on_demand`, the two libraries are loaded only then.
    """

    name = "mkl"
    kernels = KERNELS
    precisions = ("fp32", "bf16")
    lowers_every_gemm = False

    def __init__(self, threads: int | None = None, on_demand: bool = False, **options: Any) -> None:
        super().__init__(threads=_available_threads(threads), **options)
        self.isa = machine.choose_isa()
        self.lanes = self.isa.lanes
        self.bf16 = choose_bf16(self.isa) if self.precision == "bf16" else None
        #: The layout of images between layers: one vector holds `lanes` channels of one pixel.
        self.blocked = Layout("blocked", self.lanes)
        self._optimised: WeakKeyDictionary[Graph, Graph] = WeakKeyDictionary()
        self.missing: dict[str, str] = {}
        self._isa_limit = self.isa.name if os.environ.get("NEONISH_ISA") else None
        self._set_mkl_threads: Any = None
        if not on_demand:
            _ = self._mkl, self._dnnl
        self._toolchain = self._optional("the C compiler", self._start_toolchain)
        if not self._toolchain and not self._dnnl:
            causes = ". ".join(f"{part}: {cause}" for part, cause in self.missing.items())
            raise BackendUnavailable(f"the mkl backend needs a C compiler or oneDNN. {causes}.")
        if self.bf16 and not self._toolchain:
            cause = self.missing["the C compiler"]
            raise BackendUnavailable(f"bf16 on mkl needs a C compiler: {cause}")
        self._say_what_is_missing()
        # On ARM, NumPy's own build rounds in another way.
        if self._toolchain and self._toolchain.can_load(source("normal.c")) and self.lanes > 4:
            self.rng = NativeNormals(self)

    @cached_property
    def _mkl(self) -> libraries.Mkl | None:
        if found := self._optional("oneMKL", lambda: libraries.load_mkl(self._isa_limit)):
            self._set_mkl_threads = found.library.MKL_Set_Num_Threads_Local
        return found

    @cached_property
    def _dnnl(self) -> dnnl.Dnnl | None:
        return self._optional("oneDNN", lambda: dnnl.load(self._isa_limit))

    def _optional(self, part: str, load: Callable[[], T]) -> T | None:
        try:
            return load()
        except (libraries.Missing, CompileError) as error:
            self.missing[part] = str(error)
            return None

    def _say_what_is_missing(self) -> None:
        if self._toolchain and not libraries.HAVE_WHEELS:
            return  # this is all that can be installed, and a node that runs on NumPy still warns
        category = UserWarning if self._toolchain else SlowPathWarning
        for part, cause in self.missing.items():
            if part not in _said_missing:
                _said_missing.add(part)
                message = f"mkl runs without {part} ({cause}), so {_COST_OF_MISSING[part]}"
                warnings.warn(message, category, stacklevel=2)

    def _warn_of_slow_path(self, node: Node, reason: str) -> None:
        # Nearly every node needs the compiler, and the warning at start-up covers them all.
        if "the C compiler is missing" not in reason:
            super()._warn_of_slow_path(node, reason)

    def _start_toolchain(self) -> Toolchain:
        libraries.openmp()  # the kernels link against it
        toolchain = start_toolchain(self.isa, source("replay.c"))
        library = toolchain.library(source("replay.c"))
        self._replay, self._copy_batch = library.replay, library.copy_batch
        self._copy_batch.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_int64] + [ctypes.c_int] * 2
        self._streams = self.threads > 1 and machine.has_chiplets()
        self._replay.restype = ctypes.c_int64
        return toolchain

    def need_compiler(self) -> Toolchain:
        return self._need(self._toolchain, "the C compiler")

    def need_dnnl(self) -> dnnl.Dnnl:
        return self._need(self._dnnl, "oneDNN")

    def need_mkl(self) -> libraries.Mkl:
        return self._need(self._mkl, "oneMKL")

    def _need(self, found: T | None, part: str) -> T:
        if found is None:
            self._say_what_is_missing()
            raise Unsupported(f"{part} is missing")
        return found

    def source(self, file: str, **macros: object) -> Source:
        """A file of the `c` folder with its macros, for `Kernel.sources` and for `call`."""
        wanted = source(file, **macros)
        if not self.need_compiler().can_load(wanted):
            raise Unsupported(f"{file} is not in the cache, and there is no C compiler")
        return wanted

    def symbol(self, source: Source, name: str) -> int:
        """The address of a function or a variable of a source."""
        return address_of(getattr(self.need_compiler().library(source), name))

    def call(self, source: Source, entry: str, keep: Any = None, /, **arguments: Any) -> NativeCall:
        """A call of `void entry(const T *a)`, with T's fields by name. A buffer is a pointer."""
        packed = pack_arguments(source, entry, arguments)
        return NativeCall(self.symbol(source, entry), [ctypes.addressof(packed)], (packed, keep))

    def for_each_thread(self, nbytes: int) -> int:
        """The `Kernel.thread_scratch_bytes` that gives every thread at least `nbytes`."""
        return self.threads * round_up(nbytes, 64)

    def thread_bytes(self, thread_scratch: Buffer) -> int:
        """How far apart the threads' parts of `Operands.thread_scratch` are: whole cache lines."""
        return thread_scratch.nbytes // self.threads // 64 * 64

    @contextmanager
    def lowering_all(self) -> Iterator[None]:
        usual = self.bf16, self.tune, self._chosen
        self.bf16 = self.bf16 and self.bf16._replace(is_forced=True)
        self.tune, self._chosen = False, OrderedDict()  # a float32 kernel could win the timing
        try:
            yield
        finally:
            self.bf16, self.tune, self._chosen = usual

    def own_threads(self) -> AbstractContextManager[None]:
        """A block in which OpenMP has this backend's thread count, which oneDNN plans for."""
        return libraries.openmp().threads(self.threads)

    def copy(self, target: Buffer, source: Buffer, nbytes: int) -> None:
        if (
            SHARED_TENSOR_COPY_BYTES <= nbytes <= abs(target.address - source.address)
            and self.threads > 1
            and self._toolchain
            and not libraries.openmp().broken_by_fork
        ):
            self._copy_batch(target.address, source.address, nbytes, self.threads, self._streams)
        else:
            super().copy(target, source, nbytes)

    def feed(self, buffer: Buffer, value: Value, array: np.ndarray) -> None:
        if (
            array.nbytes >= SHARED_COPY_BYTES
            and (array.dtype, array.shape) == (value.dtype, value.shape)
            and array.flags.c_contiguous
            and self._toolchain
            and not libraries.openmp().broken_by_fork
        ):
            address = array.__array_interface__["data"][0]
            self._copy_batch(buffer.address, address, array.nbytes, self.threads, self._streams)
        else:
            view(buffer, value)[...] = array

    def read_in_place(
        self, launchers: Sequence[Launcher], arguments: Sequence[Tensor]
    ) -> InPlaceInput | None:
        if arguments[0].value.nbytes() < SHARED_COPY_BYTES:
            return None
        return in_place.read_in_place(self, launchers, *arguments)

    def passes(self) -> Sequence[Callable[[Graph], Graph]]:
        return fusions.passes(self) if self._toolchain else ()

    def execute_fused(self, graph: Graph, inputs: Sequence[Tensor]) -> tuple[Tensor, ...] | None:
        if not self._toolchain or self.overrides or self.disabled_passes:
            return None
        if graph not in self._optimised:
            self._optimised[graph] = optimise(graph, self)
        graph = self._optimised[graph]
        known = dict(zip(graph.inputs, inputs, strict=True))
        try:
            for node in graph.nodes:
                outputs = self.execute(node, [known[x] for x in node.inputs])
                known.update(zip(node.outputs, outputs, strict=True))
        except Unsupported:  # a fused node's kernel is banned
            return None
        # Each call's results need values of their own, by which a later node tells them apart.
        results = (known[y] for y in graph.outputs)
        return tuple(Tensor(self, Value(y.shape, y.dtype), y.buffer, y.layout) for y in results)

    def candidates(self, node: Node, offered: tuple[Layout, ...]) -> Iterator[Kernel]:
        remaining = super().candidates(node, offered)
        while True:
            with self.own_threads():
                kernel = next(remaining, None)
            if kernel is None:
                return
            yield kernel

    def build(self, kernels: Sequence[Kernel]) -> None:
        sources = [needed for kernel in kernels for needed in kernel.sources]
        if primitives := [needed for needed in sources if isinstance(needed, dnnl.Primitive)]:
            with self.own_threads():
                for primitive in primitives:
                    primitive.instantiate()
        if self._toolchain:
            self._toolchain.build(needed for needed in sources if isinstance(needed, Source))

    def sequence(self, calls: Sequence[Call]) -> Call:
        parts: list[Call] = []
        for native, group in itertools.groupby(calls, lambda call: isinstance(call, NativeCall)):
            members: list[Any] = list(group)
            parts += [self._native_sequence(members)] if native else members
        return parts[0] if len(parts) == 1 else super().sequence(parts)

    def _native_sequence(self, calls: list[NativeCall]) -> Call:
        openmp, threads, set_mkl_threads = libraries.openmp(), self.threads, self._set_mkl_threads
        words = [word for call in calls for word in call.step()]
        steps = (ctypes.c_int64 * len(words))(*words)
        count = len(calls)

        def ran_with_all_threads() -> bool:
            if self._toolchain:
                failure = self._replay(steps, count, threads, set_mkl_threads)
                if failure > 0:
                    calls[failure // 256].check(failure % 256)
                return failure != _TEAM_IS_SHORT
            if threads > 1 and (
                openmp.library.omp_in_parallel() or openmp.most_threads() < threads
            ):
                return False
            with openmp.threads(threads):
                for call in calls:
                    call()
            return True

        def run() -> None:
            if openmp.broken_by_fork:
                raise RuntimeError(
                    "mkl cannot run in a forked process with this old libgomp; use the 'spawn' "
                    "start method, or start neonish before importing PyTorch"
                )
            if not ran_with_all_threads():
                _on_a_new_thread(ran_with_all_threads, threads)

        return run

    def peak_gflops(self) -> float | None:
        return peak.peak_gflops(self) if self._toolchain else None

    def describe(self) -> dict[str, str]:
        found = {
            "cpu": machine.cpu_field("model name") or "unknown",
            "instruction set": f"{self.isa.name} ({self.lanes} lanes)",
            "threads": str(self.threads),
            "OpenMP": libraries.openmp().path,
        }
        if self.bf16:
            found["bf16"] = str(self.bf16)
        for part, library in (("oneMKL", self._mkl), ("oneDNN", self._dnnl)):
            if library:
                found[part] = f"{library.version} ({library.path})"
        if self._toolchain:
            found["the C compiler"] = str(self._toolchain)
        missing = {part: f"missing: {cause}" for part, cause in self.missing.items()}
        return super().describe() | found | missing

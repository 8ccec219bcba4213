"""The base class of backends: memory, copies, and the choice of kernels."""

from __future__ import annotations

import secrets
import time
import warnings
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Protocol
from weakref import WeakValueDictionary

import numpy as np

from neonish.backends import portable
from neonish.backends.host_kernel import host_kernel, override_kernel
from neonish.backends.neon_functions import NeonFunctions
from neonish.backends.table import KernelTable
from neonish.backends.tuning import fastest
from neonish.compiler.kernel import Call, Kernel, Unsupported
from neonish.core import dlpack
from neonish.core.buffer import Buffer
from neonish.core.context import context
from neonish.core.dtypes import as_dtype, is_float, is_numeric
from neonish.core.graph import Graph, Node, Value
from neonish.core.layout import CONTIGUOUS, Layout
from neonish.core.op import OPS, count_flops
from neonish.core.revision import Revised
from neonish.core.tensor import Tensor
from neonish.errors import SlowPathWarning
from neonish.workers import world

if TYPE_CHECKING:
    from neonish.checking.eager import EagerAudit
    from neonish.compiler.plan import InPlaceInput, Launcher

KERNEL_CACHE_ENTRIES = 2048
_FUNCTIONAL_STREAM = 2**32 - 1  # the random stream of `ops.dropout`; layers use their position


class Pending(Protocol):
    """The result of an asynchronous read to the host."""

    def ready(self) -> bool: ...

    def get(self) -> np.ndarray: ...


class Backend(NeonFunctions, Revised, ABC):
    """Where tensors live and ops run. Make one with `gen_backend`; `with backend:` selects it."""

    name: ClassVar[str]
    kernels: ClassVar[KernelTable | None] = None  # without any, all ops run on the reference
    float_types: ClassVar[tuple[str, ...]] = ("float32",)
    precisions: ClassVar[tuple[str, ...]] = ("fp32",)
    #: Whether `precision` applies to every GEMM and convolution. If not, only kernels that declare
    #: `rounds_operands` may be less precise than float32.
    lowers_every_gemm: ClassVar[bool] = True
    is_synchronous: ClassVar[bool] = False  # True if a launch returns with its results on the host
    pins_batches: ClassVar[bool] = False  # whether to copy a batch into an `empty_batch`
    always_deterministic: ClassVar[bool] = True  # if False, only with `deterministic=True`

    def __init__(
        self,
        *,
        batch_size: int | None = None,
        rng_seed: int | None = None,
        datatype: Any = np.float32,
        precision: str = "fp32",
        threads: int | None = None,
        device_id: int | None = None,
        compat_mode: str | None = None,
        deterministic: bool = False,
        tune: bool = False,
    ) -> None:
        self.dtype = np.dtype(datatype)
        for kind, asked, offered in (
            ("datatype", self.dtype.name, self.float_types),
            ("precision", precision, self.precisions),
        ):
            if asked not in offered:
                raise ValueError(
                    f"the {kind} on {self.name} is {' or '.join(offered)}, not {asked}"
                )
        self.bsz = batch_size
        self.precision = precision
        self.threads = threads or 1
        self.device_id = device_id
        self.compat_mode = compat_mode
        self.deterministic = deterministic
        self.tune = tune
        rng_seed = world().seed if rng_seed is None else rng_seed  # workers shuffle alike
        self.rng_seed = secrets.randbits(32) if rng_seed is None else rng_seed
        self.rng = np.random.RandomState(self.rng_seed)
        #: Names of passes to leave out, to find the one that is wrong. Set it before tracing.
        self.disabled_passes: set[str] = set()
        self.overrides: dict[str, Callable[..., Any]] = {}
        self._banned: set[tuple[Hashable, str]] = set()
        self._chosen: OrderedDict[Hashable, Kernel] = OrderedDict()
        self._built: WeakValueDictionary[int, Kernel] = WeakValueDictionary()  # for eager ops
        self._warned: set[Hashable] = set()

    def __enter__(self) -> Backend:
        context.backends.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        context.backends.pop()

    def __repr__(self) -> str:
        return f"<{self.name} backend at {id(self):#x}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> Backend:
        return self

    # What a backend must provide

    @abstractmethod
    def allocate(self, nbytes: int, pooled: bool = True) -> Buffer:
        """Uninitialised memory, aligned to 64 bytes. Kernels may read 64 bytes past its end.

        Memory that is not `pooled` goes back to the system when it is freed.
        """

    @abstractmethod
    def read(self, buffer: Buffer, value: Value, layout: Layout = CONTIGUOUS) -> np.ndarray:
        """A copy of a tensor on the host, in its logical shape. This waits for earlier work."""

    @abstractmethod
    def write(
        self, buffer: Buffer, value: Value, array: np.ndarray, layout: Layout = CONTIGUOUS
    ) -> None:
        """The inverse of `read`. It converts `array` to the value's type."""

    @abstractmethod
    def copy(self, target: Buffer, source: Buffer, nbytes: int) -> None: ...

    @abstractmethod
    def read_later(self, tensor: Tensor) -> Pending:
        """Start to read what a tensor holds once earlier work is done, without waiting for it."""

    # What a backend may override

    def borrow(self, buffer: Buffer, value: Value, layout: Layout = CONTIGUOUS) -> np.ndarray:
        """`read`, for a caller that neither changes nor keeps the array: it may be a view."""
        return self.read(buffer, value, layout)

    def feed(self, buffer: Buffer, value: Value, array: np.ndarray) -> None:
        """`write`, for a batch that goes into a plan."""
        self.write(buffer, value, array)

    def read_in_place(
        self, launchers: Sequence[Launcher], arguments: Sequence[Tensor]
    ) -> InPlaceInput | None:
        """A replay of `launchers` that reads the first argument without a copy, if possible."""
        return None

    def empty_batch(
        self, shape: Sequence[int], dtype: Any, device_id: int | None = None
    ) -> np.ndarray:
        """A host array that `feed` copies quickly: pinned memory of GPU `device_id`, unless -1."""
        return np.empty(shape, dtype)

    def discard(self, buffer: Buffer) -> None:
        """Say that the contents are no longer needed, so that the system may have the pages."""
        return

    def synchronize(self) -> None:
        """Wait for all work that has been started."""
        return

    def dlpack_device(self) -> tuple[int, int]:
        """The DLPack device type and device id."""
        return dlpack.CPU, 0

    def hand_over(self, stream: int | None) -> None:
        """Make another library's `stream`, numbered as in DLPack, wait for the work so far."""
        return

    def lowering_all(self) -> AbstractContextManager[None]:
        """For tests: a block in which every GEMM and convolution uses the lower precision."""
        return nullcontext()

    def collective_route(self) -> str:
        """How tensors travel between workers unless the user chooses: "mpi" or "nccl"."""
        return "mpi"

    def passes(self) -> Sequence[Callable[[Graph], Graph]]:
        """The backend's own rewrites and fusions, in order."""
        return ()

    def build(self, kernels: Sequence[Kernel]) -> None:
        """Compile the kernels' sources."""
        return

    def sequence(self, calls: Sequence[Call]) -> Call:
        """One reusable call that makes all of `calls`, in order."""

        def run() -> None:
            for call in calls:
                call()

        return run

    def launch(self, calls: Sequence[Call]) -> None:
        """Make `calls` once, just as a sequence would."""
        self.sequence(calls)()

    def time_ms(self, groups: Sequence[Sequence[Call]]) -> list[float]:
        """Run groups of calls one after the other, and return how long each took."""
        times = []
        for run in [self.sequence(calls) for calls in groups]:
            start = time.perf_counter()
            run()
            times.append((time.perf_counter() - start) * 1e3)
        return times

    def peak_gflops(self) -> float | None:
        """The rate of float32 FMAs on registers, measured now, if the backend can do that."""
        return None

    def describe(self) -> dict[str, str]:
        """Versions, paths and settings, for `neonish doctor` and for bug reports."""
        return {"numpy": np.__version__}

    # Tensors

    def dtype_for(self, dtype: np.dtype) -> np.dtype:
        """The type that data has here: floats take the backend's, and integers keep theirs."""
        if is_float(dtype):
            return self.dtype
        if not is_numeric(dtype):
            raise TypeError(f"a tensor holds floats, integers or booleans, not {dtype}")
        return dtype.newbyteorder("=") if not dtype.isnative else dtype

    def empty(
        self, shape: int | Sequence[int], dtype: Any = None, name: str | None = None, **hints: Any
    ) -> Tensor:
        """A tensor with arbitrary contents. neon's hints on placement change nothing."""
        if unknown := hints.keys() - {"persist_values", "parallel", "distributed"}:
            raise TypeError(f"unexpected keyword arguments: {', '.join(sorted(unknown))}")
        sizes = tuple(map(int, shape if type(shape) is tuple else np.atleast_1d(shape)))
        tensor = self._new(Value(sizes, self.dtype if dtype is None else as_dtype(dtype)))
        tensor.name = name
        return tensor

    def array(self, data: Any, dtype: Any = None, name: str | None = None, **hints: Any) -> Tensor:
        """A tensor with a copy of `data`."""
        array = np.asarray(data)
        usual = self.dtype_for(array.dtype)
        tensor = self.empty(array.shape, usual if dtype is None else dtype, name, **hints)
        self.write(tensor.buffer, tensor.value, array)
        return tensor

    def from_dlpack(self, source: Any) -> Tensor:
        """A tensor with a copy of another library's array, which is taken through DLPack."""
        if not hasattr(source, "__dlpack__"):
            raise TypeError(f"from_dlpack: a {type(source).__name__} has no __dlpack__ method")
        if isinstance(source, (Tensor, np.ndarray)):
            return self.array(source)
        if source.__dlpack_device__()[0] in (dlpack.CUDA, dlpack.CUDA_MANAGED):
            if self.dlpack_device()[0] != dlpack.CUDA:
                raise ValueError(f"from_dlpack: the array is on a GPU, and this is {self.name}")
            return self.array(source)
        return self.array(np.from_dlpack(source))

    def zeros(self, shape: int | Sequence[int], dtype: Any = None, **options: Any) -> Tensor:
        """A tensor of zeros, with the arguments of `empty`."""
        return self.array(np.broadcast_to(0.0, shape), dtype, **options)

    def ones(self, shape: int | Sequence[int], dtype: Any = None, **options: Any) -> Tensor:
        """A tensor of ones, with the arguments of `empty`."""
        return self.array(np.broadcast_to(1.0, shape), dtype, **options)

    def empty_like(self, other: Tensor, dtype: Any = None, **options: Any) -> Tensor:
        """`empty`, with the shape and by default the type of `other`."""
        return self.empty(other.shape, dtype or other.dtype, **options)

    def zeros_like(self, other: Tensor, dtype: Any = None, **options: Any) -> Tensor:
        """`zeros`, with the shape and by default the type of `other`."""
        return self.zeros(other.shape, dtype or other.dtype, **options)

    def duplicate(self, tensor: Tensor) -> Tensor:
        """A tensor with the same contents, in memory of its own."""
        twin = self._new(Value(tensor.shape, tensor.dtype), tensor.layout)
        self.copy(twin.buffer, tensor.buffer, tensor.value.nbytes(tensor.layout))
        return twin

    def convert(self, tensor: Tensor, layout: Layout) -> Tensor:
        if tensor.layout == layout:
            return tensor
        result = Value(tensor.shape, tensor.dtype)
        node = Node("convert", (tensor.value,), (result,), {"layout": layout}, context.origin)
        return self.execute(node, [tensor])[0]

    def _new(self, value: Value, layout: Layout = CONTIGUOUS) -> Tensor:
        return Tensor(self, value, self.allocate(value.nbytes(layout)), layout)

    @cached_property
    def random_state(self) -> Tensor:
        return self.array([self.rng_seed, _FUNCTIONAL_STREAM, 0], np.int64)

    @cached_property
    def first_row(self) -> Tensor:
        """Where this worker's rows begin in the global batch. Dropout masks depend on it."""
        return self.array(0, np.int64)

    # Kernels

    def override(self, op: str, function: Callable[..., Any] | None) -> None:
        """Compute `op` on this backend with `function`, or with None in the usual way again.

        It gets NumPy arrays, and the op's attributes as keywords, and returns an array.
        """
        if op not in OPS:
            raise ValueError(
                f"override: there is no op {op!r}; the ops are {', '.join(sorted(OPS))}"
            )
        if function is None:
            self.overrides.pop(op, None)
        elif callable(function):
            self.overrides[op] = function
        else:
            raise TypeError(f"override: the kernel for {op} must be a function, not {function!r}")
        self._forget_choices()

    def is_overridden(self, node: Node) -> bool:
        return node.op in self.overrides

    def ban(self, node: Node, kernel: Kernel) -> None:
        """From now on, skip this kernel for nodes with the signature of `node`."""
        self._banned.add((node.signature(), kernel.name))
        self._forget_choices()

    def _forget_choices(self) -> None:
        self._chosen.clear()
        self.eager_audit.reset()
        self.revise()

    def candidates(self, node: Node, offered: tuple[Layout, ...]) -> Iterator[Kernel]:
        """The kernels that take `node`, best first. Unless it is fused, the reference is last."""
        if self.is_overridden(node):
            yield _complete(override_kernel(self, node, offered, self.overrides[node.op]), node)
        refusals = []
        own = self.kernels.factories(node.op) if self.kernels else ()
        for factory in (*own, *portable.KERNELS.factories(node.op)):
            try:
                made = factory(self, node, offered)
                for kernel in [made] if isinstance(made, Kernel) else made:
                    yield _complete(kernel, node)
            except Unsupported as refusal:
                refusals.append(str(refusal))
        if not node.body:
            reason = "; ".join(dict.fromkeys(refusals)) or "no faster kernel is left for this op"
            kernel = host_kernel(self, node, offered)
            if self.kernels and _has_work(node):
                kernel = replace(kernel, slow_because=f"it runs on the NumPy reference: {reason}")
            yield _complete(kernel, node)

    def kernel_for(self, node: Node, offered: tuple[Layout, ...]) -> Kernel:
        """The best kernel for `node`. A fused node may have none, which raises `Unsupported`."""
        signature = node.signature()
        kernel = self._chosen.get((signature, offered))
        if kernel is None:
            usable = (
                k for k in self.candidates(node, offered) if (signature, k.name) not in self._banned
            )
            kernel = next(usable, None)
            if kernel is None:
                raise Unsupported(f"no kernel is left for {node.origin.describe(node.op)}")
            if self.tune and count_flops(node) and not self.is_overridden(node):
                rivals = [rival for rival in usable if not rival.slow_because and self.kernels]
                kernel = fastest(self, node, offered, [kernel, *rivals]) if rivals else kernel
            self._chosen[signature, offered] = kernel
            if len(self._chosen) > KERNEL_CACHE_ENTRIES:
                self._chosen.popitem(last=False)
        if kernel.slow_because:
            self._warn_of_slow_path(node, kernel.slow_because)
        return kernel

    def _warn_of_slow_path(self, node: Node, reason: str) -> None:
        if (key := (node.op, node.origin, reason)) not in self._warned:
            self._warned.add(key)
            operands = ", ".join(map(str, node.inputs or node.outputs))
            what = f"{node.origin.describe(node.op)}, on {operands}"
            warnings.warn(
                f"{what}, is slow on {self.name}: {reason}", SlowPathWarning, stacklevel=2
            )

    @cached_property
    def eager_audit(self) -> EagerAudit:
        from neonish.checking.eager import EagerAudit  # which needs the reference kernels beside us

        return EagerAudit(self)

    def execute(self, node: Node, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Run one node now."""
        kernel = self.kernel_for(node, tuple([tensor.layout for tensor in inputs]))
        inputs = list(map(self.convert, inputs, kernel.input_layouts))
        outputs = tuple(map(self._new, node.outputs, kernel.output_layouts))
        operands = kernel.operands(
            [tensor.buffer for tensor in inputs],
            [tensor.buffer for tensor in outputs],
            lambda nbytes: self.allocate(nbytes) if nbytes else _NOTHING,
        )
        if self._built.get(id(kernel)) is not kernel:
            self.build([kernel])
            self._built[id(kernel)] = kernel
        self.eager_audit.launch(node, kernel, operands)
        return outputs

    def execute_fused(self, graph: Graph, inputs: Sequence[Tensor]) -> tuple[Tensor, ...] | None:
        """Run a composite's graph now, or return None to have it run op by op."""
        return None


_NOTHING = Buffer(0, 0, None)


def _has_work(node: Node) -> bool:
    reads = not node.inputs or any(value.size for value in node.inputs)
    return reads and any(value.size for value in node.outputs)


def _complete(kernel: Kernel, node: Node) -> Kernel:
    """`kernel`, with a layout stated for every input and output."""

    def filled(layouts: Sequence[Layout], count: int) -> tuple[Layout, ...]:
        return (*layouts, *[CONTIGUOUS] * count)[:count]

    return replace(
        kernel,
        input_layouts=filled(kernel.input_layouts, len(node.inputs)),
        output_layouts=filled(kernel.output_layouts, len(node.outputs)),
    )

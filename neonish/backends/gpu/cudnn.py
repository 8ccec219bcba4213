"""cuDNN's convolutions, on tensors whose channels come last."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from ctypes import byref, c_char_p, c_float, c_int, c_size_t, c_void_p
from functools import cached_property
from typing import Literal, NamedTuple

from neonish.backends.gpu.native import Handle, Library, LibraryError, ints
from neonish.backends.gpu.walks import element_strides
from neonish.core.buffer import Buffer
from neonish.core.layout import Layout, Shape

Direction = Literal["Forward", "BackwardData", "BackwardFilter"]

MAX_WORKSPACE_BYTES = 1 << 30
ENUMS = {
    "CUDNN_DATA_FLOAT": 0,
    "CUDNN_DATA_HALF": 2,
    "CUDNN_DATA_BFLOAT16": 9,
    "CUDNN_TENSOR_NHWC": 1,
    "CUDNN_CROSS_CORRELATION": 1,
    "CUDNN_DEFAULT_MATH": 0,
    "CUDNN_TENSOR_OP_MATH": 1,
    "CUDNN_FMA_MATH": 3,
    "CUDNN_DETERMINISTIC": 1,
    "CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM": 0,
    "CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM": 1,
    "CUDNN_CONVOLUTION_FWD_ALGO_GEMM": 2,
    "CUDNN_CONVOLUTION_BWD_DATA_ALGO_0": 0,
    "CUDNN_CONVOLUTION_BWD_DATA_ALGO_1": 1,
    "CUDNN_CONVOLUTION_BWD_FILTER_ALGO_0": 0,
    "CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1": 1,
    "CUDNN_CONVOLUTION_BWD_FILTER_ALGO_3": 3,
}
DATA_TYPES = {
    "float32": ENUMS["CUDNN_DATA_FLOAT"],
    "float16": ENUMS["CUDNN_DATA_HALF"],
    "bfloat16": ENUMS["CUDNN_DATA_BFLOAT16"],
}
#: The direct and GEMM-based algorithms. FFT and Winograd are left out, because they spread rounding
#: errors and NaNs over whole tiles.
_ALGORITHMS = {
    direction: {number for name, number in ENUMS.items() if f"_{short}_ALGO" in name}
    for direction, short in (
        ("Forward", "FWD"),
        ("BackwardData", "BWD_DATA"),
        ("BackwardFilter", "BWD_FILTER"),
    )
}
_ONE, _ZERO = c_float(1), c_float(0)


class Performance(ctypes.Structure):
    """cudnnConvolutionFwdAlgoPerf_t, and the identical structs for the two gradients."""

    _fields_ = (
        ("algo", c_int),
        ("status", c_int),
        ("time", c_float),
        ("memory", c_size_t),
        ("determinism", c_int),
        ("mathType", c_int),
        ("reserved", c_int * 3),
    )


def _signatures() -> dict[str, tuple[object, ...]]:
    p, i = c_void_p, c_int
    table: dict[str, tuple[object, ...]] = {
        "cudnnGetVersion": (c_size_t,),
        "cudnnGetErrorString": (c_char_p, i),
        "cudnnGetLastErrorString": (None, p, c_size_t),
        "cudnnCreate": (i, p),
        "cudnnSetStream": (i, p, p),
        "cudnnSetTensorNdDescriptor": (i, p, i, i, p, p),
        "cudnnSetFilterNdDescriptor": (i, p, i, i, i, p),
        "cudnnSetConvolutionNdDescriptor": (i, p, i, p, p, p, i, i),
        "cudnnSetConvolutionGroupCount": (i, p, i),
        "cudnnSetConvolutionMathType": (i, p, i),
    }
    for kind in ("Tensor", "Filter", "Convolution"):
        table[f"cudnnCreate{kind}Descriptor"] = table[f"cudnnDestroy{kind}Descriptor"] = (i, p)
    for direction in _ALGORITHMS:
        problem = (p, p, p, p, p)  # the handle, two inputs, the convolution, the output
        table[f"cudnnGetConvolution{direction}Algorithm_v7"] = (i, *problem, i, p, p)
        table[f"cudnnFindConvolution{direction}Algorithm"] = (i, *problem, i, p, p)
        table[f"cudnnGetConvolution{direction}WorkspaceSize"] = (i, *problem, i, p)
        table[f"cudnnConvolution{direction}"] = (i, p, p, p, p, p, p, p, i, p, c_size_t, p, p, p)
    return table


class Problem(NamedTuple):
    """y = conv(x, w), with two or three spatial axes. Shapes are logical, and memory is dense."""

    x: Shape
    w: Shape
    y: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    groups: int
    dtype: str
    tf32: bool


class Descriptors(NamedTuple):
    x: Handle
    w: Handle
    convolution: Handle
    y: Handle

    def in_order(self, direction: Direction) -> tuple[Handle, Handle, Handle, Handle]:
        """As cuDNN's functions take them: two inputs, the convolution, the output."""
        x, w, convolution, y = self
        return {
            "Forward": (x, w, convolution, y),
            "BackwardData": (w, y, convolution, x),
            "BackwardFilter": (x, y, convolution, w),
        }[direction]


class Cudnn(Library):
    name = "cudnn"
    signatures = _signatures()

    @cached_property
    def handle(self) -> Handle:
        """Made on first use, since that loads much of the library. It is never destroyed."""
        handle = Handle()
        with self.device:
            self.call("cudnnCreate", byref(handle))
            self.call("cudnnSetStream", handle, self.device.stream.handle)
        return handle

    @property
    def version(self) -> str:
        number = self.functions["cudnnGetVersion"]()
        return f"{number // 10000}.{number // 100 % 100}.{number % 100}"

    def explain(self, status: int) -> str:
        detail = ctypes.create_string_buffer(512)
        self.functions["cudnnGetLastErrorString"](detail, len(detail))
        name = self.functions["cudnnGetErrorString"](status)
        return b" ".join([name, detail.value]).decode(errors="replace").strip()

    def _descriptor(self, kind: str, *settings: object) -> Handle:
        made = self.create(f"cudnnCreate{kind}Descriptor", f"cudnnDestroy{kind}Descriptor")
        self.call(f"cudnnSet{kind}NdDescriptor", made, *settings)
        return made

    def describe(self, problem: Problem) -> Descriptors:
        data_type, ndim = DATA_TYPES[problem.dtype], len(problem.x)

        def tensor(shape: Shape) -> Handle:
            strides = element_strides(shape, Layout("channels_last"))
            return self._descriptor("Tensor", data_type, ndim, ints(shape), ints(strides))

        w = self._descriptor("Filter", data_type, ENUMS["CUDNN_TENSOR_NHWC"], ndim, ints(problem.w))
        convolution = self._descriptor(
            "Convolution",
            ndim - 2,
            *map(ints, (problem.padding, problem.stride, problem.dilation)),
            ENUMS["CUDNN_CROSS_CORRELATION"],
            ENUMS["CUDNN_DATA_FLOAT"],  # the accumulator's type
        )
        if problem.dtype != "float32":
            math = "CUDNN_TENSOR_OP_MATH"
        else:  # for cuDNN, TF32 is the default
            math = "CUDNN_DEFAULT_MATH" if problem.tf32 else "CUDNN_FMA_MATH"
        self.call("cudnnSetConvolutionMathType", convolution, ENUMS[math])
        self.call("cudnnSetConvolutionGroupCount", convolution, problem.groups)
        return Descriptors(tensor(problem.x), w, convolution, tensor(problem.y))


class _Choice(NamedTuple):
    algorithm: int
    workspace_bytes: int


class Convolution:
    """One direction of a convolution and its algorithm. Raises `LibraryError` if there is none."""

    def __init__(
        self, cudnn: Cudnn, direction: Direction, problem: Problem, deterministic: bool, tune: bool
    ) -> None:
        self._cudnn, self._direction, self._about = cudnn, direction, str(problem)
        self._descriptors = cudnn.describe(problem).in_order(direction)
        # Nondeterministic algorithms add atomically into the result, and so would add in 16 bits.
        in_order = deterministic or problem.dtype != "float32"
        with cudnn.device:
            # Timing would choose differently from run to run.
            ranked = self._ranked(by_timing=tune and not deterministic)
            self._choices = list(self._usable(ranked, in_order))
        if not self._choices:
            raise LibraryError(f"cuDNN has no {'deterministic ' * in_order}algorithm for it")
        self.workspace_bytes = self._choices[0].workspace_bytes
        self._larger_workspace: Buffer | None = None

    def _call(self, function: str, *arguments: object) -> None:
        name = function.format(self._direction)
        self._cudnn.call(name, self._cudnn.handle, *arguments, about=self._about)

    def _ranked(self, by_timing: bool) -> list[Performance]:
        found, count = (Performance * 16)(), c_int()
        ask = (
            "cudnnFindConvolution{}Algorithm" if by_timing else "cudnnGetConvolution{}Algorithm_v7"
        )
        self._call(ask, *self._descriptors, len(found), byref(count), found)
        return found[: count.value]

    def _usable(self, ranked: list[Performance], deterministic: bool) -> Iterator[_Choice]:
        for entry in ranked:
            if entry.status or entry.algo not in _ALGORITHMS[self._direction]:
                continue
            if deterministic and entry.determinism != ENUMS["CUDNN_DETERMINISTIC"]:
                continue
            # The entry's workspace size may be for another math type, so query it for ours.
            nbytes, ask = c_size_t(), "cudnnGetConvolution{}WorkspaceSize"
            try:
                self._call(ask, *self._descriptors, entry.algo, byref(nbytes))
            except LibraryError:
                continue
            if nbytes.value <= MAX_WORKSPACE_BYTES:
                yield _Choice(entry.algo, nbytes.value)

    def enqueue(
        self, allocate: Callable[[int], Buffer], first: int, second: int, output: int, scratch: int
    ) -> None:
        """The addresses are in the order of `Descriptors.in_order`.

        cuDNN may refuse at launch an algorithm that it has ranked. Then the next is tried. That
        happens in the first call, which is never captured, and so may allocate.
        """
        of_first, of_second, convolution, of_output = self._descriptors
        while True:
            (algorithm, nbytes), larger = self._choices[0], self._larger_workspace
            try:
                self._call(
                    "cudnnConvolution{}",
                    *(byref(_ONE), of_first, first, of_second, second),
                    *(convolution, algorithm, larger.address if larger else scratch, nbytes),
                    *(byref(_ZERO), of_output, output),
                )
            except LibraryError:
                if len(self._choices) == 1:
                    raise
                nbytes = self._choices[1].workspace_bytes
                self._larger_workspace = allocate(nbytes) if nbytes > self.workspace_bytes else None
                del self._choices[0]
            else:
                del self._choices[1:]
                return

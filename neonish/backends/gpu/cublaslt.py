"""cuBLASLt's GEMM, for row-major matrices."""

from __future__ import annotations

import ctypes
from ctypes import byref, c_char_p, c_float, c_int, c_int32, c_int64, c_size_t, c_uint32, c_uint64
from ctypes import c_void_p as c_pointer
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from neonish.backends.gpu.native import Handle, Library, LibraryError, Signature

MAX_WORKSPACE_BYTES = 32 << 20  # what NVIDIA recommends for Hopper
ENUMS = {
    "CUDA_R_32F": 0,
    "CUDA_R_16F": 2,
    "CUDA_R_16BF": 14,
    "CUBLAS_OP_N": 0,
    "CUBLAS_OP_T": 1,
    "CUBLAS_COMPUTE_32F": 68,
    "CUBLAS_COMPUTE_32F_FAST_TF32": 77,
    "CUBLASLT_MATMUL_DESC_TRANSA": 3,
    "CUBLASLT_MATMUL_DESC_TRANSB": 4,
    "CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT": 5,
    "CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET": 6,
    "CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES": 1,
    "CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK": 3,
    "CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES": 5,
    "CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES": 6,
    "CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES": 7,
    "CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES": 8,
    "CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE": 2,
}
DATA_TYPES = {
    "float32": ENUMS["CUDA_R_32F"],
    "float16": ENUMS["CUDA_R_16F"],
    "bfloat16": ENUMS["CUDA_R_16BF"],
}
_ONE, _ZERO = c_float(1), c_float(0)


class Heuristic(ctypes.Structure):
    """cublasLtMatmulHeuristicResult_t"""

    _fields_ = (
        ("algo", c_uint64 * 8),
        ("workspaceSize", c_size_t),
        ("state", c_int),
        ("wavesCount", c_float),
        ("reserved", c_int * 4),
    )


class Gemm(NamedTuple):
    """A batch of c (m, n) = a (m, k) b (k, n). A transposed operand is stored as its transpose.

    By default the matrices are contiguous and adjacent. Accumulation is always in float32.
    """

    m: int
    n: int
    k: int
    transpose_a: bool = False
    transpose_b: bool = False
    batch: int = 1
    dtype: str = "float32"  # of a and b
    result_dtype: str = "float32"
    accumulate: bool = False  # add to c
    pitches: tuple[int, int, int] | None = None  # leading dimensions of a, b and c
    batch_strides: tuple[int, int, int] | None = None  # elements from matrix to matrix
    alignment_bytes: int = 256  # guaranteed for every address

    def matrices(self) -> list[tuple[int, int, int, int]]:
        """The stored rows, columns, pitch and batch stride of a, b and c."""
        shapes = [
            (self.k, self.m) if self.transpose_a else (self.m, self.k),
            (self.n, self.k) if self.transpose_b else (self.k, self.n),
            (self.m, self.n),
        ]
        pitches = self.pitches or [columns for _, columns in shapes]
        strides = self.batch_strides or [s[0] * p for s, p in zip(shapes, pitches, strict=True)]
        return [(*shapes[i], pitches[i], strides[i]) for i in range(3)]


class Descriptors(NamedTuple):
    operation: Handle
    layouts: tuple[Handle, ...]  # of cuBLAS's A, B and C
    preference: Handle


_ATTRIBUTE_PREFIXES = {
    "MatmulDesc": "CUBLASLT_MATMUL_DESC_",
    "MatrixLayout": "CUBLASLT_MATRIX_LAYOUT_",
    "MatmulPreference": "CUBLASLT_MATMUL_PREF_",
}
_SET_ATTRIBUTE = (c_int, c_pointer, c_int, c_pointer, c_size_t)


class CublasLt(Library):
    name = "cublasLt"
    signatures: ClassVar[dict[str, Signature]] = {
        "cublasLtGetVersion": (c_size_t,),
        "cublasLtGetStatusName": (c_char_p, c_int),
        "cublasLtCreate": (c_int, c_pointer),
        "cublasLtMatmulDescCreate": (c_int, c_pointer, c_int, c_int),
        "cublasLtMatmulDescDestroy": (c_int, c_pointer),
        "cublasLtMatmulDescSetAttribute": _SET_ATTRIBUTE,
        "cublasLtMatrixLayoutCreate": (c_int, c_pointer, c_int, c_uint64, c_uint64, c_int64),
        "cublasLtMatrixLayoutDestroy": (c_int, c_pointer),
        "cublasLtMatrixLayoutSetAttribute": _SET_ATTRIBUTE,
        "cublasLtMatmulPreferenceCreate": (c_int, c_pointer),
        "cublasLtMatmulPreferenceDestroy": (c_int, c_pointer),
        "cublasLtMatmulPreferenceSetAttribute": _SET_ATTRIBUTE,
        "cublasLtMatmulAlgoGetHeuristic": (c_int, *[c_pointer] * 7, c_int, c_pointer, c_pointer),
        "cublasLtMatmul": (c_int, *[c_pointer] * 14, c_size_t, c_pointer),
    }

    @cached_property
    def handle(self) -> Handle:
        """Made on first use. It is never destroyed."""
        handle = Handle()
        with self.device:
            self.call("cublasLtCreate", byref(handle))
        return handle

    @property
    def version(self) -> str:
        number = self.functions["cublasLtGetVersion"]()
        return f"{number // 10000}.{number // 100 % 100}.{number % 100}"

    def explain(self, status: int) -> str:
        return self.functions["cublasLtGetStatusName"](status).decode()

    def _object(self, kind: str, /, *arguments: int, **attributes: Any) -> Handle:
        made = self.create(f"cublasLt{kind}Create", f"cublasLt{kind}Destroy", *arguments)
        for name, value in attributes.items():
            setting = ENUMS[_ATTRIBUTE_PREFIXES[kind] + name], byref(value), ctypes.sizeof(value)
            self.call(f"cublasLt{kind}SetAttribute", made, *setting, about=name)
        return made

    def describe(self, gemm: Gemm, tf32: bool) -> Descriptors:
        """cuBLAS is column-major, so it is asked for c^T = b^T a^T."""

        def transposition(transposed: bool) -> c_int32:
            return c_int32(ENUMS["CUBLAS_OP_T" if transposed else "CUBLAS_OP_N"])

        def layout(dtype: str, rows: int, columns: int, pitch: int, stride: int) -> Handle:
            return self._object(
                "MatrixLayout",
                DATA_TYPES[dtype],
                columns,
                rows,
                pitch,
                BATCH_COUNT=c_int32(gemm.batch),
                STRIDED_BATCH_OFFSET=c_int64(stride if gemm.batch > 1 else 0),
            )

        fast = tf32 and gemm.dtype == "float32"
        compute = ENUMS["CUBLAS_COMPUTE_32F_FAST_TF32" if fast else "CUBLAS_COMPUTE_32F"]
        operation = self._object(
            "MatmulDesc",
            compute,
            ENUMS["CUDA_R_32F"],
            TRANSA=transposition(gemm.transpose_b),
            TRANSB=transposition(gemm.transpose_a),
        )
        preference = self._object(
            "MatmulPreference",
            MAX_WORKSPACE_BYTES=c_uint64(MAX_WORKSPACE_BYTES),
            # The other split-K schemes keep partial sums in the result's type, or use atomics.
            REDUCTION_SCHEME_MASK=c_uint32(ENUMS["CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE"]),
            **{f"MIN_ALIGNMENT_{x}_BYTES": c_uint32(gemm.alignment_bytes) for x in "ABCD"},
        )
        a, b, c = gemm.matrices()
        layouts = layout(gemm.dtype, *b), layout(gemm.dtype, *a), layout(gemm.result_dtype, *c)
        return Descriptors(operation, layouts, preference)


class Matmul:
    """A `Gemm` with its algorithm chosen. It raises `LibraryError` if there is none."""

    def __init__(self, library: CublasLt, gemm: Gemm, tf32: bool) -> None:
        self._library, self._gemm = library, gemm
        self._operation, self._layouts, preference = library.describe(gemm, tf32)
        self._chosen, count = Heuristic(), c_int()
        with library.device:
            library.call(
                "cublasLtMatmulAlgoGetHeuristic",
                *(library.handle, self._operation, *self._layouts, self._layouts[2], preference),
                *(1, byref(self._chosen), byref(count)),
            )
        if not count.value or self._chosen.state:
            raise LibraryError("cuBLASLt has no algorithm for it")
        self.workspace_bytes: int = self._chosen.workspaceSize

    def enqueue(self, a: int, b: int, c: int, workspace: int) -> None:
        """The arguments are addresses."""
        library, (of_b, of_a, of_c) = self._library, self._layouts
        library.call(
            "cublasLtMatmul",
            *(library.handle, self._operation, byref(_ONE), b, of_b, a, of_a),
            *(byref(_ONE if self._gemm.accumulate else _ZERO), c, of_c, c, of_c),
            *(byref(self._chosen), workspace, self.workspace_bytes),  # algo is the first field
            library.device.stream.handle,
            about=str(self._gemm),
        )

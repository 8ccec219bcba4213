"""Our ctypes declarations, against NVIDIA's headers and what its libraries do without a card."""

import ctypes
import re
from contextlib import nullcontext
from importlib import metadata

import pytest

from neonish.backends.gpu import cublaslt, cudnn, nccl
from neonish.backends.gpu.device import Device
from neonish.backends.gpu.native import LibraryError, ints
from tests.gpu.emulation import needs_gxx
from tests.gpu.emulator.kernels import build_library

#: For each module: its library, its header, the wheel that has it, and its structs' C names
BINDINGS = {
    "cudnn": (
        *(cudnn, cudnn.Cudnn, "cudnn.h", "nvidia-cudnn-cu13"),
        {
            f"cudnnConvolution{d}AlgoPerf_t": cudnn.Performance
            for d in ("Fwd", "BwdData", "BwdFilter")
        },
    ),
    "cublasLt": (
        *(cublaslt, cublaslt.CublasLt, "cublasLt.h", "nvidia-cublas"),
        {"cublasLtMatmulHeuristicResult_t": cublaslt.Heuristic},
    ),
    "nccl": (nccl, nccl.Nccl, "nccl.h", "nvidia-nccl-cu13", {"ncclUniqueId": nccl.UniqueId}),
}
TOOLKIT_HEADERS = {
    "nvidia-cuda-runtime": "cuda.h",
    "nvidia-cuda-crt": "crt/host_config.h",
    "nvidia-cuda-cccl": "nv/target",
}

# A type as it is passed: 0 for void, -1 for a pointer, -2 for a float, and else its size.
PASSED_AS = """
#include <cstddef>
#include <type_traits>
template <class T> constexpr int passed_as() {
    if constexpr (std::is_void_v<T>) return 0;
    else if constexpr (std::is_pointer_v<T>) return -1;
    else return std::is_floating_point_v<T> ? -2 : sizeof(T);
}
template <int...> struct List {};
template <class R, class... P> List<passed_as<R>(), passed_as<P>()...> signature(R (*)(P...));
"""


def include_folder(package, header):
    try:
        files = metadata.files(package)
    except metadata.PackageNotFoundError:
        pytest.skip(f"{package} is not installed, and of all the tests only these need it")
    path = next(str(file.locate()) for file in files if str(file).endswith(f"/{header}"))
    return path.removesuffix(header)


def passed_as(c_type):
    if c_type in (ctypes.c_void_p, ctypes.c_char_p):
        return -1
    return ctypes.sizeof(c_type) if c_type else 0


def assertions(enums, signatures, structs):
    for name, value in enums.items():
        yield f"{name} == {value}"
    for name, types in signatures.items():
        expected = ", ".join(str(passed_as(c_type)) for c_type in types)
        yield f"std::is_same_v<decltype(signature({name})), List<{expected}>>"
    for name, struct in structs.items():
        yield f"sizeof({name}) == {ctypes.sizeof(struct)}"
        for field, _ in struct._fields_:
            found = getattr(struct, field)
            yield f"offsetof({name}, {field}) == {found.offset}"
            yield f"sizeof({name}::{field}) == {found.size}"


@needs_gxx
@pytest.mark.parametrize("name", BINDINGS)
def test_signatures_enums_and_structs_are_the_headers(name):
    module, library, header, package, structs = BINDINGS[name]
    folders = [include_folder(*wheel) for wheel in [(package, header), *TOOLKIT_HEADERS.items()]]
    claims = assertions(module.ENUMS, library.signatures, structs)
    text = f"// {metadata.version(package)}\n#include <{header}>\n{PASSED_AS}"
    text += "".join(f'static_assert({claim}, "{claim}");\n' for claim in claims)
    build_library(name, text, *(f"-I{folder}" for folder in folders))


class NoCard(nullcontext):
    library = Device.library


def real_library(name):
    pytest.importorskip("cuda.pathfinder")
    _, library, header, package, _ = BINDINGS[name]
    include_folder(package, header)
    return library(NoCard())


@pytest.mark.parametrize("dtype", cudnn.DATA_TYPES)
@pytest.mark.parametrize(
    "geometry",
    [
        ((2, 8, 9, 7), (16, 8, 3, 2), (2, 16, 5, 5), (2, 1), (1, 0), (1, 2), 1),
        ((2, 6, 1, 7), (9, 2, 1, 3), (2, 9, 1, 5), (1, 1), (0, 0), (1, 1), 3),
        ((1, 8, 4, 5, 6), (8, 8, 2, 3, 1), (1, 8, 3, 3, 3), (1, 2, 2), (0, 1, 0), (1, 1, 1), 1),
    ],
)
def test_cudnn_itself_takes_our_descriptors_and_finds_the_same_output(geometry, dtype):
    library = real_library("cudnn")
    problem = cudnn.Problem(*geometry, dtype, tf32=False)
    x, w, convolution, _ = library.describe(problem)
    shape, real = ints([0] * len(problem.y)), NoCard().library("cudnn")
    assert real.cudnnGetConvolutionNdForwardOutputDim(convolution, x, w, len(shape), shape) == 0
    assert tuple(shape) == problem.y and re.fullmatch(r"9\.\d+\.\d+", library.version)
    with pytest.raises(LibraryError, match=r"cudnnSetConvolutionNdDescriptor failed.*BAD_PARAM"):
        library.describe(problem._replace(stride=(0,) * len(problem.stride)))


def test_cublaslt_itself_takes_our_attributes():
    library = real_library("cublasLt")
    gemm = cublaslt.Gemm(3, 4, 5, transpose_a=True, batch=2, dtype="bfloat16")
    _, (of_b, of_a, of_c), _ = library.describe(gemm, tf32=False)
    get = NoCard().library("cublasLt").cublasLtMatrixLayoutGetAttribute

    def rows_columns_pitch(layout):
        found = [ctypes.c_int64() for _ in range(3)]
        for attribute, value in enumerate(found, start=2):  # CUBLASLT_MATRIX_LAYOUT_ROWS and so on
            assert get(layout, attribute, ctypes.byref(value), ctypes.c_size_t(8), None) == 0
        return [value.value for value in found]

    assert [*map(rows_columns_pitch, (of_a, of_b, of_c))] == [[3, 5, 3], [4, 5, 4], [4, 3, 4]]
    with pytest.raises(LibraryError, match="INVALID_VALUE"):  # so it does look at their sizes
        library._object("MatmulPreference", MAX_WORKSPACE_BYTES=ctypes.c_int8())

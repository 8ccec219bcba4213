"""Our declarations for oneDNN, against its header."""

import ctypes
import subprocess
from importlib import metadata

import pytest

from neonish.backends.mkl import dnnl
from neonish.backends.mkl.compilers import find_compilers

ENUMS = {
    "dnnl_forward_training": dnnl.FORWARD_TRAINING,
    "dnnl_backward": dnnl.BACKWARD,
    "dnnl_convolution_direct": dnnl.CONVOLUTION_DIRECT,
    "dnnl_pooling_avg_include_padding": dnnl.AVG_INCLUDING_PADDING,
    "dnnl_pooling_avg_exclude_padding": dnnl.AVG_EXCLUDING_PADDING,
    "dnnl_use_global_stats": dnnl.USE_GLOBAL_STATS,
    "dnnl_use_scale": dnnl.USE_SCALE,
    "dnnl_use_shift": dnnl.USE_SHIFT,
    "dnnl_cpu": dnnl._CPU,
    "dnnl_stream_in_order": dnnl._STREAM_IN_ORDER,
    "dnnl_f32": dnnl._F32,
    "dnnl_format_tag_any": dnnl._TAG_ANY,
    "dnnl_unimplemented": dnnl._UNIMPLEMENTED,
    "dnnl_query_impl_info_str": dnnl._QUERY_IMPLEMENTATION,
    "dnnl_query_exec_arg_md": dnnl._QUERY_ARGUMENT,
    "dnnl_scratchpad_mode_user": dnnl._SCRATCHPAD_USER,
    "dnnl_fpmath_mode_strict": dnnl._FPMATH_STRICT,
    "DNNL_RUNTIME_OMP": dnnl._RUNTIME_OPENMP,
    "dnnl_cpu_isa_avx2": dnnl._ISA_AVX2,
    **{f"DNNL_ARG_{arg.name}": arg.value for arg in dnnl.Arg},
}


def claims():
    yield from (f"{name} == {value}" for name, value in ENUMS.items())
    for block, tags in dnnl._BLOCKED_TAGS.items():
        yield from (f"dnnl_{'aBcde'[:axes]}{block}b == {tag}" for axes, tag in tags.items())
    yield f"sizeof(dnnl_dims_t) == {ctypes.sizeof(dnnl.dims(()))}"
    yield f"sizeof(dnnl_exec_arg_t) == {ctypes.sizeof(dnnl._ExecArg)}"
    for name, struct in (("dnnl_version_t", dnnl._Version), ("dnnl_exec_arg_t", dnnl._ExecArg)):
        for field, _ in struct._fields_:
            yield f"offsetof({name}, {field}) == {getattr(struct, field).offset}"


def test_enums_and_structs_are_the_headers():
    try:
        files = metadata.files("onednn-devel-cpu-gomp")
    except metadata.PackageNotFoundError:
        pytest.skip("onednn-devel-cpu-gomp is not installed, and only this test needs it")
    header = next(file.locate() for file in files if str(file).endswith("include/dnnl.h"))
    text = "#include <dnnl.h>\n" + "".join(f'_Static_assert({c}, "{c}");\n' for c in claims())
    command = [*find_compilers()[0].command, f"-I{header.parent}", "-fsyntax-only", "-x", "c", "-"]
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr

"""What a user is told when the backend cannot start, or runs out of room."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from neonish import BackendUnavailable, ops
from neonish.backends import gen_backend
from neonish.backends.gpu import requirements
from neonish.backends.gpu.device import Device
from neonish.backends.gpu.nccl import Nccl
from neonish.compiler.function import CompiledFunction
from neonish.core.graph import Node, Value
from neonish.core.layout import CONTIGUOUS
from neonish.core.trace import trace
from tests.conftest import ROOT
from tests.distributed.emulated_nccl import backend_on
from tests.gpu.emulation import EmulatedBackend, needs_gxx
from tests.gpu.emulator.device import HostDevice
from tests.gpu.emulator.kernels import build_library
from tests.gpu.survey import Surveyor

DRIVER = """
extern "C" int cuDriverGetVersion(int* version) { *version = %d; return 0; }
extern "C" int cuInit(unsigned) { return %d; }
extern "C" int cuGetErrorName(int, const char** name) { *name = "CUDA_ERROR_UNKNOWN"; return 0; }
"""


def test_without_a_driver(monkeypatch):
    monkeypatch.setattr(requirements, "DRIVER_LIBRARY", "libcuda-absent.so.1")
    with pytest.raises(
        BackendUnavailable, match=r"no NVIDIA driver.*Install driver 580.*mkl or cpu"
    ):
        gen_backend("cuda")


@needs_gxx
@pytest.mark.parametrize(
    ("version", "status", "message"),
    [
        (12040, 0, r"supports CUDA 12\.4, and CUDA 13\.0 is needed\. Update it to version 580"),
        (13000, 100, "finds no card.*CUDA_VISIBLE_DEVICES"),
        (13000, 999, r"CUDA_ERROR_UNKNOWN \(999\)"),
        (13000, 0, r'needs absent-package; run `pip install "\.\[gpu\]"`'),
    ],
)
def test_with_a_driver_that_will_not_do(monkeypatch, version, status, message):
    driver = build_library("driver", DRIVER % (version, status), "-nostdlib")
    monkeypatch.setattr(requirements, "DRIVER_LIBRARY", str(driver))
    monkeypatch.setattr(requirements, "_PACKAGES", {"absent.module": "absent-package"})
    with pytest.raises(BackendUnavailable, match=message):
        gen_backend("gpu")


def test_the_command_fails_in_one_line_and_swaps_nothing(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [sys.executable, "train.py", "-b", "gpu"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert done.returncode != 0 and "epoch" not in done.stdout.lower()
    (line,) = done.stderr.splitlines()
    assert "the gpu backend cannot start" in line


def test_an_old_card_is_refused_bf16():
    with pytest.raises(BackendUnavailable, match=r"bf16 needs compute capability 8\.0"):
        EmulatedBackend(HostDevice(capability=(7, 5)), precision="bf16")


def test_out_of_memory_gives_the_sizes_and_the_backend_goes_on(make_emulated):
    backend = make_emulated(device=HostDevice(memory_bytes=8 << 20))
    kept = backend.zeros(1 << 19)
    with pytest.raises(MemoryError, match=r"12 MiB are needed, and 6 MiB of 8 MiB.*smaller batch"):
        CompiledFunction(lambda x: x, backend)(np.zeros(3 << 20, np.float32))
    with pytest.raises(MemoryError, match=r"16\.0 MiB of host memory.*device_id=-1"):
        backend.empty_batch((16 << 20,), np.uint8)
    assert not kept.get().any()


def test_a_tensor_too_large_for_32_bit_offsets_is_refused(make_gpu):
    x, y = (Value((2**16, 2**15), np.dtype(np.float32)) for _ in "xy")
    with pytest.raises(ValueError, match=r"relu: .* at most 2,147,483,647 elements"):
        make_gpu().kernel_for(Node("relu", (x,), (y,)), (CONTIGUOUS,))


def test_filters_that_only_padding_makes_too_large_are_kept_from_cudnn():
    backend = Surveyor()
    x, w = backend.empty((1, 1, 2**12, 2**12)), backend.empty((16, 1, 2**12, 2**12))
    (node,) = trace(backend, lambda: ops.conv2d(x, w)).graph.nodes
    assert next(backend.candidates(node, (CONTIGUOUS, CONTIGUOUS))).name == "cuda:direct_forward"


@needs_gxx
def test_a_type_that_nccl_lacks_is_named():
    backend = backend_on(0)
    x = backend.array(np.ones(3, np.int16))
    with pytest.raises(TypeError, match="NCCL cannot exchange tensors of int16"):
        backend.library(Nccl).start("ncclAllReduce", x.buffer, x.buffer, x.size, x.dtype)


@needs_gxx
def test_an_asynchronous_error_of_nccl_ends_the_job(capsys):
    backend = backend_on(0)
    nccl, polls = backend.library(Nccl), []

    def wait(seconds):
        polls.append(seconds)
        backend.device.libraries["nccl"].asynchronous_error = 6 * (len(polls) == 3)

    with pytest.raises(SystemExit):
        nccl.watch(SimpleNamespace(wait=wait))
    assert len(polls) == 3 and "NCCL failed during an exchange" in capsys.readouterr().err


def test_a_library_that_does_not_load_says_why(monkeypatch):
    def load(name):
        raise OSError("libz.so.1: cannot open shared object file")

    monkeypatch.setattr(pytest.importorskip("cuda.pathfinder"), "load_nvidia_dynamic_lib", load)
    with pytest.raises(BackendUnavailable, match=r"cudnn cannot be loaded \(libz.*pip install"):
        Device.library(None, "cudnn")

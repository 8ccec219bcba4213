"""Put an emulator for the driver under the real PyCUDA, so that `device.py` runs too.

Importing this module makes the backend `gpu` start, on the host, for the rest of the process:

    pytest tests/gpu -p tests.gpu.emulator.driver --backends gpu
"""

import ctypes
import os
import sys
from functools import cache

from cuda.pathfinder import find_nvidia_header_directory

from neonish.backends.gpu.device import Device
from tests.gpu.emulator import kernels
from tests.gpu.emulator.libraries import HostCublasLt, HostCudnn


def _load_driver():
    """Whoever asks for libcuda.so.1 from now on gets this one, since it is loaded already."""
    kernels.threads()
    text, headers = (
        (kernels.HERE / "driver.cpp").read_text(),
        find_nvidia_header_directory("cudart"),
    )
    path = kernels.build_library("libcuda", text, f"-I{headers}", "-Wl,-soname,libcuda.so.1")
    driver, flags = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL), sys.getdlopenflags()
    sys.setdlopenflags(os.RTLD_LAZY)  # PyCUDA refers to many functions that we never reach
    import pycuda.driver  # noqa: F401

    sys.setdlopenflags(flags)
    return driver


class _SeenFromALibrary:
    """What the emulators for cuDNN and cuBLASLt ask of a device, answered by the driver."""

    def __init__(self, device):
        self.stream, self._handle = device.stream, ctypes.c_void_p(device.stream.handle)
        self._callbacks = []

    @property
    def depth(self):
        context = ctypes.c_void_p()
        _driver.cuCtxGetCurrent(ctypes.byref(context))
        return bool(context)

    @property
    def capturing(self):
        status = ctypes.c_int()
        _driver.cuStreamIsCapturing(self._handle, ctypes.byref(status))
        return status.value or None

    def enqueue(self, work):
        self._callbacks.append(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda data: work()))
        assert _driver.cuLaunchHostFunc(self._handle, self._callbacks[-1], None) == 0


@cache
def _library(device, name):
    return {"cudnn": HostCudnn, "cublasLt": HostCublasLt}[name](_SeenFromALibrary(device))


def _load(device, sources, load=Device.load):
    kernels.load(sources := list(sources))
    load(device, sources)


def _compile(device, source):
    return b"%d\0" % ctypes.cast(kernels.entry_of(source), ctypes.c_void_p).value


_driver = _load_driver()
Device.library, Device.load, Device.compile = _library, _load, _compile

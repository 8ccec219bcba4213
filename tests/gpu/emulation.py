"""The `gpu` backend without a GPU, for tests alone.

Everything above `neonish.backends.gpu.device` runs unchanged. Below it, the kernels' own source is
built with g++ and run thread by thread, and NumPy answers the C calls to cuDNN and cuBLASLt.
"""

import shutil
from functools import cache

import pytest

from neonish.backends.gpu.backend import GpuBackend
from neonish.errors import BackendUnavailable
from tests.gpu.emulator.device import HostDevice

needs_gxx = pytest.mark.skipif(not shutil.which("g++"), reason="it builds a library with g++")

_shared_device = cache(HostDevice)


class EmulatedBackend(GpuBackend):
    def __init__(self, device=None, **options):
        self._given_device = device
        super().__init__(**options)

    def open_device(self, index):
        if index is None and self._given_device:
            return self._given_device
        return _shared_device(index or 0)


def emulated_backend(device=None, **options):
    """A `gpu` backend on the host, with `Backend`'s options. It is not made the default."""
    if not shutil.which("g++"):
        raise BackendUnavailable("the emulator for the GPU needs g++")
    return EmulatedBackend(device, **options)

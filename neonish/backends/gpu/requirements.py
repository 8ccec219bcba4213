"""Say why the backend cannot start, before anything that needs the driver is imported."""

from __future__ import annotations

import ctypes
import importlib.util

from neonish.errors import BackendUnavailable

DRIVER_LIBRARY = "libcuda.so.1"
LEAST_CUDA = 13000  # in the driver's encoding: 1000 * major + 10 * minor
LEAST_DRIVER = 580  # the first driver that supports that CUDA version
INSTALL = 'run `pip install ".[gpu]"` in neonish\'s source folder'

_PACKAGES = {
    "pycuda": "pycuda",
    "cuda.bindings": "cuda-bindings",
    "cuda.pathfinder": "cuda-pathfinder",
    "ml_dtypes": "ml_dtypes",
}
_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE


def unavailable(problem: str) -> BackendUnavailable:
    return BackendUnavailable(f"the gpu backend cannot start: {problem}")


def cuda_version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"


def require_driver() -> None:
    try:
        driver = ctypes.CDLL(DRIVER_LIBRARY)
    except OSError as error:
        raise unavailable(
            f"there is no NVIDIA driver ({error}). Install driver {LEAST_DRIVER} or later (in a "
            "container, pass the card in with `--gpus all`), or choose the backend mkl or cpu"
        ) from None
    offered = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(offered))
    if offered.value < LEAST_CUDA:
        raise unavailable(
            f"the NVIDIA driver supports CUDA {cuda_version(offered.value)}, and CUDA "
            f"{cuda_version(LEAST_CUDA)} is needed. Update it to version {LEAST_DRIVER} or later"
        )
    status = driver.cuInit(0)
    if status == _NO_DEVICE:
        raise unavailable("the driver finds no card. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES")
    if status:
        name = ctypes.c_char_p()
        driver.cuGetErrorName(status, ctypes.byref(name))
        raise unavailable(
            f"the driver fails to initialise with {(name.value or b'an error').decode()} "
            f"({status}). Check `nvidia-smi`; after an update of the driver, reboot"
        )


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # its parent package is missing
        return False


def require_packages() -> None:
    if missing := [package for module, package in _PACKAGES.items() if not _is_installed(module)]:
        raise unavailable(f"it needs {', '.join(missing)}; {INSTALL}")

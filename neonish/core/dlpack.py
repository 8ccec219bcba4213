"""Share tensors with other libraries, by DLPack and the CUDA array interface."""

from __future__ import annotations

import ctypes
from typing import TYPE_CHECKING, Any

import numpy as np

from neonish.core.buffer import ArrayInterface
from neonish.core.context import context
from neonish.core.dtypes import is_bfloat16

if TYPE_CHECKING:
    from neonish.core.tensor import Tensor

CPU, CUDA, CUDA_MANAGED = 1, 2, 13  # DLDeviceType
BFLOAT = 4  # DLDataTypeCode
_KINDS = {0: "int", 1: "uint", 2: "float", BFLOAT: "bfloat", 5: "complex"}
_BOOL = 6
_VERSIONED_HEADER_BYTES = 32  # what precedes the DLTensor in a DLManagedTensorVersioned


class DLTensor(ctypes.Structure):
    """As in dlpack.h, with the fields of its device and its type written out."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )

    @property
    def dtype_name(self) -> str:
        if self.code == _BOOL:
            return "bool"
        if self.code not in _KINDS or self.lanes != 1:
            raise TypeError(f"a tensor cannot hold DLPack's type {self.code} of {self.bits} bits")
        return f"{_KINDS[self.code]}{self.bits}"


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def contents(capsule: Any) -> DLTensor:
    """The description inside a capsule. It, and its data, are valid while the capsule is held."""
    name = _capsule_name(capsule)
    header = _VERSIONED_HEADER_BYTES if name.endswith(b"_versioned") else 0
    return DLTensor.from_address(_capsule_pointer(capsule, name) + header)


def _make_shareable(tensor: Tensor) -> None:
    if context.trace or tensor.is_placeholder:
        tensor.get()  # raises an error that names the user's line
    tensor.make_contiguous()
    tensor.buffer.is_shared = True
    tensor.logits = tensor.labels = None  # an outside write would make them stale


def export(
    tensor: Tensor,
    stream: int | None,
    max_version: tuple[int, int] | None,
    device: tuple[int, int] | None,
    copy: bool | None,
) -> Any:
    """A DLPack capsule of the tensor's own memory, or of a copy if one is asked for."""
    backend = tensor.backend
    own_device = backend.dlpack_device()
    versioned = max_version and np.lib.NumpyVersion(np.__version__) >= "2.1.0"
    options: dict[str, Any] = {"max_version": max_version} if versioned else {}
    if device is not None and tuple(device) != own_device:
        if tuple(device) != (CPU, 0) or copy is False:
            raise BufferError(f"a tensor on the DLPack device {own_device} cannot go to {device}")
        return tensor.get().__dlpack__(**options)
    tensor = backend.duplicate(tensor) if copy else tensor
    _make_shareable(tensor)
    backend.hand_over(stream)

    # NumPy builds the capsule, because it supplies a deleter, and never reads the data. The device
    # and bfloat16, which NumPy cannot express, are patched in afterwards.
    is_bfloat = is_bfloat16(tensor.dtype)
    exported = ArrayInterface(tensor.buffer, tensor.shape, "<u2" if is_bfloat else tensor.dtype.str)
    capsule = np.asarray(exported).__dlpack__(**options)
    described = contents(capsule)
    described.device_type, described.device_id = own_device
    if is_bfloat:
        described.code = BFLOAT
    return capsule


def cuda_array_interface(tensor: Tensor) -> dict[str, Any]:
    if tensor.backend.dlpack_device()[0] != CUDA:
        raise AttributeError(f"a tensor on {tensor.backend.name} has no __cuda_array_interface__")
    _make_shareable(tensor)
    tensor.backend.synchronize()  # not all libraries honour the interface's "stream" field
    return {
        "shape": tensor.shape,
        "typestr": tensor.dtype.str,
        "data": (tensor.buffer.address if tensor.size else 0, False),
        "strides": None,
        "stream": None,
        "version": 3,
    }

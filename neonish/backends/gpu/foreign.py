"""Copy another library's array on the card into a tensor, without a trip through the host."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from neonish.backends.codegen.loops import dense_strides
from neonish.backends.gpu.kernels.movement import StridedCopy
from neonish.backends.gpu.source import MAX_ELEMENTS
from neonish.core import dlpack
from neonish.core.buffer import Buffer
from neonish.core.dtypes import as_dtype, bfloat16, is_bfloat16
from neonish.core.graph import Node, Value
from neonish.core.layout import Shape
from neonish.core.tensor import Tensor

if TYPE_CHECKING:
    from neonish.backends.gpu.backend import GpuBackend

LEGACY_STREAM = 1  # the default stream, as both protocols number it


class _Foreign(NamedTuple):
    memory: Buffer  # at the first element
    value: Value
    strides: Shape  # in elements


def _offers_dlpack(data: Any) -> bool:
    on_card = dlpack.CUDA, dlpack.CUDA_MANAGED
    return hasattr(data, "__dlpack_device__") and data.__dlpack_device__()[0] in on_card


def is_on_a_card(data: Any) -> bool:
    if isinstance(data, (Tensor, np.ndarray)):
        return False
    return _offers_dlpack(data) or hasattr(data, "__cuda_array_interface__")


def _by_dlpack(backend: GpuBackend, data: Any) -> _Foreign:
    _require_card(backend, data.__dlpack_device__()[1])
    with backend.device:  # PyTorch exports only from the current card
        capsule = data.__dlpack__(stream=backend.device.stream.handle)
    found = dlpack.contents(capsule)
    shape = tuple(found.shape[: found.ndim])
    strides = tuple(found.strides[: found.ndim]) if found.strides else dense_strides(shape)
    dtype = bfloat16() if found.code == dlpack.BFLOAT else found.dtype_name
    # The capsule is never marked as used, so it releases the array itself when it is dropped.
    memory = Buffer((found.data or 0) + found.byte_offset, 0, capsule)
    return _Foreign(memory, Value(shape, as_dtype(dtype)), strides)


def _by_interface(backend: GpuBackend, data: Any) -> _Foreign:
    found, device = data.__cuda_array_interface__, backend.device
    value, address = Value(tuple(found["shape"]), np.dtype(found["typestr"])), found["data"][0]
    steps = found.get("strides") or [n * value.dtype.itemsize for n in dense_strides(value.shape)]
    if found.get("mask") is not None:
        raise TypeError("array: a masked array cannot become a tensor")
    if not value.dtype.isnative or any(n % value.dtype.itemsize for n in (address, *steps)):
        raise TypeError("array: the elements are misaligned or byte-swapped; make a dense copy")
    if value.size:
        _require_card(backend, device.card_of(address))
    device.order(found.get("stream") or LEGACY_STREAM, device.stream.handle)
    strides = tuple(step // value.dtype.itemsize for step in steps)
    return _Foreign(Buffer(address, 0, data), value, strides)


def _require_card(backend: GpuBackend, index: int) -> None:
    if index != backend.device_id:
        raise ValueError(
            f"array: the data is on card {index} and the backend on card {backend.device_id}; "
            "move it there first"
        )


def copy_of(backend: GpuBackend, data: Any, dtype: Any) -> Tensor:
    """A tensor with the contents of `data`. Floats take the backend's type, unless one is given."""
    memory, value, strides = (_by_dlpack if _offers_dlpack(data) else _by_interface)(backend, data)
    usual = backend.dtype if is_bfloat16(value.dtype) else backend.dtype_for(value.dtype)
    span = sum(abs(step) * (n - 1) for n, step in zip(value.shape, strides, strict=True))
    if max(span + 1, value.size) > MAX_ELEMENTS:
        raise ValueError(f"array: {value} spans more than {MAX_ELEMENTS:,} elements; take a part")
    tensor = backend.empty(value.shape, value.dtype)
    copy = StridedCopy(backend, value, value.shape, dense_strides(value.shape), strides)
    backend.launch([copy.bind(tensor.buffer, memory)])
    backend.synchronize()  # from here on, the other library may reuse its memory
    result = Value(value.shape, usual if dtype is None else as_dtype(dtype))
    if result.dtype == value.dtype:
        return tensor
    cast = Node("cast", (tensor.value,), (result,), {"dtype": result.dtype.name})
    return backend.execute(cast, [tensor])[0]

"""Read a batch where the caller has it. For a small model, copying it takes a tenth of a step.

The kernels that read the batch are bound a second time, to a buffer that has no address but notes
the pointer fields in which it is put. Before each run, those fields are set to the array's address.
If a kernel wants the address in any other way, as a library's does, the batch is copied as usual.
"""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from neonish.backends.host import ALIGNMENT_BYTES
from neonish.backends.mkl.calls import NativeCall, Relocatable
from neonish.compiler.kernel import Call, Unsupported
from neonish.compiler.plan import InPlaceInput, Launcher
from neonish.core.tensor import Tensor

if TYPE_CHECKING:
    from neonish.backends.mkl.backend import MklBackend

_from_buffer: Callable[[Any], ctypes.c_char] = ctypes.c_char.from_buffer


def read_in_place(
    backend: MklBackend, launchers: Sequence[Launcher], argument: Tensor, *others: Tensor
) -> InPlaceInput | None:
    shape, dtype, nbytes = argument.shape, argument.dtype, argument.value.nbytes()
    batch = Relocatable(nbytes)
    calls: list[Call] = []
    try:
        for launcher in launchers:
            calls += _calls_reading(batch, argument, launcher)
    except Unsupported:
        return None

    copied = [(i, other.buffer, other.value) for i, other in enumerate(others, start=1)]

    def feed(arrays: Sequence[np.ndarray | Tensor]) -> bool:
        array = arrays[0]
        # `carray` is contiguous, aligned and writable. Only the fast `from_buffer` needs writable.
        if type(array) is not np.ndarray or not array.flags.carray:
            return False
        if array.shape != shape or array.dtype != dtype:
            return False
        address = ctypes.addressof(_from_buffer(array))
        # Kernels may read a little past the end, which is safe within the last page.
        if -(address + nbytes) % mmap.PAGESIZE < ALIGNMENT_BYTES:
            return False
        for struct, field in batch.fields:
            setattr(struct, field, address)
        for i, buffer, value in copied:
            if type(other := arrays[i]) is not np.ndarray:
                return False
            backend.feed(buffer, value, other)
        return True

    return InPlaceInput(feed, backend.sequence(calls))


def _calls_reading(batch: Relocatable, argument: Tensor, launcher: Launcher) -> Sequence[Call]:
    """A node's calls, with `batch` in the place of `argument`."""
    kernel, operands = launcher.kernel, launcher.operands
    inputs = [batch if buffer is argument.buffer else buffer for buffer in operands.inputs]
    if batch not in inputs:
        return launcher.calls
    bind = kernel.bind if launcher.preparation else kernel.calls  # which includes the packing
    calls = bind(operands._replace(inputs=inputs))
    if not all(isinstance(call, NativeCall) for call in calls):
        raise Unsupported("it reads the batch from Python")
    return calls

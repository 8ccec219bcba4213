"""A faster `RandomState.normal`, since NumPy's takes as long for a large model as a step does."""

from __future__ import annotations

from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from neonish.backends.mkl.backend import MklBackend

#: From here on a draw takes milliseconds, and many of them repay the compilation of the kernel.
LEAST_NATIVE_VALUES = 1 << 17


class NativeNormals(np.random.RandomState):
    """Gives the numbers that its base class gives, and is left in the same state."""

    def __init__(self, backend: MklBackend) -> None:
        super().__init__(backend.rng_seed)
        self._backend = backend

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        are_scalars = isinstance(loc, Real) and isinstance(scale, Real)
        if size is None or not are_scalars or np.prod(size) < LEAST_NATIVE_VALUES:
            return super().normal(loc, scale, size)
        result = np.empty(size)
        values = result.reshape(-1)
        # The numbers come in pairs, and NumPy keeps the second of a pair for the next call.
        first = self.get_state(legacy=False)["has_gauss"]
        last = first + (len(values) - first) // 2 * 2
        values[:first] = super().normal(loc, scale, first)
        self._fill_pairs(values[first:last], float(loc), float(scale))
        values[last:] = super().normal(loc, scale, len(values) - last)
        return result

    def _fill_pairs(self, values: np.ndarray, loc: float, scale: float) -> None:
        backend, state = self._backend, self.get_state(legacy=False)["state"]
        key, position = state["key"], np.array(state["pos"], np.int64)
        call = backend.call(
            backend.source("normal.c"),
            "normal_pairs",
            key=key.ctypes.data,
            position=position.ctypes.data,
            out=values.ctypes.data,
            pairs=len(values) // 2,
            loc=loc,
            scale=scale,
        )
        backend.launch([call])
        self.set_state(("MT19937", key, int(position), 0, 0.0))

"""The element types of tensors. They are NumPy's, and bfloat16, which NumPy lacks.

NumPy gives bfloat16 the kind "V", not "f". So use `is_float`, never `dtype.kind`.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

BOOL, INT32, INT64 = np.dtype(bool), np.dtype(np.int32), np.dtype(np.int64)
FLOAT32 = np.dtype(np.float32)

_HALF_TYPES = {"bf16": "bfloat16", "fp16": "float16"}  # by precision


@cache
def bfloat16() -> np.dtype:
    import ml_dtypes  # which takes a while, and most programs do not need

    return np.dtype(ml_dtypes.bfloat16)


def as_dtype(dtype: Any) -> np.dtype:
    """`np.dtype`, which also knows the name "bfloat16"."""
    return bfloat16() if isinstance(dtype, str) and dtype == "bfloat16" else np.dtype(dtype)


def half_type(precision: str) -> np.dtype | None:
    """The 16-bit type in which a precision stores activations, if it has one."""
    return as_dtype(_HALF_TYPES[precision]) if precision in _HALF_TYPES else None


@cache
def name_of(dtype: np.dtype) -> str:
    """`dtype.name`, cached because NumPy computes it in Python at every access."""
    return dtype.name


def is_bfloat16(dtype: np.dtype) -> bool:
    return dtype.kind == "V" and name_of(dtype) == "bfloat16"


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or is_bfloat16(dtype)


def is_integer(dtype: np.dtype) -> bool:
    return dtype.kind in "iu"


def is_numeric(dtype: np.dtype) -> bool:
    """True for the types that a tensor can hold: floats, integers and booleans."""
    return dtype.kind in "biuf" or is_bfloat16(dtype)


def storable(array: np.ndarray) -> np.ndarray:
    """Convert bfloat16 to float32, which is exact, for file formats that have no bfloat16."""
    return array.astype(FLOAT32) if is_bfloat16(array.dtype) else array

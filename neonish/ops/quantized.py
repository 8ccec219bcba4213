"""Weight matrices in int8, with a scale for each group of 64 weights along a row."""

from __future__ import annotations

import numpy as np

from neonish.core.dispatch import apply
from neonish.core.dtypes import as_dtype, bfloat16, is_float
from neonish.core.layout import ceil_div
from neonish.core.tensor import Tensor
from neonish.ops.axes import spelled
from neonish.ops.elementwise import broadcast_to
from neonish.ops.rules import composite, require

DEQUANTIZE = "dequantize"
GROUP = 64


def quantized(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The int8 codes (rows, columns) and the scales (rows, groups) that are nearest to `matrix`.

    A scale is a bfloat16, so that its product with a code is exact in float32.
    """
    rows, columns = matrix.shape
    groups = np.zeros((rows, ceil_div(columns, GROUP), GROUP), np.float32)
    groups.reshape(rows, -1)[:, :columns] = matrix
    # Rounding to bfloat16 takes off at most 2 ** -8, so no code goes beyond 127.
    scales = (np.abs(groups).max(-1) / 127).astype(bfloat16())
    groups /= np.maximum(scales.astype(np.float32), np.finfo(np.float32).tiny)[..., None]
    codes = np.rint(groups, out=groups).clip(-127, 127, out=groups).astype(np.int8)
    return codes.reshape(rows, -1)[:, :columns], scales


@composite(DEQUANTIZE, axes=spelled("{rows}.,{rows}.->{rows}."))
def _dequantize(codes: Tensor, scales: Tensor, dtype: str) -> Tensor:
    require(codes.dtype == np.int8 and codes.ndim, f"the codes are rows of int8, not {codes.value}")
    *rows, columns = codes.shape
    groups = ceil_div(columns, GROUP)
    fits = is_float(scales.dtype) and scales.shape == (*rows, groups)
    require(fits, f"the codes {codes.shape} need {(*rows, groups)} scales, not {scales.value}")
    spread = broadcast_to(scales.astype(as_dtype(dtype))[..., None], (*rows, groups, GROUP))
    return codes.astype(spread.dtype) * spread.reshape(*rows, groups * GROUP)[..., :columns]


def dequantize(codes: Tensor, scales: Tensor) -> Tensor:
    """codes[..., i] * scales[..., i // 64], in the backend's type."""
    return apply(DEQUANTIZE, codes, scales, dtype=codes.backend.dtype.name)

"""Weight matrices in int8, with a scale for each group of 64 weights along a row."""

from __future__ import annotations

import numpy as np

from neonish.core.dispatch import apply
from neonish.core.dtypes import as_dtype, bfloat16, is_float
from neonish.core.layout import ceil_div
from neonish.core.tensor import Tensor
from neonish.ops.axes import spelled
from neonish.ops.elementwise import broadcast_to, full, maximum, rint
from neonish.ops.movement import concatenate
from neonish.ops.rules import composite, require

DEQUANTIZE, ROUND_TO_INT16 = "dequantize", "round_to_int16"
GROUP = 64
_BLOCK_ELEMENTS, _TINY = 1 << 16, np.finfo(np.float32).tiny


def quantized(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The int8 codes (rows, columns) and the scales (rows, groups) that are nearest to `matrix`.

    A scale is a bfloat16, so that its product with a code is exact in float32.
    """
    rows, columns = matrix.shape
    codes = np.empty((rows, ceil_div(columns, GROUP), GROUP), np.int8)
    scales = np.empty(codes.shape[:2], bfloat16())
    for first in range(0, rows, step := ceil_div(_BLOCK_ELEMENTS, columns)):
        block = slice(first, first + step)
        groups = np.zeros(codes[block].shape, np.float32)
        groups.reshape(len(groups), -1)[:, :columns] = matrix[block]
        with np.errstate(invalid="ignore"):  # a NaN or an infinity lives on in its group's scale
            # Rounding to bfloat16 changes a scale by under 2 ** -8, so the largest code is 127.
            scales[block] = np.abs(groups).max(-1) / 127
            groups /= np.maximum(scales[block].astype(np.float32), _TINY)[..., None]
            codes[block] = np.rint(groups)
    return codes.reshape(rows, -1)[:, :columns], scales


def dequantized(codes: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """`dequantize` on the host, in float32."""
    return codes * scales.astype(np.float32).repeat(GROUP, -1)[..., : codes.shape[-1]]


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


@composite(ROUND_TO_INT16, axes=spelled("{rows}.->{rows}."))
def _round_to_int16(x: Tensor) -> Tensor:
    """Round each group to the multiples of its largest magnitude / 32767.

    A backend that multiplies int8 weights as integers puts this before the layer, and is checked
    against it. Its error is 1/256 of that of the weights.
    """
    *rows, columns = x.shape
    padded = concatenate([x, full((*rows, -columns % GROUP), 0, x.dtype)], -1)
    groups = padded.reshape(*rows, ceil_div(columns, GROUP), GROUP)
    largest = maximum(abs(groups).max(-1, keepdims=True), 1e-30)
    rounded = rint(groups * (32767 / largest)) * (largest / 32767)
    return rounded.reshape(padded.shape)[..., :columns]

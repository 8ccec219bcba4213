"""Counter-based random numbers. `neonish.ops.random` says which number an element gets."""

from __future__ import annotations

import math

import numpy as np

from neonish.backends.reference import reference
from neonish.core.layout import Shape

_LOW = np.uint64(0xFFFFFFFF)
_HALF = np.uint64(32)


def philox(counter: list[np.ndarray], key: tuple[int, int]) -> list[np.ndarray]:
    """Philox4x32-10 (Salmon et al., 2011), on arrays of 32-bit words held in uint64."""
    c0, c1, c2, c3 = counter
    for i in range(10):
        k0 = np.uint64((key[0] + i * 0x9E3779B9) & 0xFFFFFFFF)
        k1 = np.uint64((key[1] + i * 0xBB67AE85) & 0xFFFFFFFF)
        p0, p1 = c0 * np.uint64(0xD2511F53), c2 * np.uint64(0xCD9E8D57)
        c0, c1, c2, c3 = (p1 >> _HALF) ^ c1 ^ k0, p1 & _LOW, (p0 >> _HALF) ^ c3 ^ k1, p0 & _LOW
    return [c0, c1, c2, c3]


@reference()
def random_bits(state: np.ndarray, first_row: np.ndarray, shape: Shape) -> np.ndarray:
    seed, stream, calls = state.tolist()
    size, first = math.prod(shape), int(first_row) * math.prod(shape[1:])
    blocks = np.arange(first // 4, (first + size + 3) // 4, dtype=np.uint64)
    fixed = [np.full_like(blocks, word & 0xFFFFFFFF) for word in (calls, stream)]
    words = philox([blocks & _LOW, blocks >> _HALF, *fixed], (seed & 0xFFFFFFFF, seed >> 32))
    return np.stack(words, axis=1).ravel()[first % 4 :][:size].reshape(shape)


@reference()
def random_mask(
    state: np.ndarray, first_row: np.ndarray, shape: Shape, threshold: int
) -> np.ndarray:
    return random_bits(state, first_row, shape) < threshold


@reference()
def dropout(x: np.ndarray, mask: np.ndarray, scale: float) -> np.ndarray:
    return x * mask * x.dtype.type(scale)

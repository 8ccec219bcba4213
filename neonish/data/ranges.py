"""Heuristics for whether an array is on the scale of a model's training data."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

OUTLIER_Z = 30  # standard deviations
MIN_EVIDENCE = 10  # nats of log-likelihood ratio
LEAST_PIXELS = 16
SAMPLED_VALUES = 1 << 14


def white_of(images: np.ndarray, trained: float, where: str) -> float:
    """The value of white in `images`, for a model whose training images had `trained`."""
    low, top = float(images.min()), float(images.max())
    if images.dtype == np.uint8:
        return trained if top <= trained else 255
    if images.dtype.kind in "fb" and low >= 0 and top <= 1:
        return 1
    if low >= -0.1 * top and (trained / 32 < top <= 2 * trained or not top):
        return trained
    if low >= 0 and 128 <= top <= 255:
        return 255
    raise ValueError(
        f"{where} has pixels from {low:g} to {top:g}, and those of the training data went from 0 "
        f"to {trained:g}; scale them to that, or to 0..1"
    )


def check_range(x: np.ndarray, mean: Sequence[float], std: Sequence[float], where: str) -> None:
    """Refuse samples that are on another scale altogether than the training data was."""
    values = _by_feature(x)
    z = (values - mean) / std
    far = np.count_nonzero(np.abs(z) > OUTLIER_Z)
    is_large = far == z.size or far >= max(8, z.size / 10)
    # Samples on far too small a scale all lie near the training data's 0.
    spread, size = z.std(axis=0), np.abs(values / std).max()
    is_small = len(z) >= 8 and np.median(spread) > 0 and max(spread.max(), size) < 1 / OUTLIER_Z
    if is_large or is_small:
        raise ValueError(
            f"{where} has values from {values.min():.4g} to {values.max():.4g}, and the training "
            f"data had a mean of {np.mean(mean):.4g} and a deviation of {np.mean(std):.4g}; give "
            "them on that scale"
        )


def looks_raw(
    x: np.ndarray, mean: Sequence[float], std: Sequence[float], whites: Sequence[float]
) -> bool:
    """Whether `x` is far likelier to be samples before standardising than after it.

    Both are taken as Gaussian. Raw images may have any of `whites` as their value of white.
    """
    values = _by_feature(x)
    if values.shape[1] != len(mean) != 1 or (values.size > 8 and not np.ptp(values)):
        return False
    most = -math.inf
    for white in whites:
        z = (values / white - mean) / std
        gain = (np.square(values) - np.square(z)) / 2 - np.log(std) - math.log(white)
        # Pixels, counts and indicators are never negative, however near to their mean that is.
        gain = np.where((values < 0) & (np.asarray(mean) > 0), np.minimum(gain, -1), gain)
        most = max(most, gain.mean())
    return bool(most > max(0.1, MIN_EVIDENCE / values.size))


def pixel_range(x: np.ndarray) -> int | None:
    """1 or 255, if the samples are evidently pixels that go from 0 to that."""
    if math.prod(x.shape[1:]) < LEAST_PIXELS or x.dtype.kind in "bi":  # integers may be token ids
        return None
    values = x[:: max(x.size // SAMPLED_VALUES, 1)]
    if not 0 <= values.min() <= (top := values.max()) <= 255:
        return None
    is_whole = x.dtype == np.uint8 or (x.dtype.kind == "f" and not (values % 1).any())
    return (255 if top >= 128 else None) if is_whole else (1 if top <= 1 else None)


def _by_feature(x: np.ndarray) -> np.ndarray:
    """An even sample of the values, with a column for each channel or feature."""
    x = x[:: max(x.size // SAMPLED_VALUES, 1)] if x.ndim == 2 else x[:: max(len(x) // 16, 1)]
    if x.ndim == 4:
        step = max(math.isqrt(x.size // SAMPLED_VALUES), 1)
        x = np.moveaxis(x[:, :, ::step, ::step], 1, -1)
    return x.reshape(-1, x.shape[-1]).astype(float)

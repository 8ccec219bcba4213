"""From stored samples to what the model sees: a window, augmentation, and standardising."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from neonish.data.augment import Augmentation

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
STANDARDIZATIONS = ("dataset", "image", "imagenet", "none")


@dataclass(frozen=True)
class Transform:
    """Gives (x / white - mean) / std, for each channel of images or else each feature.

    Args:
        size: the crop taken from larger images: the centre, or with `random_crop` a random one.
        white: the value of a white pixel, if that is known.
        per_image: take the mean and deviation of each image by itself instead.
    """

    size: tuple[int, int] | None = None
    augmentation: Augmentation = field(default_factory=Augmentation)
    white: float | None = None
    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)
    per_image: bool = False
    random_crop: bool = False

    @property
    def is_random(self) -> bool:
        return bool(self.augmentation or (self.size and self.random_crop))

    def out_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if (self.augmentation or self.size) and len(shape) != 3:
            raise ValueError(f"augment needs images, (C, H, W), but the samples are {shape}")
        return (shape[0], *self.size) if self.size else shape

    def moves_targets(self, images: tuple[int, ...], targets: tuple[int, ...]) -> bool:
        """Whether targets of this shape lie over the images' pixels, and so must move with them."""
        if not (self.augmentation or self.size):
            return False
        is_varied = bool(replace(self.augmentation, jitter=0) or (self.size and self.random_crop))
        if not (is_varied or self.size):
            return False
        if len(targets) in (2, 3) and targets[-2:] == images[1:]:
            return True
        is_flat_image = targets in ((math.prod(images),), (math.prod(images[1:]),))
        if is_varied and (is_flat_image or sum(size > 1 for size in targets) > 1):
            raise ValueError(
                f"images of {images} would be moved, and their targets of {targets} cannot move "
                f"with them: give those the shape {images[1:]}, with or without channels in front"
            )
        return False

    def follow(self, t: np.ndarray, draws: np.ndarray | None, are_labels: bool) -> np.ndarray:
        """Move targets as `apply` moves their images. Labels from outside the image become -1."""
        if not len(t):
            return np.empty((*t.shape[:-2], *(self.size or t.shape[-2:])), t.dtype)
        planes = t.reshape(len(t), -1, *t.shape[-2:])
        moved = (
            self._moved(planes + 1, draws, True) - 1
            if are_labels
            else self._moved(planes, draws, True)
        )
        return np.ascontiguousarray(moved, t.dtype).reshape(*t.shape[:-2], *moved.shape[2:])

    def _moved(self, x: np.ndarray, draws: np.ndarray | None, masks: bool = False) -> np.ndarray:
        if draws is not None:
            return self.augmentation.move(x, self.size or (x.shape[2], x.shape[3]), draws, masks)
        if not self.size:
            return x
        top, left = (x.shape[2] - self.size[0]) // 2, (x.shape[3] - self.size[1]) // 2
        return x[:, :, top : top + self.size[0], left : left + self.size[1]]

    def apply(self, x: np.ndarray, draws: np.ndarray | None, out: np.ndarray) -> np.ndarray:
        """Transform `x` into `out`. Without `draws` there is no augmentation and a centre crop."""
        if not len(x):
            return out
        x = self._moved(x, draws)
        if draws is not None and self.augmentation.jitter:
            out[...] = x
            self.augmentation.recolour(x := out, draws, self.white)
        if self.per_image:
            out[...] = x
            flat = out.reshape(len(out), -1)
            flat -= flat.mean(axis=1, keepdims=True)
            spread = np.sqrt(np.square(flat).mean(axis=1, keepdims=True))
            least = np.float32((self.white or 1) / 255)  # so a blank image stays blank
            flat /= np.maximum(spread, least)
            return out
        per_entry = (-1, 1, 1) if out.ndim == 4 else (-1,)
        mean, scale = (values.reshape(per_entry) for values in self._mean_and_scale)
        # In the wider type, since float32 would lose a small spread about a large mean.
        np.subtract(x, mean.astype(np.result_type(x, out)), out=out)
        out *= scale.astype(out.dtype)
        return out

    @cached_property
    def _mean_and_scale(self) -> tuple[np.ndarray, np.ndarray]:
        mean, std = (np.asarray(values) * (self.white or 1) for values in (self.mean, self.std))
        return mean, 1 / std


def fit_standardization(how: Any, sample: np.ndarray, white: float | None) -> dict[str, Any]:
    """The `mean`, `std` and `per_image` of a `Transform`, as plain lists.

    Args:
        how: one of `STANDARDIZATIONS`, or (mean, std).
        sample: of the training data.
    """
    axis = 1 if sample.ndim == 4 else sample.ndim - 1
    if not isinstance(how, str):
        mean, std = (np.ravel(values).astype(float) for values in how)
    elif how == "dataset":
        columns = np.moveaxis(sample, axis, -1).reshape(-1, sample.shape[axis])
        scaled = columns.astype(float) / (white or 1)
        mean, std = scaled.mean(axis=0), scaled.std(axis=0)
        std[np.ptp(scaled, axis=0) == 0] = 1
    elif how == "imagenet":
        mean, std = map(np.array, IMAGENET)
    elif how in STANDARDIZATIONS:
        mean, std = np.zeros(1), np.ones(1)
    else:
        raise ValueError(f"standardize is one of {', '.join(STANDARDIZATIONS)}, not {how!r}")
    if {len(mean), len(std)} - {1, sample.shape[axis]} or not np.all(std > 0):
        raise ValueError(
            f"standardize={how!r} does not suit samples of {sample.shape[1:]}: it needs a mean "
            f"and a positive deviation for each of their {sample.shape[axis]} channels or features"
        )
    per_image = isinstance(how, str) and how == "image"
    return {"mean": mean.tolist(), "std": std.tolist(), "per_image": per_image}

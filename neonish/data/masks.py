"""Segmentation masks as they are stored, and as rows of class numbers of one size."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from neonish.data import limits
from neonish.data.decode import Picture, stored_pixels
from neonish.data.rows import Rows

BATCH_SIZE = 8  # unless one is given: a U-Net keeps many channels at the full size
GREY = 0x010101  # a grey level times this is its colour


class Mask(NamedTuple):
    """One mask as it is stored. A colour is the number 0xRRGGBB."""

    name: str
    pixels: np.ndarray  # (H, W): grey levels, positions in the palette, or colours
    kind: str  # "grey", "palette" or "colour"
    palette: Sequence[int] = ()  # colours
    is_lossy: bool = False

    def colours(self) -> np.ndarray:
        if self.kind == "palette":
            return np.array([*self.palette, *[0] * 256])[self.pixels]
        return self.pixels * GREY if self.kind == "grey" else self.pixels


class Masks:
    """The labels of a part that has a class for each pixel."""

    sizes: Sequence[tuple[int, ...]]  # (H, W) of each image

    def __len__(self) -> int:
        return len(self.sizes)

    def read(self, row: int) -> Mask:
        raise NotImplementedError


@dataclass
class MaskFiles(Masks):
    paths: Sequence[str]
    images: Sequence[str]
    sizes: Sequence[tuple[int, ...]]

    def read(self, row: int) -> Mask:
        path = self.paths[row]
        image, is_lossy = stored_pixels(Picture(path))
        if image.size[::-1] != self.sizes[row]:
            height, width = self.sizes[row]
            raise ValueError(
                f"the mask {path} is {image.width} wide and {image.height} high, but its image "
                f"{self.images[row]}, turned upright, is {width} wide and {height} high"
            )
        if image.mode == "P":
            palette = _packed(np.reshape(image.getpalette() or [], (-1, 3))).tolist()
            return Mask(path, np.asarray(image, np.int64), "palette", palette)
        if image.mode[0] in "IF":
            return Mask(path, _whole(path, np.asarray(image)), "grey")
        if image.mode in ("1", "L"):
            return Mask(path, np.asarray(image.convert("L"), np.int64), "grey", (), is_lossy)
        # Where a layer of paint is transparent it has no class, whatever colour is stored there.
        black = Image.new("RGBA", image.size, "black")
        rgb = np.asarray(Image.alpha_composite(black, image.convert("RGBA")))[..., :3]
        if (rgb == rgb[..., :1]).all():
            return Mask(path, rgb[..., 0].astype(np.int64), "grey", (), is_lossy)
        return Mask(path, _packed(rgb), "colour", (), is_lossy)


class MaskArrays(Masks):
    def __init__(self, maps: np.ndarray) -> None:
        self.maps = maps.reshape(len(maps), *maps.shape[-2:])
        self.sizes = [maps.shape[-2:]] * len(maps)

    def read(self, row: int) -> Mask:
        return Mask(f"in row {row}", _whole(f"in row {row}", self.maps[row]), "grey")


def _packed(rgb: np.ndarray) -> np.ndarray:
    return rgb.astype(np.int64) @ [1 << 16, 1 << 8, 1]


def _whole(name: str, pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype.kind == "f" and not ((abs(pixels) < 2**31) & (pixels == pixels.round())).all():
        raise ValueError(f"the mask {name} has values that are not whole numbers")
    return pixels.astype(np.int64)


class MaskRows:
    """Masks at the size of the model's input, by nearest neighbour. Ignored pixels are -1."""

    dtype = np.dtype(np.int32)

    def __init__(
        self, masks: Masks, labels_of: Callable[[Mask], np.ndarray], size: Sequence[int]
    ) -> None:
        self.shape: tuple[int, ...] = (len(masks), *size)
        self._masks, self._labels_of = masks, labels_of

    def __getitem__(self, rows: Any) -> np.ndarray:
        rows = np.arange(self.shape[0])[rows]
        out = np.empty((len(rows), *self.shape[1:]), self.dtype)
        for labels, row in zip(out, rows.tolist(), strict=True):
            mask = self._masks.read(row)
            sides = zip(mask.pixels.shape, labels.shape, strict=True)
            centres = ((2 * np.arange(new) + 1) * old // (2 * new) for old, new in sides)
            labels[...] = self._labels_of(mask._replace(pixels=mask.pixels[np.ix_(*centres)]))
        return out

    def cached(self) -> Rows:
        """All in one array if that is small enough, so that each is decoded only once."""
        is_small = math.prod(self.shape) * self.dtype.itemsize <= limits.CACHED_BYTES
        return self[:] if is_small else self

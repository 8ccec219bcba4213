"""Image augmentation of (N, C, H, W) batches, as a pure function of pre-drawn random numbers."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from neonish.data.decode import LUMA

#: Each image has a row of uniform draws, and these are its columns. An augmentation uses the same
#: column whichever others are on.
_TOP, _LEFT, _FLIP, _ANGLE, _ZOOM, _ZOOM_Y, _ZOOM_X, _BRIGHTNESS, _CONTRAST, _SATURATION = range(10)
DRAWS = 10

_DEFAULTS = {"flip": 1, "pad": 4, "shift": 4, "crop": 0.8, "rotate": 10, "jitter": 0.2}
_MAXIMA = {"flip": 1, "pad": 1024, "shift": 1024, "crop": 1, "rotate": 180, "jitter": 1}
_LUMA_PLANES = np.array(LUMA, np.float32).reshape(3, 1, 1)


@dataclass(frozen=True)
class Augmentation:
    """How training images are varied. As text it reads `"pad=4,flip,rotate=10"`.

    Args:
        flip: mirror half of the images, left to right.
        pad: add this many black pixels on each side, and take a random window of the old size.
        shift: the same, but the border repeats the edge.
        crop: take a random window with this share of each side or more, and enlarge it.
        rotate: by up to this many degrees either way.
        jitter: change brightness, contrast and saturation by up to this share.
    """

    flip: bool = False
    pad: int = 0
    shift: int = 0
    crop: float = 0.0
    rotate: float = 0.0
    jitter: float = 0.0

    def __post_init__(self) -> None:
        for name, most in _MAXIMA.items():
            value, whole = getattr(self, name), name in ("flip", "pad", "shift")
            if not 0 <= value <= most or (whole and value != int(value)):
                kind = "a whole number " if whole else ""
                raise ValueError(f"augment: {name} must be {kind}from 0 to {most}, not {value}")
        if self.pad and self.shift:
            raise ValueError("augment: pad and shift are two ways to fill one border; choose one")

    @classmethod
    def parse(cls, spec: Augmentation | str | None) -> Augmentation:
        """From text such as `"pad=4,flip"`. None means no change."""
        if isinstance(spec, Augmentation):
            return spec
        if not isinstance(spec, (str, type(None))):
            raise TypeError(f"augment must be text such as 'pad=4,flip', not {spec!r}")
        chosen: dict = {}
        for item in filter(None, (part.strip() for part in (spec or "").split(","))):
            name, _, value = (part.strip() for part in item.partition("="))
            if name == "none":
                continue
            if name not in _DEFAULTS:
                raise ValueError(
                    f"augment: there is no {name!r}; choose from {', '.join(_DEFAULTS)}"
                )
            try:
                number = float(value or _DEFAULTS[name])
            except ValueError:
                raise ValueError(f"augment: {name} takes a number, not {value!r}") from None
            chosen[name] = int(number) if number.is_integer() else number
        return cls(**chosen)

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def move(
        self, images: np.ndarray, size: tuple[int, int], draws: np.ndarray, masks: bool = False
    ) -> np.ndarray:
        """Apply the geometric augmentations and crop to `size`. The dtype is kept.

        With `masks`, an image of whole numbers is sampled by nearest neighbour.
        """
        if self.rotate or self.crop:
            images = self._warp(images, draws, masks)
        if border := int(self.pad or self.shift):
            widths = ((0, 0), (0, 0), (border, border), (border, border))
            images = np.pad(images, widths, "edge") if self.shift else np.pad(images, widths)
        windows = sliding_window_view(images, size, axis=(2, 3))
        top, left = ((draws[:, [_TOP, _LEFT]] * windows.shape[2:4]).astype(int)).T
        images = windows[np.arange(len(images)), :, top, left]
        if self.flip:
            for row in np.flatnonzero(draws[:, _FLIP] < 0.5):
                images[row] = windows[row, :, top[row], left[row], :, ::-1]
        return images

    def recolour(self, images: np.ndarray, draws: np.ndarray, white: float | None) -> None:
        """Apply colour jitter, in place on floats.

        Values stay between 0 and `white`, or within the image's own range where that is wider.
        """
        low, high = (end(images, axis=(1, 2, 3), keepdims=True) for end in (np.min, np.max))
        factors = 1 + self.jitter * (2 * draws[:, [_BRIGHTNESS, _CONTRAST, _SATURATION]] - 1)
        brightness, contrast, saturation = factors.T.astype(np.float32)[..., None, None, None]
        is_colour = images.shape[1] == 3
        grey = (images * _LUMA_PLANES).sum(1, keepdims=True) if is_colour else images.copy()
        level = grey.mean(axis=(1, 2, 3), keepdims=True)
        # Saturation blends with the grey image, contrast with its mean, brightness with black.
        images *= brightness * contrast * saturation
        images += brightness * (contrast * (1 - saturation) * grey + (1 - contrast) * level)
        if white is not None:
            np.clip(images, np.minimum(low, 0), np.maximum(high, white), out=images)

    def _warp(self, images: np.ndarray, draws: np.ndarray, masks: bool) -> np.ndarray:
        height, width = images.shape[2:]
        images = images if images.dtype == np.uint8 else images.astype(np.float32)
        warped = np.empty(images.shape, images.dtype)
        for image, result, draw in zip(images, warped, draws, strict=True):
            angle = math.radians(self.rotate * (2 * draw[_ANGLE] - 1))
            zoom = 1 - (1 - self.crop) * draw[_ZOOM] if self.crop else 1
            cos, sin = zoom * math.cos(angle), zoom * math.sin(angle)
            # The result's centre comes from (x, y) in the image.
            x = width * (0.5 + (1 - zoom) * (draw[_ZOOM_X] - 0.5))
            y = height * (0.5 + (1 - zoom) * (draw[_ZOOM_Y] - 0.5))
            matrix = (
                *(cos, sin, x - (cos * width + sin * height) / 2),
                *(-sin, cos, y - (cos * height - sin * width) / 2),
            )
            is_mask = masks and (image == image.round()).all()
            method = Image.Resampling.NEAREST if is_mask else Image.Resampling.BILINEAR
            for channel, plane in enumerate(image):
                result[channel] = Image.fromarray(plane).transform(
                    (width, height), Image.Transform.AFFINE, matrix, method
                )
        return warped

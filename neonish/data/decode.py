"""One image file to 8-bit pixels of a given size.

The decoding processes run this file by itself. It imports Pillow alone, so they start quickly.
"""

from __future__ import annotations

import io
import json
import os
import pickle
import stat
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from PIL import Image, ImageOps

MAX_PIXELS = 80_000_000  # below Pillow's own limit, which only warns
INTERPOLATIONS = ("bilinear", "bicubic", "nearest")
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".ppm", ".pgm", ".pbm", ".pnm"),
    *(".bmp", ".gif", ".tif", ".tiff", ".webp"),
)
# Pillow knows more, but some of them start other programs.
_FORMATS = ("JPEG", "PNG", "PPM", "BMP", "GIF", "TIFF", "WEBP")
_GREY_MODES = ("1", "L", "LA", "I", "F", "I;16", "I;16B", "I;16L", "I;16N")
_ORIENTATION, _SIDEWAYS = 0x0112, (5, 6, 7, 8)


class Picture(NamedTuple):
    name: str  # a path, unless the content is given
    content: bytes | None = None
    box: tuple[float, ...] | None = None  # left, top, right, bottom, of the upright image


class Geometry(NamedTuple):
    """The size to bring images to: by stretching, or by keeping their middle if `keep_aspect`."""

    channels: int
    height: int
    width: int
    keep_aspect: bool = False
    interpolation: str = "bilinear"


class _File(io.BufferedReader):
    """Never asks for more than the file has: a read allocates whatever size a chunk declares."""

    def __init__(self, path: str) -> None:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise ValueError("it is not a regular file")
        super().__init__(io.FileIO(path))
        self._size = status.st_size

    def read(self, size: int | None = -1) -> bytes:
        return super().read(size and min(size, self._size))


@contextmanager
def _opened(picture: Picture) -> Iterator[Image.Image]:
    """The image with only its header read. Whatever goes wrong in the block names the file."""
    try:
        file = _File(picture.name) if picture.content is None else io.BytesIO(picture.content)
        with file, Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Exception as error:  # Pillow's parsers raise many kinds
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        if isinstance(error, (Image.DecompressionBombError, Image.DecompressionBombWarning)):
            reason = f"it has more than the limit of {MAX_PIXELS:,} pixels"
        elif isinstance(error, Image.UnidentifiedImageError):
            reason = f"it is damaged, or none of {', '.join(_FORMATS)}"
        raise ValueError(f"the image {picture.name} cannot be read: {reason}") from error


def probe(picture: Picture) -> tuple[int, int, int]:
    """(channels, height, width) of the upright image, from its header."""
    with _opened(picture) as image:
        turned = "exif" in image.info and image.getexif().get(_ORIENTATION) in _SIDEWAYS
        width, height = image.size[::-1] if turned else image.size
        return 1 if image.mode in _GREY_MODES else 3, height, width


def decode(picture: Picture, geometry: Geometry) -> bytes:
    """The pixels as (channels, height, width)."""
    with _opened(picture) as image:
        if picture.box is None:
            # A JPEG can be decoded at a fraction of its size; twice the target loses nothing.
            side = 2 * max(geometry.height, geometry.width)
            image.draft(None, (side, side))
        image.load()
        if "exif" in image.info:
            ImageOps.exif_transpose(image, in_place=True)
        result = _eight_bits(image, "L" if geometry.channels == 1 else "RGB")
        if picture.box is not None:
            result = result.crop(_inside(picture.box, *result.size))
        result = resized(result, geometry)
        return b"".join(result.tobytes("raw", band) for band in result.getbands())


def resized(image: Image.Image, geometry: Geometry) -> Image.Image:
    width, height = image.size
    if (height, width) == (geometry.height, geometry.width):
        return image
    box = None
    if geometry.keep_aspect:
        scale = min(width / geometry.width, height / geometry.height)
        left = max(width - geometry.width * scale, 0) / 2
        top = max(height - geometry.height * scale, 0) / 2
        box = left, top, width - left, height - top
    method = Image.Resampling[geometry.interpolation.upper()]
    return image.resize((geometry.width, geometry.height), method, box)


def _eight_bits(image: Image.Image, mode: str) -> Image.Image:
    if image.mode[0] in "IF":  # Pillow's own conversion would clip these at 255
        white = 1 if image.mode == "F" else 65535
        image = image if image.mode == "F" else image.convert("I")
        low, high = image.getextrema()
        if not 0 <= low <= high <= white:  # type: ignore[operator]
            raise ValueError(f"its values run from {low} to {high}, not from 0 to {white}")
        image = image.point(lambda value: value * (255 / white) + 0.5).convert("L")
    elif image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def _inside(box: tuple[float, ...], width: int, height: int) -> tuple[int, int, int, int]:
    left, top, right, bottom = map(round, box)
    left, top, right, bottom = max(left, 0), max(top, 0), min(right, width), min(bottom, height)
    if left >= right or top >= bottom:
        raise ValueError(f"its box {tuple(box)} holds none of its {width} x {height} pixels")
    return left, top, right, bottom


def serve() -> None:
    """Answer each request on stdin with its pixels on stdout. An error ends the process."""
    warnings.simplefilter("ignore")
    try:
        while True:
            geometry, pictures = pickle.load(sys.stdin.buffer)
            for picture in pictures:
                sys.stdout.buffer.write(decode(Picture(*picture), Geometry(*geometry)))
                sys.stdout.buffer.flush()  # so that the parent can tell which image was the last
    except (EOFError, BrokenPipeError):
        pass
    except ValueError as error:
        sys.exit("\n" + json.dumps({"error": str(error)}))


if __name__ == "__main__":
    serve()

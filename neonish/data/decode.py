"""One image file to pixels of a given size, on a scale from 0 to 255.

The decoding processes run this file by itself. They start quickly, since it imports only Pillow,
and NumPy once an image has more than 8 bits.
"""

from __future__ import annotations

import io
import json
import os
import pickle
import re
import stat
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import IO, Any, NamedTuple

from PIL import Image, ImageChops, ImageFilter

MAX_PIXELS = 80_000_000  # below Pillow's own limit, which only warns
INTERPOLATIONS = ("bilinear", "bicubic", "nearest")
LUMA = (0.299, 0.587, 0.114)  # the weights of red, green and blue in grey
CROP_MODES = ("center", "squash", "border")
#: Images that Pillow cannot read. In some raw photos it would find a thumbnail.
UNREAD_SUFFIXES = (
    *(".heic", ".heif", ".hif", ".jxl", ".jxr", ".exr", ".dcm", ".svg", ".eps"),
    *(".dng", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".raf", ".orf", ".rw2", ".pef"),
)
#: A file with one of these suffixes is always taken as an image. Pillow's others, such as .fit, are
#: also used by other kinds of file.
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".ppm", ".pgm", ".pbm", ".pnm"),
    *(".pfm", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".jp2", ".j2k", ".tga", ".qoi"),
    *(".pcx", ".psd", ".ico", ".dds", ".sgi", ".fits", *UNREAD_SUFFIXES),
)
_USUAL_FORMATS = ("JPEG", "PNG", "PPM", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "JPEG2000")
#: EPS starts Ghostscript, and IPTC can embed an EPS. Pillow identifies the others but has no codec.
_BARRED_FORMATS = ("EPS", "IPTC", "BUFR", "GRIB", "HDF5", "MPEG", "WMF")
_GREY_MODES = ("1", "L", "LA", "I", "F", "I;16", "I;16B", "I;16L", "I;16N")
_WIDE_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")  # Pillow's raw modes, with their byte order
_SUBFILE_TYPE, _BITS, _PHOTOMETRIC, _ORIENTATION = 254, 258, 262, 274  # TIFF and EXIF tags
_THUMBNAIL_OR_MASK, _WHITE_IS_ZERO = 0b101, 0
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_NEARLY_WHITE = 232


class Picture(NamedTuple):
    name: str  # a path, unless the content is given
    content: bytes | None = None
    box: tuple[float, ...] | None = None  # left, top, right, bottom, of the upright image


class Geometry(NamedTuple):
    """The size and form to bring images to.

    Args:
        keep_aspect: keep the middle of an image rather than stretch it, or with a `border` all.
        border: the value of each channel around an image that does not fill the size.
        frames: how many pages or frames are stacked as channels. By default there must be one.
        full_scale: for images of more than 8 bits, the share of their range that becomes 255.
            With it pixels are float32, and otherwise bytes.
        version: of the stored preprocessing, whose models must go on getting the same pixels.
    """

    channels: int
    height: int
    width: int
    keep_aspect: bool = False
    interpolation: str = "bilinear"
    border: tuple[int, ...] = ()
    frames: int | None = None
    full_scale: float | None = None
    version: int = 2


class _File(io.BufferedReader):
    """Caps each read at the file's size, since a damaged header could request a huge buffer."""

    def __init__(self, path: str) -> None:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise ValueError("it is not a regular file")
        super().__init__(io.FileIO(path))
        self._size = status.st_size

    def read(self, size: int | None = -1) -> bytes:
        return super().read(size and min(size, self._size))


@cache
def _formats() -> list[str]:
    Image.init()
    readable = (name for name in Image.ID if name not in _BARRED_FORMATS)
    return sorted(readable, key=lambda name: name not in _USUAL_FORMATS)


def is_image(path: str) -> bool:
    """True for an image, judged by suffix or else by contents: downloads may have any name."""
    suffix = os.path.splitext(path)[1].lower()
    if suffix in SUFFIXES:
        return True
    named = Image.registered_extensions().get(suffix)
    formats = [name for name in _formats() if name in (named, *_USUAL_FORMATS)]
    with suppress(Exception), _File(path) as file, Image.open(file, formats=formats):
        return True
    return False


def check_suffix(name: str) -> None:
    if (suffix := os.path.splitext(name)[1].lower()) in UNREAD_SUFFIXES:
        raise ValueError(
            f"the image {name} cannot be read: Pillow does not decode {suffix} files; convert them "
            "to PNG or JPEG"
        )


@contextmanager
def _opened(picture: Picture) -> Iterator[Any]:
    """The image with only its header read. Whatever goes wrong in the block names the file."""
    check_suffix(picture.name)
    try:
        with _file(picture) as file, Image.open(file, formats=_formats()) as image:
            _check_size(image)
            yield image
    except Exception as error:  # Pillow's parsers raise many kinds
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        if isinstance(error, (Image.DecompressionBombError, Image.DecompressionBombWarning)):
            reason = f"it has more than the limit of {MAX_PIXELS:,} pixels"
        elif isinstance(error, Image.UnidentifiedImageError):
            reason = "it is damaged, or in no format that Pillow reads"
        raise ValueError(f"the image {picture.name} cannot be read: {reason}") from error


def _file(picture: Picture) -> IO[bytes]:
    return _File(picture.name) if picture.content is None else io.BytesIO(picture.content)


def _check_size(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError


def probe(picture: Picture) -> tuple[int, int, int]:
    """(channels, height, width) of the upright image's first frame, from its header."""
    with _opened(picture) as image:
        is_sideways = _orientation(image) in (5, 6, 7, 8)
        width, height = image.size[::-1] if is_sideways else image.size
        return 1 if image.mode in _GREY_MODES else 3, height, width


def peak(picture: Picture, frames: int | None) -> float | None:
    """For an image of more than 8 bits, its largest value as a share of the format's range."""
    with _opened(picture) as image:
        if not _is_deep(image):
            return None
        least = 1.0 if image.mode == "F" else 0.0  # a float image's range is at least 0 to 1
        peaks = (abs(_levels(frame, picture)[0]).max() for frame in _frames(image, frames or 1))
        return max(least, *map(float, peaks))


def stored_pixels(picture: Picture) -> tuple[Image.Image, bool]:
    """The upright image in its own mode, and whether it is a JPEG, whose values are inexact."""
    with _opened(picture) as image:
        image.load()
        turn = _TO_UPRIGHT.get(_orientation(image))
        return image.copy() if turn is None else image.transpose(turn), image.format == "JPEG"


def decode(picture: Picture, geometry: Geometry) -> bytes:
    """The pixels as (channels, height, width)."""
    mode = "L" if geometry.channels == (geometry.frames or 1) else "RGB"
    planes = []
    with _opened(picture) as image:
        if picture.box is None:
            # A JPEG can be decoded at a fraction of its size; twice the target loses nothing.
            side = 2 * max(geometry.height, geometry.width)
            image.draft(None, (side, side))
        for frame in _frames(image, 1 if geometry.version == 1 else geometry.frames):
            parts = _converted(frame, picture, mode, geometry)
            uses_exif = geometry.version > 1 or "exif" in frame.info
            turn = _TO_UPRIGHT.get(_orientation(frame)) if uses_exif else None
            for channel, part in enumerate(parts):
                part = part if turn is None else part.transpose(turn)
                if picture.box is not None:
                    part = part.crop(_inside(picture.box, *part.size))
                for plane in resized(part, geometry, channel).split():
                    planes.append((plane.convert("F") if geometry.full_scale else plane).tobytes())
    return b"".join(planes)


def resized(image: Image.Image, geometry: Geometry, channel: int = 0) -> Image.Image:
    """Resize to `geometry`. If `image` is one plane of several, `channel` is its index."""
    (width, height), size = image.size, (geometry.width, geometry.height)
    if image.size == size:
        return image
    method, box = Image.Resampling[geometry.interpolation.upper()], None
    ratios = width / geometry.width, height / geometry.height
    if geometry.border:
        inner = max(round(width / max(ratios)), 1), max(round(height / max(ratios)), 1)
        fill = geometry.border * 3
        canvas = Image.new(image.mode, size, fill[:3] if image.mode == "RGB" else fill[channel % 3])
        corner = (size[0] - inner[0]) // 2, (size[1] - inner[1]) // 2
        canvas.paste(image.resize(inner, method), corner)
        return canvas
    if geometry.keep_aspect:
        left = max(width - geometry.width * min(ratios), 0) / 2
        top = max(height - geometry.height * min(ratios), 0) / 2
        box = left, top, width - left, height - top
    return image.resize(size, method, box)


def _frames(image: Any, wanted: int | None) -> Iterator[Any]:
    """`image` at each of its first `wanted` pages or frames."""
    has_more = getattr(image, "is_animated", False) and image.format not in ("MPO", "PSD")
    if wanted == 1 or not (has_more or wanted):  # MPO's frames are previews, and PSD's layers
        yield image
        return
    numbers = list(range(image.n_frames if has_more else 1))
    if image.format == "TIFF":
        numbers = [number for number in numbers if not number or _is_page(image, number)]
    if not wanted and len(numbers) > 1:
        raise ValueError(
            f"it has {len(numbers)} pages or frames. Train with --frames {len(numbers)} to stack "
            "them as channels, or with --frames 1 to use the first; or save each by itself"
        )
    if len(numbers) < (wanted or 1):
        raise ValueError(f"it has only {len(numbers)} of the {wanted} frames that are stacked")
    for number in numbers[:wanted]:
        if number != image.tell():
            image.seek(number)
        _check_size(image)
        yield image


def _is_page(tiff: Any, number: int) -> bool:
    tiff.seek(number)
    return not tiff.tag_v2.get(_SUBFILE_TYPE, 0) & _THUMBNAIL_OR_MASK


def _orientation(image: Image.Image) -> Any:
    """The EXIF orientation, unless Pillow applies it. Damaged EXIF means upright, as in viewers."""
    with suppress(Exception):
        # Not `image.getexif()`, which decodes a whole PNG in search of a late block.
        return None if image.format == "TIFF" else Image.Image.getexif(image).get(_ORIENTATION)
    return None


def _converted(image: Any, picture: Picture, mode: str, geometry: Geometry) -> list[Image.Image]:
    """One image of `mode`, or its planes as floats."""
    if geometry.version > 1 and _is_deep(image):
        return _deep_planes(image, picture, mode, geometry.full_scale)
    image.load()
    if image.mode[0] in "IF":  # in version 1, which cuts the whole range to 8 bits
        white = 1 if image.mode == "F" else 65535
        image = image if image.mode == "F" else image.convert("I")
        _check_range(*(value / white for value in image.getextrema()))
        image = image.point(lambda value: value * (255 / white) + 0.5).convert("L")
    elif image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        image = image.convert("RGBA")
        level = _background(image) if geometry.version > 1 else 255
        image = Image.alpha_composite(Image.new("RGBA", image.size, (level,) * 3), image)
    elif image.mode == "LAB":  # which Pillow converts to RGB alone
        image = image.convert("RGB")
    return [image if image.mode == mode else image.convert(mode)]


def _background(image: Image.Image) -> int:
    """The background level for RGBA: white, or grey if white would hide part of the outline."""
    alpha = image.getchannel("A")
    if alpha.getextrema()[0] == 255:
        return 255
    near_a_gap = alpha.filter(ImageFilter.BoxBlur(1)).point(lambda value: 255 * (value < 255))
    outline = image.convert("L").histogram(ImageChops.darker(alpha, near_a_gap))
    return 128 if 10 * sum(outline[_NEARLY_WHITE:]) > sum(outline) else 255


def _is_deep(image: Any) -> bool:
    """True above 8 bits per channel. For colour images this works only before `load()`."""
    tiles = getattr(image, "tile", None)
    return image.mode[0] in "IF" or bool(tiles and _WIDE_COLOUR.search(str(tiles[0][3])))


def _levels(image: Any, picture: Picture) -> tuple[Any, Any]:
    """Colour as (H, W, 1 or 3) and opacity as (H, W, 1), both as shares of the format's range."""
    import numpy as np

    tags = getattr(image, "tag_v2", {})
    if image.mode[0] in "IF":
        white = 1 if image.mode == "F" else 4095 if tags.get(_BITS) == (12,) else 65535
        values = np.asarray(image, np.float32)[..., None]
    else:
        white, low = 65535, _low_bytes(picture, image.tell())
        values = np.asarray(image, np.float32) * 256 + np.asarray(low)
    if not np.isfinite(values).all():
        raise ValueError("it has values that are not finite")
    colour, opacity = values[..., :3] / white, values[..., 3:] / white
    if image.mode != "RGBA":
        opacity = (values != image.info.get("transparency", np.nan)).any(-1, keepdims=True)
    return 1 - colour if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO else colour, opacity


def _low_bytes(picture: Picture, frame: int) -> Image.Image:
    """The low bytes of 16-bit colour, which Pillow drops: decode with the byte order swapped."""
    other = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}

    def swapped(arguments: Any) -> Any:
        if isinstance(arguments, tuple):
            return swapped(arguments[0]), *arguments[1:]
        return _WIDE_COLOUR.sub(lambda found: found[1] + other[found[2]], arguments)

    with _file(picture) as file:
        image: Any = Image.open(file, formats=_formats())
        image.seek(frame)
        image.tile = [tile._replace(args=swapped(tile.args)) for tile in image.tile]
        image.load()
    return image


def _deep_planes(image: Any, picture: Picture, mode: str, scale: float | None) -> list[Image.Image]:
    import numpy as np

    colour, opacity = _levels(image, picture)
    if not scale:
        _check_range(colour.min(), colour.max())
    colour = colour * (255 / (scale or 1))
    if not (opacity == 1).all():
        bands = [np.broadcast_to(colour, (*colour.shape[:2], 3)), opacity * 255]
        level = _background(Image.fromarray(np.dstack(bands).clip(0, 255).astype(np.uint8)))
        colour = colour * opacity + level * (1.0 - opacity)
    if mode == "L" and colour.shape[2] == 3:
        colour = (colour @ LUMA)[..., None]
    colour = colour.astype(np.float32) if scale else colour.round().astype(np.uint8)
    return [Image.fromarray(colour[..., band % colour.shape[2]]) for band in range(len(mode))]


def _check_range(low: float, high: float) -> None:
    if not 0 <= low <= high <= 1:
        raise ValueError(
            f"its values run from {low:g} to {high:g} times white, and the training images had "
            "8 bits"
        )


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

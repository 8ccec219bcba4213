"""Encoded images and image arrays, as rows of one size."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from PIL import Image

from neonish.data import limits
from neonish.data.decode import LUMA, Geometry, Picture, decode, peak, probe, resized
from neonish.data.decoders import decode_in_subprocess
from neonish.data.prefetch import Recycler, default_pool_size, in_order
from neonish.data.rows import Rows

CHUNK_IMAGES = 64
FEW_IMAGES = 128  # up to this many decode in less time than a process takes to start


class Pictures:
    """Images that are still encoded."""

    boxes: np.ndarray | None = None  # (N, 4); NaN for an image without one

    def __len__(self) -> int:
        raise NotImplementedError

    def encoded(self, rows: np.ndarray) -> list[Picture]:
        raise NotImplementedError

    def with_boxes(self, rows: np.ndarray) -> list[Picture]:
        if self.boxes is None:
            return self.encoded(rows)
        return [
            picture if math.isnan(box[0]) else picture._replace(box=tuple(box))
            for picture, box in zip(self.encoded(rows), self.boxes[rows].tolist(), strict=True)
        ]


@dataclass
class PictureFiles(Pictures):
    paths: Sequence[str]
    boxes: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.paths)

    def encoded(self, rows: np.ndarray) -> list[Picture]:
        return [Picture(self.paths[row]) for row in rows.tolist()]

    @classmethod
    def joined(cls, sets: Sequence[PictureFiles]) -> PictureFiles:
        paths = [path for files in sets for path in files.paths]
        if all(files.boxes is None for files in sets):
            return cls(paths)
        boxes = [np.full((len(f), 4), np.nan) if f.boxes is None else f.boxes for f in sets]
        return cls(paths, np.concatenate(boxes))


def with_rare_kinds(
    pictures: Pictures, sample: np.ndarray, rows: np.ndarray, frames: int | None
) -> np.ndarray:
    """`sample`, plus one colour image and one of over 8 bits from `rows`, if it lacks those.

    Otherwise such images would be converted to grey, or cut to 8 bits.
    """

    def is_colour(picture: Picture) -> bool:
        return probe(picture)[0] > 1

    def is_deep(picture: Picture) -> bool:
        is_jpeg = picture.name.lower().endswith((".jpg", ".jpeg"))  # spares opening most photos
        return not is_jpeg and peak(picture, frames) is not None

    candidates = np.concatenate([sample, np.setdiff1d(rows, sample)])[:, None]
    firsts = (
        next((row for row in candidates if is_rare(*pictures.encoded(row))), sample)
        for is_rare in (is_colour, is_deep)
    )
    return np.unique(np.concatenate([sample, *firsts]))


class DecodedRows:
    """Decodes the rows that are asked for: in another process, unless `workers` is 0."""

    is_costly = True

    def __init__(
        self, pictures: Pictures, geometry: Geometry, boxed: bool, workers: int | None = None
    ) -> None:
        self.shape: tuple[int, ...] = (len(pictures), *geometry[:3])
        self.dtype = np.dtype(np.float32 if geometry.full_scale else np.uint8)
        self._pictures, self._geometry, self._boxed = pictures, geometry, boxed
        self._recycler = Recycler()
        usual = default_pool_size() if len(pictures) > FEW_IMAGES else 0
        self._workers = usual if workers is None else workers

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self._fill(self._recycler.empty((len(rows), *self.shape[1:]), self.dtype), rows)

    def cached(self) -> Rows:
        """All images in one array if that is small enough, so that each is decoded only once."""
        if math.prod(self.shape) * self.dtype.itemsize > limits.CACHED_BYTES:
            return self
        images, rows = np.empty(self.shape, self.dtype), np.arange(self.shape[0])
        spans = (slice(first, first + CHUNK_IMAGES) for first in rows[::CHUNK_IMAGES])
        for _ in in_order((partial(self._fill, images[s], rows[s]) for s in spans), self._workers):
            pass
        return images

    def _fill(self, out: np.ndarray, rows: np.ndarray) -> np.ndarray:
        pictures = self._pictures.with_boxes(rows) if self._boxed else self._pictures.encoded(rows)
        if self._workers and pictures:
            decode_in_subprocess(out, pictures, self._geometry)
        else:
            for image, picture in zip(out, pictures, strict=True):
                image.reshape(-1)[:] = np.frombuffer(decode(picture, self._geometry), self.dtype)
        return out


class ResizedRows:
    """Image arrays, (N, C, H, W), in another size or number of channels."""

    is_costly = True

    def __init__(self, images: Rows, geometry: Geometry, where: str) -> None:
        found, wanted = images.shape[1], geometry.channels
        if found != wanted and {found, wanted} != {1, 3}:
            raise ValueError(f"{where} has images of {found} channels instead of {wanted}")
        self.shape: tuple[int, ...] = (images.shape[0], *geometry[:3])
        self.dtype = np.dtype(np.uint8 if images.dtype == np.uint8 else np.float32)
        self._images, self._geometry = images, geometry

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        images = self._images[rows]
        if images.shape[1] > self.shape[1]:
            images = np.einsum("nchw,c->nhw", images, LUMA)[:, None]
            images = images.round() if self.dtype == np.uint8 else images
        out = np.empty((len(rows), *self.shape[1:]), self.dtype)
        for image, result in zip(images.astype(self.dtype, copy=False), out, strict=True):
            planes = enumerate(map(Image.fromarray, image))
            result[:] = [np.asarray(resized(plane, self._geometry, c)) for c, plane in planes]
        return out

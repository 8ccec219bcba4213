"""The record file: a set of images in one HDF5 file, with an index. docs/data.md has the layout."""

from __future__ import annotations

import json
import math
import operator
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from neonish.data import limits
from neonish.data.array_files import HDF5_DAMAGE, hdf5_dataset, open_hdf5
from neonish.data.decode import Picture
from neonish.data.files import reading
from neonish.data.options import Options
from neonish.data.pictures import Pictures
from neonish.data.source import PARTS, Part, RawData
from neonish.data.transform import STANDARDIZATIONS
from neonish.files.damage import reported_as

FORMAT, VERSION = "neonish-records", 1
CHUNK_BYTES = 1 << 20
MAX_RECORD_BYTES = 1 << 30


def is_record_file(path: Path) -> bool:
    if not h5py.is_hdf5(path):
        return False
    with open_hdf5(path) as file, reading(path, *HDF5_DAMAGE):
        mark = file.attrs.get("format")
    return isinstance(mark, bytes) and mark == FORMAT.encode()


class _Blobs:
    """Concatenated byte strings with an index of offsets, and a checksum for each."""

    def __init__(self, file: h5py.File, group: str, in_memory: bool = False) -> None:
        self._where = f"{file.filename}: {group!r}"
        name = f"{group}/bytes"
        self._bytes = hdf5_dataset(file, name, whole=False)
        if in_memory and self._bytes.nbytes <= limits.CACHED_BYTES:
            with reading(self._where, *HDF5_DAMAGE):
                self._bytes = self._bytes[()]
        self._offsets = _column(file, f"{group}/offsets", "iu")
        self.checksums = _column(file, f"{group}/crc32", "iu", len(self._offsets) - 1)
        self.sizes = np.diff(self._offsets.astype(np.int64))
        fits = self._offsets[0] == 0 and (self._offsets[-1],) == self._bytes.shape
        if not fits or self._bytes.dtype != np.uint8 or self.sizes.min() < 0:
            raise ValueError(f"{self._where} is damaged: its index does not fit its bytes")
        if self.sizes.max() > MAX_RECORD_BYTES:
            raise ValueError(f"{self._where} has a record of over {MAX_RECORD_BYTES:,} bytes")

    def read(self, rows: Any) -> list[np.ndarray | None]:
        """The blobs in `rows`, with None for one whose checksum is wrong."""
        spans = zip(self._offsets[rows].tolist(), self.sizes[rows].tolist(), strict=True)
        with reading(self._where, *HDF5_DAMAGE):
            blobs = [self._bytes[start : start + size] for start, size in spans]
        checked = zip(blobs, self.checksums[rows].tolist(), strict=True)
        return [blob if zlib.crc32(blob) == checksum else None for blob, checksum in checked]


def _column(file: h5py.File, name: str, kinds: str, *shape: int) -> np.ndarray:
    dataset = hdf5_dataset(file, name)
    if dataset.dtype.kind not in kinds or dataset.shape != (shape or dataset.shape[:1]):
        raise ValueError(f"{file.filename} is damaged: {name!r} is {dataset.dtype} {dataset.shape}")
    with reading(f"{file.filename}: {name!r}", *HDF5_DAMAGE):
        return dataset[()]


class _Records:
    def __init__(self, file: h5py.File, part: str) -> None:
        self._path = file.filename
        self._images = _Blobs(file, f"{part}/images")
        self.checksums = self._images.checksums
        self._names = _Blobs(file, f"{part}/names", in_memory=True)
        if len(self._names.sizes) != len(self):
            raise ValueError(f"{self._path} is damaged: its {part} images and names do not pair up")

    def __len__(self) -> int:
        return len(self._images.sizes)

    def names(self, rows: Any) -> list[str]:
        texts = (
            f"number {row}" if name is None else name.tobytes().decode(errors="replace")
            for row, name in zip(rows, self._names.read(rows), strict=True)
        )
        return [f"{text} in {self._path}" for text in texts]

    def _read(self, rows: Any) -> list[np.ndarray]:
        blobs = []
        for row, blob in zip(rows, self._images.read(rows), strict=True):
            if blob is None:
                raise ValueError(f"the image {self.names([row])[0]} is damaged: a wrong checksum")
            blobs.append(blob)
        return blobs


class _EncodedRecords(_Records, Pictures):
    def encoded(self, rows: np.ndarray) -> list[Picture]:
        return list(map(Picture, self.names(rows), map(bytes, self._read(rows))))


class _RawRecords(_Records):
    dtype = np.dtype(np.uint8)

    def __init__(self, file: h5py.File, part: str, shape: Sequence[int]) -> None:
        super().__init__(file, part)
        self.shape: tuple[int, ...] = (len(self), *shape)
        limits.check_declared(self._path, self.shape, 1, whole=False)
        if len(shape) != 3 or min(shape) < 1 or (self._images.sizes != math.prod(shape)).any():
            raise ValueError(f"{self._path} is damaged: its images are not all {tuple(shape)}")

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return np.array(self._read(rows), np.uint8).reshape(len(rows), *self.shape[1:])


def read_records(path: Path) -> RawData:
    file = open_hdf5(path)
    if not is_record_file(path):
        raise ValueError(f"{path} is not a record file; `neonish pack` makes one")
    with reading(path, *HDF5_DAMAGE):
        version = int(file.attrs["version"])
    if version != VERSION:
        raise ValueError(f"{path} is of format version {version}, and this neonish reads {VERSION}")
    text = _column(file, "header", "u").tobytes()
    with reported_as(f"{path} has a damaged header"):
        header = json.loads(text)
        shape = None if header["shape"] is None else list(map(operator.index, header["shape"]))
        source = _described(header)
    with reading(path, *HDF5_DAMAGE):
        source.parts = {part: _read_part(file, part, shape) for part in PARTS if part in file}
    return source


def _described(header: dict[str, Any]) -> RawData:
    """The data set without its parts. Bad defaults fail here, so the error blames the file."""
    classes, white = header["classes"], header["white"]
    if not isinstance(classes, list) or not all(isinstance(name, str) for name in classes):
        raise ValueError("its classes are not a list of names")
    if white is not None and not 0 < white <= 255:
        raise ValueError(f"the value of white is {white}")
    defaults = {key: header[key] for key in ("resize", "standardize", "fallback_size")}
    chosen = Options.of(defaults)
    if chosen.standardize not in (None, *STANDARDIZATIONS):
        raise ValueError(f"standardize is {chosen.standardize!r}")
    if chosen.resize and chosen.resize < max(chosen.fallback_size or [0]):
        raise ValueError(f"its window {chosen.fallback_size} is larger than {chosen.resize} pixels")
    return RawData({}, classes, white, bool(header["cropped"]), defaults)


def _read_part(file: h5py.File, part: str, shape: Sequence[int] | None) -> Part:
    images = _EncodedRecords(file, part) if shape is None else _RawRecords(file, part, shape)
    count = len(images)
    if isinstance(images, Pictures) and f"{part}/boxes" in file:
        images.boxes = _column(file, f"{part}/boxes", "f", count, 4)
    groups = _column(file, f"{part}/groups", "iu", count) if f"{part}/groups" in file else None
    return Part(images, _column(file, f"{part}/labels", "iu", count), groups)


def create(path: Path, header: dict[str, Any]) -> h5py.File:
    """A new record file without parts. HDF5 1.10's structures have checksums of their own."""
    file = h5py.File(path, "w", libver=("v110", "v110"))
    file.attrs["format"], file.attrs["version"] = np.bytes_(FORMAT), VERSION
    write_column(file, "header", np.frombuffer(json.dumps(header).encode(), np.uint8))
    return file


def write_column(group: h5py.Group, name: str, values: np.ndarray) -> None:
    group.create_dataset(name, data=values, fletcher32=True)


def write_blobs(group: h5py.Group, blobs: Iterable[bytes]) -> None:
    """Stream the blobs into `group`, so that memory does not grow with their total size."""
    sizes, checksums, waiting = [0], list[int](), bytearray()

    def flush() -> None:
        if "bytes" not in group:  # a small file need not have a whole chunk
            chunk = min(len(waiting), CHUNK_BYTES)
            group.create_dataset("bytes", (0,), np.uint8, maxshape=(None,), chunks=(chunk,))
        dataset = group["bytes"]
        dataset.resize((len(dataset) + len(waiting),))
        dataset[len(dataset) - len(waiting) :] = np.frombuffer(bytes(waiting), np.uint8)
        waiting.clear()

    for blob in blobs:
        if len(blob) > MAX_RECORD_BYTES:
            raise ValueError(f"image {len(checksums)} has over {MAX_RECORD_BYTES:,} bytes")
        if len(waiting) >= CHUNK_BYTES:
            flush()
        waiting += blob
        sizes.append(len(blob))
        checksums.append(zlib.crc32(blob))
    flush()
    write_column(group, "offsets", np.cumsum(sizes, dtype=np.int64))
    write_column(group, "crc32", np.array(checksums, np.uint32))

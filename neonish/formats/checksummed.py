"""The checkpoint container: a JSON manifest and arrays in HDF5, behind a checksum header.

The header is a few lines of text in HDF5's 512-byte user block: the format version, the file's
length, and the SHA-256 of the rest. It is verified first, so the HDF5 library never has to parse a
damaged file.

An array of bfloat16 is stored as its bits, in uint16, and the manifest lists it under "bfloat16".
"""

from __future__ import annotations

import hashlib
import io
import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

import h5py
import numpy as np

from neonish.core.dtypes import bfloat16, is_bfloat16, is_numeric
from neonish.core.tensor import Tensor
from neonish.files.atomic import replacing
from neonish.files.hdf5 import NotInFile, find_within

VERSION = 3
HEADER_BYTES = 512
MAGIC = b"neonish checkpoint\n"
HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_VERSION_LINE = re.compile(re.escape(MAGIC) + rb"format version (\d{1,9})\n")
_HEADER = re.compile(_VERSION_LINE.pattern + rb"bytes (\d{1,19})\nsha256 ([0-9a-f]{64})\n\0+")
_BLOCK_BYTES = 1 << 20
_LARGE_BYTES = 1 << 16  # a larger array stays in the file until it is needed

Path = str | os.PathLike[str]


def has_header(path: Path) -> bool:
    """True if the file begins like a checkpoint, even a truncated or damaged one."""
    with open(path, "rb") as file:
        start = file.read(HEADER_BYTES)
    return bool(start) and (MAGIC.startswith(start[: len(MAGIC)]) or b"\nsha256 " in start)


def write(path: Path, manifest: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
    """Write atomically, one array or tensor at a time. Their names are HDF5 paths."""
    halves = [name for name, array in arrays.items() if is_bfloat16(array.dtype)]
    text = json.dumps({**manifest, "arrays": list(arrays), "bfloat16": halves}).encode()
    with replacing(path) as temporary:
        with _Output(temporary, "w+") as output:
            with h5py.File(output, "w", userblock_size=HEADER_BYTES) as file:
                file.attrs["format_version"] = VERSION
                file["manifest"] = np.frombuffer(text, np.uint8)
                for name, array in arrays.items():
                    file[name] = _on_the_host(array)
                    output.raise_if_failed()
            output.raise_if_failed()
        with open(temporary, "r+b") as target:
            target.seek(HEADER_BYTES)
            header = _header(_checksum(target), target.tell())
            target.seek(0)
            target.write(header)


class _Output(io.FileIO):
    """Defers write errors, such as a full disk, since HDF5 does not recover from them."""

    _error: OSError | None = None

    def write(self, data: Any) -> int:
        left = whole = memoryview(data).cast("B")
        try:
            while left and not self._error:
                left = left[super().write(left) :]
        except OSError as error:
            self._error = error
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        try:
            super().truncate(size)
        except OSError as error:
            self._error = self._error or error
        return size or 0

    def raise_if_failed(self) -> None:
        if self._error:
            raise self._error


def _on_the_host(array: Any) -> np.ndarray:
    if isinstance(array, Tensor):
        array = array.backend.borrow(array.buffer, array.value, array.layout)
    array = np.asarray(array)
    return array.view(np.uint16) if is_bfloat16(array.dtype) else array


def _header(checksum: str, size: int) -> bytes:
    lines = f"format version {VERSION}\nbytes {size}\nsha256 {checksum}\n"
    return (MAGIC + lines.encode()).ljust(HEADER_BYTES, b"\0")


def _checksum(source: BinaryIO) -> str:
    digest = hashlib.sha256()
    while block := source.read(_BLOCK_BYTES):
        digest.update(block)
    return digest.hexdigest()


class StoredArray:
    """A large array, which stays in its file until NumPy asks for it."""

    def __init__(self, source: io.BufferedReader, dataset: h5py.Dataset, dtype: np.dtype) -> None:
        self.shape, self.dtype, self.size = dataset.shape, dtype, dataset.size
        self._source, self._offset = source, dataset.id.get_offset()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self._values(0, self.size).reshape(self.shape), dtype)

    def blocks(self) -> Iterator[np.ndarray]:
        """Its values in their order, a few at a time."""
        count = _BLOCK_BYTES // self.dtype.itemsize
        for first in range(0, self.size, count):
            yield self._values(first, min(count, self.size - first))

    def _values(self, first: int, count: int) -> np.ndarray:
        values = np.empty(count, self.dtype)
        self._source.seek(self._offset + first * self.dtype.itemsize)
        if self._source.readinto(values.view(np.uint8).data) != values.nbytes:
            raise ValueError(f"{self._source.name} was cut short while it was being loaded")
        return values


class _Input(io.BufferedReader):
    """A file that stays open for as long as a `StoredArray` refers to it."""

    def __del__(self) -> None:
        self.close()


def read(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The manifest and the arrays. A file that is not as it was written is a ValueError."""
    source, arrays = _Input(io.FileIO(path)), dict[str, Any]()
    try:
        version, size = _verify(source)
    except ValueError as error:
        raise ValueError(f"{path} {error}") from None
    try:
        with h5py.File(source, "r") as file:
            if file.attrs.get("format_version", version) != version:
                raise ValueError("its header has been altered, and names another format version")
            manifest, left = json.loads(_dataset(file, "manifest", size)[()].tobytes()), size
            halves = set(manifest.pop("bfloat16", ()))
            for name in dict.fromkeys(manifest.pop("arrays")):
                dataset = _dataset(file, name, left)
                if name in halves and dataset.dtype != np.uint16:
                    raise ValueError(f"{name} does not hold the bits of bfloat16")
                dtype = bfloat16() if name in halves else dataset.dtype
                left, offset = left - dataset.nbytes, dataset.id.get_offset()
                if offset and _LARGE_BYTES < dataset.nbytes <= size - offset:
                    arrays[name] = StoredArray(source, dataset, dtype)
                else:
                    arrays[name] = np.asarray(dataset[()]).view(dtype)
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RuntimeError) as error:
        raise ValueError(f"{path} is not a valid checkpoint: {error}") from None
    return manifest, arrays


def _verify(source: BinaryIO) -> tuple[int, int]:
    """Verify the header and the checksum, and return the format version and the file's size."""
    header, size = source.read(HEADER_BYTES), os.fstat(source.fileno()).st_size
    if not header:
        raise ValueError("is empty")
    if not MAGIC.startswith(header[: len(MAGIC)]):
        if source.read(len(HDF5_MAGIC)) == HDF5_MAGIC and b"\nsha256 " in header:
            raise ValueError("has been altered: its header is damaged")
        kind = ", but another kind of HDF5 file" if header.startswith(HDF5_MAGIC) else ""
        raise ValueError(f"is not a neonish checkpoint{kind}")
    if (line := _VERSION_LINE.match(header)) and int(line[1]) > VERSION:
        raise ValueError(
            f"has format version {int(line[1])}, which is newer than the version {VERSION} that "
            "this neonish reads; upgrade neonish"
        )
    if size < HEADER_BYTES:
        raise ValueError(f"is truncated: it has only {size} bytes")
    found = _HEADER.fullmatch(header)
    if not found or not int(found[1]):
        raise ValueError("has been altered: its header is damaged")
    if size < int(found[2]):
        raise ValueError(f"is truncated: it has {size} of its {int(found[2])} bytes")
    if size != int(found[2]) or _checksum(source).encode() != found[3]:
        raise ValueError(
            f"has been altered or damaged since it was written in format version {int(found[1])}: "
            "its checksum does not match"
        )
    return int(found[1]), size


def _dataset(file: h5py.File, name: str, most_bytes: int) -> h5py.Dataset:
    """A numeric dataset stored within this file. A chunked one could load a filter plugin."""
    try:
        item = find_within(file, name)
    except NotInFile as error:
        raise ValueError(f"the array {name} {error}") from None
    if item.chunks or not is_numeric(item.dtype) or item.nbytes > most_bytes:
        raise ValueError(f"{name} is not a plain array of numbers within the file")
    return item

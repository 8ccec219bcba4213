"""The checkpoint as a file: a JSON manifest and plain arrays in HDF5, under a seal.

The seal is a few lines of text in the 512 bytes that HDF5 leaves to its users: the format version,
and the length and SHA-256 of the rest. It is verified first, so the HDF5 library never has to
parse a damaged file.
"""

from __future__ import annotations

import hashlib
import io
import json
import os
import re
from collections.abc import Mapping
from typing import Any, BinaryIO

import h5py
import numpy as np

from neonish.formats.atomic import replacing

VERSION = 1
SEAL_BYTES = 512
MAGIC = b"neonish checkpoint\n"
HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_VERSION_LINE = re.compile(re.escape(MAGIC) + rb"format version (\d{1,9})\n")
_SEAL = re.compile(_VERSION_LINE.pattern + rb"bytes (\d{1,19})\nsha256 ([0-9a-f]{64})\n\0+")

Path = str | os.PathLike[str]


def is_sealed(path: Path) -> bool:
    """Does the file begin as a checkpoint does, even one that is cut short or damaged?"""
    with open(path, "rb") as file:
        start = file.read(SEAL_BYTES)
    return bool(start) and (MAGIC.startswith(start[: len(MAGIC)]) or b"\nsha256 " in start)


def write(path: Path, manifest: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    """Write atomically. The names of `arrays` are HDF5 paths."""
    text = json.dumps({**manifest, "arrays": list(arrays)}).encode()
    image = io.BytesIO()  # so that a full disk is a plain OSError, and not one from inside HDF5
    with h5py.File(image, "w", userblock_size=SEAL_BYTES) as file:
        file.attrs["format_version"] = VERSION
        file["manifest"] = np.frombuffer(text, np.uint8)
        for name, array in arrays.items():
            file[name] = array
    body = image.getbuffer()[SEAL_BYTES:]
    with replacing(path) as temporary, open(temporary, "wb") as target:
        target.write(seal_for(body))
        target.write(body)


def seal_for(body: bytes | memoryview) -> bytes:
    lines = (
        f"format version {VERSION}\nbytes {SEAL_BYTES + len(body)}\n"
        f"sha256 {hashlib.sha256(body).hexdigest()}\n"
    )
    return (MAGIC + lines.encode()).ljust(SEAL_BYTES, b"\0")


def read(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The manifest and the arrays. A file that is not as it was written is a ValueError."""
    with open(path, "rb") as source:
        try:
            size = _verify(source)
        except ValueError as error:
            raise ValueError(f"{path} {error}") from None
        try:
            with h5py.File(source, "r") as file:
                manifest = json.loads(_array(file, "manifest", size).tobytes())
                names = dict.fromkeys(manifest.pop("arrays"))
                arrays = {}
                for name in names:
                    arrays[name] = _array(file, name, size)
                    size -= arrays[name].nbytes
        except (OSError, ValueError, TypeError, KeyError, AttributeError, RuntimeError) as error:
            raise ValueError(f"{path} is not a valid checkpoint: {error}") from None
    return manifest, arrays


def _verify(source: BinaryIO) -> int:
    """The file's size, if its seal holds."""
    seal, size = source.read(SEAL_BYTES), os.fstat(source.fileno()).st_size
    if not seal:
        raise ValueError("is empty")
    if not MAGIC.startswith(seal[: len(MAGIC)]):
        if source.read(len(HDF5_MAGIC)) == HDF5_MAGIC and b"\nsha256 " in seal:
            raise ValueError("has been altered: its header is damaged")
        kind = ", but another kind of HDF5 file" if seal.startswith(HDF5_MAGIC) else ""
        raise ValueError(f"is not a neonish checkpoint{kind}")
    if (line := _VERSION_LINE.match(seal)) and int(line[1]) > VERSION:
        raise ValueError(
            f"has format version {int(line[1])}, which is newer than the version {VERSION} that "
            "this neonish reads; upgrade neonish"
        )
    if size < SEAL_BYTES:
        raise ValueError(f"is truncated: it has only {size} bytes")
    found = _SEAL.fullmatch(seal)
    if not found or int(found[1]) != VERSION:
        raise ValueError("has been altered: its header is damaged")
    if size < int(found[2]):
        raise ValueError(f"is truncated: it has {size} of its {int(found[2])} bytes")
    digest = hashlib.sha256()
    while block := source.read(1 << 20):
        digest.update(block)
    if size != int(found[2]) or digest.hexdigest().encode() != found[3]:
        raise ValueError(
            f"has been altered or damaged since it was written in format version {VERSION}: "
            "its checksum does not match"
        )
    return size


def _array(file: h5py.File, name: str, most_bytes: int) -> np.ndarray:
    """Plain numbers that lie in this very file: HDF5 could also follow links and load filters."""
    item = file
    for part in name.split("/"):
        if not isinstance(item.get(part, getlink=True), h5py.HardLink):
            raise ValueError(f"it lacks the array {name}")
        item = item[part]
    is_plain = not (item.chunks or item.external or item.is_virtual)
    if not is_plain or item.dtype.kind not in "biuf" or item.nbytes > most_bytes:
        raise ValueError(f"{name} is not a plain array of numbers within the file")
    return np.asarray(item[()])

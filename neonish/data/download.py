"""Find or fetch a published file, and unpack archives. Neither leaves a half-made result."""

from __future__ import annotations

import hashlib
import http.client
import os
import shutil
import tarfile
import tempfile
import urllib.request
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any

from tqdm import tqdm

from neonish.backends.codegen.cache import user_cache
from neonish.data import limits
from neonish.data.files import reading
from neonish.formats.atomic import replacing
from neonish.log import logger

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.xz", ".tar.bz2")
TIMEOUT_S = 30
MAX_DOWNLOAD_BYTES = 4 << 30
_PIECE_BYTES = 1 << 20
_ALGORITHMS = {32: "md5", 40: "sha1", 64: "sha256"}  # by the length of a digest


def data_folder(given: str | os.PathLike[str] | None = None) -> Path:
    """`given`, or else `$NEONISH_DATA`, or else `data` in the user's cache."""
    return Path(given or os.environ.get("NEONISH_DATA") or user_cache() / "data").expanduser()


def verify(where: object, stream: IO[bytes], expected: str) -> None:
    """Refuse contents that do not have the published checksum."""
    algorithm = _ALGORITHMS[len(expected)]
    digest = hashlib.new(algorithm, usedforsecurity=False)
    while piece := stream.read(_PIECE_BYTES):
        digest.update(piece)
    if digest.hexdigest() != expected:
        raise ValueError(
            f"{where} is not the published file: its {algorithm} is {digest.hexdigest()}, not "
            f"{expected}. It is damaged, or belongs to another data set"
        )


@dataclass(frozen=True)
class Published:
    """A file on the web, with its MD5, SHA-1 or SHA-256, or if none is known its size."""

    url: str
    checksum: str | None = None
    size_bytes: int | None = None

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    def obtain(self, *folders: Path) -> Path:
        """The verified file from the first folder that has it, or else downloaded to the first."""
        for path in (folder / self.name for folder in folders):
            if path.is_file():
                self._verify(path, path)
                return path
        return self.download(folders[0] / self.name)

    def download(self, target: Path) -> Path:
        logger.display(f"Downloading {self.url} to {target.parent}")
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target) as draft:
            try:
                self._fetch(Path(draft))
            except (OSError, http.client.HTTPException) as error:
                raise OSError(
                    f"{target} is missing, and {self.url} could not be downloaded "
                    f"({getattr(error, 'reason', error)}); fetch the file and put it there"
                ) from error
            self._verify(f"what came from {self.url}", Path(draft))
        return target

    def _verify(self, where: object, path: Path) -> None:
        if self.size_bytes and (size := path.stat().st_size) != self.size_bytes:
            raise ValueError(f"{where} has {size:,} bytes, not the published {self.size_bytes:,}")
        if self.checksum:
            with open(path, "rb") as stream:
                verify(where, stream, self.checksum)

    def _fetch(self, path: Path) -> None:
        with urllib.request.urlopen(self.url, timeout=TIMEOUT_S) as reply, open(path, "wb") as out:
            total = getattr(reply, "length", None)
            with tqdm(total=total, unit="B", unit_scale=True, leave=False, disable=None) as bar:
                while piece := reply.read(_PIECE_BYTES):
                    bar.update(out.write(piece))
                    if max(out.tell(), total or 0) > MAX_DOWNLOAD_BYTES:
                        raise OSError(f"it is larger than {MAX_DOWNLOAD_BYTES:,} bytes")
            if total is not None and out.tell() != total:
                raise OSError(f"it ended after {out.tell():,} of {total:,} bytes")


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(ARCHIVE_SUFFIXES)


def unpacked(archive: Path) -> Path:
    """A folder in the user's cache with the archive's files. It is made once for each archive."""
    status = archive.stat()
    identity = os.fsencode(f"{archive.resolve()} {status.st_size} {status.st_mtime_ns}")
    key = hashlib.sha256(identity).hexdigest()[:16]
    folder = user_cache() / "unpacked" / f"{archive.name.partition('.')[0]}-{key}"
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix="unpacking-") as workshop:
            draft = Path(workshop) / "files"
            draft.mkdir()
            with reading(archive, RuntimeError):  # zipfile's, for a password
                _extract(archive, draft)
            try:
                draft.rename(folder)
            except OSError:
                if not folder.is_dir():  # or else another process was quicker
                    raise
    return folder


def _extract(archive: Path, folder: Path) -> None:
    total_bytes = 0
    for count, (name, size, opener) in enumerate(_members(archive), start=1):
        inside = PurePosixPath(name.replace("\\", "/"))
        if opener is None or inside.is_absolute() or ".." in inside.parts or not inside.name:
            raise ValueError(f"{archive} is refused: {name!r} is not a plain file inside it")
        total_bytes += size
        if total_bytes > limits.MAX_UNPACKED_BYTES or count > limits.MAX_ARCHIVE_MEMBERS:
            raise ValueError(
                f"{archive} holds more than the limit of {limits.MAX_UNPACKED_BYTES:,} bytes or "
                f"{limits.MAX_ARCHIVE_MEMBERS:,} files; unpack it yourself"
            )
        (folder / inside).parent.mkdir(parents=True, exist_ok=True)
        with opener() as source, open(folder / inside, "wb") as target:
            shutil.copyfileobj(source, target)


def _members(archive: Path) -> Iterator[tuple[str, int, Callable[[], Any] | None]]:
    """The name, size and opener of all but folders. Links and devices have no opener."""
    if archive.suffix.lower() == ".zip":
        with zipfile.ZipFile(archive) as bundle:
            for entry in bundle.infolist():
                if not entry.filename.endswith(("/", "\\")):
                    yield _zip_name(entry), entry.file_size, partial(bundle.open, entry)
    else:
        with tarfile.open(archive) as tar:
            for member in tar:
                if not member.isdir():
                    opener = partial(tar.extractfile, member) if member.isfile() else None
                    yield member.name, member.size, opener


def _zip_name(entry: zipfile.ZipInfo) -> str:
    """macOS writes UTF-8 names without the flag that says so."""
    try:
        return (
            entry.filename if entry.flag_bits & 0x800 else entry.filename.encode("cp437").decode()
        )
    except UnicodeError:
        return entry.filename

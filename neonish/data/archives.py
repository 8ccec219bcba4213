"""Unpack archives atomically into the user's cache, where only that user can read them."""

from __future__ import annotations

import hashlib
import os
import shutil
import tarfile
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any

from neonish.backends.codegen.cache import make_private_folder, user_cache
from neonish.data import limits
from neonish.data.files import note_read, open_bytes, reading

SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.xz", ".tar.bz2")
KEPT_UNUSED_S = 30 * 24 * 3600
_MAX_PADDING_BYTES = 16 << 20  # tar pads to its record size, which is usually 10 KiB
#: A hidden file in each unpacked copy. It holds the archive's path, its mtime is the last use, and
#: processes that read the copy hold a shared lock on it.
_ORIGIN = ".neonish-archive"
_in_use: dict[Path, int] = {}  # descriptors of those files

_Member = tuple[str, int, Callable[[], Any] | None]  # name, size and opener


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES)


def unpacked(archive: Path) -> Path:
    """A folder in the user's cache with the archive's files. It is made once for each archive."""
    note_read(archive)
    cache = user_cache() / "unpacked"
    folder = cache / _name_of_copy(archive.resolve())
    make_private_folder(cache)
    with suppress(OSError):  # a cache may be read-only
        cache.chmod(0o700)
        os.utime(folder / _ORIGIN)
    _evict(cache)
    if not folder.is_dir():
        with tempfile.TemporaryDirectory(dir=cache, prefix="unpacking-") as temporary:
            draft = Path(temporary) / "files"
            draft.mkdir(mode=0o700)
            with reading(archive, RuntimeError):  # raised by zipfile if a password is needed
                _extract(archive, draft)
            (draft / _ORIGIN).write_bytes(os.fsencode(archive.resolve()))
            try:
                draft.rename(folder)
            except OSError:
                if not folder.is_dir():  # if it exists, another process unpacked it first
                    raise
    if folder not in _in_use:
        with suppress(OSError):
            _in_use[folder] = os.open(folder / _ORIGIN, os.O_RDONLY)
            _lock(_in_use[folder], exclusive=False)
    return folder


def _name_of_copy(archive: Path) -> str:
    status = archive.stat()
    identity = os.fsencode(f"{archive} {status.st_size} {status.st_mtime_ns}")
    return f"{archive.name.partition('.')[0]}-{hashlib.sha256(identity).hexdigest()[:20]}"


def _lock(descriptor: int, exclusive: bool) -> None:
    """Raises OSError if another process holds the lock. It is released when this one ends."""
    with suppress(ImportError):  # Windows does not rename a folder in which a file is open
        import fcntl

        fcntl.flock(descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)


def _evict(cache: Path) -> None:
    """Delete the copies whose archive has changed or is gone, and those long unused."""
    for folder in list(cache.iterdir()):
        with suppress(OSError):
            if not (origin := folder / _ORIGIN).exists():  # left behind by a killed process
                if _is_old(folder):
                    shutil.rmtree(folder)
                continue
            archive = Path(os.fsdecode(origin.read_bytes()))
            if _is_old(origin) or not archive.exists() or _name_of_copy(archive) != folder.name:
                with open(origin, "r+b") as file:
                    _lock(file.fileno(), exclusive=True)
                with tempfile.TemporaryDirectory(dir=cache, prefix="deleting-") as trash:
                    folder.rename(Path(trash) / "files")


def _is_old(path: Path) -> bool:
    return time.time() - path.stat().st_mtime > KEPT_UNUSED_S


def _extract(archive: Path, folder: Path) -> None:
    total_bytes = 0
    members = _in_zip(archive) if archive.suffix.lower() == ".zip" else _in_tar(archive, folder)
    for count, (name, size, opener) in enumerate(members, start=1):
        target = _inside(folder, name)
        if opener is None or target is None:
            raise ValueError(f"{archive} is refused: {name!r} is not a plain file inside it")
        total_bytes += size
        if total_bytes > limits.MAX_UNPACKED_BYTES or count > limits.MAX_ARCHIVE_MEMBERS:
            raise ValueError(
                f"{archive} holds more than the limit of {limits.MAX_UNPACKED_BYTES:,} bytes or "
                f"{limits.MAX_ARCHIVE_MEMBERS:,} files; unpack it yourself"
            )
        target.parent.mkdir(parents=True, exist_ok=True)
        with opener() as source:
            target.unlink(missing_ok=True)  # a hard link may name itself, so do not truncate
            with open(target, "wb") as file:
                shutil.copyfileobj(source, file)


def _inside(folder: Path, name: str) -> Path | None:
    path = PurePosixPath(name.replace("\\", "/"))
    return None if path.is_absolute() or ".." in path.parts or not path.name else folder / path


def _in_zip(archive: Path) -> Iterator[_Member]:
    with zipfile.ZipFile(archive) as bundle:
        for entry in bundle.infolist():
            if not entry.filename.endswith(("/", "\\")):
                yield _zip_name(entry), entry.file_size, partial(bundle.open, entry)


def _zip_name(entry: zipfile.ZipInfo) -> str:
    """macOS writes UTF-8 names without the flag that says so."""
    try:
        return (
            entry.filename if entry.flag_bits & 0x800 else entry.filename.encode("cp437").decode()
        )
    except UnicodeError:
        return entry.filename


def _in_tar(archive: Path, folder: Path) -> Iterator[_Member]:
    """A hard link is a copy of a file in `folder`. Other links, and devices, have no opener."""
    with open_bytes(archive) as stream, tarfile.open(fileobj=stream, mode="r:") as tar:
        for member in tar:
            if member.isfile():
                yield member.name, member.size, partial(tar.extractfile, member)
            elif (
                member.islnk() and (linked := _inside(folder, member.linkname)) and linked.is_file()
            ):
                yield member.name, linked.stat().st_size, partial(open, linked, "rb")
            elif not member.isdir():
                yield member.name, 0, None
        _check_end(stream, tar.offset)


def _check_end(stream: IO[bytes], end: int) -> None:
    """Detect truncation: tarfile takes a broken header for the end, and skips the final CRC."""
    padding = stream.read(_MAX_PADDING_BYTES)
    if padding.strip(b"\0") or stream.read(1) or stream.tell() < end + tarfile.BLOCKSIZE:
        raise tarfile.ReadError(f"its list of files breaks off after {end:,} bytes")

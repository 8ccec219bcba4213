"""Replace a file in one step, so that a kill or a full disk leaves the old one whole."""

from __future__ import annotations

import glob
import os
import platform
import secrets
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path to write to. If the block succeeds, sync it and rename it to `path`.

    Missing folders are made. A symbolic link is followed, and the old file's mode is kept.
    """
    target = Path(os.path.realpath(os.path.expanduser(path)))
    if target.exists() and not target.is_file():
        raise IsADirectoryError(f"cannot write {path}: it is a folder or a device, not a file")
    target.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{target.name[:40]}.{zlib.crc32(platform.node().encode()):08x}."
    temporary = target.with_name(f"{prefix}{os.getpid()}.{secrets.token_hex(4)}.tmp")
    _remove_leftovers(target.parent, prefix)
    try:
        temporary.touch(exist_ok=False)
        yield temporary
        _sync(temporary)
        with suppress(FileNotFoundError):
            shutil.copymode(target, temporary)
        os.replace(temporary, target)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, os.strerror(error.errno), os.fspath(path)) from error
    finally:
        with suppress(OSError):
            temporary.unlink()
    with suppress(OSError):  # not every file system can sync a folder
        _sync(target.parent)


def _remove_leftovers(folder: Path, prefix: str) -> None:
    """Delete the temporary files of this host's processes that were killed while they wrote."""
    for leftover in folder.glob(f"{glob.escape(prefix)}*.tmp") if os.name == "posix" else ():
        with suppress(OSError, ValueError, OverflowError):
            try:
                os.kill(int(leftover.name.removeprefix(prefix).split(".")[0]), 0)
            except ProcessLookupError:
                leftover.unlink()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

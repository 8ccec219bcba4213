"""The disk cache of compiled kernels. Many processes can fill it at once.

Its files are code that this process will run. So one is used only if it matches the checksum that
lies beside it, and if no other user could have written or replaced it.
"""

from __future__ import annotations

import atexit
import hashlib
import os
import secrets
import shutil
import stat
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import platformdirs

_DRAFT_PREFIX = "building-"
_ABANDONED_AFTER_S = 3600


def user_cache() -> Path:
    """`$NEONISH_CACHE`, or else `neonish` in the user's cache folder. It may not exist."""
    if chosen := os.environ.get("NEONISH_CACHE"):
        return Path(chosen).expanduser()
    with suppress(RuntimeError):
        if (usual := platformdirs.user_cache_path("neonish")).is_absolute():
            return usual
    return Path("/.cache/neonish")  # for a user without a home, as Docker has it


def make_private_folder(folder: Path) -> None:
    """Create `folder` and whichever of its parents are missing, all for this user alone."""
    if not folder.parent.exists():
        make_private_folder(folder.parent)
    folder.mkdir(mode=0o700, exist_ok=True)


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:24]


def _kernel_folder() -> Path:
    return Path(os.path.realpath(user_cache() / "kernels"))


def any_variant(name: str, identity: str) -> Path | None:
    """An intact file that `cached_file` has made for this `identity`, of whichever variant."""
    stem, suffix = os.path.splitext(name)
    folder = _kernel_folder()
    with suppress(OSError):
        _require_private(folder)
        variants = folder.glob(f"{stem}-{_digest(identity)}-*{suffix}")
        return next(filter(_is_intact, sorted(variants)), None)
    return None


def cached_file(
    name: str, identity: str, make: Callable[[Path], object], variant: str = ""
) -> Path:
    """The file that `make(path)` writes, made only if no intact one with this `identity` is there.

    The identity must cover all that the contents depend on: source, compiler, flags and target.
    What yields another file that serves as well, such as the compiler, may be the `variant`.
    """
    stem, suffix = os.path.splitext(name)
    name = f"{stem}-{_digest(identity)}-{_digest(variant)[:8]}{suffix}"
    folder = _kernel_folder()
    with suppress(OSError):
        _require_private(folder)
        if _is_intact(folder / name):
            return folder / name
    path = _writable(folder) / name
    if not _is_intact(path):
        _publish(path, make)
        _publish(_checksum_file(path), lambda draft: draft.write_bytes(_checksum(path)))
    return path


def _checksum(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()


def _checksum_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.sha256")


def _is_intact(path: Path) -> bool:
    try:
        is_private = not _others_can_write(path.lstat())
        return is_private and _checksum_file(path).read_bytes() == _checksum(path)
    except OSError:
        return False


def _publish(path: Path, make: Callable[[Path], object]) -> None:
    draft = path.with_name(f"{_DRAFT_PREFIX}{secrets.token_hex(8)}")
    try:
        make(draft)
        draft.chmod(draft.stat().st_mode & 0o700)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _writable(folder: Path) -> Path:
    """`folder`, or with a warning one that lasts as long as this process."""
    try:
        make_private_folder(folder)
        _require_private(folder)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return _temporary_folder(folder, str(error))
    _remove_abandoned_drafts(folder)
    return folder


@cache
def _temporary_folder(unusable: Path, why: str) -> Path:
    warnings.warn(
        f"kernels cannot be cached in {unusable} ({why}), so every run compiles them anew; "
        "set NEONISH_CACHE to a folder that only you can write",
        stacklevel=2,
    )
    folder = Path(tempfile.mkdtemp(prefix="neonish-"))
    atexit.register(_remove, folder, owner=os.getpid())
    return folder


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked child
        shutil.rmtree(folder, ignore_errors=True)


@cache
def _remove_abandoned_drafts(folder: Path) -> None:
    """Those that a power cut has left, or a SIGKILL to the compiler and to its caller at once."""
    for draft in folder.glob(f"{_DRAFT_PREFIX}*"):
        with suppress(OSError):
            if time.time() - draft.lstat().st_mtime > _ABANDONED_AFTER_S:
                (shutil.rmtree if draft.is_dir() else os.unlink)(draft)


def _require_private(folder: Path) -> None:
    """Whoever can write a folder above this one can swap it, unless that is sticky like /tmp."""
    for part in (folder, *folder.parents):
        status = part.lstat()
        if _others_can_write(status, sticky_protects=part != folder):
            raise PermissionError(f"other users can write to {part}")


def _others_can_write(status: os.stat_result, sticky_protects: bool = False) -> bool:
    # In a user namespace, root's files have another owner: that of "/".
    if status.st_uid not in (os.geteuid(), 0, os.stat("/").st_uid):
        return True
    if sticky_protects and status.st_mode & stat.S_ISVTX:
        return False
    shared = status.st_mode & stat.S_IWGRP and not _is_own_group(status.st_gid)
    return bool(shared or status.st_mode & stat.S_IWOTH)


def _is_own_group(gid: int) -> bool:
    """True for this user's private group, which some systems let write every new folder."""
    import grp  # neither exists on Windows, which imports this module for `cpu`
    import pwd

    try:
        group, user = grp.getgrgid(gid), pwd.getpwuid(os.geteuid())
    except KeyError:
        return False
    return (gid, {group.gr_name, *group.gr_mem}) == (user.pw_gid, {user.pw_name})

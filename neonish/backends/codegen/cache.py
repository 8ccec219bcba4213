"""The disk cache of compiled kernels. Many processes can fill it at once."""

from __future__ import annotations

import atexit
import hashlib
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path


def user_cache() -> Path:
    """`$NEONISH_CACHE`, or else `neonish` in the user's cache folder. It may not exist."""
    if chosen := os.environ.get("NEONISH_CACHE"):
        return Path(chosen).expanduser()
    home = Path(os.path.expanduser("~"))  # which stays as it is for a user who has none
    usual = (home if home.is_absolute() else Path("/")) / ".cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or usual) / "neonish"


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked child
        shutil.rmtree(folder, ignore_errors=True)


@cache
def _writable(folder: Path) -> Path:
    """`folder`, or with a warning one that lasts as long as this process."""
    try:
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        warnings.warn(
            f"kernels cannot be cached in {folder} ({error.strerror}), so every run compiles them "
            "anew; set NEONISH_CACHE to a folder that can be written",
            stacklevel=2,
        )
        folder = Path(tempfile.mkdtemp(prefix="neonish-"))
        atexit.register(_remove, folder, owner=os.getpid())
    return folder


def cached_file(name: str, identity: str, make: Callable[[Path], object]) -> Path:
    """The file that `make(path)` writes, made only if none with this `identity` is there.

    The identity must cover all that the contents depend on: source, compiler, flags and target.
    """
    stem, suffix = os.path.splitext(name)
    name = f"{stem}-{hashlib.sha256(identity.encode()).hexdigest()[:24]}{suffix}"
    folder = user_cache() / "kernels"
    if os.path.exists(folder / name):
        return folder / name
    path = _writable(folder) / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)  # it may have been deleted
        with tempfile.TemporaryDirectory(dir=path.parent, prefix="building-") as workshop:
            draft = Path(workshop) / name
            make(draft)
            with draft.open("rb") as file:  # or a power cut could leave a torn file for good
                os.fsync(file.fileno())
            os.replace(draft, path)
    return path

"""Saving and loading plain data, and places to keep it."""

from __future__ import annotations

import gzip
import os
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from neonish.files import pickles
from neonish.files.atomic import replacing

__all__ = [
    "ensure_dirs_exist",
    "get_data_cache_dir",
    "get_data_cache_or_nothing",
    "load_obj",
    "save_obj",
]

PathLike = str | os.PathLike[str]


def ensure_dirs_exist(path: PathLike) -> PathLike:
    """Make the folder that holds `path`, and return `path`."""
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    return path


def save_obj(obj: Any, save_path: PathLike | None) -> None:
    """Pickle `obj`, gzipped if the name ends in `.gz`. As in neon, no path means not to save."""
    if save_path:
        path = Path(ensure_dirs_exist(Path(save_path).expanduser()))
        data = pickle.dumps(obj, protocol=4)
        with replacing(path) as temporary:
            temporary.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)


def load_obj(load_path: PathLike | IO[bytes]) -> Any:
    """Read a pickle of NumPy arrays and built-in containers. Anything else is refused by name."""
    return pickles.load(load_path)


def get_data_cache_dir(data_dir: PathLike, subdir: str | Sequence[str] | None = None) -> str:
    """A folder for derived data, in `NEON_DATA_CACHE_DIR` if that is set and else in `data_dir`."""
    root = os.environ.get("NEON_DATA_CACHE_DIR") or data_dir
    parts = [subdir] if isinstance(subdir, str) else subdir or []
    folder = Path(root, *parts).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    return str(folder)


def get_data_cache_or_nothing(subdir: str | Sequence[str] | None = None) -> str:
    """`get_data_cache_dir` if `NEON_DATA_CACHE_DIR` is set, and else the empty string."""
    root = os.environ.get("NEON_DATA_CACHE_DIR")
    return get_data_cache_dir(root, subdir) if root else ""

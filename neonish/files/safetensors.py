"""safetensors files, to and from NumPy."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from neonish.extras import require_extra
from neonish.files.atomic import replacing

_TYPES = {
    "BOOL": "?",
    "BF16": "bfloat16",
    **{f"{letter}{8 * n}": f"<{letter.lower()}{n}" for letter in "IU" for n in (1, 2, 4, 8)},
    **{f"F{8 * n}": f"<f{n}" for n in (2, 4, 8)},
}
_BLOCK_BYTES = 1 << 22


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import ml_dtypes  # noqa: F401  (which teaches NumPy the name "bfloat16")

    library = require_extra("safetensors", "pretrained", "reading safetensors")
    try:
        with library.safe_open(path, "numpy") as file:
            yield file
    except library.SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file: {error}") from None


@dataclass(frozen=True)
class LazyArray:
    """An array that stays in its file until it is asked for.

    The file is mapped anew for each read, since a mapping keeps all that was read in memory.
    """

    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.kind not in "biu"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        with _opened(self.path) as file:
            return np.asarray(file.get_tensor(self.name), dtype)

    def blocks(self, part: range | None = None, axis: int = 0) -> Iterator[np.ndarray]:
        """The indices `part` along an axis, by default all of them, a few at a time."""
        part = range(self.shape[axis]) if part is None else part
        step = max(_BLOCK_BYTES * self.shape[axis] // max(self.size * self.dtype.itemsize, 1), 1)
        for first in part[::step]:
            window = (*[slice(None)] * axis, slice(first, min(first + step, part.stop)))
            with _opened(self.path) as file:
                block = file.get_slice(self.name)[window]
            yield block


def open_safetensors(path: str | os.PathLike[str]) -> dict[str, LazyArray]:
    """The arrays of a file, of which only the shapes and types have been read."""
    path, arrays = Path(path).expanduser(), {}
    path.open("rb").close()  # for the usual errors, which name the path
    with _opened(path) as file:
        for name in sorted(file.keys()):
            entry = file.get_slice(name)
            if (kind := entry.get_dtype()) not in _TYPES:
                raise ValueError(f"{path}: {name} is of the type {kind}, which NumPy lacks")
            arrays[name] = LazyArray(path, name, tuple(entry.get_shape()), np.dtype(_TYPES[kind]))
    return arrays


def read_safetensors(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """The arrays of a file. Those in bfloat16 come as float32, which is exact."""
    return {
        name: np.asarray(array, np.float32 if array.dtype.name == "bfloat16" else None)
        for name, array in open_safetensors(path).items()
    }


def write_safetensors(
    path: str | os.PathLike[str],
    arrays: Mapping[str, np.ndarray],
    metadata: dict[str, str] | None = None,
) -> None:
    library = require_extra("safetensors.numpy", "pretrained", "writing safetensors")
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    with replacing(path) as temporary:
        mode = temporary.stat().st_mode
        try:
            library.save_file(contiguous, temporary, metadata)
        except sys.modules["safetensors"].SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None
        temporary.chmod(mode)  # safetensors 0.8 puts a private file in its place

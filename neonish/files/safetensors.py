"""safetensors files, to and from NumPy."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from neonish.extras import require_extra
from neonish.files.atomic import replacing

_BLOCK_BYTES = 1 << 22


@cache
def _types() -> dict[str, np.dtype]:
    """By their names in a file."""
    import ml_dtypes  # which takes a while

    return {
        "BOOL": np.dtype(bool),
        "BF16": np.dtype(ml_dtypes.bfloat16),
        **{f"{c}{8 * n}": np.dtype(f"<{c.lower()}{n}") for c in "IU" for n in (1, 2, 4, 8)},
        **{f"F{8 * n}": np.dtype(f"<f{n}") for n in (2, 4, 8)},
    }


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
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
            if (kind := entry.get_dtype()) not in _types():
                raise ValueError(f"{path}: {name} is of the type {kind}, which NumPy lacks")
            arrays[name] = LazyArray(path, name, tuple(entry.get_shape()), _types()[kind])
    return arrays


def read_safetensors(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """The arrays of a file. Those in bfloat16 come as float32, which is exact."""
    return {
        name: np.asarray(array, np.float32 if array.dtype.name == "bfloat16" else None)
        for name, array in open_safetensors(path).items()
    }


def write_safetensors(
    path: str | os.PathLike[str], arrays: Mapping[str, Any], metadata: dict[str, str] | None = None
) -> None:
    """Write atomically. An array may be anything with `shape`, `dtype` and `__array__`.

    They are asked for their values one at a time. The library's own writer needs all at once,
    which is a second copy of weights that are transposed, widened or on a card.
    """
    codes = {dtype: code for code, dtype in _types().items()}
    names = sorted(arrays, key=lambda name: -arrays[name].dtype.itemsize)  # keeps each aligned
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name in names:
        shape, dtype = arrays[name].shape, arrays[name].dtype
        offsets = [end, end := end + math.prod(shape) * dtype.itemsize]
        header[name] = {"dtype": codes[dtype], "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.write(np.asarray(arrays[name], order="C").reshape(-1).view(np.uint8).data)

"""safetensors files, to and from NumPy."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from neonish.extras import require_extra
from neonish.files.atomic import replacing

_TYPES = {
    "BOOL": "?",
    **{f"{letter}{8 * n}": f"<{letter.lower()}{n}" for letter in "IU" for n in (1, 2, 4, 8)},
    **{f"F{8 * n}": f"<f{n}" for n in (2, 4, 8)},
}


def read_safetensors(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """The arrays of a file. NumPy has no bfloat16, so those come as float32, which is exact."""
    library = require_extra("safetensors", "pretrained", "reading safetensors")
    try:
        entries = library.deserialize(Path(path).expanduser().read_bytes())
    except library.SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file: {error}") from None
    arrays = {}
    for name, entry in sorted(entries):
        if entry["dtype"] == "BF16":
            flat = (np.frombuffer(entry["data"], "<u2").astype(np.uint32) << 16).view(np.float32)
        elif entry["dtype"] in _TYPES:
            flat = np.frombuffer(entry["data"], _TYPES[entry["dtype"]])
        else:
            raise ValueError(f"{path}: {name} is of the type {entry['dtype']}, which NumPy lacks")
        arrays[name] = flat.reshape(entry["shape"])
    return arrays


def write_safetensors(path: str | os.PathLike[str], arrays: Mapping[str, np.ndarray]) -> None:
    library = require_extra("safetensors.numpy", "pretrained", "writing safetensors")
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    with replacing(path) as temporary:
        mode = temporary.stat().st_mode
        try:
            library.save_file(contiguous, temporary)
        except sys.modules["safetensors"].SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None
        temporary.chmod(mode)  # safetensors 0.8 puts a private file in its place

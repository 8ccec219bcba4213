"""A text file as the data of a language model: each character's label is the next one."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from neonish.data import ArrayIterator, LoadedData
from neonish.data.files import read_text


def load_characters(
    path: str | None, length: int, wanted: dict[str, Any], trained: dict[str, Any]
) -> LoadedData:
    """Passages of `length` characters. Those at the end of the text are for validation."""
    if not path or not Path(path).is_file():
        raise FileNotFoundError(f"a language model needs a text file as --data, not {path}")
    if others := sorted(wanted.keys() - {"validation", "encoding"}):
        raise ValueError(f"the option {others[0]} does not apply to a language model's text")
    text = read_text(Path(path), wanted.get("encoding"))
    classes = trained.get("classes") or sorted(set(text))
    if unknown := sorted(set(text) - set(classes)):
        raise ValueError(f"{path} has the character {unknown[0]!r}, which the model does not know")
    numbers = {character: number for number, character in enumerate(classes)}
    ids = np.fromiter(map(numbers.__getitem__, text), np.int32, len(text))
    share = wanted.get("validation", 0.1)
    held = max(round(share * len(ids)), length + 1) if share else 0
    if not 0 <= share < 1 or len(ids) - held <= length:
        raise ValueError(f"{path} is too short for passages of {length}, with {share} held out")

    def passages(name: str, part: np.ndarray) -> Any:
        last = len(part) - length - 1  # the final passage overlaps the one before, to use it all
        rows = np.array([*range(0, last, length), last])[:, None] + np.arange(length)
        shuffle = name == "train"
        return ArrayIterator(part[rows], part[rows + 1], len(classes), name=name, shuffle=shuffle)

    train = passages("train", ids[: len(ids) - held])
    validation = passages("validation", ids[-held:]) if held else None
    preprocessing = {"kind": "character", "vocabulary": None, "crop_to_box": False}
    return LoadedData(path, train, validation, None, classes, preprocessing)

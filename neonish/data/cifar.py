"""CIFAR-10's binary records: a label, then the red, green and blue planes."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from neonish.data.files import entries, plain_name, read_bytes, without_packed_twins
from neonish.data.source import Part, RawData

CLASSES = "airplane automobile bird cat deer dog frog horse ship truck".split()  # noqa: SIM905
RECORD_BYTES = 1 + 3 * 32 * 32
COUNTS = {"train": 50_000, "test": 10_000}
_NAMES = {"train": r"(data_batch_\d|train-\d+)\.bin", "test": r"(test_batch|test-\d+)\.bin"}


def record_files(folder: Path) -> dict[str, list[Path]]:
    """The official batches in a folder, or selections from them named like `train-2500.bin.xz`."""
    files = entries(folder) if folder.is_dir() else []
    found = {
        part: [file for file in files if re.fullmatch(pattern, plain_name(file).name)]
        for part, pattern in _NAMES.items()
    }
    return {part: paths for part, paths in found.items() if paths and found["train"]}


def read_folder(folder: Path) -> RawData | None:
    found = {part: without_packed_twins(paths) for part, paths in record_files(folder).items()}
    return read_files(found) if found else None


def read_files(files: dict[str, list[Path]]) -> RawData:
    parts = {part: _read(paths) for part, paths in files.items()}
    is_whole = {name: len(part.labels) for name, part in parts.items()} == COUNTS
    note = "" if is_whole else "a subset of CIFAR-10: results do not compare with published ones"
    return RawData(parts, list(CLASSES), note=note)


def _read(paths: Sequence[Path]) -> Part:
    batches = []
    for path in paths:
        content = np.frombuffer(read_bytes(path, COUNTS["train"] * RECORD_BYTES), np.uint8)
        if not content.size or content.size % RECORD_BYTES or content[::RECORD_BYTES].max() > 9:
            raise ValueError(f"{path} is damaged: it is not made of CIFAR-10 records")
        batches.append(content.reshape(-1, RECORD_BYTES))
    images = np.concatenate([batch[:, 1:] for batch in batches]).reshape(-1, 3, 32, 32)
    return Part(images, np.concatenate([batch[:, 0] for batch in batches]))

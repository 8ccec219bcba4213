"""`read_inputs`: new files without labels, prepared as a model's training data was."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from neonish.data import columns, records
from neonish.data.array_files import is_array_file, read_arrays
from neonish.data.files import entries, files_under, some, warn
from neonish.data.folders import is_picture, is_table, is_text, read_document, read_lines
from neonish.data.iterator import Batch, DataIterator
from neonish.data.pictures import PictureFiles
from neonish.data.preprocessing import Preprocessing
from neonish.data.rows import RowIterator
from neonish.data.tables import LABEL_NAMES, read_table

LIST_LEVELS = 3  # how many folders above an image a list with its box is looked for

_Piece = tuple[Any, list[str]]  # inputs, and a name for each sample


class Inputs(DataIterator):
    """The samples of several files, one after the other. `names` says what each one is."""

    def __init__(self, pieces: Sequence[RowIterator], names: list[str]) -> None:
        super().__init__("inputs", pieces[0].batch_size)
        self.names, self.ndata, self.shape = names, len(names), pieces[0].shape
        self.nbatches = sum(piece.nbatches for piece in pieces)
        self._pieces = pieces

    def batches(self, epoch: int | None = None, start: int = 0) -> Iterator[Batch]:
        for piece in self._pieces:
            yield from piece.batches(None, start)
            start = max(start - piece.nbatches, 0)


def read_inputs(
    preprocessing: dict[str, Any],
    paths: Any,
    *,
    batch_size: int | None = None,
    workers: int | None = None,
    decimal: str | None = None,
    text_column: str | None = None,
) -> Inputs:
    """An iterator for `get_outputs`, whose `names` name its samples.

    Args:
        preprocessing: of the data that the model was trained on.
        paths: one or more images, folders, lists of images, tables, array files, or text files
            with a text on each line.
    """
    plan = Preprocessing.from_json(preprocessing)
    paths = [paths] if isinstance(paths, (str, os.PathLike)) else paths
    pieces: list[_Piece] = []
    loose: list[str] = []  # image files in a row are served together

    def add(found: Sequence[_Piece]) -> None:
        if loose:
            pieces.append((_with_boxes(loose.copy(), plan), loose.copy()))
            loose.clear()
        pieces.extend(found)

    for path in (Path(path).expanduser() for path in paths):
        if not path.exists():
            raise FileNotFoundError(f"there is no file or folder {path}")
        if path.is_dir() and plan.kind == "text":
            files = _wanted(path, is_text, ".txt files")
            add([([read_document(Path(file)) for file in files], files)])
        elif path.is_dir() or is_picture(path):
            loose += _wanted(path, is_picture, "images") if path.is_dir() else [str(path)]
        else:
            add(_read_file(path, plan, decimal, text_column))
    add([])
    if not pieces:
        raise ValueError("there are no files to read")
    iterators = []
    for inputs, names in pieces:
        samples, lengths = plan.rows(inputs, workers, where=names[0])
        options: dict[str, Any] = {"workers": workers, "batch_size": batch_size}
        transform = plan.transform(inputs)
        iterators.append(RowIterator(samples, lengths=lengths, transform=transform, **options))
    return Inputs(iterators, [name for _, names in pieces for name in names])


def _wanted(folder: Path, is_wanted: Any, what: str) -> list[str]:
    files = list(files_under(folder))
    wanted = [str(file) for file in files if is_wanted(file)]
    if not wanted:
        raise ValueError(f"{folder} holds no {what}")
    if strays := [file.relative_to(folder) for file in files if not is_wanted(file)]:
        warn(f"{folder}: left out {some(strays)}; only {what} are read")
    return wanted


def _read_file(
    path: Path, plan: Preprocessing, decimal: str | None, text_column: str | None
) -> list[_Piece]:
    if is_array_file(path):
        is_records = records.is_record_file(path)
        parts = (records.read_records(path) if is_records else read_arrays(path, False)).parts
        pieces = []
        for name, part in parts.items():
            count = len(part.labels) if is_records else part.inputs.shape[0]
            prefix = f"{path}:{name}" if len(parts) > 1 else path
            pieces.append((part.inputs, [f"{prefix}:{row}" for row in range(count)]))
        return pieces
    if plan.kind == "text" and not is_table(path):
        lines = read_lines(path)
        return [([line for _, line in lines], [f"{path}:{number}" for number, _ in lines])]
    if not is_table(path) and not is_text(path):
        raise ValueError(f"{path} is no image, table or array file, judging by its suffix")
    table = read_table(path, decimal)
    names = [f"{path}:{line}" for line in table.lines]
    features = [i for i in range(len(table.names)) if i != table.named(LABEL_NAMES)]
    if plan.kind == "text":
        text = table.find(text_column) if text_column else columns.text_column(table, features)
        if text is None and len(features) != 1:
            raise ValueError(f"{path} has no column that is called text, or that holds sentences")
        return [(table.texts(features[0] if text is None else text), names)]
    if plan.kind == "image" and (files := columns.picture_column(table)) is not None:
        pictures = columns.listed_pictures(table, files)
        listed = list(pictures.paths)
        return [(_with_boxes(listed, plan) if pictures.boxes is None else pictures, listed)]
    return [(replace(table, features=features), names)]


def _with_boxes(paths: list[str], plan: Preprocessing) -> PictureFiles:
    """A model that saw only what is inside boxes needs them: take them from the lists nearby."""
    if not plan.crop_to_box:
        return PictureFiles(paths)
    listed = cache(_boxes_listed_in)
    boxes = np.full((len(paths), 4), np.nan)
    for row, path in enumerate(map(os.path.abspath, paths)):
        for folder in list(Path(path).parents)[:LIST_LEVELS]:
            if path in listed(folder):
                boxes[row] = listed(folder)[path]
                break
    if missing := [paths[row] for row in np.flatnonzero(np.isnan(boxes[:, 0]))]:
        warn(
            f"the model was trained on images cut to a box, and no list nearby has one for "
            f"{some(missing)}; the whole image is used"
        )
    return PictureFiles(paths, boxes)


def _boxes_listed_in(folder: Path) -> dict[str, np.ndarray]:
    boxes: dict[str, np.ndarray] = {}
    for path in filter(is_table, entries(folder) if os.access(folder, os.R_OK) else ()):
        try:
            table = read_table(path)
            if columns.box_columns(table) and (files := columns.picture_column(table)) is not None:
                pictures = columns.listed_pictures(table, files)
                assert pictures.boxes is not None
                boxes.update(zip(map(os.path.abspath, pictures.paths), pictures.boxes, strict=True))
        except (ValueError, OSError):
            continue  # some other table; the caller warns of images that are left without a box
    return boxes

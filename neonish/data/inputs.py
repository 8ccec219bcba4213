"""`read_inputs`: new samples without labels, prepared as a model's training data was."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from neonish.data import columns, records
from neonish.data.array_files import as_samples, is_array_file, read_arrays
from neonish.data.files import entries, files_under, some, warn
from neonish.data.folders import is_picture, is_table, is_text, read_document, read_lines
from neonish.data.iterator import Batch, DataIterator
from neonish.data.layout import LABEL_NAMES
from neonish.data.options import Options
from neonish.data.origin import Origin
from neonish.data.pictures import PictureFiles
from neonish.data.preprocessing import Preprocessing
from neonish.data.rows import RowIterator, Rows
from neonish.data.tables import Table, frame_table, is_frame, read_table

LIST_LEVELS = 3  # how many folders above an image a list with its box is looked for

_Piece = tuple[Any, list[str]]  # inputs, and a name for each sample


class Inputs(DataIterator):
    """The samples of several files, one after the other. `names` says what each one is."""

    _origin: Origin
    _files: Sequence[str] = ()  # the images among the samples

    def __init__(self, pieces: Sequence[RowIterator], names: list[str]) -> None:
        super().__init__("inputs", pieces[0].batch_size)
        self.names, self.ndata, self.shape = names, len(names), pieces[0].shape
        self.nbatches = sum(piece.nbatches for piece in pieces)
        self._pieces = pieces

    def _served_like(self, other: Inputs) -> Inputs:
        return self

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
    encoding: str | None = None,
    header: bool | None = None,
) -> Inputs:
    """An iterator for `get_outputs`, whose `names` name its samples.

    Args:
        preprocessing: of the data that the model was trained on.
        paths: one or more images, folders, lists of images, tables, array files, or text files
            with a text on each line. Or one array of raw samples, or one DataFrame.
        decimal, text_column, encoding, header: by default as in the training data.
    """
    plan = Preprocessing.from_json(preprocessing)
    given: dict[str, Any] = {"decimal": decimal, "text_column": text_column, "header": header}
    options = Options(encoding=encoding or plan.encoding, **given)
    serving: dict[str, Any] = {"workers": workers, "batch_size": batch_size}
    files: list[str] = []
    if is_frame(paths) or (isinstance(paths, np.ndarray) and paths.dtype.kind in "biuf"):
        samples, how = prepare_in_memory(plan, paths, options)
        iterators = [RowIterator(samples, **how, **serving)]
        names = list(map(str, range(samples.shape[0])))
    else:
        paths = [paths] if isinstance(paths, (str, os.PathLike)) else list(paths)
        pieces = _read_paths(paths, plan, options)
        prepared = [_prepare(plan, inputs, names[0], workers) for inputs, names in pieces]
        iterators = [RowIterator(samples, **how, **serving) for samples, how in prepared]
        names = [name for _, names in pieces for name in names]
        files = [path for x, _ in pieces if isinstance(x, PictureFiles) for path in x.paths]
    inputs = Inputs(iterators, names)
    inputs._files = files
    again = partial(_inputs_like, paths, given | serving | {"encoding": encoding})
    inputs._origin = Origin({"preprocessing": preprocessing}, again)
    return inputs


def _inputs_like(paths: Any, options: dict[str, Any], known: dict[str, Any]) -> Inputs:
    return read_inputs(known["preprocessing"], paths, **options)


def prepare_in_memory(
    plan: Preprocessing, raw: Any, options: Options | None = None
) -> tuple[Rows, dict[str, Any]]:
    """The samples of a frame or an array, and the keywords with which to serve them."""
    if not is_frame(raw):
        return _prepare(plan, as_samples("the samples", raw), "the array")
    inputs, _ = _from_table(frame_table(raw, plan.heading), plan, options or Options())
    return _prepare(plan, inputs, "the frame")


def _prepare(
    plan: Preprocessing, inputs: Any, where: str, workers: int | None = None
) -> tuple[Rows, dict[str, Any]]:
    samples, lengths = plan.rows(inputs, workers, where)
    return samples, {"lengths": lengths, "transform": plan.transform(inputs, where=where)}


def _read_paths(paths: Sequence[Any], plan: Preprocessing, options: Options) -> list[_Piece]:
    pieces: list[_Piece] = []
    loose: list[str] = []  # image files in a row are served together

    def add(found: Sequence[_Piece]) -> None:
        if loose:
            pieces.append((_with_boxes(loose.copy(), plan, options), loose.copy()))
            loose.clear()
        pieces.extend(found)

    for path in (Path(path).expanduser() for path in paths):
        if not path.exists():
            raise FileNotFoundError(f"there is no file or folder {path}")
        if path.is_dir() and plan.kind == "text":
            files = _wanted(path, is_text, ".txt files")
            add([([read_document(Path(file), options.encoding) for file in files], files)])
        elif path.is_dir() or is_picture(path):
            loose += _wanted(path, is_picture, "images") if path.is_dir() else [str(path)]
        else:
            add(_read_file(path, plan, options))
    add([])
    if not pieces:
        raise ValueError("there are no files to read")
    return pieces


def _wanted(folder: Path, is_wanted: Any, what: str) -> list[str]:
    files = list(files_under(folder))
    wanted = [str(file) for file in files if is_wanted(file)]
    if not wanted:
        raise ValueError(f"{folder} holds no {what}")
    if strays := [file.relative_to(folder) for file in files if not is_wanted(file)]:
        warn(f"{folder}: left out {some(strays)}; only {what} are read")
    return wanted


def _read_file(path: Path, plan: Preprocessing, options: Options) -> list[_Piece]:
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
        lines = read_lines(path, options.encoding)
        return [([line for _, line in lines], [f"{path}:{number}" for number, _ in lines])]
    if not is_table(path) and not is_text(path):
        raise ValueError(f"{path} is no image, table or array file, judging by its suffix")
    return [_from_table(read_table(path, options, plan.heading), plan, options)]


def _from_table(table: Table, plan: Preprocessing, options: Options) -> _Piece:
    names = [f"{table.path}:{line}" for line in table.lines]
    if plan.columns:
        # Version 1 calls the columns of a table without a header by their numbers.
        find = table.find if plan.version == 1 else table.require
        return replace(table, features=list(map(find, plan.columns))), names
    label = table.lookup(plan.label) if plan.label else table.named(LABEL_NAMES)
    free = [i for i in range(len(table.names)) if i != label]
    if plan.kind == "text":
        if options.text_column:
            return table.texts(table.find(options.text_column)), names
        return table.texts(columns.trained_text_column(table, free, plan.heading)), names
    if plan.kind == "image" and (files := columns.picture_column(table)) is not None:
        pictures = columns.listed_pictures(table, files)
        listed = list(pictures.paths)
        return _with_boxes(listed, plan, options) if pictures.boxes is None else pictures, listed
    return replace(table, features=free), names


def _with_boxes(paths: list[str], plan: Preprocessing, options: Options) -> PictureFiles:
    """A model that saw only what is inside boxes needs them: take them from the lists nearby."""
    if not plan.crop_to_box:
        return PictureFiles(paths)
    listed = cache(partial(_boxes_listed_in, options))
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


def _boxes_listed_in(options: Options, folder: Path) -> dict[str, np.ndarray]:
    boxes: dict[str, np.ndarray] = {}
    for path in filter(is_table, entries(folder) if os.access(folder, os.R_OK) else ()):
        try:
            table = read_table(path, options)
            if columns.box_columns(table) and (files := columns.picture_column(table)) is not None:
                pictures = columns.listed_pictures(table, files)
                assert pictures.boxes is not None
                boxes.update(zip(map(os.path.abspath, pictures.paths), pictures.boxes, strict=True))
        except (ValueError, OSError):
            continue  # some other table; the caller warns of images that are left without a box
    return boxes

"""What a table's columns mean: features, a text, or image files, and their label."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from neonish.data.files import some, warn, warn_of_lookalikes
from neonish.data.options import Options
from neonish.data.pictures import PictureFiles
from neonish.data.source import Heading, NoLabels, Part, Source, only
from neonish.data.tables import LABEL_NAMES, TEXT_NAMES, Table, read_table

MAX_CATEGORIES = 100
PROSE_WORDS = 4  # a column with at least so many in a cell, on average, is a text
_BOX_NAMES = [
    (f"roi_{short}", short, long, side)
    for short, long, side in zip(
        ("x1", "y1", "x2", "y2"),
        ("xmin", "ymin", "xmax", "ymax"),
        ("left", "top", "right", "bottom"),
        strict=True,
    )
]
_AMOUNT = re.compile(r"-?(?:[$€£¥] ?[\d.,]+|[\d.,]+ ?[%$€£¥])")
_FRAME = re.compile(r"(\d{5}(?:_\d{5})?)_\d{5}\.\w+")  # GTSRB's TRACK_FRAME.ppm
#: The benchmark's signs are 48 pixels a side at the median, and lit in every way.
SIGN_DEFAULTS = {"fallback_size": 48, "standardize": "image"}


def read_columns(
    path: Path, options: Options, images: Path | None = None, like: Heading | None = None
) -> Source:
    """A table as a data set. `images` is where its files are, if not beside it.

    For a held-out part, `like` is the heading of the training table.
    """
    table = read_table(path, options.decimal)
    skipped = {table.find(name) for name in options.ignore}
    if table.has_header and not table.names[0] and 0 not in skipped:
        warn(f"{path}: the first column has no name, so it was left out as row numbers")
        skipped.add(0)
    files = picture_column(table)
    box = box_columns(table) if files is not None else []
    groups = None
    if options.group and (files is None or _has_column(table, options.group)):
        skipped.add(group := table.find(options.group))
        groups = table.texts(group)
    text = table.find(options.text_column) if options.text_column else None
    free = [i for i in range(len(table.names)) if i not in {*skipped, *box, files, text}]
    if like:
        label = _held_out_label_column(table, free, options.label, like)
    else:
        label = _label_column(table, free, options.label)
    heading = Heading(table.names, table.names[label])
    free = [i for i in free if i != label]
    labels = _labels(table, label, options.regression)
    note = f"labels from column {table.names[label]!r}"
    if files is not None and text is None:
        pictures = listed_pictures(table, files, images)
        groups = groups or file_groups(pictures.paths, labels, options.group)
        defaults = SIGN_DEFAULTS if "Roi.X1" in table.names else {}
        return Source(
            {"train": Part(pictures, labels, groups)}, defaults=defaults, note=note, heading=heading
        )
    text = text_column(table, free) if text is None else text
    if text is not None:
        note = f"text from column {table.names[text]!r}, {note}"
        return Source(
            {"train": Part(table.texts(text), labels, groups)}, note=note, heading=heading
        )
    if not free:
        raise ValueError(f"{path} has no column of features beside its labels")
    features = replace(table, features=free)
    return Source({"train": Part(features, labels, groups)}, note=note, heading=heading)


def _has_column(table: Table, name: str) -> bool:
    return name.casefold() in map(str.casefold, table.names) or name.isdecimal()


def _label_column(table: Table, free: list[int], name: str | None) -> int:
    """The one that was asked for, or is named like one, or else the last that is not prose."""
    if name is not None:
        return table.find(name)
    named = table.named(LABEL_NAMES)
    if named in free and named is not None:
        return named
    if not (candidates := [i for i in free if not _is_prose(table, i)]):
        raise ValueError(f"{table.path} has no column of labels; name one with --label")
    return candidates[-1]


def _held_out_label_column(table: Table, free: list[int], name: str | None, like: Heading) -> int:
    """The training table's, or one that replaces it. Never one of that table's inputs."""
    is_narrower = len(table.names) < len(like.names)
    own, trained = ([each.casefold() for each in names] for names in (table.names, like.names))
    if like.label.casefold() in own and (table.has_header or not is_narrower):
        return table.find(like.label)
    if table.named(LABEL_NAMES) is not None or not is_narrower:
        found = _label_column(table, free, name)
        if own[found] not in trained:
            return found
    raise NoLabels(f"{table.path} has no column {like.label!r}")


def _labels(table: Table, column: int, regression: bool) -> Any:
    if regression:
        return table.numbers(column)
    cells = table.texts(column)
    if not table.is_numeric(column) or all(cell.isdecimal() for cell in set(cells)):
        return cells
    values = table.numbers(column)
    if len(broken := np.flatnonzero(values != np.floor(values))):
        raise ValueError(
            f"{table.place(int(broken[0]), column)}: {cells[broken[0]]!r} is not a class; name "
            "the column of labels with --label, or ask for --regression"
        )
    return [str(int(value)) for value in values]


def _is_prose(table: Table, column: int) -> bool:
    cells = table.columns[column][:200]
    is_varied = 2 * len(set(cells)) > len(cells)
    return is_varied and sum(len(cell.split()) for cell in cells) >= PROSE_WORDS * len(cells)


def text_column(table: Table, free: Sequence[int]) -> int | None:
    named = table.named(TEXT_NAMES)
    if named is not None and named in free and not table.is_numeric(named):
        return named
    prose = [table.names[i] for i in free if _is_prose(table, i)]
    name = only(prose, f"{table.path}: choose one with --text-column")
    return None if name is None else table.names.index(name)


def picture_column(table: Table) -> int | None:
    names = [name for i, name in enumerate(table.names) if table.holds_pictures(i)]
    name = only(names, f"{table.path} has several columns of image files")
    return None if name is None else table.names.index(name)


def box_columns(table: Table) -> list[int]:
    found = [column for names in _BOX_NAMES if (column := table.named(names)) is not None]
    return found if len(found) == 4 else []


def listed_pictures(table: Table, column: int, images: Path | None = None) -> PictureFiles:
    """The files are beside the list, or in a folder there that has its name or `images`."""
    names = table.texts(column)
    here = table.path.parent
    folders = [images] if images else [here, here / table.path.name.split(".")[0], here / "images"]
    paths = []
    for row, name in enumerate(names):
        if (path := _existing(folders, name)) is None:
            raise FileNotFoundError(
                f"{table.place(row, column)}: there is no file {folders[0] / name}"
            )
        paths.append(path)
    box = box_columns(table)
    return PictureFiles(paths, np.stack([table.numbers(i) for i in box], 1) if box else None)


def _existing(folders: Sequence[Path], name: str) -> str | None:
    portable = name.replace("\\", "/")
    for folder in folders:
        for spelling in (name, portable, unicodedata.normalize("NFD", portable)):
            if os.path.isfile(path := os.path.join(folder, spelling)):
                return path
    return None


def file_groups(paths: Sequence[str], labels: Any, pattern: str | None) -> list[str] | None:
    """What `pattern` finds in each file's name, or without one GTSRB's tracks."""
    names = [os.path.basename(path) for path in paths]
    if pattern is None:
        frames = [frame for name in names if (frame := _FRAME.fullmatch(name))]
        if len(frames) < len(names):
            return None
        return [f"{label}/{frame[1]}" for label, frame in zip(labels, frames, strict=True)]
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise ValueError(f"group {pattern!r} is no column or regular expression: {error}") from None
    groups = []
    for name, path in zip(names, paths, strict=True):
        if not (match := expression.search(name)):
            raise ValueError(f"group {pattern!r} is no column, and is not found in the name {path}")
        groups.append(match[bool(expression.groups)] or "")
    return groups


def find_categories(table: Table) -> list[list[str] | None]:
    """For each feature None if it holds numbers, and otherwise the words that it holds."""
    found: list[list[str] | None] = []
    for column in table.features:
        kinds = None if table.is_numeric(column) else sorted(set(table.texts(column)))
        if kinds and len(kinds) > max(2, min(MAX_CATEGORIES, len(table) // 2)):
            raise ValueError(
                f"{table.path}: column {table.names[column]!r} holds neither numbers nor a few "
                f"categories, but {some(kinds)}; give it to --label or to --ignore"
            )
        where = f"{table.path}, column {table.names[column]!r}"
        if kinds and all(map(_AMOUNT.fullmatch, kinds)):
            warn(f"{where}: {some(kinds)} are taken as categories; save amounts as plain numbers")
        warn_of_lookalikes(where, kinds or (), "categories")
        found.append(kinds)
    return found


def encode_features(
    table: Table, names: Sequence[str], categories: Sequence[Sequence[str] | None]
) -> np.ndarray:
    """(rows, features) from the named columns. A column of categories becomes one for each."""
    by_position = not table.has_header and len(table.names) == len(names)
    encoded = []
    for position, (name, kinds) in enumerate(zip(names, categories, strict=True)):
        column = position if by_position else table.find(name)
        if kinds is None:
            encoded.append(table.numbers(column)[:, None])
            continue
        cells = table.texts(column)
        if strangers := set(cells) - set(kinds):
            row = min(map(cells.index, strangers))
            raise ValueError(
                f"{table.place(row, column)}: {cells[row]!r} is none of the categories of the "
                f"training data, {some(kinds, 8)}"
            )
        encoded.append(np.array(cells)[:, None] == np.array(kinds))
    return np.hstack(encoded, dtype=np.float64)

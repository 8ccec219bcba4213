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

from neonish.data.features import choose_inputs, is_prose, text_column
from neonish.data.files import warn
from neonish.data.labels import MANY_CLASSES
from neonish.data.layout import LABEL_NAMES
from neonish.data.options import Options
from neonish.data.pictures import PictureFiles
from neonish.data.source import Heading, NoLabels, Part, Source, only
from neonish.data.tables import Table, read_table

_BOX_NAMES = [
    (f"roi_{short}", short, long, side)
    for short, long, side in zip(
        ("x1", "y1", "x2", "y2"),
        ("xmin", "ymin", "xmax", "ymax"),
        ("left", "top", "right", "bottom"),
        strict=True,
    )
]
_FRAME = re.compile(r"(\d{5}(?:_\d{5})?)_\d{5}\.\w+")  # GTSRB's TRACK_FRAME.ppm
#: The benchmark's signs are 48 pixels a side at the median, and lit in every way.
SIGN_DEFAULTS = {"fallback_size": 48, "standardize": "image"}


def read_columns(
    path: Path, options: Options, images: Path | None = None, like: Heading | None = None
) -> Source:
    """A table as a data set. `images` is where its files are, if not beside it.

    With `like`, the heading of the training table, the columns keep the roles that they had there.
    """
    table = read_table(path, options, like)
    like = like or Heading()
    skipped = {table.find(name) for name in options.ignore if not like.names or _has(table, name)}
    if table.has_header and not table.names[0] and 0 not in skipped:
        if not like.names:
            warn(f"{path}: the first column has no name, so it was left out as row numbers")
        skipped.add(0)
    named = [table.find(name) for name in options.features] if not like.inputs else []
    files = None if named or like.inputs or options.text_column else picture_column(table)
    groups = None
    if options.group and (_has(table, options.group) or not (files is not None or like.names)):
        skipped.add(group := table.find(options.group))
        groups = table.texts(group)
    text = table.find(options.text_column) if options.text_column else None
    taken = {*skipped, *named, *(box_columns(table) if files is not None else ()), files, text}
    free = [i for i in range(len(table.names)) if i not in taken]
    label = _label_column(table, free, options.label, like)
    free = [i for i in free if i != label]
    labels = _labels(table, label, bool(options.regression))
    features: list[int] = []
    if like.features and text is None:
        features = [table.require(name) for name in like.features]
    elif like.text and text is None:
        text = trained_text_column(table, free, like)
    elif files is None and text is None:
        text, features = choose_inputs(table, named or free, label, labels, screen=not named)
    if label in (*features, text):
        raise ValueError(f"{path}: column {table.names[label]!r} cannot be both input and label")
    heading = Heading(
        table.names,
        table.names[label],
        [table.names[i] for i in features],
        None if text is None else table.names[text],
        table.has_header,
        table.decimal_mark if files is None and text is None else options.decimal,
    )
    source = Source({}, note=f"labels from column {heading.label!r}", heading=heading)
    inputs: Any
    if text is not None:
        inputs, source.note = table.texts(text), f"text from column {heading.text!r}, {source.note}"
    elif files is not None:
        inputs = listed_pictures(table, files, images)
        groups = groups or file_groups(inputs.paths, labels, options.group)
        source.defaults = SIGN_DEFAULTS if "Roi.X1" in table.names else {}
    elif features:
        inputs = replace(table, features=features)
    else:
        raise ValueError(f"{path} has no column of features beside its labels")
    source.parts["train"] = Part(inputs, labels, groups)
    return source


def trained_text_column(table: Table, free: Sequence[int], like: Heading) -> int:
    """The training table's, or one that replaces it. Never another of that table's columns."""
    if like.text and (found := table.lookup(like.text)) is not None:
        return found
    trained = {name.casefold() for name in like.names}
    new = [i for i in free if table.names[i].casefold() not in trained]
    found = new[0] if len(new) == 1 == len(free) else text_column(table, new)
    if found is None:
        raise ValueError(
            f"{table.path} has no column {like.text or 'text'!r}; name its text with --text-column"
        )
    return found


def _has(table: Table, name: str | int) -> bool:
    return table.lookup(str(name)) is not None or str(name).isdecimal()


def _label_column(table: Table, free: list[int], name: str | None, like: Heading) -> int:
    """The training table's, or one that replaces it. Never another of that table's columns."""
    if like.label is None:
        return _own_label_column(table, free, name)
    is_narrower = len(table.names) < len(like.names)
    if (found := table.lookup(like.label)) is not None and (table.has_header or not is_narrower):
        return found
    if table.named(LABEL_NAMES) is not None or not is_narrower:
        found = _own_label_column(table, free, name if name and _has(table, name) else None)
        if table.names[found].casefold() not in map(str.casefold, like.names):
            return found
    raise NoLabels(f"{table.path} has no column {like.label!r}; name its labels with --label")


def _own_label_column(table: Table, free: list[int], name: str | None) -> int:
    """The one that was asked for, or is named like one, or else the last that is not prose."""
    if name is not None:
        return table.find(name)
    named = table.named(LABEL_NAMES)
    if named in free and named is not None:
        return named
    last = next((i for i in reversed(free) if not is_prose(table, i)), None)
    if last is None:
        raise ValueError(f"{table.path} has no column of labels; name one with --label")
    return last


def _labels(table: Table, column: int, regression: bool) -> Any:
    if regression:
        return table.numbers(column)
    cells = table.texts(column)
    if not table.is_numeric(column) or all(cell.isdecimal() for cell in set(cells)):
        return cells
    if table.unit(column) and len(set(cells)) <= MANY_CLASSES:  # such as rates of 7% and 19%
        return cells
    values = table.numbers(column)
    if len(broken := np.flatnonzero(values != np.floor(values))):
        raise ValueError(
            f"{table.place(int(broken[0]), column)}: {cells[broken[0]]!r} is not a class; name "
            "the column of labels with --label, or ask for --regression"
        )
    return [str(int(value)) for value in values]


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

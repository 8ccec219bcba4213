"""What a table's columns mean: features, a text, image files or a series, and their labels."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from neonish.data.features import (
    choose_covariates,
    choose_inputs,
    is_prose,
    named_like_ids,
    named_pair,
    text_column,
)
from neonish.data.files import warn
from neonish.data.labels import MANY_CLASSES
from neonish.data.layout import LABEL_NAMES
from neonish.data.options import Options
from neonish.data.pictures import PictureFiles
from neonish.data.series import step_in_words, training_windows
from neonish.data.source import Heading, NoLabels, Part, RawData, Windowing, only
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
#: GTSRB's signs have a median side of 48 pixels, and their lighting varies widely.
SIGN_DEFAULTS = {"fallback_size": 48, "standardize": "image"}


def read_columns(
    given: Path | Table, options: Options, images: Path | None = None, like: Heading | None = None
) -> RawData:
    """A table as a data set. `images` is where its files are, if not beside it.

    With `like`, the heading of the training table, the columns keep the roles that they had there.
    """
    if isinstance(given, Table):
        table = given.read_with(options, like)
    else:
        table = read_table(given, options, like)
    path, like = table.path, like or Heading()
    table.categorical |= {table.find(name) for name in options.categorical if not like.inputs}
    skipped = {table.find(name) for name in options.ignore if not like.names or _has(table, name)}
    if table.has_header and not table.names[0] and 0 not in skipped:
        if not like.names:
            warn(f"{path}: the first column has no name, so it was left out as row numbers")
        skipped.add(0)
    named = [table.find(name) for name in options.features] if not like.inputs else []
    if windowing := _windowing(table, options, like):
        return _read_series(table, options, like, windowing, skipped, named)
    files = None if named or like.inputs or options.text_column else picture_column(table)
    groups = None
    if options.group and (_has(table, options.group) or not (files is not None or like.names)):
        skipped.add(group := table.find(options.group))
        groups = table.texts(group)
    weights = None
    if options.sample_weight and (_has(table, options.sample_weight) or not like.names):
        skipped.add(weight_column := table.find(options.sample_weight))
        if (weights := table.numbers(weight_column)).min() < 0:
            raise ValueError(
                f"{table.place(int(weights.argmin()), weight_column)}: a negative weight"
            )
    text, pair = named_texts(table, options, like)
    if options.tokenizer and text is pair is None and not (named or like.inputs):
        found = named_pair(table)
        text, pair = found if found and skipped.isdisjoint(found) else (None, None)
    boxes = box_columns(table) if files is not None else ()
    taken = {*skipped, *named, *boxes, files, text, pair}
    free = [i for i in range(len(table.names)) if i not in taken]
    chosen = _label_columns(table, free, options, like)
    free = [i for i in free if i not in chosen]
    regression = _has_real_targets(table, chosen, options, like)
    values = {i: table.numbers(i) if regression else _classes(table, i) for i in chosen}
    labels = np.stack(list(values.values()), 1) if regression else values[chosen[0]]
    features: list[int] = []
    if like.features and text is None:
        features = [table.require(name) for name in like.features]
    elif like.text and text is None:
        text = trained_text_column(table, free, like)
    elif files is None and text is None:
        takes_pairs = options.tokenizer is not None
        text, features = choose_inputs(table, named or free, values, not named, takes_pairs)
        table.categorical |= named_like_ids(table, features)
    if both := [table.names[i] for i in chosen if i in (*features, text, pair)]:
        raise ValueError(f"{path}: column {both[0]!r} cannot be both input and label")
    heading = Heading(
        table.names,
        [table.names[i] for i in chosen],
        [table.names[i] for i in features],
        None if text is None else table.names[text],
        table.has_header,
        table.decimal_mark if files is None and text is None else options.decimal,
        regression,
        pair=None if pair is None else table.names[pair],
    )
    source = RawData({}, note=f"labels from {_listed(heading.labels)}", heading=heading)
    inputs: Any
    if text is not None:
        inputs = texts_of(table, text, pair)
        source.note = f"text from {_listed(heading.inputs)}, {source.note}"
    elif files is not None:
        inputs = listed_pictures(table, files, images)
        groups = groups or file_groups(inputs.paths, labels, options.group)
        source.defaults = SIGN_DEFAULTS if "Roi.X1" in table.names else {}
    elif features:
        inputs = replace(table, features=features)
    else:
        raise ValueError(f"{path} has no column of features beside its labels")
    source.parts["train"] = Part(inputs, labels, groups, weights=weights)
    return source


def _listed(names: Sequence[str]) -> str:
    return f"column{'s' * (len(names) > 1)} {', '.join(map(repr, names))}"


def _windowing(table: Table, options: Options, like: Heading) -> Windowing | None:
    if trained := like.windowing:
        for name in ("window", "horizon"):
            if getattr(options, name) not in (None, size := getattr(trained, name)):
                raise ValueError(f"the model has a {name} of {size}, which cannot be changed")
        return trained
    if not (options.time or options.window or options.horizon):
        return None
    if like.inputs:
        raise ValueError("time, window and horizon are for series, and the model has none")
    if not (options.time and options.window):
        raise ValueError("a series needs its column of times, --time, and a --window of steps")
    time = table.names[table.find(options.time)]
    group = options.group and table.names[table.find(options.group)]
    return Windowing(time, int(options.window), int(options.horizon or 1), group)


def _read_series(
    table: Table,
    options: Options,
    like: Heading,
    windowing: Windowing,
    skipped: set[int],
    named: list[int],
) -> RawData:
    """The features of a step are the labels, the other columns, and the calendar of its time."""
    if options.regression is False or options.text_column:
        raise ValueError("a series is forecast from numbers: it has no classes and no text")
    if like.windowing:
        labels, features = like.labels, [table.require(name) for name in like.features]
    else:
        time = table.require(windowing.time)
        taken = {*skipped, time, windowing.group and table.require(windowing.group)}
        free = [i for i in range(len(table.names)) if i not in taken]
        chosen = _label_columns(table, [i for i in free if i not in named], options, like)
        if taken.intersection(chosen):
            raise ValueError(f"{table.path}: a column of labels is the time, the group or ignored")
        others = [i for i in named or free if i not in (*chosen, time)]
        others = others if named else choose_covariates(table, others)
        table.categorical |= named_like_ids(table, others)
        labels, features = [table.names[i] for i in chosen], [*chosen, *others, time]
    series, targets = training_windows(replace(table, features=features), len(labels), windowing)
    if series.windowing.unit == "number" and not like.windowing:
        series.table.features = features = features[:-1]
    inputs = [table.names[i] for i in features]
    heading = Heading(
        table.names, labels, inputs, None, table.has_header, table.decimal_mark, True
    )._replace(windowing=series.windowing)
    note = f"{_listed(labels)}, {windowing.horizon} x {step_in_words(series.windowing)} ahead"
    return RawData({"train": Part(series, targets)}, note=note, heading=heading)


def named_texts(table: Table, options: Options, like: Heading) -> tuple[int | None, int | None]:
    """The columns of the text and of a pair's second text, as far as they have been named."""
    if options.pair_column and like.inputs and not like.pair:
        raise ValueError("pair_column names a second text, and the model was not trained on pairs")
    if options.pair_column and not (options.tokenizer or like.pair):
        raise ValueError("pairs of texts are for a pretrained transformer: give --pretrained")
    text = table.find(options.text_column) if options.text_column else None
    if options.pair_column:
        return text, table.find(options.pair_column)
    if like.pair and table.lookup(like.pair) is None:
        raise ValueError(
            f"{table.path} has no column {like.pair!r}; name the second text of each pair with "
            "--pair-column"
        )
    return text, table.lookup(like.pair) if like.pair else None


def texts_of(table: Table, text: int, pair: int | None) -> list[Any]:
    if text == pair:
        raise ValueError(f"{table.path}: column {table.names[text]!r} is both texts of the pair")
    first = _texts(table, text)
    return first if pair is None else list(zip(first, _texts(table, pair), strict=True))


def _texts(table: Table, column: int) -> list[str]:
    """An empty cell is an empty text, as it is in a list. A column of nothing else is an error."""
    cells = list(table.columns[column])
    if not any(cells):
        return table.texts(column)
    if count := cells.count(""):
        place = table.place(cells.index(""), column)
        warn(f"{count:,} of {len(cells):,} texts are empty, and are kept; the first is at {place}")
    return cells


def trained_text_column(table: Table, free: Sequence[int], like: Heading) -> int:
    """The text column used in training, or else a column that the training table lacked."""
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


def _label_columns(table: Table, free: list[int], options: Options, like: Heading) -> list[int]:
    if len(several := like.labels or options.labels) < 2:
        return [_label_column(table, free, next(iter(options.labels), None), like)]
    if like.labels and (lost := [name for name in several if table.lookup(name) is None]):
        raise NoLabels(f"{table.path} has no column {lost[0]!r}; name its labels with --label")
    return list(dict.fromkeys(map(table.find, several)))


def _label_column(table: Table, free: list[int], name: str | None, like: Heading) -> int:
    """The label column used in training, or else a column that the training table lacked."""
    if not like.labels:
        return _guess_label_column(table, free, name)
    has_fewer = len(table.names) < len(like.names)
    found = table.lookup(like.labels[0])
    if found is not None and (table.has_header or not has_fewer):
        return found
    if table.named(LABEL_NAMES) is not None or not has_fewer:
        found = _guess_label_column(table, free, name if name and _has(table, name) else None)
        if table.names[found].casefold() not in map(str.casefold, like.names):
            return found
    raise NoLabels(f"{table.path} has no column {like.labels[0]!r}; name its labels with --label")


def _guess_label_column(table: Table, free: list[int], name: str | None) -> int:
    """The column `name`, or one with a usual name for labels, or the last that is not prose."""
    if name is not None:
        return table.find(name)
    named = table.named(LABEL_NAMES)
    if named in free and named is not None:
        return named
    last = next((i for i in reversed(free) if not is_prose(table, i)), None)
    if last is None:
        raise ValueError(f"{table.path} has no column of labels; name one with --label")
    return last


def _has_real_targets(table: Table, labels: list[int], options: Options, like: Heading) -> bool:
    """True for regression: by default, several label columns, or a named one with fractions."""
    if len(labels) > 1 and options.regression is False:
        raise ValueError(f"{table.path}: several columns of labels must be real-valued targets")
    if options.regression is not None or like.inputs:
        return bool(options.regression or like.regression)
    if len(labels) > 1 or not options.labels or table.kind(labels[0]) != "number":
        return len(labels) > 1
    if table.unit(labels[0]) and table.distinct(labels[0]) <= MANY_CLASSES:
        return False
    return bool(np.any(table.numbers(labels[0]) % 1))


def _classes(table: Table, column: int) -> list[str]:
    cells = table.texts(column)
    if table.kind(column) != "number" or all(cell.isdecimal() for cell in set(cells)):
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

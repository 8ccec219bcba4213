"""Which columns of a table are a model's input, and how they become numbers."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from neonish.data import limits
from neonish.data.array_files import MappedRows
from neonish.data.delimited import SAMPLE_ROWS
from neonish.data.files import some, warn, warn_of_lookalikes
from neonish.data.layout import TEXT_NAMES
from neonish.data.rows import Rows
from neonish.data.source import only, words
from neonish.data.tables import Table

MAX_CATEGORIES = 100
PROSE_WORDS = 4  # a column with at least so many in a cell, on average, is a text
OTHER = ""  # the category that stands for the rare ones; no cell is empty
LEAST_EVIDENCE = 20  # in fewer rows, a column can follow the labels by chance

_ID = re.compile(r"(.*[\W_])?(?i:id|uuid|guid)|.*[a-z\d]I[dD]|(?i:id)[\W_].*|(?i:(row|user)id)")
_ROW_NUMBER = re.compile(
    r"#|unnamed.*|level_0|index|idx|key|serial|row|"
    r"((row|s|sr|sl|serial|record|case|sample|line)[\W_]*)?(no|nr|num|number|names?)\.?",
    re.IGNORECASE,
)


def choose_inputs(
    table: Table, free: list[int], label: int, labels: Any, screen: bool = True
) -> tuple[int | None, list[int]]:
    """Of the `free` columns, the one that holds a text, or else None and the features.

    Args:
        screen: leave out the columns that would give the labels away.
    """
    leaks = _leaks(table, free, label, labels) if screen else {}
    kept = [column for column in free if column not in leaks]
    text = text_column(table, kept)
    others = [column for column in kept if column != text]
    if text is not None and (usable := [i for i in others if _is_feature(table, i)]):
        if _has_categories(table, text) and not is_prose(table, text):
            text = None
        else:
            name = table.names[text]
            raise ValueError(
                f"{table.path} has a text in column {name!r} and also the features "
                f"{some([table.names[i] for i in usable])}, and a model takes one kind: choose "
                f"with --text-column {name!r} or --ignore {name!r}"
            )
    if text is not None:
        leaks |= dict.fromkeys(others, "neither numbers nor categories that vary")
    if leaks:
        found = some([f"{table.names[i]!r} ({why})" for i, why in sorted(leaks.items())], 20)
        warn(f"{table.path}: left out {found}; --features names the columns to use")
    return text, kept if text is None else []


def _leaks(table: Table, free: list[int], label: int, labels: Any) -> dict[int, str]:
    """The columns that tell a row's label without describing the row, each with the reason."""
    values = labels.tolist() if isinstance(labels, np.ndarray) else labels
    kinds = len(set(values))
    changes = sum(a != b for a, b in itertools.pairwise(values))
    is_sorted = changes < 2 * kinds <= len(values) // 2 or values == sorted(values)
    rows = len(set(zip(*table.columns, strict=True)))  # copies of a row share its id
    found = {}
    for column in free:
        name, cells = table.names[column], table.columns[column]
        if _is_id(name, cells, rows):
            found[column] = "ids"
        elif len(cells) < LEAST_EVIDENCE:
            continue
        elif _counts_rows(cells) and is_sorted:
            found[column] = "row numbers"
        elif _restates(table, column, label, labels, kinds):
            found[column] = f"the labels of {table.names[label]!r} under another name"
    # With nothing else to learn from, only a name can show that a column is not meant as input.
    return found if len(found) < len(free) else {i: s for i, s in found.items() if s == "ids"}


def _is_id(name: str, cells: Sequence[str], rows: int) -> bool:
    is_called_id = _ID.fullmatch(name)
    if not (is_called_id or _ROW_NUMBER.fullmatch(name)):
        return False
    distinct = set(cells)
    if is_called_id:  # a few ids, of shops say, are categories
        return len(distinct) > min(MAX_CATEGORIES, rows // 2)
    is_measured = any(re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*", cell[:40]) for cell in distinct)
    is_worded = any(" " in cell for cell in distinct)
    return 10 * len(distinct) > 9 * rows and not is_measured and not is_worded


def _counts_rows(cells: Sequence[str]) -> bool:
    if not (cells[0].isdecimal() and len(cells[0]) < 20):
        return False
    return all(cell.lstrip("0") == str(n or "") for n, cell in enumerate(cells, int(cells[0])))


def _restates(table: Table, column: int, label: int, labels: Any, kinds: int) -> bool:
    """Classes: one value for each. Real targets: the same, or scaled under a similar name."""
    cells = table.columns[column]
    if not isinstance(labels, np.ndarray):
        is_as_varied = 2 * kinds <= len(cells) and len(set(cells)) == kinds
        return is_as_varied and len(set(zip(cells, labels, strict=True))) == kinds
    if cells == table.columns[label]:
        return True
    is_related = set(words(table.names[column])) & set(words(table.names[label]))
    if not is_related or not table.is_numeric(column) or min(kinds, len(set(cells))) < 2:
        return False
    return bool(abs(np.corrcoef(table.numbers(column), labels)[0, 1]) > 1 - 1e-6)


def _is_feature(table: Table, column: int) -> bool:
    varies = len(set(table.columns[column])) > 1
    return varies and (table.is_numeric(column) or _has_categories(table, column))


def _has_categories(table: Table, column: int) -> bool:
    return len(set(table.columns[column])) <= max(2, min(MAX_CATEGORIES, len(table) // 2))


def is_prose(table: Table, column: int) -> bool:
    """Sentences, which unlike the long names of categories seldom recur."""
    cells = table.columns[column][:SAMPLE_ROWS]
    counts = Counter(cells)
    is_varied = 2 * len(counts) > len(cells) or 2 * list(counts.values()).count(1) > len(counts)
    return is_varied and sum(len(cell.split()) for cell in counts) >= PROSE_WORDS * len(counts)


def text_column(table: Table, free: Sequence[int]) -> int | None:
    """The one that is named like a text, or else that holds sentences."""
    named = [i for i in free if "_".join(words(table.names[i])) in TEXT_NAMES]
    found = [i for i in named if not table.is_numeric(i)]
    if not found or all(_has_categories(table, i) for i in found):
        found = [i for i in free if is_prose(table, i)] or found
    name = only([table.names[i] for i in found], f"{table.path}: choose one with --text-column")
    return None if name is None else table.require(name)


def find_categories(table: Table) -> list[list[str] | None]:
    """For each feature None if it holds numbers, and otherwise the words that it holds.

    A word of one row teaches nothing, and may be a name or a card number: those become `OTHER`.
    """
    found: list[list[str] | None] = []
    rows = None
    for column in table.features:
        kinds = None if table.is_numeric(column) else sorted(set(table.texts(column)))
        where = f"{table.path}, column {table.names[column]!r}"
        if kinds and not _has_categories(table, column):
            raise ValueError(
                f"{where} holds neither numbers nor a few categories, but {some(kinds)}; give it "
                "to --label, --text-column or --ignore"
            )
        warn_of_lookalikes(where, kinds or (), "categories")
        if kinds:
            rows, cells = rows or _observations(table), table.texts(column)
            counts = Counter(cells[row] for row in rows)
            common = [kind for kind in kinds if counts[kind] > 1]
            kinds = kinds if common == kinds else [*common, OTHER]
        found.append(kinds)
    return found


def _observations(table: Table) -> Sequence[int]:
    """The rows. Where most are different, those that are equal are copies and count once."""
    different = {cells: row for row, cells in enumerate(zip(*table.columns, strict=True))}
    return list(different.values()) if 2 * len(different) > len(table) else range(len(table))


def encode_features(
    table: Table, categories: Sequence[Sequence[str] | None], units: Sequence[str] | None
) -> Rows:
    """(rows, features) from the table's features. A column of categories becomes one for each."""
    codes = np.empty((len(table), len(categories)))
    for position, (column, kinds) in enumerate(zip(table.features, categories, strict=True)):
        if kinds is None:
            codes[:, position] = table.numbers(column, units[position] if units else "")
        else:
            codes[:, position] = _category_numbers(table, column, kinds)
    if not any(categories):
        return codes
    widths = np.array([len(kinds or "1") for kinds in categories])
    starts, is_category = np.cumsum(widths) - widths, np.array([bool(c) for c in categories])

    def one_hot(rows: np.ndarray) -> np.ndarray:
        wide = np.zeros((len(rows), widths.sum()))
        wide[:, starts[~is_category]] = rows[:, ~is_category]
        np.put_along_axis(wide, starts[is_category] + rows[:, is_category].astype(int), 1, axis=1)
        return wide

    is_small = len(codes) * widths.sum() * codes.itemsize <= limits.CACHED_BYTES
    return one_hot(codes) if is_small else MappedRows(codes, one_hot)


def _category_numbers(table: Table, column: int, kinds: Sequence[str]) -> list[int]:
    cells, numbers = table.texts(column), {kind: number for number, kind in enumerate(kinds)}
    found = [numbers.get(cell, numbers.get(OTHER, -1)) for cell in cells]
    if -1 in found:
        row = found.index(-1)
        raise ValueError(
            f"{table.place(row, column)}: {cells[row]!r} is none of the categories of the "
            f"training data, {some(kinds, 8)}"
        )
    return found

"""Which columns of a table are a model's input."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from neonish.data.delimited import SAMPLE_ROWS
from neonish.data.files import some, warn
from neonish.data.layout import PAIR_NAMES, TEXT_NAMES
from neonish.data.source import only, words
from neonish.data.tables import Table

FEW_CATEGORIES = 100  # a column named like a text is one if it has more distinct cells
PROSE_WORDS = 4  # a column that averages this many words per cell is a text
LEAST_EVIDENCE = 20  # with fewer rows, a column can match the labels by chance

_ID = re.compile(r"(.*[\W_])?(?i:id|uuid|guid)|.*[a-z\d]I[dD]|(?i:id)[\W_].*|(?i:(row|user)id)")
_ROW_NUMBER = re.compile(
    r"#|unnamed.*|level_0|index|idx|key|serial|row|"
    r"((row|s|sr|sl|serial|record|case|sample|line)[\W_]*)?(no|nr|num|number|names?)\.?",
    re.IGNORECASE,
)


def choose_inputs(
    table: Table, free: list[int], labels: dict[int, Any], screen: bool = True, pairs: bool = False
) -> tuple[int | None, list[int]]:
    """Of the `free` columns, the one that holds a text, or else None and the features.

    Args:
        labels: the values in each column of labels.
        screen: leave out the columns that would leak the labels.
        pairs: the model could take two texts.
    """
    leaks = _left_out(table, free, labels) if screen else {}
    kept = [column for column in free if column not in leaks]
    text = text_column(table, kept, pairs)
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
    _warn_of(table, leaks)
    return text, kept if text is None else []


def choose_covariates(table: Table, free: list[int]) -> list[int]:
    """A series' other input columns. A window holds only the past, so none can leak the targets."""
    _warn_of(table, unusable := _left_out(table, free, {}))
    return [column for column in free if column not in unusable]


def named_like_ids(table: Table, features: Sequence[int]) -> set[int]:
    """Id columns whose values recur, such as shop numbers. They are categories, not amounts."""
    named = (column for column in features if _ID.fullmatch(table.names[column]))
    return {column for column in named if 2 * table.distinct(column) <= len(table)}


def _warn_of(table: Table, left_out: dict[int, str]) -> None:
    if left_out:
        found = some([f"{table.names[i]!r} ({why})" for i, why in sorted(left_out.items())], 20)
        warn(f"{table.path}: left out {found}; --features names the columns to use")


def _left_out(table: Table, free: list[int], labels: dict[int, Any]) -> dict[int, str]:
    """The columns that say nothing about a row, or only its label, each with the reason."""
    rows = cache(lambda: len(set(zip(*table.columns, strict=True))))  # copies share their id
    found = {column: "ids" for column in free if _is_id(table, column, rows)}
    found |= {column: "no values" for column in free if table.is_empty(column)}
    others = [column for column in free if column not in found]
    for label, values in labels.items() if len(table) >= LEAST_EVIDENCE else ():
        leaks = _leaks(table, others, label, values)
        # If every column leaks, keep them all: there would be nothing else to learn from.
        found |= leaks if len(leaks) < len(others) else {}
    return found


def _leaks(table: Table, free: list[int], label: int, labels: Any) -> dict[int, str]:
    values = labels.tolist() if isinstance(labels, np.ndarray) else labels
    kinds = len(set(values))
    changes = sum(a != b for a, b in itertools.pairwise(values))
    is_sorted = changes < 2 * kinds <= len(values) // 2 or values == sorted(values)
    found = {}
    for column in free:
        if _counts_rows(table.columns[column]) and is_sorted:
            found[column] = "row numbers"
        elif _copies_label(table, column, label, labels, kinds):
            found[column] = f"the labels of {table.names[label]!r} under another name"
        elif _ID.fullmatch(table.names[column]) and _determines_label(table, column, values):
            found[column] = "ids with one label each"
    return found


def _determines_label(table: Table, column: int, labels: list[Any]) -> bool:
    """True if each id has one label, as patients with several visits do. A model memorises them."""
    count = table.distinct(column)
    return (
        count > LEAST_EVIDENCE
        and len(set(zip(table.columns[column], labels, strict=True))) == count
    )


def _is_id(table: Table, column: int, rows: Callable[[], int]) -> bool:
    is_called_id = _ID.fullmatch(name := table.names[column])
    if not (is_called_id or _ROW_NUMBER.fullmatch(name)) or column in table.categorical:
        return False
    if is_called_id:  # ids that recur, of shops say, are categories
        return table.distinct(column) > rows() // 2
    distinct = set(table.columns[column])
    is_measured = any(re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*", cell[:40]) for cell in distinct)
    is_worded = any(" " in cell for cell in distinct)
    return 10 * len(distinct) > 9 * rows() and not is_measured and not is_worded


def _counts_rows(cells: Sequence[str]) -> bool:
    if not (cells[0].isdecimal() and len(cells[0]) < 20):
        return False
    return all(cell.lstrip("0") == str(n or "") for n, cell in enumerate(cells, int(cells[0])))


def _copies_label(table: Table, column: int, label: int, labels: Any, kinds: int) -> bool:
    """True if the column maps one to one to the classes, or equals or rescales the real targets.

    A rescaled copy counts only if its name shares a word with the target's.
    """
    cells = table.columns[column]
    if not isinstance(labels, np.ndarray):
        is_as_varied = 2 * kinds <= len(cells) and table.distinct(column) == kinds
        return is_as_varied and len(set(zip(cells, labels, strict=True))) == kinds
    if all(a == b for a, b in zip(cells, table.columns[label], strict=True)):
        return True
    is_related = set(words(table.names[column])) & set(words(table.names[label]))
    if not is_related or table.kind(column) != "number":
        return False
    values = table.numbers(column, gaps=True)
    pairs = np.stack([values, labels])[:, ~np.isnan(values)]
    varies = pairs.shape[1] >= LEAST_EVIDENCE and np.ptp(pairs, axis=1).all()
    return bool(varies and abs(np.corrcoef(pairs)[0, 1]) > 1 - 1e-6)


def _is_feature(table: Table, column: int) -> bool:
    varies = table.distinct(column) > 1
    return varies and (table.kind(column) != "category" or _has_categories(table, column))


def _has_categories(table: Table, column: int) -> bool:
    return table.distinct(column) <= max(2, min(FEW_CATEGORIES, len(table) // 2))


def is_prose(table: Table, column: int) -> bool:
    """True if the column holds sentences, which unlike long category names seldom recur."""
    cells = table.columns[column][:SAMPLE_ROWS]
    counts = Counter(cells)
    is_varied = 2 * len(counts) > len(cells) or 2 * list(counts.values()).count(1) > len(counts)
    is_long = sum(len(cell.split()) for cell in counts) >= PROSE_WORDS * len(counts)
    return is_varied and is_long and table.kind(column) != "date"


def named_pair(table: Table) -> tuple[int, int] | None:
    """The two columns whose names say that they are the texts of a pair."""
    for names in PAIR_NAMES:
        first, second = (table.named([name]) for name in names)
        if first is not None and second is not None:
            return first, second
    return None


def text_column(table: Table, free: Sequence[int], pairs: bool = False) -> int | None:
    """The column that is named like a text, or else the one that holds sentences."""
    free = [i for i in free if i not in table.categorical]
    named = [i for i in free if "_".join(words(table.names[i])) in TEXT_NAMES]
    found = [i for i in named if not table.is_numeric(i)]
    if not found or all(_has_categories(table, i) for i in found):
        found = [i for i in free if is_prose(table, i)] or found
    advice = "choose one with --text-column" + ", and any second with --pair-column" * pairs
    name = only([table.names[i] for i in found], f"{table.path}: {advice}")
    return None if name is None else table.require(name)

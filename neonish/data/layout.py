"""Which rows of a table are data: not a title, the header, a row of units, or the totals."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from pathlib import Path

from neonish.data.cells import is_missing, is_number, is_picture, readings
from neonish.data.delimited import SAMPLE_ROWS, Row, usual_width
from neonish.data.files import some, warn
from neonish.data.source import Heading, words

LABEL_NAMES = ("label", "labels", "class", "classid", "class_id", "target", "sentiment")
TEXT_NAMES = ("text", "sentence", "review", "comment", "content", "message", "tweet")
#: The usual names of the two columns of a pair of texts, as in GLUE and in data for rerankers.
PAIR_NAMES = (
    *((f"{name}{gap}1", f"{name}{gap}2") for name in ("sentence", "text") for gap in ("", "_")),
    *((f"{name}_a", f"{name}_b") for name in ("sentence", "text")),
    *((first, second) for first in ("question", "query") for second in ("passage", "sentence")),
    *(("premise", "hypothesis"), ("question1", "question2"), ("text", "text_pair")),
)

_SUMMARY = re.compile(
    r"(grand |sub-?)?(totals?|totale|sum|summe|gesamt\w*|somme|suma|mean|average|итого|合計|合计)"
    r"( \w+)?:?",
    re.IGNORECASE,
)
_MOST_SUMMARY_ROWS = 4
_MOST_PADDING = 10  # the largest ratio of cells after padding short rows to cells in the file


def find_body(
    path: Path, rows: list[Row], delimiter: str, has_header: bool | None, like: Heading | None
) -> tuple[list[str] | None, list[Row]]:
    """The header, if there is one, and the rows of data, all of one width."""
    if not rows:
        raise ValueError(f"{path} is empty")
    width = usual_width(rows)
    first, found = _find_header(path, rows, width, has_header, like)
    width = max(width, len(rows[first][1]) if found else 0)
    rows = rows[first:]
    if width * len(rows) > _MOST_PADDING * sum(len(cells) for _, cells in rows):
        raise ValueError(f"{path}: most rows have far fewer cells than the header's {width:,}")
    for line, cells in rows:
        if len(cells) > width:
            raise ValueError(
                f"{path}, line {line}: {len(cells)} cells where the table has {width}; is a "
                f"{delimiter!r} inside a cell not in quotes?"
            )
        cells += [""] * (width - len(cells))
    header, body = (rows[0][1], rows[1:]) if found else (None, rows)
    if not body:
        raise ValueError(f"{path} has a header and no rows")
    again = [line for line, cells in body if cells == header]
    if header and again and not all(map(is_number, header)):
        raise ValueError(f"{path}, line {again[0]}: the header comes a second time")
    if header and _holds_units(body):
        _leave_out(path, body.pop(0), "units")
    for _ in range(_MOST_SUMMARY_ROWS):
        if _ends_in_totals(body):
            _leave_out(path, body.pop(), "totals")
    return header, body


def is_summary(cells: Sequence[str]) -> bool:
    return any(map(_SUMMARY.fullmatch, cells))


def _leave_out(path: Path, row: Row, what: str) -> None:
    shown = some(list(filter(None, row[1])), 4)
    warn(f"{path}, line {row[0]}: left out a row of {what} ({shown})")


def _find_header(
    path: Path, rows: list[Row], width: int, has_header: bool | None, like: Heading | None
) -> tuple[int, bool]:
    """Where the table begins, and whether that row is a header. The row may be amended."""
    if has_header is not False and _lacks_name_of_row_names(rows, width):
        rows[0][1].insert(0, "")
        return 0, True
    if has_header is None and like and like.has_header and like.inputs:
        wanted = {name.casefold() for name in like.inputs}
        for index, (_, cells) in enumerate(rows[:SAMPLE_ROWS]):
            if 2 * len(cells) > width and wanted <= set(map(str.casefold, cells)):
                return index, True
            if not _may_be_title(cells, width):
                break
    first = _first_row(rows, width)
    (line, cells), below = rows[first], _below(rows, first)
    found = has_header
    if found is None:
        found = _is_header(cells, below, among_words=not like or like.has_header)
    if first and not (found or has_header is False):
        above = rows[first - 1][1]
        if above[0].startswith("# ") and len(set(above)) == len(above) == width > 1:
            above[0] = above[0].removeprefix("# ")  # as `numpy.savetxt` writes it
            return first - 1, True
    if found is None and not like:
        raise ValueError(
            f"{path}, line {line}: {some(cells)} may be the names of the columns or a sample; say "
            "which with --header or --no-header"
        )
    return first, bool(found)


def _lacks_name_of_row_names(rows: list[Row], width: int) -> bool:
    """R's `write.table` begins each row with its name, and has no cell for that in the header."""
    header, body = rows[0][1], [cells for _, cells in rows[1:]]
    if len(header) != width - 1 or header[0].startswith("# ") or any(map(is_number, header)):
        return False
    names = [cells[0] for cells in body]
    if len(set(names)) < len(names) or any(map(is_picture, names)):
        return False
    if sum(name.count(" ") for name in names) >= 3 * len(names):  # sentences, cut at a comma
        return False
    if len(header) == 1:  # or it is a title
        return names == [str(number + 1) for number in range(len(names))] and " " not in header[0]
    is_named = all(map(str.isdecimal, names)) or not any(map(is_number, names))
    if not is_named and any(" " in name for name in header):  # a title with a comma in it
        return False
    return all(header) and not _is_header(body[0], body[1:SAMPLE_ROWS], among_words=False)


def _first_row(rows: list[Row], width: int) -> int:
    """Where the table begins: after any comments, and after a title that a header follows."""
    first = 0
    while first < len(rows) - 1 and _may_be_title(rows[first][1], width):
        first += 1
    is_prose = not any(_is_typed(cells[0]) for _, cells in rows[:first])
    if not first or (is_prose and _is_typed(rows[first][1][0])):
        return first
    return first if _is_header(rows[first][1], _below(rows, first)) else 0


def _below(rows: list[Row], index: int) -> list[list[str]]:
    return [cells for _, cells in rows[index + 1 : index + 1 + SAMPLE_ROWS]]


def _is_typed(cell: str) -> bool:
    return is_number(cell) or is_picture(cell)


def _may_be_title(cells: list[str], width: int) -> bool:
    filled = sum(map(bool, cells))
    if not cells[0] and filled == width - 1 > 1:  # pandas and R give their row numbers no name
        return False
    return cells[0].startswith("# ") or (filled < width and filled <= max(2, width // 2))


def _is_header(cells: list[str], below: list[list[str]], among_words: bool = True) -> bool | None:
    """Whether `cells` is a header, or None if that is unclear.

    With `among_words`, in a table without numbers, a row whose cells never recur is a header.
    """
    if any(map(is_picture, cells)):
        return False
    columns = [[row[i] for row in below if i < len(row) and row[i]] for i in range(len(cells))]
    pairs = list(zip(cells, columns, strict=True))
    known = (*LABEL_NAMES, *TEXT_NAMES)
    copies = below.count(cells) if 10 * below.count(cells) <= len(below) else 0  # of joined files
    named_ones = [(cell, column) for cell, column in pairs if "_".join(words(cell)) in known]
    if any(column.count(cell) <= copies for cell, column in named_ones):
        return True
    typed = [cell for cell, column in pairs if 2 * sum(map(_is_typed, column)) > len(column)]
    named = [cell for cell in typed if not is_missing(cell)]
    if 2 * sum(map(is_number, named)) < len(named):
        return True
    if (counted := _is_counted_header(pairs)) is not False:
        return counted
    # Only words: a row of data would repeat, further down, what it has in a column of labels.
    is_novel = not any(is_number(cell) or cell in column for cell, column in pairs)
    return among_words and not typed and is_novel


def _is_counted_header(pairs: list[tuple[str, list[str]]]) -> bool | None:
    """Whether names count up, as in pandas' `0,1,2` or `2023,2024,kind`. None if unclear."""
    counted = [(cell, column) for cell, column in pairs if is_number(cell)]
    if len(counted) < 2 or not all(cell.isdecimal() and len(cell) < 9 for cell, _ in counted):
        return False
    start = int(counted[0][0])
    if any(int(cell) != number for number, (cell, _) in enumerate(counted, start)):
        return False
    others = [(cell, column) for cell, column in pairs if not is_number(cell)]
    if any(cell in column for cell, column in others):
        return False
    if start == 0 and (len(pairs) > 3 or not pairs[0][0]) and len(counted) >= len(pairs) - 2:
        return True
    if any(len(column) > 2 and not any(map(str.isdecimal, column)) for _, column in counted):
        return True  # a whole number above a column that has none
    is_odd_one_out = any(len(column) >= 4 * len(set(column)) > 0 for _, column in others)
    return None if is_odd_one_out or (start == 0 and len(counted) > 2) else False


def _holds_units(body: list[Row]) -> bool:
    """True if the first row has words above numeric columns, and none of its cells recurs below."""
    if len(body) < 3 or any(map(_is_typed, cells := body[0][1])):
        return False
    columns = list(zip(*_below(body, 0), strict=True))
    pairs = [(c, column) for c, column in zip(cells, columns, strict=True) if not is_missing(c)]
    filled = [(cell, [c for c in column if not is_missing(c)]) for cell, column in pairs]
    above_numbers = [cell for cell, column in filled if column and all(map(is_number, column))]
    # One word among numbers, beside a text and a label, is a mistake in a sample.
    is_alone = len(above_numbers) > 1 or len(pairs) < len(cells)
    return bool(above_numbers) and is_alone and not any(cell in column for cell, column in pairs)


def _ends_in_totals(body: list[Row]) -> bool:
    """True if the last row is labelled as totals or has a telling gap, and sums up the others."""
    if len(body) < 3:
        return False
    last = body[-1][1]
    if all(last) and not is_summary(last):
        return False
    above = [cells for _, cells in body[:-1] if not is_summary(cells)] or [last]
    numeric = [i for i, cell in enumerate(last) if is_number(cell) and is_number(above[0][i])]
    worded = {i: cell for i, cell in enumerate(last) if cell and not is_number(cell)}
    if not numeric or any(cells[i] == cell for cells in above for i, cell in worded.items()):
        return False
    is_labelled = is_summary(list(worded.values()))
    has_gap = any(not cell and all(cells[i] for cells in above) for i, cell in enumerate(last))
    if is_labelled and (has_gap or any(is_number(above[0][i]) for i in worded)):
        return True
    if not (is_labelled or has_gap):
        return False
    return all(_is_sum(last[i], [cells[i] for cells in above]) for i in numeric)


def _is_sum(total: str, cells: list[str]) -> bool:
    parts = list(map(readings, cells))
    return any(
        value and math.isclose(value, sum(part.get(mark, 0) for part in parts), rel_tol=1e-3)
        for mark, value in readings(total).items()
    )

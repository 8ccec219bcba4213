"""From the text of a CSV or TSV file to rows of cells: its delimiter and its quoting."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections import Counter
from pathlib import Path

from neonish.data.cells import is_number, readings
from neonish.data.files import tidy

SAMPLE_ROWS = 200  # the rows that are examined to detect a table's format
_DELIMITERS = "\t;|,"  # ties go to the first; the comma is last, as it may be a decimal mark
_QUOTED_NAMES = re.compile(r'"[^"\n]*"( "[^"\n]*")+\n')

Row = tuple[int, list[str]]  # a line's number and its cells


def split_rows(path: Path, text: str, is_one_column: bool = False) -> tuple[list[Row], str]:
    """The rows that hold something, without their trailing empty cells, and the delimiter."""
    if declared := re.match(r'"?sep=(.)"?\W*?\n', text):  # Excel's hint
        text = "\n" + text[declared.end() :]
        delimiter = declared[1]
    else:
        delimiter = "\t" if is_one_column else _find_delimiter(text[: 1 << 20])
    if '" ' in text and delimiter != " ":  # blanks between a closing quote and the cell's end
        text = re.sub(rf'(?<=[^"]") +(?=\n|{re.escape(delimiter)})', "", text)
    try:
        rows = _parse(path, text, delimiter, csv.QUOTE_MINIMAL, is_one_column)
    except ValueError:
        if delimiter != "\t":
            raise
        # Many TSV files use no quoting at all, and have texts that begin with a quote.
        return _parse(path, text, delimiter, csv.QUOTE_NONE), delimiter
    return _without_stray_quotes(rows, text, delimiter) if '"' in text else rows, delimiter


def usual_width(rows: list[Row]) -> int:
    counts = Counter(len(cells) for _, cells in rows)
    return max(counts, key=lambda width: (counts[width], width))


def _find_delimiter(text: str) -> str:
    fits = {delimiter: _fit(_sample(text, delimiter), delimiter) for delimiter in _DELIMITERS}
    best = max(fits, key=fits.__getitem__)
    # Blanks, as R's write.table and numpy.savetxt use them. They also separate a text's words.
    if _QUOTED_NAMES.match(text):
        return " "
    if fits[best][0]:
        return best
    rows = _sample(text, " ")
    cells = [cell for row in rows for cell in row]
    is_grid = _fit(rows, " ")[0] == 1 and 2 * sum(map(is_number, cells)) > len(cells)
    has_thousands = all(readings(" ".join(row)) for row in rows[1:])  # one column of `1 200`
    return " " if is_grid and not has_thousands else ","


def _sample(text: str, delimiter: str) -> list[list[str]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        return list(filter(any, itertools.islice(reader, SAMPLE_ROWS)))
    except csv.Error:
        return []


def _fit(rows: list[list[str]], delimiter: str) -> tuple[float, ...]:
    """A score for how well a delimiter splits these rows, compared lexicographically."""
    widths = Counter(len(cells) for cells in rows if len(cells) > 1)
    if not widths:
        return (0,)
    even = max(widths.values())
    cells = [cell.strip() for row in rows for cell in row[:SAMPLE_ROWS]]
    return (
        round(even / len(rows), 1),
        delimiter == "\t",  # a tab is hardly ever part of a cell
        even,  # a `;` inside the data would be missing from the header
        sum(len(cell) for cell in cells if is_number(cell)),
        -sum(len(re.findall(r"[;|,](?![ \d])", cell)) for cell in cells),
    )


def _parse(
    path: Path, text: str, delimiter: str, quoting: int, is_one_column: bool = False
) -> list[Row]:
    """In a table of one column, a line of `""` is an empty cell and not a blank line."""
    dialect = {"delimiter": delimiter, "quoting": quoting, "skipinitialspace": True, "strict": True}
    reader = csv.reader(io.StringIO(text), **dialect)  # type: ignore[arg-type]
    rows, line, lines = [], 1, text.split("\n") if is_one_column else []
    try:
        for raw in reader:
            if cells := _trimmed(raw):
                rows.append((line, cells))
            elif rows and is_one_column and lines[line - 1].strip() == '""':
                rows.append((line, [""]))
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}, line {line}: {error}; is a quote left open?") from None
    return rows


def _trimmed(raw: list[str]) -> list[str]:
    cells = list(map(tidy, raw))
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _without_stray_quotes(rows: list[Row], text: str, delimiter: str) -> list[Row]:
    """Split a quoted cell that spans whole rows by mistake, as from `"never again` to `13"`.

    Each of its lines then has the table's width. The lines of a real text can have the right
    number of commas by chance, so there a column must also hold a number or a known value in each.
    """
    is_long = [any("\n" in cell for cell in cells) for _, cells in rows]
    single = [row for row, long in zip(rows, is_long, strict=True) if not long]
    if len(single) == len(rows):
        return rows
    lines = text.split("\n")
    width = usual_width(single or rows)
    known = [set(column) for column in zip(*(c for _, c in single if len(c) == width), strict=True)]

    def are_rows(pieces: list[list[str]]) -> bool:
        if width < 2 or any(len(cells) != width for cells in pieces):
            return False
        return delimiter == "\t" or any(
            all(cells[i] in values or is_number(cells[i]) for cells in pieces)
            for i, values in enumerate(known)
        )

    ends = [line for line, _ in rows[1:]] + [len(lines) + 1]
    result = []
    for row, long, end in zip(rows, is_long, ends, strict=True):
        span = range(row[0], end) if long else ()
        own = [(n, raw) for n in span if any(raw := lines[n - 1].split(delimiter))]
        is_stray = long and are_rows([list(map(tidy, raw)) for _, raw in own])
        result += [(n, _trimmed(raw)) for n, raw in own] if is_stray else [row]
    return result

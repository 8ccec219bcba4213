"""CSV and TSV files as spreadsheets and people write them."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from neonish.data.decode import SUFFIXES as IMAGE_SUFFIXES
from neonish.data.files import read_text, some, tidy
from neonish.data.source import only, words

SUFFIXES = (".csv", ".tsv", ".tab")
LABEL_NAMES = ("label", "labels", "class", "classid", "class_id", "target", "sentiment")
TEXT_NAMES = ("text", "sentence", "review", "comment", "content", "message", "tweet")

_DELIMITERS = "\t;|,"  # of those that fit equally well the first wins: commas may be decimal
_SAMPLE_ROWS = 200
_MISSING = frozenset(("", "-", "?", "na", "n/a", "nan", "null", "#n/a"))
_NUMBERLIKE = re.compile(r"[-+\u2212]?(?=[.,]?\d)[\d.,' \u2019]+([eE][-+]?\d+)?")
#: For each decimal mark, a whole number with it. The other mark may group thousands.
_NUMBERS = {
    mark: re.compile(
        rf"[-+\u2212]?(?=\{mark}?\d)(\d*|[1-9]\d{{0,2}}([{other}' \u2019]\d{{3}})+)"
        rf"(\{mark}\d*)?([eE][-+]?\d+)?"
    )
    for mark, other in (".,", ",.")
}
Row = tuple[int, list[str]]  # a line's number and its cells


@dataclass
class Table:
    path: Path
    names: list[str]  # "1", "2", ... if there is no header
    has_header: bool
    columns: list[Sequence[str]]
    lines: list[int]
    delimiter: str
    decimal: str | None = None  # as the user gave it
    features: Sequence[int] = ()  # the columns that are a model's input

    def __len__(self) -> int:
        return len(self.lines)

    def place(self, row: int, column: int) -> str:
        return f"{self.path}, line {self.lines[row]}, column {self.names[column]!r}"

    def named(self, names: Collection[str]) -> int | None:
        """The column whose name, in lower case and joined by `_`, is among `names`."""
        found = [name for name in self.names if "_".join(words(name)) in names]
        name = only(found, f"{self.path}: say which of these columns is meant")
        return None if name is None else self.names.index(name)

    def find(self, name: str | int) -> int:
        """A column by its name in any case, or else by its number from 1."""
        wanted = tidy(str(name))
        for spell in (str, str.casefold):
            if spell(wanted) in (names := list(map(spell, self.names))):
                return names.index(spell(wanted))
        if wanted.isdecimal() and 1 <= int(wanted) <= len(self.names):
            return int(wanted) - 1
        raise ValueError(f"{self.path} has no column {wanted!r}, only {some(self.names, 12)}")

    def texts(self, column: int) -> list[str]:
        cells = list(self.columns[column])
        if "" in cells:
            raise ValueError(f"{self.place(cells.index(''), column)}: the cell is empty")
        return cells

    def is_numeric(self, column: int) -> bool:
        """Whether most cells that are filled in are numbers. `numbers` names the others."""
        filled = [c for c in self.columns[column][:_SAMPLE_ROWS] if c.lower() not in _MISSING]
        return 2 * sum(map(is_number, filled)) >= len(filled)

    def holds_pictures(self, column: int) -> bool:
        cells = self.columns[column][:_SAMPLE_ROWS]
        return 2 * sum(map(_is_picture, cells)) > len(cells)

    def numbers(self, column: int) -> np.ndarray:
        cells = self.texts(column)
        values = {cell: self._number(cell) for cell in set(cells)}
        result = np.array([values[cell] for cell in cells])
        if len(wrong := np.flatnonzero(~(np.abs(result) <= np.finfo(np.float32).max))):
            row = int(wrong[0])
            raise ValueError(f"{self.place(row, column)}: {self._complaint(cells[row])}")
        return result

    def _number(self, cell: str) -> float:
        """NaN if it is none, or if it could be two."""
        if cell.isdecimal():
            return float(cell)
        readings = {_parse(cell, mark) for mark in self._marks if _NUMBERS[mark].fullmatch(cell)}
        return readings.pop() if len(readings) == 1 else np.nan

    def _complaint(self, cell: str) -> str:
        if len(self._marks) > 1 and all(form.fullmatch(cell) for form in _NUMBERS.values()):
            return f"{cell!r} may have decimals or thousands; give the decimal mark with --decimal"
        if any(form.fullmatch(cell) for form in _NUMBERS.values()) and np.isnan(self._number(cell)):
            return f"{cell!r} does not go with the decimal mark {self._marks!r} of this table"
        return f"{cell!r} is not a number that can be used; fix it, or --ignore the column"

    @cached_property
    def _marks(self) -> str:
        """The decimal mark, or both if the cells do not settle it."""
        if self.decimal:
            return self.decimal
        votes: Counter[str] = Counter()
        seen_comma = False
        for column in filter(self.is_numeric, range(len(self.names))):
            for cell in set(self.columns[column]):
                if not cell.isdecimal():
                    fitting = [mark for mark, form in _NUMBERS.items() if form.fullmatch(cell)]
                    votes.update(fitting if len(fitting) == 1 else ())
                    seen_comma |= "," in cell
        if votes:
            return max(".,", key=votes.__getitem__)
        return ".," if seen_comma or self.delimiter == ";" else "."


def is_number(cell: str) -> bool:
    return bool(_NUMBERLIKE.fullmatch(cell))


def _is_picture(cell: str) -> bool:
    return "." + cell.rpartition(".")[2].lower() in IMAGE_SUFFIXES and "." in cell


def _parse(cell: str, mark: str) -> float:
    return float(re.sub(rf"[^-+\deE\{mark}]", "", cell.replace("\u2212", "-")).replace(",", "."))


def read_table(path: Path, decimal: str | None = None) -> Table:
    """The delimiter, the header and any title above it are found from the contents."""
    text = read_text(path)
    if declared := re.match(r'"?sep=(.)"?\W*?\n', text):  # Excel's hint
        text = "\n" + text[declared.end() :]
    delimiter = declared[1] if declared else max(_DELIMITERS, key=lambda d: _fit(text, d))
    rows = _rows(path, text, delimiter)
    if not rows:
        raise ValueError(f"{path} is empty")
    width = _usual_width(rows)
    first = _first_row(rows, width)
    has_header = _is_header(rows[first][1], _below(rows, first))
    if first and not has_header and _is_commented_header(above := rows[first - 1][1], width):
        above[0], first, has_header = above[0].removeprefix("# "), first - 1, True
    if has_header:
        width = max(width, len(rows[first][1]))
    body = rows[first + has_header :]
    if not body:
        raise ValueError(f"{path} has a header and no rows")
    for line, cells in rows[first:]:
        if len(cells) > width:
            raise ValueError(
                f"{path}, line {line}: {len(cells)} cells where the table has {width}; is a "
                f"{delimiter!r} inside a cell not in quotes?"
            )
        cells += [""] * (width - len(cells))
    if has_header and (again := [line for line, cells in body if cells == rows[first][1]]):
        raise ValueError(f"{path}, line {again[0]}: the header comes a second time")
    names = rows[first][1] if has_header else [str(number + 1) for number in range(width)]
    columns = list(zip(*(cells for _, cells in body), strict=True))
    kept = [i for i in range(width) if any(columns[i]) or (has_header and names[i])]
    names = [names[i] for i in kept]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"{path} has two columns called {repeated[0]!r}")
    lines = [line for line, _ in body]
    return Table(path, names, has_header, [columns[i] for i in kept], lines, delimiter, decimal)


def _fit(text: str, delimiter: str) -> float:
    """The share of the first rows that a delimiter cuts into one number of cells, to a tenth."""
    reader = csv.reader(io.StringIO(text[: 1 << 20]), delimiter=delimiter, skipinitialspace=True)
    try:
        widths = [len(cells) for cells in itertools.islice(reader, _SAMPLE_ROWS) if any(cells)]
    except csv.Error:
        return 0
    cut = Counter(width for width in widths if width > 1)
    return round(max(cut.values()) / len(widths), 1) if cut else 0.01 * (delimiter == ",")


def _rows(path: Path, text: str, delimiter: str) -> list[Row]:
    """The rows that hold something, without their trailing empty cells."""
    if '" ' in text:  # blanks between a closing quote and the end of its cell
        text = re.sub(rf'(?<=[^"]") +(?=\n|{re.escape(delimiter)})', "", text)
    # Many TSV files use no quoting at all, and have texts that begin with a quote.
    for quoting in (
        (csv.QUOTE_MINIMAL, csv.QUOTE_NONE) if delimiter == "\t" else (csv.QUOTE_MINIMAL,)
    ):
        reader = csv.reader(
            io.StringIO(text),
            delimiter=delimiter,
            quoting=quoting,
            skipinitialspace=True,
            strict=True,
        )
        rows, line = [], 1
        try:
            for raw in reader:
                cells = list(map(tidy, raw))
                while cells and not cells[-1]:
                    cells.pop()
                if cells:
                    rows.append((line, cells))
                line = reader.line_num + 1
            return rows
        except csv.Error as error:
            problem = f"{path}, line {line}: {error}; is a quote left open?"
    raise ValueError(problem)


def _usual_width(rows: list[Row]) -> int:
    counts = Counter(len(cells) for _, cells in rows)
    return max(counts, key=lambda width: (counts[width], width))


def _first_row(rows: list[Row], width: int) -> int:
    """Where the table begins: after any comments, and after a title that a header follows."""
    first = 0
    while first < len(rows) - 1 and _may_be_title(rows[first][1], width):
        first += 1
    below = _below(rows, first)
    is_prose = all(
        not is_number(cells[0]) and not _is_picture(cells[0]) for _, cells in rows[:first]
    )
    numeric_start = is_number(rows[first][1][0]) or _is_picture(rows[first][1][0])
    return first if _is_header(rows[first][1], below) or (is_prose and numeric_start) else 0


def _below(rows: list[Row], index: int) -> list[list[str]]:
    return [cells for _, cells in rows[index + 1 : index + 1 + _SAMPLE_ROWS]]


def _is_commented_header(cells: list[str], width: int) -> bool:
    """As `numpy.savetxt` writes it."""
    return cells[0].startswith("# ") and len(set(cells)) == len(cells) == width > 1


def _may_be_title(cells: list[str], width: int) -> bool:
    filled = sum(map(bool, cells))
    if not cells[0] and filled == width - 1 > 1:  # pandas and R give their row numbers no name
        return False
    return cells[0].startswith("# ") or (filled < width and filled <= max(2, width // 2))


def _is_header(cells: list[str], below: list[list[str]]) -> bool:
    if any(map(_is_picture, cells)):
        return False
    if len(cells) > 3 and cells[:-1] == [str(number) for number in range(len(cells) - 1)]:
        return cells[-1] == str(len(cells) - 1) or not is_number(cells[-1])  # pandas' names
    columns = [[row[i] for row in below if row[i:] and row[i]] for i in range(len(cells))]
    pairs = list(zip(cells, columns, strict=True))
    known = (*LABEL_NAMES, *TEXT_NAMES)
    copies = below.count(cells) if 10 * below.count(cells) <= len(below) else 0  # of joined files
    named_ones = [(cell, column) for cell, column in pairs if "_".join(words(cell)) in known]
    if any(column.count(cell) <= copies for cell, column in named_ones):
        return True
    typed = [
        cell
        for cell, column in pairs
        if 2 * sum(is_number(c) or _is_picture(c) for c in column) > len(column)
    ]
    if named := [cell for cell in typed if cell.lower() not in _MISSING]:
        return 2 * sum(map(is_number, named)) < len(named)
    # Only words: a row of data would repeat, further down, what it has in a column of labels.
    return not typed and not any(is_number(cell) or cell in column for cell, column in pairs)

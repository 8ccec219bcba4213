"""A table: named columns of cells, and the numbers in them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from neonish.data.cells import is_missing, is_number, is_picture, readings, without_unit
from neonish.data.delimited import SAMPLE_ROWS, split_rows
from neonish.data.files import read_text, some, tidy
from neonish.data.layout import find_body, is_summary
from neonish.data.options import Options
from neonish.data.source import Heading, only, words

SUFFIXES = (".csv", ".tsv", ".tab")

_PLAIN = re.compile(r"[-+.0-9eE]*")  # what `float` reads as we do, if the decimal mark is a dot
_ENOUGH_VOTES = 20  # of one column, for the decimal mark


@dataclass
class Table:
    path: Path
    names: list[str]  # "1", "2", ... if there is no header
    has_header: bool
    columns: list[Sequence[str]]
    lines: list[int]
    delimiter: str
    decimal: str | None = None  # as the user gave it
    trained_decimal: str | None = None  # the training table's, for where the cells leave it open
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

    def lookup(self, name: str) -> int | None:
        """A column by its name, in any case."""
        exact, folded = self._positions
        return exact.get(name, folded.get(name.casefold()))

    def find(self, name: str | int) -> int:
        """A column by its name, or else by its number from 1."""
        wanted = tidy(str(name))
        if (
            self.lookup(wanted) is None
            and wanted.isdecimal()
            and 0 < int(wanted) <= len(self.names)
        ):
            return int(wanted) - 1
        return self.require(wanted)

    def require(self, name: str) -> int:
        if (column := self.lookup(name)) is None:
            raise ValueError(f"{self.path} has no column {name!r}, only {some(self.names, 12)}")
        return column

    @cached_property
    def _positions(self) -> list[dict[str, int]]:
        backwards = list(enumerate(self.names))[::-1]
        return [{spell(name): i for i, name in backwards} for spell in (str, str.casefold)]

    def texts(self, column: int) -> list[str]:
        cells = list(self.columns[column])
        if "" in cells:
            row = cells.index("")
            hint = "; delete this row of totals" * is_summary([each[row] for each in self.columns])
            raise ValueError(f"{self.place(row, column)}: the cell is empty{hint}")
        return cells

    def is_numeric(self, column: int) -> bool:
        """Whether most cells that are filled in are numbers. `numbers` names the others."""
        filled = [cell for cell in self.columns[column][:SAMPLE_ROWS] if not is_missing(cell)]
        return 2 * sum(map(is_number, filled)) >= len(filled)

    def holds_pictures(self, column: int) -> bool:
        cells = self.columns[column][:SAMPLE_ROWS]
        return 2 * sum(map(is_picture, cells)) > len(cells)

    def unit(self, column: int) -> str:
        """`%`, a currency, or "": the first that the column's cells carry."""
        cells = self.columns[column]
        if _PLAIN.fullmatch("".join(cells)):
            return ""
        return next((unit for cell in cells if (unit := without_unit(cell)[1])), "")

    def numbers(self, column: int, unit: str | None = None) -> np.ndarray:
        """The column's values, which must be in `unit`. By default that is its own."""
        cells = self.texts(column)
        unit = self.unit(column) if unit is None else unit
        result = self._plain_numbers(cells) if unit != "%" else None
        if result is None:
            values = {cell: self._number(cell, unit) for cell in set(cells)}
            result = np.array([values[cell] for cell in cells])
        if len(wrong := np.flatnonzero(~(np.abs(result) <= np.finfo(np.float32).max))):
            row = int(wrong[0])
            raise ValueError(f"{self.place(row, column)}: {self._complaint(cells[row], unit)}")
        return result

    def _plain_numbers(self, cells: list[str]) -> np.ndarray | None:
        """The fast path, for cells without units and separators."""
        joined = "".join(cells)
        if not _PLAIN.fullmatch(joined) or ("." in joined and self._marks != "."):
            return None
        try:
            return np.fromiter(map(float, cells), float, len(cells))
        except ValueError:
            return None

    def _number(self, cell: str, unit: str) -> float:
        """NaN if it is none, if it could be two, or if it is in another unit."""
        values = {value for mark, value in readings(cell).items() if mark in self._marks}
        own = without_unit(cell)[1]
        # A bare 10 among percentages may be 10% or 1000%. Among prices it is a price.
        has_unit = own == unit or (not own and (unit != "%" or values == {0}))
        return values.pop() if len(values) == 1 and has_unit else np.nan

    def _complaint(self, cell: str, unit: str) -> str:
        values, own = readings(cell), without_unit(cell)[1]
        if len(self._marks) > 1 and len(set(values.values())) > 1:
            return f"{cell!r} may have decimals or thousands; give the decimal mark with --decimal"
        if values and not values.keys() & set(self._marks):
            return f"{cell!r} does not go with the decimal mark {self._marks!r} of this table"
        if values and own != unit and (own or unit == "%"):
            return f"{cell!r} is in another unit than the column, which has {unit or 'none'}"
        return f"{cell!r} is not a number that can be used; fix it, or --ignore the column"

    @cached_property
    def decimal_mark(self) -> str | None:
        """The one that was given, or that the cells show, or else the training table's."""
        if self.decimal:
            return self.decimal
        votes: Counter[str] = Counter()
        for cells in self._numeric_columns():
            fitting = (readings(cell) for cell in dict.fromkeys(cells) if not cell.isdecimal())
            clear = (mark for marks in fitting if len(marks) == 1 for mark in marks)
            votes.update(mark for mark, _ in zip(clear, range(_ENOUGH_VOTES), strict=False))
        return max(".,", key=votes.__getitem__) if votes else self.trained_decimal

    @cached_property
    def _marks(self) -> str:
        """The decimal mark, or both if nothing settles it."""
        if self.decimal_mark:
            return self.decimal_mark
        has_commas = any("," in "".join(cells) for cells in self._numeric_columns())
        return ".," if has_commas or self.delimiter == ";" else "."

    def _numeric_columns(self) -> list[Sequence[str]]:
        return [cells for i, cells in enumerate(self.columns) if self.is_numeric(i)]


def read_table(path: Path, options: Options | None = None, like: Heading | None = None) -> Table:
    """The delimiter, the header and the rows around the data are found from the contents.

    Args:
        like: the heading of the training table, for one that must be read in the same way.
    """
    options = options or Options()
    text = read_text(path, options.encoding)
    rows, delimiter = split_rows(path, text, bool(like and _is_only_input(text, like)))
    header, body = find_body(path, rows, delimiter, options.header, like)
    names = header or [str(number + 1) for number in range(len(body[0][1]))]
    columns = list(zip(*(cells for _, cells in body), strict=True))
    kept = [i for i, cells in enumerate(columns) if any(cells) or (header and names[i])]
    names = [names[i] for i in kept]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"{path} has two columns called {repeated[0]!r}")
    lines = [line for line, _ in body]
    table = Table(path, names, bool(header), [columns[i] for i in kept], lines, delimiter)
    table.decimal, table.trained_decimal = options.decimal, like.decimal if like else None
    return _named_like(table, like) if like and like.inputs else table


def _is_only_input(text: str, like: Heading) -> bool:
    """A model's one input column by itself. Nothing in such a file shows that commas are data."""
    lines = list(filter(None, map(tidy, text[: 1 << 16].split("\n")[:SAMPLE_ROWS])))
    if len(like.inputs) != 1 or not lines:
        return False
    is_named = lines[0].strip('"').casefold() == like.inputs[0].casefold()
    return is_named or (like.decimal == "," and all("," in readings(line) for line in lines))


def _named_like(table: Table, like: Heading) -> Table:
    """Where either table has no header, columns are matched by position."""
    if table.has_header and like.has_header:
        return table
    unlabelled = [name for name in like.names if name != like.label]
    for names in (like.names, unlabelled, like.inputs):
        if len(names) == len(table.names):
            return replace(table, names=list(names))
    if like.names:
        raise ValueError(
            f"{table.path} has {len(table.names)} columns and the training table had "
            f"{len(like.names)}; without a header in both, they cannot be matched"
        )
    return table


def is_frame(data: Any) -> bool:
    """A DataFrame of pandas or polars, or a dict of columns."""
    return isinstance(data, dict) or (hasattr(data, "columns") and hasattr(data, "__getitem__"))


def frame_table(frame: Any, like: Heading) -> Table:
    """A frame as if it had been saved like the training table. Lines count its rows from 1."""
    mark = like.decimal or "."

    def cell(value: Any) -> str:
        if isinstance(value, (float, np.floating)):
            return repr(float(value)).removesuffix(".0").replace(".", mark)
        return "" if value is None else tidy(str(value))

    keys = list(frame if isinstance(frame, dict) else frame.columns)
    columns: list[Sequence[str]] = [list(map(cell, frame[key])) for key in keys]
    if len(counts := set(map(len, columns))) != 1 or not columns[0]:
        raise ValueError(f"the columns of a frame need one number of rows, not {sorted(counts)}")
    names, lines = [tidy(str(key)) for key in keys], list(range(1, len(columns[0]) + 1))
    is_numbered = keys == list(range(len(keys))) and not set(like.inputs) <= set(names)
    table = Table(Path("the frame"), names, not is_numbered, columns, lines, ",", mark)
    return _named_like(table, like)

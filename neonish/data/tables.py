"""A table: named columns of cells, and the numbers, dates and booleans in them."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from neonish.data import dates
from neonish.data.cells import (
    BOOLEANS,
    Numbers,
    is_missing,
    is_number,
    is_picture,
    readings,
    without_unit,
)
from neonish.data.delimited import SAMPLE_ROWS, split_rows
from neonish.data.files import read_text, some, tidy
from neonish.data.layout import find_body, is_summary
from neonish.data.options import Options
from neonish.data.source import Heading, only, words

SUFFIXES = (".csv", ".tsv", ".tab")

_BARE = re.compile(r"[-+.0-9eE]*")  # cells that `float` can parse, if the mark is a dot
_ENOUGH_VOTES = 20  # of one column, for the decimal mark
_LARGEST = float(np.finfo(np.float32).max)
_TRUTH = {word: truth for pair in (*BOOLEANS, "01") for truth, word in enumerate(pair)}


@dataclass
class Table:
    path: Path
    names: list[str]  # "1", "2", ... if there is no header
    has_header: bool
    columns: list[Sequence[str]]
    lines: Sequence[int]
    delimiter: str
    counted: str = "line"  # what `lines` counts, for messages: "line" or "row"
    date_order: str | None = None  # as the user gave it
    decimal: str | None = None  # as the user gave it
    trained_decimal: str | None = None  # the training table's, for where the cells leave it open
    features: Sequence[int] = ()  # the columns that are a model's input
    categorical: set[int] = field(default_factory=set)  # columns forced to be categories
    has_model: bool = False  # it is read for a trained model, which fixes each column's kind
    _parsed: dict[tuple[int, str], np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.lines)

    def place(self, row: int, column: int) -> str:
        return f"{self.path}, {self.counted} {self.lines[row]}, column {self.names[column]!r}"

    def with_rows(self, rows: np.ndarray) -> Table:
        """Those rows, and an empty one for each -1."""

        def taken(cells: Sequence[str]) -> Sequence[str]:
            if isinstance(cells, Numbers) and cells.values.dtype.kind == "f":
                return Numbers(np.append(cells.values, np.nan)[rows])
            return np.array([*cells, ""], object)[rows].tolist()

        columns, lines = list(map(taken, self.columns)), np.take(self.lines, rows).tolist()
        return replace(self, columns=columns, lines=lines, _parsed={})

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

    def _filled(self, column: int) -> list[str]:
        """The first cells that are not missing."""
        filled = itertools.filterfalse(is_missing, self.columns[column])
        return list(itertools.islice(filled, SAMPLE_ROWS))

    def is_numeric(self, column: int) -> bool:
        """Whether most cells that are filled in are numbers. `numbers` names the others."""
        if isinstance(self.columns[column], Numbers):
            return True
        filled = self._filled(column)
        return 2 * sum(map(is_number, filled)) >= len(filled)

    def kind(self, column: int) -> str:
        """What most cells are: "number", "date", "boolean", or else "category"."""
        if column in self.categorical:
            return "category"
        if isinstance(self.columns[column], Numbers):
            return "number"
        filled = self._filled(column)
        if 2 * sum(map(dates.is_date, filled)) > len(filled):
            return "date"
        if self.is_numeric(column):
            return "number"
        found = {cell.lower() for cell in set(self.columns[column]) if not is_missing(cell)}
        is_spelled_out = found <= {*BOOLEANS[0], *BOOLEANS[1], "0", "1"}
        return "boolean" if is_spelled_out or found in map(set, BOOLEANS) else "category"

    def is_empty(self, column: int) -> bool:
        return all(map(is_missing, self.columns[column]))

    def distinct(self, column: int) -> int:
        """How many different cells there are."""
        cells = self.columns[column]
        return len(np.unique(cells.values) if isinstance(cells, Numbers) else set(cells))

    def mapped(self, column: int, value_of: Callable[[str], float]) -> np.ndarray:
        """A number for each cell. Equal cells are looked at once."""
        cells = list(self.columns[column])
        values = {cell: value_of(cell) for cell in set(cells)}
        return np.fromiter(map(values.__getitem__, cells), float, len(cells))

    def booleans(self, column: int) -> np.ndarray:
        """1, 0, and NaN where the value is missing."""
        values = self.mapped(column, lambda cell: _TRUTH.get(cell.lower(), np.nan))
        return self._checked(column, values, lambda cell: f"{cell!r} is neither true nor false")

    def order_of_dates(self, column: int, trained: str | None = None) -> str | None:
        """The date order: as given, or else as in training, or else inferred from the cells."""
        return self.date_order or trained or dates.shown_order(self.columns[column])

    def times(self, column: int, trained_order: str | None = None) -> np.ndarray:
        """Seconds since 1970, and NaN where the value is missing."""
        order = self.order_of_dates(column, trained_order)

        def message(cell: str) -> str:
            if order is None and dates.is_ambiguous(cell):
                return f"{cell!r} may begin with the day or the month; say which with --date-order"
            return f"{cell!r} is not a date{f' in the order {order}' if order else ''}"

        if (key := (column, f"date {order}")) not in self._parsed:
            values = dates.iso_seconds(list(self.columns[column]))
            if values is None:
                values = self.mapped(column, lambda cell: dates.seconds(cell, order))
            self._parsed[key] = self._checked(column, values, message)
        return self._parsed[key]

    def _checked(
        self, column: int, values: np.ndarray, message: Callable[[str], str], gaps: bool = True
    ) -> np.ndarray:
        """`values`, if all are usable or, with `gaps`, come from cells that are missing."""
        if np.abs(values).max() <= _LARGEST:
            return values
        for row in np.flatnonzero(~(np.abs(values) <= _LARGEST)).tolist():
            if not (is_missing(cell := self.columns[column][row]) and gaps):
                if not cell:
                    self.texts(column)  # raises the error for an empty cell
                raise ValueError(f"{self.place(row, column)}: {message(cell)}")
        return values

    def holds_pictures(self, column: int) -> bool:
        if isinstance(self.columns[column], Numbers):
            return False
        cells = self.columns[column][:SAMPLE_ROWS]
        return 2 * sum(map(is_picture, cells)) > len(cells)

    def unit(self, column: int) -> str:
        """`%`, a currency, or "": the first that the column's cells carry."""
        cells = self.columns[column]
        if isinstance(cells, Numbers) or _BARE.fullmatch("".join(cells)):
            return ""
        others = itertools.filterfalse(_BARE.fullmatch, cells)
        return next((unit for cell in others if (unit := without_unit(cell)[1])), "")

    def numbers(self, column: int, unit: str | None = None, gaps: bool = False) -> np.ndarray:
        """The column's values, which must be in `unit`. By default that is its own.

        With `gaps`, a missing value is NaN and no error.
        """
        unit = self.unit(column) if unit is None else unit
        if (values := self._parsed.get((column, unit))) is None:
            values = self._bare_numbers(self.columns[column]) if unit != "%" else None
        if values is None:
            values = self.mapped(column, lambda cell: self._number(cell, unit))
        self._parsed[column, unit] = values
        return self._checked(column, values, lambda cell: self._error_for(cell, unit), gaps)

    def _bare_numbers(self, cells: Sequence[str]) -> np.ndarray | None:
        """The fast path, for cells without units and separators."""
        if isinstance(cells, Numbers):
            return cells.values.astype(float, copy=False)
        is_filled = [not is_missing(cell) for cell in cells]
        filled = list(itertools.compress(cells, is_filled))
        joined = "".join(filled)
        if not _BARE.fullmatch(joined) or ("." in joined and self._marks != "."):
            return None
        values = np.full(len(cells), np.nan)
        try:
            values[is_filled] = np.fromiter(map(float, filled), float, len(filled))
        except ValueError:
            return None
        return values

    def _number(self, cell: str, unit: str) -> float:
        """The cell's value. NaN if it is not a number, is ambiguous, or has another unit."""
        values = {value for mark, value in readings(cell).items() if mark in self._marks}
        own = without_unit(cell)[1]
        # A bare 10 among percentages may be 10% or 1000%. Among prices it is a price.
        has_unit = own == unit or (not own and (unit != "%" or values == {0}))
        return values.pop() if len(values) == 1 and has_unit else np.nan

    def _error_for(self, cell: str, unit: str) -> str:
        values, own = readings(cell), without_unit(cell)[1]
        if len(self._marks) > 1 and len(set(values.values())) > 1:
            return f"{cell!r} may have decimals or thousands; give the decimal mark with --decimal"
        if values and not values.keys() & set(self._marks):
            return f"{cell!r} does not go with the decimal mark {self._marks!r} of this table"
        if values and own != unit and (own or unit == "%"):
            return f"{cell!r} is in another unit than the column, which has {unit or 'none'}"
        advice = "; fix it, or give the column to --categorical or --ignore"
        return f"{cell!r} is not a number that can be used{'' if self.has_model else advice}"

    @cached_property
    def decimal_mark(self) -> str | None:
        """The decimal mark: as given, or else inferred from the cells, or else as in training."""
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
        if not self.decimal and self.trained_decimal != "," and self.delimiter != ";":
            written = (cells for cells in self.columns if not isinstance(cells, Numbers))
            if not any("," in "".join(cells) for cells in written):  # fast path
                return "."
        if self.decimal_mark:
            return self.decimal_mark
        has_commas = any("," in "".join(cells) for cells in self._numeric_columns())
        return ".," if has_commas or self.delimiter == ";" else "."

    def _numeric_columns(self) -> list[Sequence[str]]:
        written = (i for i, cells in enumerate(self.columns) if not isinstance(cells, Numbers))
        return [self.columns[i] for i in written if self.is_numeric(i)]

    def read_with(self, options: Options, like: Heading | None) -> Table:
        """A copy with the user's options for parsing cells, and the training table's names."""
        table = replace(self, decimal=options.decimal, date_order=options.date_order, _parsed={})
        table.categorical, table.trained_decimal = set(self.categorical), like and like.decimal
        table.has_model = bool(like and like.inputs)
        return _named_like(table, like) if like and like.inputs else table


def read_table(
    path: Path, options: Options | None = None, like: Heading | None = None, text: str | None = None
) -> Table:
    """The delimiter, the header and the rows around the data are found from the contents.

    Args:
        like: the heading of the training table, for one that must be read in the same way.
        text: the file's contents, if they are at hand.
    """
    options = options or Options()
    text = read_text(path, options.encoding) if text is None else text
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
    return table.read_with(options, like)


def _is_only_input(text: str, like: Heading) -> bool:
    """True if the file holds only a model's one input column, so that its commas are data."""
    lines = list(filter(None, map(tidy, text[: 1 << 16].split("\n")[:SAMPLE_ROWS])))
    if len(like.inputs) != 1 or not lines:
        return False
    is_named = lines[0].strip('"').casefold() == like.inputs[0].casefold()
    return is_named or (like.decimal == "," and all("," in readings(line) for line in lines))


def _named_like(table: Table, like: Heading) -> Table:
    """Where either table has no header, columns are matched by position."""
    if table.has_header and like.has_header:
        return table
    unlabelled = [name for name in like.names if name not in like.labels]
    for names in (like.names, unlabelled, like.inputs):
        if len(names) == len(table.names):
            return replace(table, names=list(names))
    if like.names:
        raise ValueError(
            f"{table.path} has {len(table.names)} columns and the training table had "
            f"{len(like.names)}; without a header in both, they cannot be matched"
        )
    return table

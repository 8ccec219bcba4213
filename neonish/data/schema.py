"""What each input column of a table holds, and how its cells become a model's features.

A row's features are the columns' own, in their order; then an indicator for each column that had
missing values in training; and last the ids of the embedded columns.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from neonish.data import dates, limits
from neonish.data.array_files import MappedRows
from neonish.data.cells import is_missing
from neonish.data.files import some, warn, warn_of_lookalikes
from neonish.data.layout import is_summary
from neonish.data.rows import Rows
from neonish.data.tables import Table

MOST_ONE_HOT = 100  # a column with more categories is embedded
UNKNOWN = -1  # the code of a category that is new, or was too rare in training
#: Indicators and cycles are divided by at least this. Their own deviation can be tiny.
LEAST_DEVIATION = 0.5


def _cycle(period: float) -> Callable[[np.ndarray], np.ndarray]:
    return lambda t: np.sin(2 * np.pi * (t[:, None] % period / period + [0, 0.25]))


#: The features that a date can give, each from the times in seconds. A series skips the first.
_DATE_PARTS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "trend": lambda t: t[:, None] / dates.DAY,
    "season": _cycle(dates.YEAR),
    "weekday": lambda t: dates.weekdays(t)[:, None] == np.arange(7),
    "hour": _cycle(dates.DAY),
}


@dataclass(frozen=True)
class Column:
    """One input column, as fitted on the training rows."""

    name: str
    kind: str = "number"  # or "boolean", "date", "category" (one-hot) or "embedded"
    fill: float | None = None  # the code that is imputed for a missing value
    has_indicator: bool = False
    unit: str = ""  # of numbers: "%" or a currency
    categories: list[str] = field(default_factory=list)
    date_order: str | None = None
    date_parts: list[str] = field(default_factory=list)

    def codes(self, table: Table, column: int) -> np.ndarray:
        """A number for each cell, and NaN for a missing value."""
        if self.kind == "number":
            return table.numbers(column, self.unit, gaps=self.fill is not None)
        if self.kind == "boolean":
            return table.booleans(column)
        if self.kind == "date":
            return table.times(column, self.date_order)
        known = self._positions

        def code(cell: str) -> float:
            if cell in known:
                return known[cell]
            return np.nan if is_missing(cell) else known.get(_category(cell), UNKNOWN)

        return table.mapped(column, code)

    def features(self, codes: np.ndarray) -> np.ndarray:
        """(rows, width) from codes of which none is missing."""
        if self.kind == "category":
            return codes[:, None] == np.arange(len(self.categories))
        if self.kind == "date":
            parts = [_DATE_PARTS[part](codes) for part in self.date_parts]
            return np.hstack([np.empty((len(codes), 0)), *parts])
        return codes[:, None] + (self.kind == "embedded")  # id 0 is the unknown category

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {category: position for position, category in enumerate(self.categories)}


class Schema:
    """The input columns of a table."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self.columns = list(columns)
        self._fills = np.array([c.fill or 0 for c in columns], float)
        self._indicated = [i for i, c in enumerate(columns) if c.has_indicator]
        order = sorted(range(len(columns)), key=lambda i: columns[i].kind == "embedded")
        self._spans: dict[int, slice] = {}
        first = 0
        for i in order:
            width = columns[i].features(np.zeros(1)).shape[1]
            shift = len(self._indicated) * (columns[i].kind == "embedded")
            self._spans[i], first = slice(first + shift, first + shift + width), first + width
        self.width = first + len(self._indicated)
        #: For each embedded column, how many ids it has.
        self.id_counts = [len(c.categories) + 1 for c in columns if c.kind == "embedded"]
        self._indicators = slice(first - len(self.id_counts), self.width - len(self.id_counts))
        self._scalar = [i for i, c in enumerate(columns) if c.kind in ("number", "boolean")]
        self._scalar_places = [self._spans[i].start for i in self._scalar]
        self._expanded = sorted(set(order) - set(self._scalar))

    def to_json(self) -> list[dict[str, Any]]:
        """Without the names, and without the fields that have their defaults."""
        usual = asdict(Column("", kind=""))
        return [
            {k: v for k, v in asdict(c).items() if k != "name" and v != usual[k]}
            for c in self.columns
        ]

    def codes(self, table: Table) -> np.ndarray:
        """(rows, columns) from the table's features."""
        found = np.empty((len(table), len(self.columns)))
        for position, (column, index) in enumerate(zip(self.columns, table.features, strict=True)):
            found[:, position] = column.codes(table, index)
        return found

    def features(self, codes: np.ndarray, imputed: np.ndarray | None = None) -> np.ndarray:
        """(rows, width). Missing values are taken from `imputed`, or failing that are `fill`."""
        known = codes if imputed is None else imputed
        known = np.where(np.isnan(known), self._fills, known)
        if not self._expanded and not self._indicated:
            return known
        wide = np.empty((len(codes), self.width))
        wide[:, self._scalar_places] = known[:, self._scalar]
        wide[:, self._indicators] = np.isnan(codes[:, self._indicated])
        for i in self._expanded:
            wide[:, self._spans[i]] = self.columns[i].features(known[:, i])
        return wide

    def rows(self, table: Table, is_new: bool = False) -> Rows:
        """The features, which are made batch by batch if they are too many to keep."""
        codes = self.codes(table)
        if is_new:
            self.warn_of_surprises(table, codes)
        is_small = len(codes) * self.width * codes.itemsize <= limits.CACHED_BYTES
        return self.features(codes) if is_small else MappedRows(codes, self.features)

    def warn_of_surprises(self, table: Table, codes: np.ndarray) -> None:
        """Warn by column name only, so that a server warns once and logs no user's data."""
        gaps = np.flatnonzero(np.isnan(codes).any(axis=0))
        if names := [repr(c.name) for i in gaps if not (c := self.columns[i]).has_indicator]:
            warn(f"{table.path}: filled in missing values of {some(names)}; training had none")
        columns = ((self.columns[i], codes[:, i]) for i in self._expanded)
        if names := [repr(c.name) for c, x in columns if c.kind != "date" and UNKNOWN in x]:
            warn(f"{table.path}: new or rare categories of {some(names)} count as unknown")

    def scales(self, mean: Any, std: Any, is_fitted: bool) -> dict[str, list[float]]:
        """The mean and std, with a floor on the std of non-numeric features. Ids are not scaled."""
        mean, std = (np.broadcast_to(values, self.width).astype(float) for values in (mean, std))
        if is_fitted:
            numbers = [
                self._spans[i].start for i in self._scalar if self.columns[i].kind == "number"
            ]
            least = np.full(self.width, LEAST_DEVIATION)
            least[numbers] = 0
            std = np.maximum(std, least)
        first_id = self.width - len(self.id_counts)
        mean[first_id:], std[first_id:] = 0, 1
        return {"mean": mean.tolist(), "std": std.tolist()}


def fit_schema(table: Table, rows: np.ndarray, observations: Callable[[], np.ndarray]) -> Schema:
    """Describe the table's features by its training `rows`.

    Args:
        observations: gives those of `rows` that are no copies of others.
    """
    schema = Schema([_fit_column(table, column, rows, observations) for column in table.features])
    if not schema.width:
        raise ValueError(f"{table.path} has no feature whose values recur in the training rows")
    return schema


def _fit_column(
    table: Table, index: int, rows: np.ndarray, observations: Callable[[], np.ndarray]
) -> Column:
    column = Column(table.names[index], table.kind(index), UNKNOWN)
    if column.kind == "number":
        column = replace(column, unit=table.unit(index))
    elif column.kind == "date":
        column = replace(column, date_order=table.order_of_dates(index))
    elif column.kind == "category":
        categories = _recurring(table, index, observations())
        kind = "embedded" if len(categories) > MOST_ONE_HOT else "category"
        column = replace(column, kind=kind, categories=categories)
    codes = column.codes(table, index)[rows]
    known = codes[~np.isnan(codes)]
    column = replace(column, has_indicator=len(known) < len(codes))
    if column.kind in ("category", "embedded"):
        return column
    parts = _varying_parts(known) if column.kind == "date" and len(known) else []
    return replace(column, fill=float(np.median(known)) if len(known) else 0.0, date_parts=parts)


def _recurring(table: Table, index: int, rows: np.ndarray) -> list[str]:
    """The categories that recur. A unique one teaches nothing, and may be personal data."""
    cells, where = table.columns[index], f"{table.path}, column {table.names[index]!r}"
    counts: Counter[str] = Counter()
    for cell, count in Counter(np.array(list(cells), object)[rows].tolist()).items():
        counts[_category(cell)] += count
    kinds = sorted(kind for kind in counts if not is_missing(kind))
    if len(kinds) > max(2, 0.9 * len(rows)) and index not in table.categorical:
        raise ValueError(
            f"{where} holds neither numbers nor categories that recur, but {some(kinds)}; give it "
            "to --label, --text-column or --ignore"
        )
    for total in (kind for kind in kinds if "total" in kind.lower() and is_summary([kind])):
        found = [row for row, cell in enumerate(cells) if cell == total]
        if all(not all(other[row] for other in table.columns) for row in found):
            raise ValueError(f"{table.place(found[0], index)}: delete this row of totals")
    warn_of_lookalikes(where, kinds, "categories")
    return [kind for kind in kinds if counts[kind] > 1]


def _category(cell: str) -> str:
    """pandas writes the code 7 as `7.0` if its column has a gap."""
    return cell[:-2] if cell.endswith(".0") and cell[:-2].isdecimal() else cell


def _varying_parts(times: np.ndarray) -> list[str]:
    """The date features to use. A cycle counts only if the training rows span a full period."""
    span, days = np.ptp(times), np.unique(times // dates.DAY)
    varies = {
        "trend": True,
        "season": span > 0.9 * dates.YEAR and np.diff(days).min() < 360,
        "weekday": span >= 6 * dates.DAY and np.diff(days).min() < 7,
        "hour": np.ptp(times % dates.DAY) > 0,
    }
    return [part for part in _DATE_PARTS if varies[part]]

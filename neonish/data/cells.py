"""What one cell of a table holds: a number as spreadsheets format it, a file name, or nothing."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from neonish.data.decode import SUFFIXES as IMAGE_SUFFIXES

_MISSING = frozenset(("", "-", "?", "na", "n/a", "nan", "null", "#n/a", "<na>"))
#: The spellings of false and true.
BOOLEANS = (("false", "true"), ("no", "yes"), ("f", "t"), ("n", "y"))
_NUMBERLIKE = re.compile(r"[-+\u2212]?(?=[.,]?\d)[\d.,' \u2019]+([eE][-+]?\d+)?")
#: For each decimal mark, the pattern of a complete number. The other mark may group thousands.
_NUMBERS = {
    mark: re.compile(
        rf"[-+\u2212]?(?=\{mark}?\d)(\d*|[1-9]\d{{0,2}}([{other}' \u2019]\d{{3}})+)"
        rf"(\{mark}\d*)?([eE][-+]?\d+)?"
    )
    for mark, other in (".,", ",.")
}
_CURRENCY = r"[A-Z]{0,2}[$£¥\u20a0-\u20bf]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|zł|Kč|kr\.?"
_AMOUNT = re.compile(rf"([-+\u2212]?)(?:({_CURRENCY}) ?(.+)|(.{{1,40}}?) ?(%|{_CURRENCY}))")


class Numbers(Sequence[str]):
    """A frame's numeric column. Its cells are converted to strings only when they are read."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Any) -> Any:
        found = self.values[rows]
        return Numbers(found) if found.ndim else number_cell(found.item())

    def __iter__(self) -> Iterator[str]:
        return map(number_cell, self.values.tolist())


def number_cell(value: float) -> str:
    """7.0 becomes `7`, since a NaN may have turned a column of integer classes into floats."""
    return repr(value).removesuffix(".0") if value == value else ""


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING


def is_picture(cell: str) -> bool:
    return "." + cell.rpartition(".")[2].lower() in IMAGE_SUFFIXES and "." in cell


def without_unit(cell: str) -> tuple[str, str]:
    """The number of an amount or a percentage, and its unit or "". `($5)` is accounting's -5."""
    if cell.startswith("(") and cell.endswith(")"):
        cell = "-" + cell[1:-1]
    if not (amount := _AMOUNT.fullmatch(cell)):
        return cell, ""
    return amount[1] + (amount[3] or amount[4]), amount[2] or amount[5]


def is_number(cell: str) -> bool:
    """True if the cell looks like a number, with any decimal mark and an optional unit."""
    return bool(_NUMBERLIKE.fullmatch(cell) or _NUMBERLIKE.fullmatch(without_unit(cell)[0]))


def readings(cell: str) -> dict[str, float]:
    """The cell's value under each decimal mark that it can be read with. `10%` is 0.1."""
    number, unit = without_unit(cell)
    number = number.replace("\u2212", "-")
    divisor = 100 if unit == "%" else 1
    return {
        mark: float(re.sub(rf"[^-+\deE\{mark}]", "", number).replace(",", ".")) / divisor
        for mark, form in _NUMBERS.items()
        if form.fullmatch(number)
    }

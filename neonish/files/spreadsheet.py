"""Write CSV that is safe to open in a spreadsheet."""

from __future__ import annotations

import re
from collections.abc import Iterable

_FORMULA = re.compile(r"[\t\r\n]|\s*[-+=@\uff0d\uff0b\uff1d\uff20]")  # the last four: wide forms
_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?")
_SEPARATORS = re.compile(r'[,;\t"\r\n]')  # more than `csv` quotes for: some locales split at ";"


def csv_line(cells: Iterable[object]) -> str:
    """One row. Text that would be run as a formula gets an apostrophe in front."""
    return ",".join(_text(cell) if isinstance(cell, str) else str(cell) for cell in cells)


def _text(cell: str) -> str:
    if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell):
        cell = f"'{cell}"
    return '"{}"'.format(cell.replace('"', '""')) if _SEPARATORS.search(cell) else cell

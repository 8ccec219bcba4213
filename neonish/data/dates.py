"""Dates and times as people write them, read as seconds since 1970 in UTC."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from datetime import datetime

import numpy as np

DAY = 86_400
YEAR = 365.2425 * DAY
ORDERS = ("dmy", "mdy", "ymd")

_EPOCH = datetime(1970, 1, 1)
_MONTH_NAMES = "january february march april may june july august september october november"
_MONTHS = {
    spelling: number
    for number, name in enumerate([*_MONTH_NAMES.split(), "december"], 1)
    for spelling in (name, name[:3], name[:4])
}
_MONTH = rf"(?P<m>{'|'.join(_MONTHS)})\.?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]{0,6},? )?"
_CLOCK = (
    r"(?:(?:t|,? )(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>[0-5]\d(?:\.\d+)?))?"
    r" ?(?P<half>[ap]m)? ?(?:z|utc|gmt)?(?P<offset>[-+]\d\d(?::?\d\d)?)?)?"
)
#: In the first form, the order of day, month and year is ambiguous.
_FORMS = [
    re.compile(_WEEKDAY + form + _CLOCK, re.IGNORECASE | re.ASCII)
    for form in (
        r"(?P<a>\d\d?)(?P<mark>[-/.])(?P<b>\d\d?)(?P=mark)(?P<c>\d\d|\d{4})",
        r"(?P<y>\d{4})([-/.])(?P<m>\d\d?)\2(?P<d>\d\d?)",
        r"(?P<y>(?:19|20)\d\d)(?:[-/](?P<m>0[1-9]|1[0-2])|[- ]?q(?P<quarter>[1-4]))",
        r"(?P<m>0?[1-9]|1[0-2])/(?P<y>(?:19|20)\d\d)",
        rf"(?P<d>\d\d?)(?:st|nd|rd|th|\.)?[- ]{_MONTH},?[- ](?P<y>\d\d|\d{{4}})",
        rf"{_MONTH}(?: (?P<d>\d\d?)(?:st|nd|rd|th)?,?)?[- ](?P<y>\d{{4}})",
    )
]
_ISO = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{1,6})?)?)?|", re.ASCII)
#: YYYYMM or YYYYMMDD. It looks like a number, so it is read as a date only where one is expected.
COMPACT = re.compile(r"((?:19|20)\d\d)(0[1-9]|1[0-2])([0-2]\d|3[01])?")


def _fields(cell: str) -> dict[str, str]:
    return next((m.groupdict() for form in _FORMS if (m := form.fullmatch(cell))), {})


def is_date(cell: str) -> bool:
    return 6 <= len(cell) <= 60 and any(
        not np.isnan(seconds(cell, order, compact=False)) for order in ORDERS[:2]
    )


def shown_order(cells: Iterable[str]) -> str | None:
    """Whether the day or the month comes first, if a number above 12, or dots, show it."""
    dotted = None
    for fields in filter(None, map(_FORMS[0].fullmatch, cells)):
        if max(int(fields["a"]), int(fields["b"])) > 12:
            return "dmy" if int(fields["a"]) > 12 else "mdy"
        dotted = "dmy" if fields["mark"] == "." else None
    return dotted


def is_ambiguous(cell: str) -> bool:
    """True if the cell gives different dates when read day first and month first."""
    return abs(seconds(cell, "dmy") - seconds(cell, "mdy")) > 0


def seconds(cell: str, order: str | None, compact: bool = True) -> float:
    """Seconds since 1970. NaN if the cell is not a date, or needs an `order` and has none."""
    if compact and (digits := COMPACT.fullmatch(cell)):
        cell = "-".join(filter(None, digits.groups()))
    if not (fields := _fields(cell)):
        return np.nan
    if "a" in fields:
        if order is None and int(fields["a"]) != int(fields["b"]):
            return np.nan
        fields |= zip(order or "dmy", (fields[key] for key in "abc"), strict=True)
    year, month = int(fields["y"]), fields["m"] or str(3 * int(fields["quarter"]) - 2)
    if len(fields["y"]) <= 2:  # as strptime's %y
        year += 1900 if year >= 69 else 2000
    hour = int(fields["hour"] or 0)
    if fields["half"]:
        hour = hour % 12 + 12 * (fields["half"].lower() == "pm")
    number, day = _MONTHS.get(month.lower()) or int(month), int(fields.get("d") or 1)
    try:
        moment = datetime(year, number, day, hour, int(fields["minute"] or 0))
    except ValueError:
        return np.nan
    offset = (fields["offset"] or "+00").replace(":", "")
    ahead = 3600 * int(offset[:3]) + 60 * int(offset[0] + (offset[3:] or "0"))
    return (moment - _EPOCH).total_seconds() + float(fields["second"] or 0) - ahead


def iso_seconds(cells: Sequence[str]) -> np.ndarray | None:
    """The fast path, for cells that are all empty or in ISO 8601 without a time zone."""
    if not all(map(_ISO.fullmatch, cells)):
        return None
    try:
        return (np.array(cells, "M8[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "s")
    except ValueError:
        return None


def as_datetimes(times: np.ndarray) -> np.ndarray:
    """Seconds as datetime64, in the coarsest unit that loses nothing."""
    fine = np.round(times * 1e6).astype("M8[us]")
    return next(x for unit in ("D", "s", "us") if ((x := fine.astype(f"M8[{unit}]")) == fine).all())


def weekdays(times: np.ndarray) -> np.ndarray:
    """Monday is 0."""
    return (times // DAY + 3) % 7

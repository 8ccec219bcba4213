"""Time series: a table's rows on a regular grid of times, cut into windows and horizons."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from neonish.data import dates, limits
from neonish.data.array_files import MappedRows
from neonish.data.cells import Numbers
from neonish.data.files import warn
from neonish.data.rows import Rows
from neonish.data.schema import Schema, fit_schema
from neonish.data.source import Windowing
from neonish.data.tables import Table

MONTH = dates.YEAR / 12
JITTER = 0.25  # tolerance in steps: months, and days with a clock change, vary in length
MOST_STEPS_PER_ROW = 10


@dataclass
class Series:
    """Windows of one or more series. `table` has a row for every step, which is empty in a gap."""

    table: Table
    windowing: Windowing
    times: np.ndarray  # of each step
    firsts: np.ndarray  # for each step, the first of its series
    names: list[str]  # of the series
    ends: np.ndarray  # the last step of each window

    def __len__(self) -> int:
        return len(self.ends)

    def rows(self, schema: Schema, is_new: bool = False) -> Rows:
        """(windows, steps, features). A missing value is the last known one, never a later one."""
        codes, steps = schema.codes(self.table), np.arange(1 - self.windowing.window, 1)
        if is_new:
            schema.warn_of_surprises(self.table, codes[(self.ends[:, None] + steps).ravel()])
        known = np.where(np.isnan(codes), 0, np.arange(len(codes))[:, None])
        latest = np.maximum(np.maximum.accumulate(known), self.firsts[:, None])
        carried = np.take_along_axis(codes, latest, axis=0)

        def windows(ends: np.ndarray) -> np.ndarray:
            rows = (ends[:, None] + steps).ravel()
            return schema.features(codes[rows], carried[rows]).reshape(len(ends), len(steps), -1)

        is_small = 8 * len(self) * len(steps) * schema.width <= limits.CACHED_BYTES
        return windows(self.ends) if is_small else MappedRows(self.ends, windows)

    def fit_schema(self, windows: np.ndarray) -> Schema:
        """Fit on the steps up to these windows' end. No trend is used: it would extrapolate."""
        steps = np.flatnonzero(self.times <= self.times[self.ends[windows]].max())
        columns = fit_schema(self.table, steps, lambda: steps).columns
        return Schema([replace(column, date_parts=column.date_parts[1:]) for column in columns])

    def horizon_times(self) -> np.ndarray:
        """(windows, horizon): the times that are forecast, as datetime64 or as numbers."""
        ahead = np.arange(1, self.windowing.horizon + 1)
        times = _later(self.times[self.ends, None], ahead, self.windowing)
        return times if self.windowing.unit == "number" else dates.as_datetimes(times)


def training_windows(table: Table, labels: int, windowing: Windowing) -> tuple[Series, np.ndarray]:
    """Every window whose horizon is known, and its targets (windows, horizon * labels).

    Args:
        labels: how many of the table's first features are forecast.
    """
    series = _on_grid(table, windowing)
    window, horizon = windowing.window, windowing.horizon
    values = _label_values(series, labels)
    ends = np.arange(len(values) - horizon)
    ends = ends[series.firsts[ends + horizon] <= ends + 1 - window]
    if not len(ends):
        raise ValueError(
            f"{table.path} has {np.bincount(series.firsts).max():,} steps in a series, and a "
            f"window of {window} with a horizon of {horizon} needs {window + horizon}"
        )
    limits.check_declared(f"the horizons of {table.path}", (len(ends), horizon, labels), 8)
    is_usable = _known(values, ends + horizon, horizon) == horizon
    is_usable &= 2 * _known(values, ends, window) >= window
    if not is_usable.any():
        raise ValueError(f"{table.path} has gaps in the horizon or in half of every window")
    if not is_usable.all():
        warn(
            f"{table.path}: left out {(~is_usable).sum():,} of {len(ends):,} windows, which have "
            "a gap in their horizon or in more than half of their steps"
        )
    ends = ends[is_usable]
    targets = values[ends[:, None] + np.arange(1, horizon + 1)]
    return replace(series, ends=ends), targets.reshape(len(ends), -1)


def latest_windows(table: Table, labels: int, windowing: Windowing) -> Series:
    """For each series, the window that ends at its last known value."""
    series, window = _on_grid(table, windowing), windowing.window
    values = _label_values(series, labels)
    firsts = np.unique(series.firsts)
    known = np.where(np.isnan(values).all(axis=1), -1, np.arange(len(values)))
    ends = np.maximum.reduceat(known, firsts)
    for name, first, end in zip(series.names, firsts, ends[:, None], strict=True):
        where = f"{table.path}, series {name!r}" if windowing.group else table.path
        if (steps := max(end[0] + 1 - first, 0)) < window:
            raise ValueError(f"{where} has {steps} steps, and the model needs the latest {window}")
        if 2 * _known(values, end, window)[0] < window:
            raise ValueError(
                f"{where} has gaps in more than half of its latest {window} steps of "
                f"{step_in_words(windowing)}"
            )
    return replace(series, ends=ends)


def _label_values(series: Series, labels: int) -> np.ndarray:
    table = series.table
    return np.stack([table.numbers(i, gaps=True) for i in table.features[:labels]], axis=1)


def _known(values: np.ndarray, ends: np.ndarray, count: int) -> np.ndarray:
    """How many of the `count` steps up to each of `ends` have all their values."""
    totals = np.concatenate([[0], np.cumsum(~np.isnan(values).any(axis=1))])
    return totals[ends + 1] - totals[ends + 1 - count]


def _on_grid(table: Table, windowing: Windowing) -> Series:
    """Sort the rows and insert the missing ones. Also finds the step, unless it is known."""
    column = table.find(windowing.time)
    cells = table.texts(column)
    is_dated = windowing.unit not in (None, "number")
    if windowing.unit is None:
        is_dated = table.kind(column) != "number" or all(map(dates.COMPACT.fullmatch, cells))
    if is_dated:
        order = table.order_of_dates(column, windowing.date_order)
        times, windowing = table.times(column, order), windowing._replace(date_order=order)
        if len(gaps := np.flatnonzero(np.isnan(times))):
            raise ValueError(f"{table.place(int(gaps[0]), column)}: the time is missing")
    else:
        times = table.numbers(column)
    groups = table.texts(table.find(windowing.group)) if windowing.group else [""]
    names = {name: number for number, name in enumerate(dict.fromkeys(groups))}
    series_of = np.broadcast_to([names[name] for name in groups], len(times))
    rows = np.lexsort((times, series_of))
    times, goes_on = times[rows], np.diff(series_of[rows]) == 0

    def refuse(is_wrong: np.ndarray, problem: str) -> None:
        if len(wrong := np.flatnonzero(is_wrong & goes_on)):
            before, row = rows[wrong[0] : wrong[0] + 2].tolist()
            other = f"{cells[before]!r} in {table.counted} {table.lines[before]}"
            raise ValueError(f"{table.place(row, column)}: {cells[row]!r} {problem.format(other)}")

    refuse(
        np.diff(times) == 0,
        "is the same time as {}; keep one row for each time, or name the column that tells "
        "several series apart with --group",
    )
    if windowing.unit is None:
        windowing = _with_step(windowing, times, goes_on, is_dated)
    apart = np.diff(_positions(times, windowing))
    steps = np.where(goes_on, np.round(apart), 1)
    hint = f"steps of {step_in_words(windowing)} after {{}}; resample the series, or number its "
    hint += "rows in a column and give that to --time"
    refuse((np.abs(apart - steps) > JITTER) | (steps == 0), f"is no whole number of {hint}")
    if steps.sum() > MOST_STEPS_PER_ROW * len(times) + windowing.window:
        refuse(steps == steps.max(), f"is {steps.max():,.0f} {hint}")

    places = np.concatenate([[0], np.cumsum(steps)]).astype(np.int64)
    before = np.searchsorted(places, np.arange(places[-1] + 1), "right") - 1
    since = np.arange(len(before)) - places[before]
    grid = np.where(since, _later(times[before], since, windowing), times[before])
    regular = table.with_rows(np.where(since, -1, rows[before]))
    written: Sequence[str] = Numbers(grid)
    if is_dated:
        written = np.datetime_as_string(dates.as_datetimes(grid)).tolist()
    regular.columns[column] = written
    firsts = np.maximum.accumulate(places * np.concatenate([[True], ~goes_on]))[before]
    return Series(regular, windowing, grid, firsts, list(names), np.empty(0, int))


def _with_step(
    windowing: Windowing, times: np.ndarray, goes_on: np.ndarray, is_dated: bool
) -> Windowing:
    """The median distance of the rows: in months or weekdays, if that is how they are spaced."""
    apart = np.sort(np.diff(times)[goes_on]) if goes_on.any() else np.ones(1)
    unit, step = "second" if is_dated else "number", float(apart[(len(apart) - 1) // 2])
    is_monthly = step >= 28 * dates.DAY and abs(step / MONTH - round(step / MONTH)) < 0.1
    if is_dated and is_monthly and np.any(apart % (7 * dates.DAY)) and np.any(apart % step):
        unit, step = "month", round(step / MONTH)
    elif is_dated and step == dates.DAY and dates.weekdays(times).max() < 5:
        unit, step = "weekday", 1
    return windowing._replace(unit=unit, step=step)


def _positions(times: np.ndarray, windowing: Windowing) -> np.ndarray:
    """The times in steps. With weekdays, a Saturday or Sunday lies between two of them."""
    if windowing.unit == "weekday":
        return (times // dates.DAY + 3) // 7 * 5 + np.minimum(dates.weekdays(times), 4.5)
    return times / (windowing.step * (MONTH if windowing.unit == "month" else 1))


def _later(times: np.ndarray, steps: np.ndarray, windowing: Windowing) -> np.ndarray:
    if windowing.unit not in ("month", "weekday"):
        return times + steps * windowing.step
    days = (times // dates.DAY).astype("M8[D]")
    if windowing.unit == "weekday":
        later = np.busday_offset(days, steps, roll="backward")
    else:  # the same day of the month, or the last one
        month = days.astype("M8[M]")
        target = month + (steps * int(windowing.step)).astype("m8[M]")
        last = (target + np.timedelta64(1, "M")).astype("M8[D]") - np.timedelta64(1, "D")
        is_last = (days + np.timedelta64(1, "D")).astype("M8[M]") > month
        later = np.where(is_last, last, np.minimum(target + (days - month), last))
    return times + (later - days) / np.timedelta64(1, "s")


def step_in_words(windowing: Windowing) -> str:
    unit, step = windowing.unit, windowing.step
    if unit == "second":
        sizes = {"day": dates.DAY, "hour": 3600, "minute": 60}
        unit = next((name for name, size in sizes.items() if step % size == 0), unit)
        step /= sizes.get(unit, 1)
    return f"{step:g}" if unit == "number" else f"{step:g} {unit}{'s' * (step != 1)}"

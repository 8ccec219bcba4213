"""Tables that are in memory: DataFrames, dicts of columns, and rows as dicts or lists."""

from __future__ import annotations

import datetime
import numbers
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np

from neonish.data.cells import Numbers, number_cell
from neonish.data.files import tidy
from neonish.data.source import Heading
from neonish.data.tables import Table

NAME = Path("the frame")
#: Up to this many rows, converting a frame to Python objects is faster than to arrays.
_FEW_ROWS = 16


def is_frame(data: Any) -> bool:
    """A DataFrame, a dict of columns or of one row's values, or a list of such rows."""
    if isinstance(data, list):
        return bool(data) and isinstance(data[0], Mapping)
    return isinstance(data, Mapping) or hasattr(type(data), "columns")


def row_by_name(data: Any) -> Any:
    """A named tuple or a pandas row, `frame.iloc[0]`, as a dict, whose order does not count.

    Anything else is returned as it is.
    """
    if hasattr(type(data), "_asdict"):
        return data._asdict()
    is_row = _is_series(data) and all(isinstance(key, str) for key in data.index)
    return data.to_dict() if is_row else data


def column_as_frame(data: Any) -> Any:
    """A pandas Series as a frame of one column. Anything else is returned as it is."""
    return data.to_frame(data.name or "value") if _is_series(data) else data


def _is_series(data: Any) -> bool:
    return hasattr(type(data), "iloc") and data.ndim == 1


def frame_table(frame: Any, like: Heading | None = None, time: str | None = None) -> Table:
    """The table that `frame` would be if it were saved. A 2-D array has no header.

    Args:
        like: the heading of the training table.
        time: the name of a column, which in pandas may be the index.
    """
    like = like or Heading()
    given, categorical = _columns_of(frame, like, time)
    keys = list(given)
    names = [tidy(str(key)) for key in keys]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"{NAME} has two columns called {twice!r}")
    columns = [_cells(name, values) for name, values in zip(names, given.values(), strict=True)]
    if not columns or not len(columns[0]):
        raise ValueError(f"{NAME} is empty")
    for name, cells in zip(names, columns, strict=True):
        if len(cells) != len(columns[0]):
            raise ValueError(
                f"{NAME} has {len(columns[0]):,} rows in column {names[0]!r}, and {len(cells):,} "
                f"in {name!r}"
            )
    is_numbered = keys == list(range(len(keys))) and not set(like.inputs) <= set(names)
    table = Table(NAME, names, not is_numbered, columns, range(len(columns[0])), ",", "row")
    table.categorical = {keys.index(key) for key in categorical}
    return table


def _columns_of(frame: Any, like: Heading, time: str | None) -> tuple[Mapping[Any, Any], list[Any]]:
    """Each column's values, and the columns whose type says that they are categories."""
    if isinstance(frame, np.ndarray):
        return dict(enumerate(frame.T)), []
    if isinstance(frame, list):
        return _transposed(frame, like), []
    if isinstance(frame, Mapping):
        is_row = not any(map(_is_column, frame.values()))
        return {k: v if _is_column(v) and not is_row else [v] for k, v in frame.items()}, []
    is_pandas = hasattr(frame, "iloc")
    if is_pandas and time and time not in frame.columns:
        if time in frame.index.names:
            frame = frame.reset_index(time)
        elif hasattr(frame.index, "quarter") and frame.index.name is None:
            frame = frame.reset_index(names=time)
    if is_pandas and like.inputs and 0 < len(frame) <= _FEW_ROWS and frame.columns.is_unique:
        return dict(zip(frame.columns.tolist(), frame.to_numpy(object).T.tolist(), strict=True)), []
    return _typed_columns(frame, is_small=bool(like.inputs))


def _typed_columns(frame: Any, is_small: bool) -> tuple[dict[Any, Any], list[Any]]:
    import narwhals as nw  # imported late, since it takes 0.1 s and files do not need it

    frame = nw.from_native(frame)
    frame = frame.collect() if isinstance(frame, nw.LazyFrame) else frame
    if is_small and len(frame) <= _FEW_ROWS:
        return frame.to_dict(as_series=False), []
    columns, categorical = {}, []
    for series in frame.iter_columns():
        dtype = series.dtype
        if isinstance(dtype, (nw.Categorical, nw.Enum)):
            categorical.append(series.name)
        if isinstance(dtype, nw.Datetime) and dtype.time_zone:
            series = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        has_array = dtype.is_float() or isinstance(dtype, (nw.Datetime, nw.Date))
        has_array |= dtype.is_integer() and not series.null_count()  # floats would round long ids
        columns[series.name] = series.to_numpy() if has_array else series.to_list()
    return columns, categorical


def _transposed(rows: list[Any], like: Heading) -> dict[Any, list[Any]]:
    """A row may lack a key, unless that is an input of a trained model."""
    if strays := [row for row in rows if not isinstance(row, Mapping)]:
        raise ValueError(f"the rows are dicts, but one is {strays[0]!r:.60}")
    keys = dict.fromkeys(key for row in rows for key in row)
    for number, row in enumerate(rows):
        if len(row) < len(keys) and (lost := [k for k in like.inputs if k in keys.keys() - row]):
            raise ValueError(
                f"{NAME}, row {number} has no column {lost[0]!r}; give None for a missing value"
            )
    return {key: [row.get(key) for row in rows] for key in keys}


def _is_column(value: Any) -> bool:
    is_sized = hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0
    return is_sized and not isinstance(value, (str, bytes, Mapping))


def _cells(name: str, values: Iterable[Any]) -> Sequence[str]:
    if hasattr(values, "to_list"):  # a Series
        values = values.to_list()
    if isinstance(values, np.ndarray) and values.ndim == 1:
        if values.dtype.kind in "iuf":
            return Numbers(values.copy())
        if values.dtype.kind == "M":
            cells = np.datetime_as_string(values.astype("M8[us]"), "auto")
            return np.where(np.isnat(values), "", cells).tolist()
    values = list(values)
    kinds = set(map(type, values))
    if kinds <= {float, type(None)} or kinds == {int}:
        array = np.array(values, None if int in kinds else float)
        if array.dtype.kind in "if" and (array.dtype.kind == "i" or int not in kinds):
            return Numbers(array)
    try:
        return list(map(tidy if kinds == {str} else _cell, values))
    except TypeError as error:
        raise ValueError(f"{NAME}, column {name!r}: {error}") from None


def _cell(value: Any) -> str:
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return ""
    if isinstance(value, (datetime.timedelta, np.timedelta64)):
        value = np.timedelta64(value, "us") / np.timedelta64(1, "s")
    if isinstance(value, (str, np.bool_, numbers.Integral)):
        return tidy(str(value))
    if isinstance(value, (numbers.Real, Decimal)):
        return number_cell(float(value))
    if isinstance(value, np.datetime64) and np.isnat(value):
        return ""
    if hasattr(value, "__len__"):
        raise TypeError(f"a cell holds one number, word or date, not {value!r:.60}")
    return tidy(str(value))

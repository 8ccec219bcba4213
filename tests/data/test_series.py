"""Windows and horizons from a table with a column of times."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from neonish.data import DataWarning, limits, load, read_inputs
from tests.data.samples import everything

pytestmark = pytest.mark.filterwarnings("error")
WEEKS = pd.date_range("2024-01-01", periods=40, freq="7D")
COUNTS = pd.DataFrame({"day": WEEKS, "units": np.arange(40.0)})
SHAPE = {"time": "day", "label": "units", "window": 5, "horizon": 3, "standardize": "none"}


def series(frame, **options):
    return load(frame, **SHAPE | options)


def test_a_window_is_followed_by_its_horizon_whatever_the_order_of_rows(tmp_path):
    COUNTS.sample(frac=1, random_state=0).to_csv(tmp_path / "t.csv", index=False)
    data = series(tmp_path / "t.csv", validation=0)
    x, t = everything(data.train)
    assert (data.kind, data.classes, data.shape) == ("sequence", None, (5, 1))
    assert_array_equal(np.hstack([x[..., 0], t]), np.arange(33)[:, None] + np.arange(8))


def test_nothing_of_the_held_out_time_reaches_training():
    data = series(COUNTS)
    (x, t), (_, held) = everything(data.train), everything(data.validation)
    assert max(x.max(), t.max()) + 1 == held.min() and held.max() == 39 and len(held) == 7
    changed = COUNTS.assign(units=COUNTS.units.where(COUNTS.units < held.min(), 1e6))
    fitted = [series(frame, standardize=None).preprocessing for frame in (COUNTS, changed)]
    assert fitted[0] == fitted[1]


def test_the_boundary_moves_on_as_a_series_grows_and_never_back():
    def first_held(frame, **options):
        return everything(series(frame, **options).validation)[1].min()

    known = series(COUNTS[:35]).metadata
    assert first_held(COUNTS, like=known) == first_held(COUNTS) > first_held(COUNTS[:35])
    assert first_held(COUNTS[:33], like=known) == first_held(COUNTS[:35]) > first_held(COUNTS[:33])


@pytest.mark.parametrize("cached", [0, limits.CACHED_BYTES])
@pytest.mark.parametrize("gap", ["row", "value"])
def test_a_gap_takes_the_value_before_it_and_is_never_a_target(monkeypatch, gap, cached):
    monkeypatch.setattr(limits, "CACHED_BYTES", cached)
    frame = COUNTS.drop(10) if gap == "row" else COUNTS.replace(10.0, np.nan)
    with pytest.warns(DataWarning, match="left out 3 of 33 windows"):
        x, t = everything(series(frame, validation=0).train)
    assert 10 not in t and (np.diff(t) == 1).all()
    assert x[t[:, 0] == 12][0].T.tolist() == [[7, 8, 9, 9, 11], [0, 0, 0, 1, 0]]


@pytest.mark.parametrize(
    "times",
    [
        *(
            pd.date_range("2023-01-01", periods=43, freq=f)
            for f in ["MS", "ME", "QS", "YE", "B", "28D", "90min"]
        ),
        pd.date_range("2024-03-30", periods=43, freq="h", tz="Europe/Berlin"),
        np.arange(1980, 2023),
    ],
    ids=lambda times: str(getattr(times, "freqstr", "years")),
)
def test_calendar_steps_are_regular(times):
    frame = pd.DataFrame({"day": times[:40], "units": np.arange(40.0)})
    data = series(frame, validation=0)
    assert data.train.ndata == 33
    expected = times.tz_convert(None) if getattr(times, "tz", None) else times
    assert_array_equal(read_inputs(data.preprocessing, frame)._times, [np.asarray(expected[40:])])


@pytest.mark.parametrize(
    "frame",
    [
        COUNTS.set_index("day"),
        COUNTS.set_index("day").rename_axis(None),
        COUNTS.assign(day=WEEKS.strftime("%Y%m%d").astype(int)),
        COUNTS.assign(day=WEEKS.strftime("%d/%m/%Y")),
    ],
)
def test_times_may_be_an_index_or_be_spelled_otherwise(frame):
    data = series(frame)
    assert data.metadata["split"]["start"] == series(COUNTS).metadata["split"]["start"]
    assert everything(read_inputs(data.preprocessing, frame[-5:]))[0].ravel()[-1] == 39


def test_no_window_spans_two_series_and_all_split_at_one_time():
    shops = [COUNTS.assign(shop=name, units=COUNTS.units + n) for name, n in (("a", 0), ("b", 100))]
    frame = pd.concat(shops).sort_values("day", kind="stable")
    with pytest.raises(ValueError, match=r"row 1, column 'day'.*same time as.*row 0.*--group"):
        series(frame)
    data = series(frame, group="shop")
    x, t = everything(data.train)
    assert (np.diff(np.hstack([x[..., 0], t])) == 1).all()
    assert (t % 100).max() + 1 == (everything(data.validation)[1] % 100).min()
    assert load(frame, like=data.metadata).validation.ndata == data.validation.ndata
    latest = read_inputs(data.preprocessing, frame)
    assert latest.names == ["a", "b"] and everything(latest)[0][:, -1, 0].tolist() == [39, 139]


def test_other_columns_are_seen_only_in_the_past():
    frame = COUNTS.assign(price=-COUNTS.units, sale=["yes", "no"] * 20)
    x, t = everything(series(frame, validation=0).train)
    assert x[0].T.tolist() == [[0, 1, 2, 3, 4], [0, -1, -2, -3, -4], [1, 0, 1, 0, 1]]
    t = everything(series(frame, label=["units", "price"], validation=0).train)[1]
    assert t[0].tolist() == [5, -5, 6, -6, 7, -7]


@pytest.mark.parametrize(
    "frame, options, message",
    [
        (COUNTS[:7], {}, "has 7 steps.*needs 8"),
        (COUNTS[:9], {}, "too short to hold out"),
        (COUNTS, {"window": None}, "needs its column of times, --time, and a --window"),
        (COUNTS, {"regression": False}, "no classes"),
        (COUNTS.replace(WEEKS[9], WEEKS[9] + pd.Timedelta("3D")), {}, "row 9.*steps of 7 days"),
        (COUNTS.replace(WEEKS[39], WEEKS[39] + pd.Timedelta("7000D")), {}, "row 39.*1,001 steps"),
        (COUNTS.replace(WEEKS[9], pd.NaT), {}, "row 9, column 'day': the cell is empty"),
    ],
)
def test_what_is_no_regular_series_is_refused(frame, options, message):
    with pytest.raises(ValueError, match=message):
        series(frame, **options)


def test_a_forecast_needs_a_whole_window_of_the_same_step():
    stored = series(COUNTS).preprocessing
    placeholders = COUNTS.assign(units=COUNTS.units.where(COUNTS.units < 38))
    assert read_inputs(stored, placeholders)._times[0, 0] == WEEKS[38]
    for frame, message in (
        (COUNTS[:4], "has 4 steps, and the model needs the latest 5"),
        (COUNTS[::3], "gaps in more than half"),
        (COUNTS.assign(day=pd.date_range("2024", periods=40)), "no whole number of steps"),
        (COUNTS[["units"]], "no column 'day'"),
    ):
        with pytest.raises(ValueError, match=message):
            read_inputs(stored, frame)

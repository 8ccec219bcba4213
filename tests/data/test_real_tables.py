"""Tables as people have them: with gaps, dates, booleans and many categories, and as frames."""

import datetime as dt
import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from neonish.data import DataWarning, dates, load, read_inputs
from tests.data.samples import PLAIN, allocating_under, everything

pytestmark = pytest.mark.filterwarnings("error")


def table(folder, text):
    (folder / "t.csv").write_text(text)
    return folder / "t.csv"


def features(cells, folder=None, **options):
    """Of one column: from a file if there is a folder for it, and else from a dict."""
    labels = ["uv"[i % 2] for i in range(len(cells))]
    data = {"a": cells, "label": labels}
    if folder:
        data = table(folder, "a;label\n" + "".join(map("{};{}\n".format, cells, labels)))
    return everything(load(data, **PLAIN | options).train)[0]


@pytest.mark.parametrize("gap", ["", "NA", "n/a", "NaN", "?", "-", "NULL", "#N/A"])
def test_a_missing_number_is_the_median_with_an_indicator(tmp_path, gap):
    assert features([1, gap, 2, 90], tmp_path).tolist() == [[1, 0], [2, 1], [2, 0], [90, 0]]


@pytest.mark.parametrize("gap", [None, np.nan, pd.NA, pd.NaT])
def test_a_missing_category_has_an_indicator(gap):
    found = features(["x", "x", gap, "y", "y"])
    assert found.tolist() == [[1, 0, 0], [1, 0, 0], [0, 0, 1], [0, 1, 0], [0, 1, 0]]


def test_only_training_rows_decide_what_is_filled_in():
    values = np.random.RandomState(0).lognormal(size=60)
    data = load({"a": values, "label": np.arange(60) % 2}, standardize="none")
    with pytest.warns(DataWarning, match="filled in missing values of 'a'"):
        filled = everything(read_inputs(data.preprocessing, {"a": None}))[0].item()
    assert filled == pytest.approx(np.median(everything(data.train)[0]))
    assert filled != pytest.approx(np.median(values))


def test_a_column_without_values_is_left_out(tmp_path):
    with pytest.warns(DataWarning, match=r"'b' \(no values\)"):
        assert load(table(tmp_path, "a,b,label\n1,,u\n2,NA,v\n"), **PLAIN).shape == (1,)


def test_rows_of_units_and_subtotals_are_no_samples_with_gaps(tmp_path):
    rows = "shop,size,sales\n,m2,\nx,,1.5\nx,2,2.5\nx,3,5\n"
    with pytest.warns(DataWarning, match="line 2: left out a row of units"):
        assert load(table(tmp_path, rows), label="sales", **PLAIN).train.ndata == 3
    rows = "shop,size,sales\nx,1,1.5\nx,2,2.5\nSubtotal,,4\ny,3,5\n"
    with pytest.raises(ValueError, match="line 4, column 'shop': delete this row of totals"):
        load(table(tmp_path, rows), label="sales", **PLAIN)


def test_words_below_many_gaps_are_categories():
    assert features([None] * 300 + ["x", "x"]).shape == (302, 2)


@pytest.mark.parametrize("cells", [["yes", "No"], ["TRUE", "false"], ["Y", "N"], [True, False]])
def test_booleans_are_one_feature_in_any_spelling(cells):
    stored = load({"a": cells, "label": ["u", "v"]}, **PLAIN).preprocessing
    new = {"a": [True, "no", 1, "Yes", np.False_]}
    assert everything(read_inputs(stored, new))[0].ravel().tolist() == [1, 0, 1, 1, 0]
    with pytest.raises(ValueError, match="row 0, column 'a': 'maybe' is neither true nor false"):
        read_inputs(stored, {"a": "maybe"})


@pytest.mark.parametrize(
    "cell, order, expected",
    [
        *(
            (cell, order, "2024-03-05")
            for cell, order in [
                *((cell, None) for cell in ("2024-03-05", "2024/3/5", "5 Mar 2024", "05-Mar-24")),
                *((cell, None) for cell in ("March 5th, 2024", "Tue, 5 March 2024", "20240305")),
                *(("5/3/2024", "dmy"), ("3/5/24", "mdy"), ("24-03-05", "ymd")),
            ]
        ),
        ("2024-03-05T14:30:15.5Z", None, "2024-03-05T14:30:15.5"),
        ("2024-03-05 14:30-03:30", None, "2024-03-05T18:00"),
        ("2024-03-05 14:30-00:30", None, "2024-03-05T15:00"),
        ("3/5/2024 12:10 AM", "mdy", "2024-03-05T00:10"),
        *((cell, None, "2024-04-01") for cell in ("2024-04", "2024Q2", "Apr 2024", "04/2024")),
    ],
)
def test_dates_as_people_write_them(cell, order, expected):
    assert dates.as_datetimes(np.array([dates.seconds(cell, order)])) == np.datetime64(expected)


@pytest.mark.parametrize(
    "cells, options, days",
    [
        (["01/02/1970", "03/02/1970"], {"date_order": "dmy"}, [31, 33]),
        (["01/02/1970", "01/04/1970"], {"date_order": "mdy"}, [1, 3]),
        (["12/02/1970", "13/02/1970"], {}, [42, 43]),
        (["01.02.1970", "03.02.1970"], {}, [31, 33]),
    ],
)
def test_the_order_of_day_and_month_is_shown_or_given(tmp_path, cells, options, days):
    assert features(cells, tmp_path, **options).ravel().tolist() == days


@pytest.mark.parametrize(
    "cells, message",
    [
        (["01/02/2024", "03/02/2024"], "line 2, column 'a'.*day or the month.*--date-order"),
        (["13/02/2024", "02/14/2024"], "line 3, column 'a'.*not a date in the order dmy"),
        (["2024-02-01", "2024-02-02", "2024-02-30"], "line 4, column 'a'.*not a date"),
    ],
)
def test_doubtful_dates_are_refused_by_column(tmp_path, cells, message):
    with pytest.raises(ValueError, match=message):
        features(cells, tmp_path)


def test_new_dates_keep_the_order_of_the_training_table():
    stored = load({"a": ["12/02/1970", "13/02/1970"], "label": [0, 1]}, **PLAIN).preprocessing
    for new in ("01/02/1970", dt.date(1970, 2, 1), pd.Timestamp("1970-02-01 01:00+01:00")):
        assert everything(read_inputs(stored, {"a": new}))[0].tolist() == [[31]]


def test_a_date_gives_the_cycles_that_training_went_round():
    times = pd.date_range("2024-01-01", periods=800, freq="12h")  # a Monday
    x = features(times)
    assert x.shape[1] == 1 + 2 + 7 + 2 and features(times[:40:2]).shape[1] == 1 + 7
    assert_array_equal(x[:, 3:10].argmax(1), times.day_of_week)
    assert_allclose(x[:2, 10:], [[0, 1], [0, -1]], atol=1e-6)


def test_codes_are_categories_by_type_name_or_option():
    codes, labels = [10115, 80331] * 2, ["u", "u", "v", "v"]
    assert features(codes).shape == (4, 1)
    for data in (
        load({"zip": codes, "label": labels}, categorical="zip", **PLAIN),
        load({"shop_id": codes, "label": labels}, **PLAIN),
        load(pd.DataFrame({"zip": pd.Categorical(codes), "label": labels}), **PLAIN),
    ):
        assert everything(data.train)[0].tolist() == [[1, 0], [0, 1]] * 2


def test_a_code_that_pandas_wrote_as_a_float_is_the_same_category(tmp_path):
    rows = "shop_id,label\n" + "7.0,u\n7.0,v\n8.0,u\n8.0,v\n,u\n" * 2
    stored = load(table(tmp_path, rows), categorical="shop_id", **PLAIN).preprocessing
    assert everything(read_inputs(stored, {"shop_id": 8}))[0].tolist() == [[0, 1, 0]]


def test_a_model_keeps_its_split_without_the_options_that_read_its_table():
    days = [f"{i % 12 + 1}/{i % 7 + 1}/2024" for i in range(80)]
    frame = {"zip": np.arange(80) % 5, "day": days, "label": np.arange(80) % 2}
    data = load(frame, categorical="zip", date_order="mdy")
    again = load(frame, like=data.metadata)
    assert_array_equal(everything(again.validation)[0], everything(data.validation)[0])


def test_ids_that_settle_the_label_are_left_out():
    ids = np.arange(120) // 4
    frame = {"patient_id": ids, "a": np.arange(120) % 7, "label": ids % 2}
    with pytest.warns(DataWarning, match=r"'patient_id' \(ids with one label each"):
        assert load(frame).shape == (1,)


def test_many_categories_are_ids_that_are_not_scaled():
    frame = {"town": [f"t{i % 5000:04}" for i in range(10_000)], "a": np.arange(10_000) % 7}
    with allocating_under(30_000_000):
        data = load(frame | {"label": np.arange(10_000) % 3}, validation=0)
    assert (data.shape, data.id_counts) == ((2,), [5001])
    with pytest.warns(DataWarning, match="'town' count as unknown"):
        new = read_inputs(data.preprocessing, {"town": ["t0000", "t4999", "Oz"], "a": [1] * 3})
    assert everything(new)[0][:, 1].tolist() == [1, 5000, 0]


PEOPLE = {
    "age": [None if i % 9 == 0 else 20 + i for i in range(40)],
    "income": [None if i % 7 == 0 else i * 1.25 for i in range(40)],
    "member": [None if i % 11 == 0 else i % 3 == 0 for i in range(40)],
    "city": [None if i % 13 == 0 else ("Oslo", "Rome")[i % 2] for i in range(40)],
    "since": [None if i == 5 else dt.date(2024, 1, 1) + dt.timedelta(11 * i) for i in range(40)],
    "churned": [("no", "yes")[i % 5 < 2] for i in range(40)],
}
FRAMES = {
    "dict": lambda: PEOPLE,
    "rows": lambda: pl.DataFrame(PEOPLE).to_dicts(),
    "series": lambda: dict(pd.DataFrame(PEOPLE)),
    "pandas": lambda: pd.DataFrame(PEOPLE, index=range(40, 0, -1)),
    "nullable": lambda: pd.DataFrame(PEOPLE).convert_dtypes(),
    "typed": lambda: pd.DataFrame(PEOPLE).astype(
        {"city": "category", "churned": "category", "since": "datetime64[ns]", "income": "float32"}
    ),
    "polars": lambda: pl.DataFrame(PEOPLE),
    "lazy": lambda: pl.LazyFrame(PEOPLE).cast({"city": pl.Categorical, "age": pl.UInt8}),
}


@pytest.mark.parametrize("form", FRAMES)
def test_a_frame_loads_and_splits_like_its_file(tmp_path, form):
    pl.DataFrame(PEOPLE).write_csv(tmp_path / "t.csv")
    saved, data = load(tmp_path / "t.csv", label="churned"), load(FRAMES[form](), label="churned")
    assert data.classes == ["no", "yes"] and data.shape == (1 + 1 + 1 + 2 + 3 + 5,)
    for part in ("train", "validation"):
        for own, theirs in zip(*(everything(getattr(d, part)) for d in (data, saved)), strict=True):
            assert_array_equal(own, theirs)
    stored = json.loads(json.dumps(saved.preprocessing, allow_nan=False, sort_keys=True))
    whole = everything(read_inputs(stored, tmp_path / "t.csv"))[0]
    assert_array_equal(everything(read_inputs(stored, frame := FRAMES[form]()))[0], whole)
    if hasattr(frame, "head"):
        assert_array_equal(everything(read_inputs(stored, frame.head(6)))[0], whole[:6])


@pytest.mark.parametrize(
    "frame, message",
    [
        ({"a": [1, 2], "label": [0]}, "2 rows in column 'a', and 1 in 'label'"),
        ({"a": [], "label": []}, "is empty"),
        ({"a": [[1], [2]], "label": [0, 1]}, "column 'a': a cell holds one"),
        ({"a": [1, np.inf], "label": [0, 1]}, "row 1, column 'a': 'inf' is not a number"),
        ({"a": [1, 2, 3], "label": ["u", None, "v"]}, "row 1, column 'label': the cell is empty"),
        (pd.DataFrame([[1, 2, 0]], columns=["a", "a", "label"]), "'a'"),
    ],
)
def test_a_bad_frame_is_refused_by_column(frame, message):
    with pytest.raises(ValueError, match=message):
        load(frame, **PLAIN)


def test_named_fractions_and_several_labels_are_real_targets():
    frame = {"a": [1, 2], "price": [100.5, 300.5], "rooms": [1, 3]}
    assert load(frame, label="price", **PLAIN).classes is None
    data = load(frame, label=["rooms", "price"], **PLAIN)
    assert everything(data.train)[1].tolist() == [[1, 100.5], [3, 300.5]]
    assert data.preprocessing["target_std"] == [1, 100] and data.shape == (1,)


@pytest.mark.parametrize("change", [{"kind": 7, "x": 1}, {"kind": "date", "date_parts": ["moon"]}])
def test_a_damaged_description_is_refused(change):
    stored = load({"a": [1, 2], "label": [0, 1]}, **PLAIN).preprocessing
    with pytest.raises(ValueError, match="stored preprocessing is damaged"):
        read_inputs(stored | {"holds": [change]}, {"a": 1})

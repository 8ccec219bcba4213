"""Validation data is held out: from copies, across a resume, and from columns that give it away."""

import json
import shutil

import numpy as np
import pytest

from neonish.data import DataWarning, load
from neonish.layers import Affine, GeneralizedCost
from neonish.models import Model
from neonish.optimizers import Adam
from neonish.transforms import CrossEntropyMulti, Softmax
from tests.data.samples import everything, photos

X = np.random.RandomState(0).randn(400, 3).round(3)
ROWS = [f"{a},{b},{c},{'xyz'[i % 3]}" for i, (a, b, c) in enumerate(X)]


def table(folder, rows, header="a,b,c,label", name="t.csv"):
    (folder / name).write_text("\n".join([header, *rows]) + "\n")
    return folder / name


def samples(part):
    x = everything(part)[0]
    return {row.tobytes() for row in getattr(x, "values", x)}


def copied_rows(folder):
    respelled = [row.replace(",", "0,", 1) for row in ROWS[:50]]
    rows = [f"{i},{row}" for i, row in enumerate(ROWS[:50] * 2 + respelled)]
    return table(folder, rows, "id,a,b,c,label")


def copied_texts(folder):
    texts = [f"word{i} word{(i + 1) % 50} word{(i + 2) % 50},{i % 2}" for i in range(50)]
    return table(folder, texts * 2 + [text.upper() for text in texts], "text,label")


def copied_files(folder):
    for path in list(photos(folder, 25).rglob("*.png")):
        for prefix in "ab":
            shutil.copy(path, path.with_name(prefix + path.name))
    return folder


def copied_arrays(folder):
    np.savez(folder / "d.npz", x=np.tile(X[:50], (3, 1)), y=np.arange(150) % 2)
    return folder / "d.npz"


def copies_in_two_groups(folder):
    return table(folder, [f"{i},{row}" for i, row in enumerate(ROWS[:50] * 3)], "who,a,b,c,label")


@pytest.mark.filterwarnings("ignore:.*left out 'id'")
@pytest.mark.parametrize(
    "write", [copied_rows, copied_texts, copied_files, copied_arrays, copies_in_two_groups]
)
def test_copies_stay_on_one_side(tmp_path, write):
    data = load(write(tmp_path), group="who" if write is copies_in_two_groups else None)
    assert not samples(data.train) & samples(data.validation)
    assert (data.train.ndata, data.validation.ndata) == (120, 30)


def test_rows_that_must_repeat_are_no_copies(tmp_path):
    rows = [f"{'fm'[i % 2]},{i % 3},{i % 5 == 0}" for i in range(300)]
    data = load(table(tmp_path, rows, "sex,deck,label"))
    assert len(samples(data.train)) == 6 and data.validation.ndata == 60


def test_copies_of_training_samples_leave_a_given_part(tmp_path):
    table(tmp_path, ROWS[:100], name="train.csv")
    table(tmp_path, ROWS[97:120], name="test.csv")
    table(tmp_path, ROWS[:5], name="val.csv")
    with pytest.warns(DataWarning, match="left out (3 of 23 test|5 of 5 validation) samples"):
        data = load(tmp_path)
    assert (data.train.ndata, data.validation.ndata, data.test.ndata) == (90, 10, 20)
    assert not set(samples(data.train)) & {*samples(data.test), *samples(data.validation)}


CHANGES = {
    "added": ROWS,
    "removed": ROWS[40:300:2],
    "reordered": ROWS[299::-1],
    "relabelled": [row[:-1] + "xy"[i % 2] for i, row in enumerate(ROWS[:300])],
    "copied": ROWS[:300] + ROWS[:100],
}


@pytest.mark.parametrize("change", CHANGES)
def test_samples_keep_their_side_when_the_table_changes(tmp_path, change):
    first = load(table(tmp_path, ROWS[:300]), validation=0.3, split_seed=5)
    record = json.loads(json.dumps(first.metadata))
    assert len(record["split"]["exceptions"]) < 30
    second = load(table(tmp_path, CHANGES[change]), like=record)
    assert not samples(second.validation) & samples(first.train)
    assert not samples(second.train) & samples(first.validation)
    assert second.validation.ndata / len(CHANGES[change]) == pytest.approx(0.3, abs=0.07)
    third = load(table(tmp_path, ROWS[:300]), like=second.metadata)
    assert samples(third.validation) == samples(first.validation)


def test_a_group_keeps_its_side_when_it_grows(tmp_path):
    rows = [f"p{i % 40},{row}" for i, row in enumerate(ROWS)]
    first = load(table(tmp_path, rows[:200], "who,a,b,c,label"), group="who")
    second = load(table(tmp_path, rows, "who,a,b,c,label"), group="who", like=first.metadata)
    assert samples(first.validation) < samples(second.validation)
    assert second.validation.ndata == 2 * first.validation.ndata


def test_another_split_is_refused_for_the_same_samples_only(tmp_path):
    record = load(table(tmp_path, ROWS[:200])).metadata
    for options in ({"validation": 0.5}, {"split_seed": 1}):
        with pytest.raises(ValueError, match=r"--validation 0.2, --split-seed 0 and no --group"):
            load(tmp_path / "t.csv", like=record, **options)
    assert load(tmp_path / "t.csv", like=record, validation=0).train.ndata == 200
    assert load(table(tmp_path, ROWS[200:]), like=record, validation=0.5).validation.ndata == 100


def test_a_script_that_resumes_keeps_its_split(cpu, tmp_path):
    first = load(table(tmp_path, ROWS[:300]), split_seed=3)
    model = Model([Affine(3, activation=Softmax())])
    model.fit(first.train, GeneralizedCost(CrossEntropyMulti()), Adam(), 1)
    second = load(table(tmp_path, ROWS[299::-1]))
    model.fit(second.train, num_epochs=2)
    held = [model.get_outputs(data.validation) for data in (first, second)]
    np.testing.assert_allclose(held[0], held[1][::-1], atol=1e-6)


def columns(tmp_path, name, cell, label=lambda i: i // 50, **options):
    rows = [f"{cell(i)},{X[i, 0]},{X[i, 1]},{label(i)}" for i in range(100)]
    return load(table(tmp_path, rows, f"{name},a,b,label"), **options).preprocessing["columns"]


@pytest.mark.parametrize(
    "name, cell, why",
    [
        *((name, lambda i: 3 * i + 7, "ids") for name in ("Id", "PassengerId", "user_id", "S.No")),
        ("Unnamed: 0", str, "ids"),
        ("uuid", lambda i: f"f{i}e", "ids"),
        ("Zeile", lambda i: i + 1, "row numbers"),
        ("label_name", lambda i: ("cat", "dog")[i // 50], "the labels of 'label'"),
        ("code", lambda i: 7 - i // 50, "the labels of 'label'"),
    ],
)
def test_columns_that_give_the_label_away_are_left_out_by_name(tmp_path, name, cell, why):
    with pytest.warns(DataWarning, match=rf"left out '{name}' \({why}"):
        assert columns(tmp_path, name, cell) == ["a", "b"]
    if name != "uuid":
        assert columns(tmp_path, name, cell, features=[name, "b"]) == [name, "b"]


def test_a_target_in_another_unit_is_left_out(tmp_path):
    with pytest.warns(DataWarning, match="left out 'label_cents'"):
        found = columns(
            tmp_path, "label_cents", lambda i: i * i, lambda i: i * i / 100, regression=True
        )
    assert found == ["a", "b"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "name, cell",
    [
        ("shop_id", lambda i: i % 7),
        ("humid", lambda i: 3 * i),
        ("heat_index", lambda i: 3 * i),
        ("NO", lambda i: X[i, 2]),
        ("strong", lambda i: i // 49),
    ],
)
def test_other_columns_stay(tmp_path, name, cell):
    assert columns(tmp_path, name, cell) == [name, "a", "b"]

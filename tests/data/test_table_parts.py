"""Tables that come in several files, or were joined from several."""

import pytest

from neonish.data import DataWarning, load

ROWS = [(i, i % 3, "ab"[i % 2]) for i in range(20)]
NEW_ROWS = [(x + 20, z, kind) for x, z, kind in ROWS]


def write(path, header, columns, rows=ROWS):
    lines = [",".join(str(row[column]) for column in columns) for row in rows]
    path.write_text("\n".join([header, *lines]).lstrip() + "\n")


@pytest.mark.parametrize(
    ("train", "test", "options"),
    [
        (("x,z,kind", [0, 1, 2]), ("x,z", [0, 1]), {}),
        (("x,label,z", [0, 2, 1]), ("x,z", [0, 1]), {}),
        (("x,kind,z", [0, 2, 1]), ("x,z", [0, 1]), {"label": "kind"}),
        (("x,z,kind", [0, 1, 2]), ("id,x,z", [0, 0, 1]), {}),
        (("", [0, 1, 2]), ("", [0, 1]), {}),
    ],
)
def test_a_test_table_without_the_labels_is_left_out(tmp_path, train, test, options):
    write(tmp_path / "train.csv", *train)
    write(tmp_path / "test.csv", *test)
    with pytest.warns(DataWarning, match="test.csv has no labels"):
        data = load(tmp_path, **options)
    assert data.test is None and data.classes == ["a", "b"]


@pytest.mark.parametrize(
    "test", [("KIND,x,z", [2, 0, 1]), ("x,z,truth", [0, 1, 2]), ("label,x,z", [2, 0, 1])]
)
def test_a_test_table_may_move_or_rename_its_labels(cpu, tmp_path, test):
    write(tmp_path / "train.csv", "x,z,kind", [0, 1, 2])
    write(tmp_path / "test.csv", *test, NEW_ROWS)
    data = load(tmp_path, standardize="none")
    ((x, labels),) = data.test.batches()
    assert data.classes == ["a", "b"] and labels.tolist() == [0, 1] * 10
    assert x.tolist() == [[row[0], row[1]] for row in NEW_ROWS]


def test_a_second_header_is_no_sample_in_a_table_of_words(tmp_path):
    rows = "".join(f"this one is {['good', 'bad'][i % 2]},{'ab'[i % 2]}\n" for i in range(10))
    (tmp_path / "joined.csv").write_text(f"text,label\n{rows}" * 2)
    with pytest.raises(ValueError, match="line 12: the header comes a second time"):
        load(tmp_path / "joined.csv")

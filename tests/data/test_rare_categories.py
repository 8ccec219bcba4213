"""A word that one row of a table holds reaches no model."""

import json

import pytest

from neonish.data import DataWarning, load, read_inputs
from tests.data.samples import everything


@pytest.mark.parametrize("copies", [1, 3])
def test_words_of_one_row_are_unknown_like_new_ones(cpu, tmp_path, copies):
    rows = [f"{i / 2},{['cash', 'card'][i % 2]},{'ab'[i % 3 > 0]}\n" for i in range(30)]
    rows += ["7.25,visa-4111111111111111,a\n", "8.25,Jane Roe,b\n"] * copies
    (tmp_path / "t.csv").write_text("amount,paid,label\n" + "".join(rows))
    data = load(tmp_path / "t.csv", standardize="none")
    assert not any(word in json.dumps(data.metadata) for word in ("visa", "Jane"))
    new = {"amount": [1, 2, 3], "paid": ["cash", "Jane Roe", "cheque"]}
    with pytest.warns(DataWarning, match="categories of 'paid' count as unknown"):
        x = everything(read_inputs(data.preprocessing, new))[0]
    assert x.tolist() == [[1, 0, 1], [2, 0, 0], [3, 0, 0]]

"""Texts through a pretrained model's tokenizer, in batches that are grouped by length."""

import itertools
import json

import numpy as np
import pandas as pd
import pytest

from neonish.data import DataWarning, load, read_inputs
from neonish.data.by_length import cheapest_widths
from tests.finetuning.samples import for_encoder, reviews, words_of

PAIRS = {
    "premise": ["the film was good", "a plot", "so bad"],
    "hypothesis": ["very good", "is quite so bad", "and"],
    "label": ["yes", "no", "no"],
}


def loaded(columns, tokenizer=None, **options):
    options = {"validation": 0, "seed": 0, "batch_size": 8} | options
    return load(columns, tokenizer=tokenizer or for_encoder(), **options)


def texts_in(batches):
    rows = (zip(*x, strict=True) for x, _ in batches)
    return [words_of(ids[1 : length - 1]) for ids, length in itertools.chain(*rows)]


def test_an_epoch_has_each_text_once_with_its_label_and_little_padding():
    columns = reviews(803, longest=60)
    data = loaded(columns)
    epochs = [list(data.train.batches(epoch)) for epoch in (0, 1)]
    for batches in epochs:
        texts, labels = texts_in(batches), np.concatenate([t for _, t in batches])
        assert [len(t) for _, t in batches] == [8] * 100 + [3]
        assert sorted(texts) == sorted(columns["text"])
        assert [data.classes[n] in text for n, text in zip(labels, texts, strict=True)] == [1] * 803
        widths = [x.values.shape[1] for x, _ in batches]
        assert len(set(widths)) <= 12 and abs(np.corrcoef(widths, range(101))[0, 1]) < 0.3
        assert sum(x.values.size for x, _ in batches) < 1.15 * sum(
            x.lengths.sum() for x, _ in batches
        )
    first, second = ({frozenset(texts_in([batch])) for batch in batches} for batches in epochs)
    assert not first & second
    assert texts_in(data.train.batches()) == columns["text"]
    assert columns["text"][data.train.source_row(1, 17)] == texts_in(epochs[1])[17]


def test_the_widths_are_the_cheapest():
    lengths = np.random.RandomState(0).choice([3, 4, 7, 8, 15, 16, 20, 31], 200)

    def cost(widths):
        return np.take(widths, np.searchsorted(widths, lengths)).sum() + 100 * len(widths)

    smaller = np.unique(lengths)[:-1]
    choices = ([*c, 31] for n in range(8) for c in itertools.combinations(smaller, n))
    assert cost(cheapest_widths(lengths, 100)) == min(map(cost, choices))


@pytest.mark.parametrize("size", [2, 3, 9])
def test_a_resumed_epoch_and_the_shares_of_workers_are_the_same_batches(size):
    train = loaded(reviews(50, longest=40)).train
    whole = list(train.batches(2))[3:]
    shards = [train.shard(rank, size).batches(2, start=3) for rank in range(size)]
    for (x, t), *shares in zip(whole, *shards, strict=True):
        assert np.array_equal(np.concatenate([own.values for own, _ in shares]), x.values)
        assert np.array_equal(np.concatenate([own.lengths for own, _ in shares]), x.lengths)
        assert np.array_equal(np.concatenate([own for _, own in shares]), t)


def test_only_a_text_beyond_the_models_limit_is_cut_and_that_is_said():
    columns = {"text": ["good " * 18, "bad " * 19, "so"], "label": [1, 0, 0]}
    with pytest.warns(DataWarning, match="1 of 3 texts were cut to 20 tokens"):
        data = loaded(columns, for_encoder(20))
    ((x, _),) = data.train.batches()
    assert x.lengths.tolist() == [20, 20, 3] and words_of(x.values[1, -2:]) == "bad [SEP]"
    with pytest.warns(DataWarning, match="1 of 1 texts were cut to 20"):
        inputs = read_inputs(data.preprocessing, {"text": "a " * 99})
    assert next(inputs.batches())[0].values.shape == (1, 20)
    with pytest.warns(DataWarning, match="2 of 3 texts were cut to 5"):
        assert loaded(columns, max_length=5).shape == (5,)
    with pytest.raises(ValueError, match="max_length is 21, and the model takes at most 20"):
        loaded(columns, for_encoder(20), max_length=21)
    with pytest.raises(ValueError, match="no room beside the tokenizer's 2 special"):
        loaded(columns, max_length=2)


def test_pairs_have_their_token_types(tmp_path):
    data = loaded(PAIRS)
    (((x, types), _),) = data.train.batches()
    assert words_of(x.values[1, :9]) == "[CLS] a plot [SEP] is quite so bad [SEP]"
    assert types.tolist()[1:] == [[0, 0, 0, 0, 1, 1, 1, 1, 1], [0, 0, 0, 0, 1, 1, 0, 0, 0]]
    assert data.shape == [(9,), (9,)] and loaded(PAIRS, for_encoder(64, False)).shape == (9,)

    stored = json.loads(json.dumps(data.preprocessing))
    pd.DataFrame(PAIRS)[["hypothesis", "premise"]].to_csv(tmp_path / "new.csv", index=False)
    pairs = list(zip(PAIRS["premise"], PAIRS["hypothesis"], strict=True))
    for given in (tmp_path / "new.csv", PAIRS, pairs, np.array(pairs)):
        (((new, new_types), _),) = read_inputs(stored, given).batches()
        assert np.array_equal(new.values[:, :9], x.values)
        assert np.array_equal(new_types[:, :9], types)
    assert read_inputs(stored, pairs[0]).ndata == 1
    with pytest.raises(ValueError, match="no column 'hypothesis'; name the second text"):
        read_inputs(stored, {"premise": ["a"]})
    with pytest.raises(ValueError, match="trained on pairs of texts, and the input has texts"):
        read_inputs(stored, [b"a plot", b"a film"])


def test_a_pair_with_other_names_must_be_named():
    first, second = reviews(9), reviews(9, seed=1)
    columns = {"title": first["text"], "label": first["label"], "body": second["text"]}
    with pytest.raises(ValueError, match="any second with --pair-column: title, body"):
        loaded(columns)
    data = loaded(columns, pair_column="title")
    assert "text from columns 'body', 'title'" in str(data)
    with pytest.raises(ValueError, match="pairs of texts are for a pretrained transformer"):
        load(columns, pair_column="title")
    with pytest.raises(ValueError, match="'title' is both texts"):
        loaded(columns, text_column="title", pair_column="title")


def test_only_a_record_with_a_tokenizer_has_the_new_version():
    columns = reviews(20)
    old = load(columns).preprocessing
    assert old["version"] == 2 and "tokenizer" not in old
    data = loaded(columns, validation=0.25)
    again = load(columns, like=json.loads(json.dumps(data.metadata)), validation=0.25)
    assert data.preprocessing["version"] == 3 and again.metadata == data.metadata
    assert texts_in(again.validation.batches()) == texts_in(data.validation.batches())


def test_data_without_texts_is_refused():
    with pytest.raises(ValueError, match="takes texts, and this data has image samples"):
        loaded("digits")
    with pytest.raises(ValueError, match="name their column with --text-column"):
        loaded({"size": [1.5, 2.5, 4.0], "label": [0, 1, 0]})

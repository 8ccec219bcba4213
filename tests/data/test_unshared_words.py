"""Texts that have no words in common, as names and codes, are read as characters."""

import numpy as np

from neonish.data import load, read_inputs
from neonish.data.vocabulary import UNKNOWN, Vocabulary


def test_codes_keep_their_letters(cpu, tmp_path):
    random = np.random.default_rng(0)
    for name, letters in {"left": "abcd", "right": "wxyz"}.items():
        codes = ("".join(random.choice(list(letters), 12)) for _ in range(40))
        (tmp_path / f"{name}.txt").write_text("\n".join(codes))
    data = load(tmp_path, batch_size=8)
    tokens = data.preprocessing["vocabulary"]
    assert sorted(tokens[2:]) == list("abcdwxyz")
    assert data.shape == (12,)
    (tmp_path / "new.csv").write_text("text\nDab\n")
    ids, _ = next(iter(read_inputs(data.preprocessing, [tmp_path / "new.csv"], batch_size=8)))[0]
    assert [tokens[number] for number in ids.get()[0, :3]] == list("dab")


def test_a_few_shared_words_do_not_hide_it():
    names = ["ann lee", "bob lee", "nora", "leon", "bella", "ron"]
    ids, lengths = Vocabulary.build(names, min_texts=2).encode(["noble"], 5)
    assert lengths == [5]
    assert UNKNOWN not in ids


def test_sentences_stay_words():
    texts = ["a good film", "a bad film", "superb"]
    assert Vocabulary.build(texts, min_texts=2).tokens == ["<pad>", "<unk>", "a", "film"]

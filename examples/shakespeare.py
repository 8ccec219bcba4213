"""The text that the two GPT examples learn from, and how they cut it into samples."""

import gzip
from pathlib import Path

import numpy as np

from neonish.data import ArrayIterator
from neonish.data.download import data_folder
from neonish.data.text import TINY_SHAKESPEARE


def read_text(path=None):
    """A UTF-8 file, which may be gzipped. Without a path, Tiny Shakespeare is downloaded."""
    data = Path(path or TINY_SHAKESPEARE.obtain(data_folder() / "shakespeare")).read_bytes()
    text = (gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data).decode("utf-8-sig")
    return text.replace("\r\n", "\n")


def next_token_data(ids, vocab_size, length, train_windows, test_windows):
    """Iterators over random windows of `ids`, in which each token's label is the next token.

    The last tenth of the text is held out for the second iterator.
    """
    ids, rng = np.asarray(ids, np.int32), np.random.default_rng(0)
    train, test = np.split(ids, [len(ids) * 9 // 10])
    if len(test) <= length:
        raise SystemExit(f"the text has {len(ids)} tokens: too few for windows of {length}")

    def windows(part, count):
        rows = part[rng.integers(len(part) - length, size=(count, 1)) + np.arange(length + 1)]
        return ArrayIterator(rows[:, :-1], rows[:, 1:], nclass=vocab_size)

    return windows(train, train_windows), windows(test, test_windows)

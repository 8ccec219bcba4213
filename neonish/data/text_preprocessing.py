"""neon's functions for lists of token ids. They pad on the left, and give no lengths."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from neonish.aliases import neon_names
from neonish.core.context import find_backend
from neonish.data import limits
from neonish.data.files import open_bytes, reading
from neonish.files import pickles

__all__ = ["clean_string", "get_google_word2vec_W", "get_paddedXY", "pad_data", "pad_sentences"]

Pair = tuple[np.ndarray, np.ndarray]


def clean_string(string: str) -> str:
    """Lower-case ASCII words, with blanks around clitics and `,!?()`, and no other signs."""
    kept = re.sub(r"[^A-Za-z0-9(),!?'`]", " ", string)
    spaced = re.sub(r"[,!?()]", r" \g<0> ", re.sub(r"n't|'(s|ve|re|d|ll)", r" \g<0>", kept))
    return " ".join(spaced.lower().split())


def pad_sentences(
    sentences: Sequence[Sequence[int]],
    sentence_length: int | None = None,
    dtype: Any = np.int32,
    pad_val: float = 0,
) -> np.ndarray:
    """Each sentence's last tokens, at the right end of a row. By default the longest fits."""
    length = max(map(len, sentences), default=0) if sentence_length is None else sentence_length
    rows = np.full((len(sentences), length), pad_val, dtype)
    for row, sentence in zip(rows, sentences, strict=True):
        kept = min(len(sentence), length)
        row[length - kept :] = sentence[len(sentence) - kept :]
    return rows


def get_paddedXY(
    X: Sequence[Sequence[int]],
    y: Any,
    vocab_size: int | None = 20000,
    sentence_length: int | None = 100,
    oov: int | None = 2,
    start: int | None = 1,
    index_from: int = 3,
    seed: int = 113,
    shuffle: bool = True,
) -> Pair:
    """Padded ids, and the labels as (n, 1).

    Ids are raised by `index_from`, and `start` is put first. Those from `vocab_size` on become
    `oov`, or with None are left out.
    """
    if len(X) != len(y):
        raise ValueError(f"there are {len(X)} sentences but {len(y)} labels")
    order = np.random.RandomState(seed).permutation(len(X)) if shuffle else np.arange(len(X))
    sentences: list[Any] = []
    for row in order:
        ids = np.asarray(X[row], np.int64) + index_from
        ids = ids if start is None else np.append(start, ids)
        if vocab_size:
            ids = ids[ids < vocab_size] if oov is None else np.where(ids < vocab_size, ids, oov)
        sentences.append(ids)
    return pad_sentences(sentences, sentence_length), np.asarray(y, np.int32)[order].reshape(-1, 1)


def pad_data(
    path: str | os.PathLike[str],
    vocab_size: int | None = 20000,
    sentence_length: int = 100,
    oov: int | None = 2,
    start: int | None = 1,
    index_from: int = 3,
    seed: int = 113,
    test_split: float = 0.2,
) -> tuple[Pair, Pair, int]:
    """`get_paddedXY` on a pickle of (sentences, labels): for training, for testing, and nclass."""
    stored = pickles.load(path)
    with reading(path, ValueError, TypeError, LookupError):
        sentences, labels = stored
        X, y = get_paddedXY(
            sentences, labels, vocab_size, sentence_length, oov, start, index_from, seed
        )
        middle = int(len(X) * (1 - test_split))
        return (X[:middle], y[:middle]), (X[middle:], y[middle:]), int(y.max()) + 1


def get_google_word2vec_W(
    fname: str | os.PathLike[str],
    vocab: Mapping[Any, int],
    vocab_size: int = 1_000_000,
    index_from: int = 3,
) -> tuple[np.ndarray, int, int]:
    """A table of embeddings from a binary word2vec file, its width, and its number of rows.

    A word, as text or bytes, has the row `vocab[word] + index_from`. Rows that the file has no
    vector for are uniform within 0.25 of 0, from the backend's seed.
    """
    ids = {w.encode() if isinstance(w, str) else w: n + index_from for w, n in vocab.items()}
    rows, backend = min(len(vocab) + index_from, vocab_size), find_backend()
    path = Path(fname).expanduser()
    with reading(path, ValueError), open_bytes(path) as file:
        count, width = map(int, file.readline(100).split())
        limits.check_declared("the table", (rows, width), 8)
        table = (backend.rng if backend else np.random).uniform(-0.25, 0.25, (rows, width))
        for number in range(count):
            word = b"".join(itertools.takewhile(b" ".__ne__, iter(lambda: file.read(1), b"")))
            if len(vector := file.read(4 * width)) != 4 * width:
                raise ValueError(f"it ends after {number:,} of {count:,} words")
            if (row := ids.get(word.lstrip(b"\n"), rows)) < rows:
                table[row] = np.frombuffer(vector, "<f4")
    return table, width, rows


__getattr__ = neon_names(__name__)

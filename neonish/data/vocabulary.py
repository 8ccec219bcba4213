"""Texts as rows of token ids, padded on the right, with their lengths."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from neonish.data import limits
from neonish.data.files import tidy, warn

PADDING, UNKNOWN = 0, 1
_IDEOGRAPHS = "\u3040-\u30ff\u3400-\u9fff"  # written without blanks, so each is a token
# A word may have accents that are stored apart, as Indic scripts do, and apostrophes inside.
_LETTER = rf"(?:[^\W{_IDEOGRAPHS}]|[\u0300-\u036f\u0900-\u0dff])"
_TOKEN = re.compile(rf"{_LETTER}+(?:'{_LETTER}+)*|\S")
_PLAIN_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")


def tokenize(text: str) -> list[str]:
    """Words in lower case, and each other sign by itself."""
    return _TOKEN.findall(tidy(text).lower().translate(_PLAIN_QUOTES))


class Vocabulary:
    """Numbers for tokens. 0 is padding, and 1 stands for every token that is not known."""

    def __init__(self, tokens: Sequence[str]) -> None:
        self.tokens = list(tokens)
        self._ids = {token: number for number, token in enumerate(self.tokens)}

    @classmethod
    def build(cls, texts: Iterable[str], size: int = 30_000) -> Vocabulary:
        """The most frequent tokens of `texts`: `size` at most, with the two special ones."""
        counts = Counter(token for text in texts for token in tokenize(text))
        frequent = sorted(counts, key=lambda token: (-counts[token], token))
        return cls(["<pad>", "<unk>", *frequent[: size - 2]])

    def __len__(self) -> int:
        return len(self.tokens)

    def encode(self, texts: Sequence[str], length: int) -> tuple[np.ndarray, np.ndarray]:
        """int32 ids, (N, length), and lengths, (N,). A longer text keeps its beginning."""
        limits.check_declared("the padded text", (len(texts), length), 4)
        ids = np.full((len(texts), length), PADDING, np.int32)
        lengths = np.empty(len(texts), np.int32)
        for row, text in enumerate(texts):
            tokens = tokenize(text)
            lengths[row] = len(tokens)
            ids[row, : len(tokens)] = [self._ids.get(token, UNKNOWN) for token in tokens[:length]]
        if cut := int((lengths > length).sum()):
            warn(f"{cut:,} of {len(texts):,} texts were cut to their first {length} tokens")
        return ids, np.minimum(lengths, np.int32(length))

"""Texts as rows of token ids, padded on the right, with their lengths."""

from __future__ import annotations

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cache

import numpy as np

from neonish.data import limits
from neonish.data.files import tidy, warn
from neonish.data.ragged import RaggedRows
from neonish.data.rows import Rows

PADDING, UNKNOWN = 0, 1
_UNKNOWN_CHARACTER = "<unk-char>"  # in place of <unk>, it marks a vocabulary of characters
STOCK_PHRASE = 10  # a text with this many copies is not personal, and passes `min_texts`
_IDEOGRAPHS = "\u3040-\u30ff\u3400-\u9fff"  # written without blanks, so each is a token
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]")  # Thai, Lao, Burmese, Khmer
_ASCII_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
# Version 1 of the stored preprocessing knows only the marks of Latin and Indic scripts.
_LETTER_V1 = rf"(?:[^\W{_IDEOGRAPHS}]|[\u0300-\u036f\u0900-\u0dff])"
_TOKEN_V1 = re.compile(rf"{_LETTER_V1}+(?:'{_LETTER_V1}+)*|\S")


@cache
def _patterns() -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Patterns for a token, and for a character with its marks. `re` has no class for marks."""
    codes = itertools.chain(range(0x300, 0x1F000), range(0xE0100, 0xE01F0))
    marks = "".join(c for c in map(chr, codes) if unicodedata.category(c)[0] == "M")
    mark, letter = f"[{marks}\u200c\u200d]", rf"[^\W{_IDEOGRAPHS}]"
    # The lookahead spares ASCII the search through the marks.
    marked = rf"(?:(?![\0-\x7f]){mark})"
    word = rf"{letter}+(?:{marked}+{letter}*)*"
    return re.compile(rf"{word}(?:'{word})*|\S{marked}*"), re.compile(f".{mark}*")


def tokenize(text: str) -> list[str]:
    """Words in lower case, and each other sign by itself. Combining marks stay with theirs."""
    return _patterns()[0].findall(_normalised(text))


def _characters(joined: str) -> list[str]:
    """The characters of tokens that are joined by blanks, the blanks included."""
    return _patterns()[1].findall(joined)


def _words_and_spellings(joined: str) -> list[str]:
    tokens = joined.split(" ")
    return tokens if joined.isascii() else tokens + [c for t in tokens for c in _spelled(t)]


def _by_frequency(
    texts: Counter[str], split: Callable[[str], list[str]], min_texts: int
) -> list[str]:
    """The tokens that are in so many different texts, the most frequent first."""
    counts: Counter[str] = Counter()
    spread: Counter[str] = Counter()
    for text, copies in texts.items():
        tokens = split(text)
        counts.update(tokens * copies)
        spread.update(list(set(tokens)) * (min_texts if copies >= STOCK_PHRASE else 1))
    common = (token for token in counts if spread[token] >= min_texts)
    return sorted(common, key=lambda token: (-counts[token], token))


def _normalised(text: str) -> str:
    return tidy(text).lower().translate(_ASCII_QUOTES)


def _spelled(token: str) -> list[str]:
    """The characters of a run that may be a whole phrase, since its script uses no blanks."""
    return _patterns()[1].findall(token) if _UNSPACED.match(token) else []


class Vocabulary:
    """Numbers for tokens. 0 is padding, and 1 stands for every token that is not known."""

    def __init__(self, tokens: Sequence[str]) -> None:
        self.tokens = list(tokens)
        self._ids = {token: number for number, token in enumerate(self.tokens)}

    @classmethod
    def build(cls, texts: Iterable[str], size: int = 30_000, min_texts: int = 1) -> Vocabulary:
        """The most frequent tokens of `texts`: `size` at most, with the two special ones.

        Args:
            min_texts: leave out the tokens that are in fewer different texts. If most texts are
                then left without any, as names and codes are, characters are the tokens.
        """
        joined = Counter(" ".join(tokenize(text)) for text in texts)
        del joined[""]
        words = _by_frequency(joined, _words_and_spellings, min_texts)
        known = set(words)
        unread = sum(
            n for text, n in joined.items() if known.isdisjoint(_words_and_spellings(text))
        )
        if 2 * unread <= joined.total():
            return cls(["<pad>", "<unk>", *words[: size - 2]])
        characters = _by_frequency(joined, _characters, min_texts)
        return cls(["<pad>", _UNKNOWN_CHARACTER, *characters[: size - 2]])

    def __len__(self) -> int:
        return len(self.tokens)

    def encode(self, texts: Sequence[str], length: int) -> tuple[np.ndarray, np.ndarray]:
        """int32 ids, (N, length), and lengths, (N,). A longer text keeps its beginning."""
        limits.check_declared("the padded text", (len(texts), length), 4)
        rows = TokenRows(texts, self._numbers, length, cut=True)
        return rows[np.arange(len(texts))], rows.lengths

    def _numbers(self, text: str) -> list[int]:
        if _UNKNOWN_CHARACTER in self._ids:
            return [self._ids.get(c, UNKNOWN) for c in _characters(" ".join(tokenize(text)))]
        numbers = []
        for token in tokenize(text):
            if token in self._ids or not (letters := _spelled(token)):
                numbers.append(self._ids.get(token, UNKNOWN))
                continue
            for number, run in itertools.groupby(self._ids.get(c, UNKNOWN) for c in letters):
                numbers += [number] if number == UNKNOWN else run
        return numbers

    def _numbers_v1(self, text: str) -> list[int]:
        return [self._ids.get(token, UNKNOWN) for token in _TOKEN_V1.findall(_normalised(text))]


class TokenRows(RaggedRows):
    """The ids of texts. A batch has `width`, doubled until its longest text fits.

    So one long text costs only its own batch, and few shapes have to be compiled.
    """

    def __init__(
        self, texts: Sequence[str], numbers: Callable[[str], list[int]], width: int, cut: bool
    ) -> None:
        each = [np.array(numbers(text), np.int32) for text in texts]
        if cut and (longer := sum(len(ids) > width for ids in each)):
            warn(f"{longer:,} of {len(texts):,} texts were cut to their first {width} tokens")
            each = [ids[:width] for ids in each]
        super().__init__(each, width)

    def as_wide_as(self, rows: slice | np.ndarray) -> TokenRows:
        """A view of these texts that pads every selection to at least the width of `rows`."""
        return self.with_width(self._width(rows))

    def _width(self, rows: slice | np.ndarray) -> int:
        width, longest = self.shape[1], self.lengths[rows].max(initial=0)
        while width < longest:
            width *= 2
        return width

    def cached(self) -> Rows:
        """One padded array, if all texts fit its width and it is small enough."""
        count, width = self.shape
        fits = self.lengths.max() <= width and 4 * count * width <= limits.CACHED_BYTES // 8
        return self[np.arange(count)] if fits else self

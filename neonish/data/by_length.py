"""Length bucketing: batches of texts of similar length, so that little work goes into padding.

Each width of batch is planned and audited once, so there should be few of them too.
"""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from neonish.core.sequences import Sequences
from neonish.core.weighted import Weighted
from neonish.data.iterator import Batch
from neonish.data.rows import RowIterator, Rows
from neonish.data.tokenizer import Tokens

#: The cost of one more width, in steps per epoch: compiling its plan takes about three steps, and a
#: usual run has three epochs.
STEPS_PER_WIDTH = 1.0
_LEAST_WIDTH = 8  # outside training


def rounded_up(lengths: Any, bits: int) -> np.ndarray:
    """Round up to `bits` significant bits: with 3, to 8, 10, 12, 14, 16, 20, 24, 28, 32, 40."""
    unit = 1 << np.maximum(np.frexp(lengths)[1] - bits, 0)
    return -(-np.asarray(lengths) // unit) * unit


def cheapest_widths(lengths: np.ndarray, cost_of_width: float) -> np.ndarray:
    """The ascending widths that minimise the padded tokens plus `cost_of_width` for each width.

    A text is padded to the next width. By dynamic programming: `least[i]` is the lowest cost of
    the texts up to the i-th candidate, if that is a width.
    """
    candidates, counts = np.unique(
        np.minimum(rounded_up(lengths, 6), lengths.max()), return_counts=True
    )
    texts_up_to = np.concatenate([[0], np.cumsum(counts)])
    least, chosen = [0.0], [list[int]()]
    for i, width in enumerate(candidates.tolist(), start=1):
        costs = least + (texts_up_to[i] - texts_up_to[:i]) * width
        least.append(costs.min() + cost_of_width)
        chosen.append([*chosen[costs.argmin()], width])
    return np.array(chosen[-1])


class TokenIterator(RowIterator):
    """Serves x as `Sequences`, or for pairs with token types as [Sequences, types].

    An epoch is one permutation of all samples, a function of the seed and its number. Its batches
    are full but for the last, come in random order, and each draws at random among the texts of
    one width. Without an epoch the samples keep their order.

    The targets of chats are the next tokens, with the weight 1 in answers and 0 elsewhere.
    """

    _sorts = False

    def __init__(
        self, tokens: Tokens, *targets: Any, max_length: int, lengths: Any = None, **options: Any
    ) -> None:
        self._tokens, self._max_length = tokens, max_length
        self._widths_by_batch_size: dict[int, np.ndarray] = {}
        if tokens.answers is not None:
            targets = (tokens.answers,)
        if tokens.types is None:
            super().__init__(tokens, *targets, lengths=tokens.lengths, **options)
        else:
            both: list[Rows] = [tokens, tokens.types]
            super().__init__(both, *targets, lengths=[tokens.lengths, None], **options)
        if self._workers is None:
            self._workers = 0  # padding takes microseconds

    def sorted_by_length(self) -> TokenIterator:
        """A copy that serves the texts sorted by length. `source_row` gives their original rows."""
        clone = copy.copy(self)
        clone._sorts = True
        return clone

    def _served(self) -> np.ndarray:
        return np.arange(self.ndata) if self._rows is None else self._rows

    def _widths_for(self, lengths: Any) -> np.ndarray:
        """Training fits the widths to its texts. Otherwise they are fixed, to reuse plans."""
        if not self.shuffle:
            return np.minimum(np.maximum(rounded_up(lengths, 3), _LEAST_WIDTH), self._max_length)
        if (size := self.batch_size) not in self._widths_by_batch_size:
            own = self._tokens.lengths[self._served()]
            cost = STEPS_PER_WIDTH * min(size, self.ndata) * own.mean()
            self._widths_by_batch_size[size] = cheapest_widths(own, cost)
        widths = self._widths_by_batch_size[size]
        return widths[np.searchsorted(widths, lengths)]

    def _order(self, epoch: int | None) -> np.ndarray:
        rows, lengths = self._served(), self._tokens.lengths
        if not self.shuffle or epoch is None:
            return rows[np.argsort(lengths[rows], kind="stable")] if self._sorts else rows
        rng = np.random.RandomState([self.seed, epoch])
        # The short batch is drawn first, or it would hold the longest texts in every epoch.
        short, full = np.split(rng.permutation(rows), [self.ndata % self.batch_size])
        grouped = full[np.argsort(self._widths_for(lengths[full]), kind="stable")]
        return np.append(rng.permutation(grouped.reshape(-1, self.batch_size)), short)

    def _inputs_for(self, batch: slice | np.ndarray) -> list[Rows]:
        width = int(self._widths_for(self._tokens.lengths[batch].max()))
        parts = self._tokens, self._tokens.types
        return [part.with_width(width) for part in parts if part is not None]

    def _read(self, parts: list[Rows], rows: Any, draws: Any, out: Any) -> Batch:
        if (answers := self._tokens.answers) is None:
            return super()._read(parts, rows, draws, out)
        x = Sequences(parts[0][rows], answers.lengths[rows])
        t = answers.with_width(x.values.shape[1])[rows]
        counts = (t >= 0) & (np.arange(t.shape[1]) < x.lengths[:, None])
        weights = counts.astype(np.float32)
        if self._serves_weights and self._weights is not None:
            weights *= self._weights[rows].reshape(len(t), 1)
        return x, Weighted(np.maximum(t, 0), weights)

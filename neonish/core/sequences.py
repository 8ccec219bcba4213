"""A padded batch of sequences of unequal lengths."""

from __future__ import annotations

from typing import Any, NamedTuple


class Sequences(NamedTuple):
    """`values` (N, T, ...), padded on the right, and how many steps of each row are real.

    Give one to a model in place of the bare array. Recurrences, reductions over time, batch
    statistics, costs and metrics then ignore the padding, whatever it holds.
    """

    values: Any
    lengths: Any

"""How the next token is chosen, given its logits."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np


@dataclass(frozen=True)
class Sampling:
    """The settings of `generate`. They are applied in the order of transformers."""

    repetition_penalty: float
    temperature: float
    top_k: int | None
    top_p: float | None

    def __post_init__(self) -> None:
        r, t, k, p = self.repetition_penalty, self.temperature, self.top_k, self.top_p
        for name, is_valid, expected in (
            ("repetition_penalty", isinstance(r, Real) and 0 < r < math.inf, "a number above 0"),
            ("temperature", isinstance(t, Real) and t >= 0, "at least 0"),
            ("top_k", k is None or (isinstance(k, Integral) and k >= 1), "at least 1"),
            ("top_p", p is None or (isinstance(p, Real) and 0 < p <= 1), "above 0 and at most 1"),
        ):
            if not is_valid:
                given = getattr(self, name)
                raise ValueError(f"generate: {name} must be {expected}, not {given!r}")

    def draw(self, logits: np.ndarray, earlier: list[int], rng: np.random.Generator) -> int:
        """A token to follow the `earlier` ones. The largest of `logits` is finite."""
        if (penalty := self.repetition_penalty) != 1:
            logits, seen = logits.copy(), logits[earlier]
            logits[earlier] = np.where(seen < 0, seen * penalty, seen / penalty)
        if not self.temperature or self.top_k == 1:
            return int(logits.argmax())
        tokens, weights = self.candidates(logits)
        totals = weights.cumsum(dtype=np.float64)
        return int(tokens[totals.searchsorted(rng.random() * totals[-1], side="right")])

    def candidates(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that can be drawn, and numbers in proportion to their probabilities."""
        least = -math.inf
        if self.top_k is not None and self.top_k < len(logits):
            least = np.partition(logits, -self.top_k)[-self.top_k]
        (tokens,) = np.nonzero((logits >= least) & (logits > -math.inf))
        weights = np.exp((logits[tokens] - logits.max()).astype(np.float64) / self.temperature)
        if self.top_p is None or self.top_p == 1:
            return tokens, weights
        # All tokens below this weight together do not make up the rest, so they need no sorting.
        total = weights.sum()
        (likely,) = np.nonzero(weights >= min((1 - self.top_p) * total / len(weights), 1))
        likely = likely[np.argsort(-weights[likely], kind="stable")]
        nucleus = likely[: weights[likely].cumsum().searchsorted(self.top_p * total) + 1]
        return tokens[nucleus], weights[nucleus]

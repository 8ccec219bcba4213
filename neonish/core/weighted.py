"""Targets with sample weights."""

from __future__ import annotations

from typing import Any, NamedTuple


class Weighted(NamedTuple):
    """`targets` of any form, with a weight for each sample (N,) or for each step (N, T).

    Give one in place of the bare targets. Costs and metrics then multiply each row by its weight.
    """

    targets: Any
    weights: Any


def unweighted(t: Any) -> tuple[Any, Any]:
    """The bare targets, and their weights or None."""
    return t if isinstance(t, Weighted) else (t, None)


def distribute_weights(t: Any) -> Any:
    """Turn a `Weighted` list of targets into a list of `Weighted` targets."""
    if isinstance(t, Weighted) and type(t.targets) in (list, tuple):
        return [distribute_weights(Weighted(part, t.weights)) for part in t.targets]
    return t

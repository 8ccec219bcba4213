"""Sorting, running sums, and picking or adding along an axis."""

import numpy as np

from tests.ops.case import Case, Refusal, booleans, constant, integers, op

SPECIAL = np.array([1, np.nan, -np.inf, 0, np.inf, -0.0, np.nan, 1, -3])
PLACES = integers(3, 9, 2, high=7)


def both_ways(label, x):
    def function(F, x):
        return [F.argsort(x), F.argsort(x, descending=True), F.sort(x)]

    return Case(f"argsort-{label}", function, [x])


CASES = [
    op("sort", (3, 37)),
    op("sort", (2, 19, 3, 5), axis=1, descending=True),
    op("sort", (4, 1)),
    op("sort", (0, 3)),
    both_ways("ties", integers(3, 1031, high=20)),
    both_ways("bytes", integers(17, high=256, dtype=np.uint8)),
    both_ways("special", constant(SPECIAL)),
    op("topk", (3, 37), k=5),
    op("topk", (7, 4), k=7, axis=0, largest=False),
    op("cumsum", (3, 37), axis=1),
    op("cumsum", (2, 19, 3, 5), axis=1),
    op("cumsum", (3, 7001)),
    op("cumsum", integers(3, 37, low=-(2**50), high=2**50), axis=0),
    op("cumsum", booleans(37)),
    Case("gather", lambda F, x, i: F.gather(x, 1, i), [(4, 7, 3), PLACES]),
    Case("gather-vector", lambda F, x, i: F.gather(x, -1, i), [(7,), integers(9, high=7)]),
    Case("take_along_axis", lambda F, x, i: F.take_along_axis(x, i, 1), [(1, 7, 2), PLACES]),
    Case(
        "scatter_add",
        lambda F, x, i, terms: F.scatter_add(x, 1, i, terms),
        [(4, 7, 3), PLACES, (3, 9, 2)],
    ),
    Case(
        "scatter_add-integers",
        lambda F, x, i, terms: F.scatter_add(x, 1, i, terms),
        [integers(4, 7, 3, high=9), PLACES, integers(3, 9, 2, low=-(2**58), high=2**58)],
    ),
]

REFUSALS = [
    Refusal(op("topk", (3,), k=4), "does not have 4 elements"),
    Refusal(op("sort", (3,), axis=1), "no axis 1"),
    Refusal(Case("gather", lambda F, x, i: F.gather(x, 1, i), [(2, 7, 3), PLACES]), "do not fit"),
    Refusal(Case("gather", lambda F, x: F.gather(x, 0, [0, 3]), [(3,)]), "index 3 .* out of range"),
    Refusal(Case("scatter_add", lambda F, x: F.scatter_add(x, 0, [0] * 4, x), [(3,)]), "not cover"),
]

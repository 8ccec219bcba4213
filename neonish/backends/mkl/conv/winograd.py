"""Derive Winograd's transforms for any tile and filter size, and write them as C.

Correlating `taps` filter values with `tile + taps - 1` inputs is the transpose of multiplying
two polynomials, and Toom and Cook multiply by evaluating both at some points and interpolating.
With infinity as the last point, that gives y = A^T [(G g) * (B^T d)]:

- A and G evaluate at each point p, so their rows are its powers;
- row p of B^T holds the coefficients of the product of (x - q) over the other finite points;
- Lagrange's denominators go into G, which is applied least often.

With a stride, the taps fall into phases by their remainders. Each phase is a correlation of
stride 1 with its own share of the inputs, so it has points of its own, and the results add up.
There are still as many points as inputs: four outputs of three taps at stride 2 take nine
multiplications instead of twelve.
"""

from __future__ import annotations

import itertools
import math
from fractions import Fraction
from functools import cache

Matrix = list[list[Fraction]]


def _pairs(*magnitudes: str) -> tuple[Fraction, ...]:
    return tuple(sign * Fraction(magnitude) for magnitude in magnitudes for sign in (1, -1))


#: The finite points for each span. Those in pairs share half of their arithmetic, and magnitudes
#: spread evenly around 1 keep the rounding error low. Beyond a span of 8 it is too high.
POINTS = {
    4: (Fraction(0), *_pairs("1")),
    5: _pairs("1/2", "3/2"),
    6: (Fraction(0), *_pairs("5/8", "3/2")),
    7: _pairs("1/4", "7/8", "7/4"),
    8: (Fraction(0), *_pairs("1/2", "1", "2")),
}


def _with_roots(roots: list[Fraction], length: int) -> list[Fraction]:
    """The coefficients of the product of (x - root), lowest first."""
    coefficients = [Fraction(1)] + [Fraction(0)] * (length - 1)
    for root in roots:
        raised = [Fraction(0), *coefficients[:-1]]
        coefficients = [up - root * own for up, own in zip(raised, coefficients, strict=True)]
    return coefficients


def _of_one_phase(tile: int, taps: int) -> tuple[Matrix, Matrix, Matrix]:
    if taps == 1:  # there is nothing to save
        identity = [[Fraction(i == j) for j in range(tile)] for i in range(tile)]
        return identity, [[Fraction(1)]] * tile, identity
    span = tile + taps - 1
    points = POINTS[span]

    def evaluation(size: int) -> Matrix:
        at_infinity = [Fraction(power == size - 1) for power in range(size)]
        return [*([p**power for power in range(size)] for p in points), at_infinity]

    others = [[q for q in points if q != p] for p in points]
    denominators = [math.prod(p - q for q in rest) for p, rest in zip(points, others, strict=True)]
    g = [[v / d for v in row] for row, d in zip(evaluation(taps), [*denominators, 1], strict=True)]
    return evaluation(tile), g, [_with_roots(roots, span) for roots in (*others, list(points))]


def matrices(tile: int, taps: int, stride: int = 1) -> tuple[Matrix, Matrix, Matrix]:
    """A (span x tile), G (span x taps) and B^T (span x span), for at least `stride` taps."""

    def spread(row: list[Fraction], phase: int, length: int) -> list[Fraction]:
        return [row[i // stride] if i % stride == phase else Fraction(0) for i in range(length)]

    a, g, b_transposed = [], [], []
    for phase in range(stride):
        own_a, own_g, own_b = _of_one_phase(tile, len(range(phase, taps, stride)))
        a += own_a
        g += [spread(row, phase, taps) for row in own_g]
        b_transposed += [spread(row, phase, (tile - 1) * stride + taps) for row in own_b]
    return a, g, b_transposed


def _transposed(matrix: Matrix) -> Matrix:
    return [list(column) for column in zip(*matrix, strict=True)]


def _mirrored(matrix: Matrix) -> list[tuple[int, int]]:
    """The pairs of rows that differ only in signs."""
    return [
        (i, j)
        for i, j in itertools.pairwise(range(len(matrix)))
        if matrix[i] != matrix[j] and list(map(abs, matrix[i])) == list(map(abs, matrix[j]))
    ]


def _sum(terms: list[tuple[Fraction, str]]) -> str:
    """C for a weighted sum. A term with the weight 1 leads, so that the others become FMAs."""
    ordered = sorted((term for term in terms if term[0]), key=lambda term: term[0] != 1)
    parts = (
        ("+ " if weight > 0 else "- ")
        + (name if abs(weight) == 1 else f"{float(abs(weight))!r}f * {name}")
        for weight, name in ordered
    )
    return " ".join(parts).removeprefix("+ ") or "(vf){0}"


def _statement(matrix: Matrix) -> str:
    """C for y = matrix x, which uses the symmetry of paired points in its rows or its columns."""
    names = [f"x[{j}]" for j in range(len(matrix[0]))]
    lines = []
    if len(_mirrored(matrix)) >= len(_mirrored(_transposed(matrix))):
        paired = dict(_mirrored(matrix))
        for i, row in enumerate(matrix):
            terms = list(zip(row, names, strict=True))
            if i in paired:
                alike = [own == twin for own, twin in zip(row, matrix[paired[i]], strict=True)]
                even = _sum(list(itertools.compress(terms, alike)))
                odd = _sum([term for term, same in zip(terms, alike, strict=True) if not same])
                lines.append(f"const vf even{i} = {even}, odd{i} = {odd};")
                lines.append(f"y[{i}] = even{i} + odd{i}; y[{paired[i]}] = even{i} - odd{i};")
            elif i not in paired.values():
                lines.append(f"y[{i}] = {_sum(terms)};")
    else:
        paired = dict(_mirrored(_transposed(matrix)))
        lines += [
            f"const vf sum{j} = x[{j}] + x[{k}], gap{j} = x[{j}] - x[{k}];"
            for j, k in paired.items()
        ]
        for i, row in enumerate(matrix):
            shared = {j: f"sum{j}" if row[j] == row[k] else f"gap{j}" for j, k in paired.items()}
            kept = (j for j in range(len(row)) if j not in paired.values())
            lines.append(f"y[{i}] = {_sum([(row[j], shared.get(j, names[j])) for j in kept])};")
    return "{ " + " ".join(lines) + " }"


@cache
def transforms(tile: int, taps: int, stride: int) -> dict[str, str]:
    """The macros of conv_winograd.c, for one axis."""
    a, g, b_transposed = matrices(tile, taps, stride)
    return {
        "INPUT": _statement(b_transposed),
        "FILTER": _statement(g),
        "OUTPUT": _statement(_transposed(a)),
        "OUTPUT_GRADIENT": _statement(a),
        "INPUT_GRADIENT": _statement(_transposed(b_transposed)),
        "FILTER_GRADIENT": _statement(_transposed(g)),
    }

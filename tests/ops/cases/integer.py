"""Bitwise ops, and division with a remainder."""

import numpy as np

from tests.ops.case import Case, Refusal, booleans, constant, integers, normal, op, uniform
from tests.ops.cases.elementwise import each

WHOLE, LARGE = integers(3, 37, low=-99, high=99), integers(3, 37, low=-(2**62), high=2**62)
DIVISORS = np.array([-7, -2, -1, 1, 2, 5, 2**40])[:, None, None]
BITWISE, DIVISIONS = ("bitwise_and", "bitwise_or", "bitwise_xor"), ("remainder", "floor_divide")
BYTES = integers(3, 37, high=256, dtype=np.uint8)


def shifts(label, x, counts):
    return Case(
        f"shifts-{label}",
        lambda F, a, b: [F.left_shift(a, b), F.right_shift(a, b)],
        [x, counts],
        torch=lambda a, b: [a << b, a >> b],
    )


CASES = [
    each("bitwise", BITWISE, LARGE, WHOLE),
    each("bitwise-booleans", BITWISE, booleans(3, 37), booleans(37)),
    Case("bitwise_not", lambda F, *x: [*map(F.bitwise_not, x)], [LARGE, BYTES, booleans(5)]),
    shifts("wide", LARGE, integers(3, 37, low=-2, high=70)),
    shifts("bytes", BYTES, integers(37, high=10, dtype=np.uint8)),
    each("division-integers", DIVISIONS, LARGE, DIVISORS),
    each("division-bytes", DIVISIONS, BYTES, np.array([[1], [7], [255]], np.uint8)),
    each(
        "division-that-would-trap",
        DIVISIONS,
        np.array([-(2**63), 5, 0]),
        np.array([[0], [-1]]),
        torch="it raises at a divisor of 0",
    ),
    op("remainder", normal(3, 37, spread=5), uniform(37)),
    op("remainder", normal(3, 37, spread=5), uniform(37, low=-2, high=-0.5)).named("negative"),
    op("floor_divide", constant(normal(3, 37, spread=5)), constant((37,))),
    each(
        "division-special",
        DIVISIONS,
        constant(np.array([1, -1, 0, 6, np.inf, np.nan])),
        constant(np.array([[0], [-3], [np.inf], [np.nan]])),
    ),
]

REFUSALS = [Refusal(op("bitwise_and", (3,), WHOLE), "integers or booleans, not float32", TypeError)]

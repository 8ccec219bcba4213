"""Bitwise ops and division with a remainder, by NumPy's rules."""

from __future__ import annotations

from collections.abc import Callable

from neonish.core.context import context
from neonish.core.dispatch import apply
from neonish.core.dtypes import BOOL, is_float
from neonish.core.tensor import Tensor
from neonish.ops.elementwise import define_elementwise, detach, rint, where
from neonish.ops.operands import Operand, promote

for _name in ("bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift"):
    define_elementwise(_name, "int int", rounding="exact")
# As C's % and /, which round towards zero. An integer divisor of 0 gives 0, as in NumPy.
define_elementwise(
    "fmod",
    "number number",
    lambda dy, y, a, b: dy,
    lambda dy, y, a, b: -dy * rint((a - y) / b),
    rounding="exact",
    jumps=(0, 1),
)
define_elementwise("quotient", "int int", rounding="exact")


def _integers(op: str, *operands: Operand, at_least: str = "bool") -> list[Tensor]:
    tensors = promote(*operands, at_least=at_least)
    if is_float(tensors[0].dtype):
        who = context.origin.describe(op)
        raise TypeError(f"{who}: it takes integers or booleans, not {tensors[0].dtype}")
    return tensors


def _bitwise(name: str, sign: str, of_booleans: str) -> Callable[[Operand, Operand], Tensor]:
    def function(a: Operand, b: Operand) -> Tensor:
        a, b = _integers(name, a, b)
        return apply(of_booleans if a.dtype == BOOL else name, a, b)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"`a` {sign} `b`, of integers or booleans."
    return function


bitwise_and = _bitwise("bitwise_and", "&", "logical_and")
bitwise_or = _bitwise("bitwise_or", "|", "logical_or")
bitwise_xor = _bitwise("bitwise_xor", "^", "not_equal")


def bitwise_not(x: Operand) -> Tensor:
    """~`x`, of integers or booleans."""
    (x,) = _integers("bitwise_not", x)
    return apply("logical_not", x) if x.dtype == BOOL else -x - 1


def left_shift(a: Operand, b: Operand) -> Tensor:
    """`a` << `b`. A count outside the width of the type shifts all bits out."""
    return apply("left_shift", *_integers("left_shift", a, b, at_least="int"))


def right_shift(a: Operand, b: Operand) -> Tensor:
    """`a` >> `b`, which keeps the sign."""
    return apply("right_shift", *_integers("right_shift", a, b, at_least="int"))


def _truncated(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """C's remainder, and a mask of where C's quotient is one above the floor."""
    rest = apply("fmod", a, b)
    return rest, (rest != 0) & ((rest < 0) != (b < 0))


def remainder(a: Operand, b: Operand) -> Tensor:
    """`a` % `b`, which has the sign of `b`."""
    a, b = promote(a, b, at_least="int")
    rest, overshoots = _truncated(a, b)
    return where(overshoots, rest + b, rest)


def floor_divide(a: Operand, b: Operand) -> Tensor:
    """`a` // `b`: the quotient, rounded down. No gradient flows through it."""
    a, b = promote(a, b, at_least="int")
    rest, overshoots = _truncated(a, b)
    if not is_float(a.dtype):
        return apply("quotient", a, b) - overshoots
    return detach(where(b == 0, a / b, rint((a - rest) / b) - overshoots))

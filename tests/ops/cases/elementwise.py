"""Ops on single elements: 3 x 37 of them, which fills no vector evenly, and the special values."""

import numpy as np
from hypothesis.extra.numpy import mutually_broadcastable_shapes

from tests.ops.case import Case, Refusal, booleans, constant, integers, normal, op, uniform

X, POSITIVE = normal(3, 37, spread=2), uniform(3, 37, low=0.01, high=9)
WHOLE = integers(3, 37, low=-9, high=9)
SPECIAL = np.array(
    [np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 0.5, -1.5, 2.5, 1e-20, -1e-20, 30, -30]
)
COMPARISONS = "equal", "not_equal", "less", "less_equal", "greater", "greater_equal"


def each(label, names, *inputs, **traits):
    """Several ops as the outputs of one case, since a compiler takes its time over every case."""
    return Case(label, lambda F, *x: [getattr(F, name)(*x) for name in names], inputs, **traits)


def at_special_values(*names):
    return each("+".join(names) + "-special", names, constant(SPECIAL), elementwise=True)


def at_special_pairs(label, names):
    return each(f"{label}-special", names, constant(SPECIAL[:9, None]), constant(SPECIAL[:9]))


def assigned(F, x, row):
    target = F.full(x.shape, 0.0)
    F.assign(target, x)
    F.assign(target, row, (1, slice(None, None, 2)))
    return target


def assigned_in_pytorch(x, row):
    x = x.clone()
    x[1, ::2] = row
    return x


CASES = [
    *(op(name, X) for name in ("negative", "abs", "square", "exp", "expm1", "sin", "cos", "erf")),
    *(op(name, POSITIVE) for name in ("log", "log1p", "sqrt", "rsqrt")),
    each("sign+floor+rint", ("sign", "floor", "rint"), X),
    each("ceil+round+copy", ("ceil", "round", "copy", "zeros_like", "ones_like"), X),
    op("round", constant(np.array([0.126, -7.531, 1234.5])), decimals=2),
    op("round", constant(np.array([149.0, 150, -250, 1234.5])), decimals=-2).named("hundreds"),
    op("round", np.array([2**40 + 19, 25, 35, -15, -14]), decimals=-1).but(
        torch=lambda x: x.double().round(decimals=-1).long()
    ),
    *(op(name, X, X) for name in ("add", "subtract", "multiply", "maximum", "minimum")),
    op("divide", X, POSITIVE),
    op("power", POSITIVE, (3, 37)),
    Case("power-numbers", lambda F, x: [x**2, x**3, 2**x], [X]),
    op("add", (2, 19, 3, 5), (2, 19, 3, 5)),
    op("add", (2, 19, 3, 5), (19, 1, 1)),
    op("multiply", (2, 19, 3, 5), (2, 1, 3, 1)),
    op("subtract", (4, 1, 3), (5, 1)),
    op("multiply", (), (70001,)),
    op("add", (0, 3), (3,)),
    Case("numbers", lambda F, x: (1 - x) * 0.25 + 3 / (x * x + 2), [X]),
    Case("padding-stays-zero", lambda F, x: F.sum(F.exp(x) + 1, axis=1), [(2, 19, 3, 5)]),
    each("comparisons", COMPARISONS, WHOLE, WHOLE),
    each("logic", ("logical_and", "logical_or"), booleans(3, 37), booleans(37)),
    op("logical_not", booleans(3, 37)),
    each("integers", ("add", "subtract", "multiply", "maximum", "minimum"), WHOLE, WHOLE),
    each("integers-unary", ("negative", "abs", "sign"), WHOLE),
    op("add", np.array([2**53, -(2**40)]), np.array([1, 3])).named("beyond-floats"),
    op("where", booleans(3, 37), X, (37,)),
    Case("clip", lambda F, x: F.clip(x, -1, 0.5), [X]),
    Case("broadcast_to", lambda F, x: F.broadcast_to(x, (2, 3, 37)), [(3, 1)]),
    Case("full", lambda F, x: x + F.full((3, 37), 2.5), [X]),
    Case("detach", lambda F, x: x * F.detach(x), [X], not_smooth="it hides a dependence"),
    Case(
        "cast",
        lambda F, x, byte: [F.cast(x, np.int32), F.cast(x, bool), F.cast(byte, x.dtype)],
        [X, integers(3, 37, high=256, dtype=np.uint8)],
        torch=lambda x, byte: [x.int(), x.bool(), byte.double()],
    ),
    Case("assign", assigned, [X, (19,)], torch=assigned_in_pytorch),
    each("ties", ("maximum", "minimum"), np.arange(3.0), np.ones(3), not_smooth="ties"),
    op("abs", np.zeros(2)).but(not_smooth="the kink itself"),
    at_special_values("negative", "abs", "floor", "rint", "isfinite"),
    at_special_values("erf", "ceil", "isnan"),
    at_special_values("sign").but(torch="its sign of NaN is 0"),
    at_special_values("exp", "expm1", "log", "log1p", "sqrt", "sin", "cos"),
    at_special_pairs("arithmetic", ("add", "multiply", "divide", "power", "maximum", "minimum")),
    at_special_pairs("comparisons", COMPARISONS),
    op("exp", constant(np.linspace(-80, 88, 111))).but(elementwise=True),
    op("exp", constant(np.array([-1e4, -800, 800, 1e4]))).named("saturated"),
    op("log", constant(np.geomspace(1e-36, 1e36, 110))).but(elementwise=True),
    each("expm1+log1p", ("expm1", "log1p"), np.geomspace(1e-9, 1, 111), elementwise=True),
    each("sin+cos-far", ("sin", "cos"), constant(np.geomspace(1, 1e9, 111))),
]

REFUSALS = [
    Refusal(op("broadcast_to", (1,), shape=2.5), "whole numbers"),
    Refusal(op("add", (2, 3), (4,)), r"add: the shapes \(2, 3\) and \(4,\) do not broadcast"),
    Refusal(op("broadcast_to", (2, 3), shape=(1, 3)), "does not broadcast to"),
    Refusal(op("full", shape=(-1,), value=0), "negative size"),
    Refusal(Case("add-text", lambda F, x: x + np.array(["a"]), [(1,)]), "floats, int", TypeError),
]

DRAWN = {
    "broadcasting": mutually_broadcastable_shapes(num_shapes=3, max_dims=5, max_side=5).map(
        lambda drawn: Case("a*b+c", lambda F, a, b, c: a * b + c, drawn.input_shapes)
    )
}

"""Reductions."""

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from tests.ops.case import Case, Refusal, booleans, constant, integers, normal, op

X = (2, 19, 3, 5)
TIES = np.array([[1.0, 3, 3], [2, 2, 2], [0, -1, 0]])
WITH_NAN = constant(np.array([[1, np.nan, 3, np.nan], [-np.inf] * 4, [0, np.inf, 5, np.inf]]))


def all_finite(label, *inputs):
    return op("all_finite", *inputs).named(label).but(torch=_all_finite, not_smooth="a boolean")


def _all_finite(*tensors):
    return sum(~x.isfinite().all() for x in tensors) == 0


def ending_in(value, size):
    return np.append(np.full(size - 1, 3e38), value)


CASES = [
    op("logsumexp", normal(3, 37, spread=100), axis=1),
    op("logsumexp", (2, 19, 3, 5), keepdims=True),
    op("logsumexp", constant(np.array([[-np.inf] * 2, [np.inf, 0], [-np.inf, 1]])), axis=1),
    op("norm", (2, 19, 3, 5)),
    *(op("norm", (3, 37), ord=p, axis=1) for p in (1, 3, 0.5, np.inf, -np.inf)),
    op("norm", constant(np.array([0, 1.5, -2, 0])), ord=0),
    op("norm", np.array([[0.0, 0], [3, 4]]), axis=1).but(not_smooth="the kink at 0"),
    Case("any+all", lambda F, x: [F.any(x > 1, 1), F.all(x > -1, 1), F.all(x > 0)], [(37, 4)]),
    *(op("sum", X, axis=axis) for axis in (None, 0, -1, (0, 2, 3), (1, 3))),
    op("sum", normal(70001, 2, mean=1), axis=0),
    op("sum", normal(2, 70001, mean=1), axis=1, keepdims=True),
    op("sum", (0, 3), axis=0),
    op("sum", integers(3, 37, high=2**40), axis=1).named("integers"),
    op("sum", booleans(3, 37)).named("booleans"),
    op("mean", X, axis=(2, 3), keepdims=True),
    op("var", X, axis=1),
    op("std", (3, 37)),
    op("max", X, axis=1),
    op("max", normal(3, 37, mean=-9)),
    op("min", (3, 37), axis=0),
    op("max", integers(3, 37, low=-99, high=-1), axis=1).named("integers"),
    op("min", integers(3, 37, high=256, dtype=np.uint8), axis=1).named("bytes"),
    op("max", TIES, axis=1).but(not_smooth="ties"),
    op("argmax", X, axis=1),
    op("argmax", (3, 37)),
    op("argmin", (3, 37), axis=1, keepdims=True),
    op("argmax", TIES, axis=1).but(not_smooth="ties"),
    Case("max+argmax-nan", lambda F, x: [F.max(x, axis=1), F.argmax(x, axis=1)], [WITH_NAN]),
    all_finite("yes", X, (), ending_in(3e38, 70001)),
    all_finite("nan", X, (), ending_in(np.nan, 70001)),
    all_finite("infinite", X, np.array(-np.inf), ending_in(0, 70001)),
]

REFUSALS = [
    Refusal(op("norm", (3, 3), ord=2), "no matrix norms"),
    Refusal(op("sum", (2, 3), axis=2), "no axis 2 in a tensor with 2 axes"),
    Refusal(op("sum", (2, 3), axis=(1, -1)), "name one axis twice"),
    Refusal(op("max", (0, 3), axis=0), "no element to pick"),
]


@st.composite
def reductions(draw):
    shape = draw(array_shapes(max_dims=5, max_side=6))
    axes = tuple(draw(st.sets(st.sampled_from(range(len(shape))), min_size=1)))
    name = draw(st.sampled_from(["sum", "max"]))
    return op(name, shape, axis=axes, keepdims=draw(st.booleans()))


DRAWN = {"reductions": reductions()}

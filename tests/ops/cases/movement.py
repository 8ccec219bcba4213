"""Ops that rearrange elements."""

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from tests.ops.case import Case, Refusal, integers, op

X = (2, 19, 3, 5)


def joined(name, *inputs, axis):
    return Case(f"{name}-axis={axis}", lambda F, *x: getattr(F, name)(x, axis=axis), inputs)


CASES = [
    op("reshape", X, shape=(6, -1)),
    op("flatten", X).but(torch=lambda x: x.flatten(1)),
    op("expand_dims", (3, 4), axis=-1).but(torch=lambda x: x[..., None]),
    op("squeeze", (1, 3, 1)),
    op("transpose", (33, 70)),
    op("transpose", X, axes=(0, 2, 3, 1)),
    op("transpose", X, axes=(2, 1, 0, 3)),
    op("transpose", integers(3, 5, high=256, dtype=np.uint8)),
    op("pad", X, widths=((0, 0), (1, 0), (0, 2), (1, 1))),
    joined("concatenate", X, (2, 5, 3, 5), X, axis=1),
    joined("concatenate", (3, 2), (0, 2), (1, 2), axis=0),
    joined("concatenate", integers(2, 3, high=9), integers(2, 1, high=9), axis=-1),
    joined("stack", (3, 4), (3, 4), axis=1),
    joined("stack", (), (), axis=0),
]

REFUSALS = [
    Refusal(op("reshape", (4,), shape=(2.5, 2)), "whole numbers"),
    Refusal(op("pad", (4,), widths=[(0.5, 1)]), "whole numbers"),
    Refusal(op("flatten", ()), "no axis of samples"),
    Refusal(op("reshape", (2, 3), shape=(4, -1)), r"6 elements of \(2, 3\) do not fill"),
    Refusal(op("transpose", (2, 3), axes=(0, 0)), "not an order"),
    Refusal(op("squeeze", (2, 3), axis=0), "not of size 1"),
    Refusal(op("pad", (2, 3), widths=((1, 1),)), "needs 2 pairs"),
    Refusal(joined("concatenate", (2, 3), (2, 4), axis=0), "differ in other axes than 0"),
    Refusal(joined("concatenate", axis=0), "no tensors"),
]


@st.composite
def transpositions(draw):
    shape = draw(array_shapes(min_dims=2, max_dims=5, max_side=7))
    return op("transpose", shape, axes=tuple(draw(st.permutations(range(len(shape))))))


DRAWN = {"transpose": transpositions()}

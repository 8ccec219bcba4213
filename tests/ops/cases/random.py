"""Noise and dropout. Every backend must draw the reference's very numbers, in any layout."""

import numpy as np

from tests.ops.case import Case, Refusal, integers, op, uniform

OWN_MASKS = "its masks are other ones"

CASES = [
    op("dropout", (2, 19, 3, 5), p=0.25).but(torch=OWN_MASKS),
    op("dropout", (3, 23333), p=0.5).but(torch=OWN_MASKS),
    op("dropout", (), p=0.01).but(torch=OWN_MASKS),
    op("dropout", (3, 37), p=1.0),
    op("dropout", (3, 37), training=False),
    Case("dropout-twice", lambda F, x: [F.dropout(x), F.dropout(x)], [(3, 37)], torch=OWN_MASKS),
    Case(
        "noise-rand", lambda F, x: [x * F.rand(x.shape), F.rand(())], [(3, 7001)], torch=OWN_MASKS
    ),
    Case("noise-randn", lambda F, x: x + F.randn(x.shape), [(2, 19, 3, 5)], torch=OWN_MASKS),
    Case("noise-randint", lambda F: F.randint(-3, 2**40, (3, 37)), [], torch=OWN_MASKS),
    Case(
        "noise-bernoulli",
        lambda F, x: [F.bernoulli(x / 8), F.bernoulli(0.3, (5, 1))],
        [integers(3, 37, high=9)],
        torch=OWN_MASKS,
    ),
]

REFUSALS = [
    Refusal(op("dropout", (3,), p=1.5), "p is a probability"),
    Refusal(op("bernoulli", np.array([0.5, 1.5])), "p is not a probability in row 1"),
    Refusal(op("bernoulli", uniform(2, 3, high=1), shape=3), "does not broadcast"),
    Refusal(op("randint", low=3, high=3, shape=2), r"\[3, 3\) must hold"),
    Refusal(op("randn", shape=(2, -1)), "negative size"),
]

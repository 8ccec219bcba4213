"""Activation functions, softmax and cross-entropy."""

import numpy as np
from hypothesis import strategies as st

from tests.ops.case import Case, Refusal, constant, integers, normal, op, uniform
from tests.ops.cases.elementwise import X, at_special_values, each

FAR = np.array([-1e4, -200, -80, -30, 30, 80, 200, 1e4])
HUGE_LOGITS = np.array([[1e4, 0, -1e4], [-300, -301, -302], [0, 500, 499]])
MASKED = np.array([[0.5, -np.inf, 1], [-np.inf, -np.inf, 2]])
LOGITS, LABELS = normal(5, 43, spread=3), integers(5, high=43)
SOME_IGNORED = np.array([3, -100, 0, 42, -100])


def weighted_cross_entropy(F, logits, labels, weight):
    return F.cross_entropy(logits, labels, weight, label_smoothing=0.2)


CASES = [
    *(op(name, normal(3, 37, spread=3)) for name in ("silu", "hardswish", "mish")),
    op("hardsigmoid", normal(3, 37, spread=3)).but(torch=lambda x: (x / 6 + 0.5).clamp(0, 1)),
    *(op(name, X) for name in ("relu", "sigmoid", "tanh", "softplus", "gelu", "elu", "leaky_relu")),
    op("relu", (2, 19, 3, 5)),
    op("sigmoid", (2, 19, 3, 5)),
    op("gelu", X, approximate="tanh"),
    op("softplus", X, beta=8.0, threshold=10.0),
    op("relu", np.zeros(3)).but(not_smooth="the kink itself"),
    op("relu", np.array([np.nan, -1, 1, np.inf, -np.inf])).but(not_smooth="not finite"),
    each("far-from-zero", ("sigmoid", "tanh", "softplus", "gelu", "elu"), FAR),
    at_special_values("sigmoid", "tanh", "softplus"),
    op("tanh", constant(np.geomspace(1e-9, 9, 111))).but(elementwise=True),
    *(
        op(name, x, axis=axis)
        for name in ("softmax", "log_softmax")
        for x, axis in [(LOGITS, -1), ((2, 19, 3, 5), 1), (HUGE_LOGITS, 1)]
    ),
    op("softmax", (3, 1), axis=1),
    op("softmax", (2, 1031), axis=1),
    op("softmax", (7, 3), axis=0),
    op("softmax", MASKED, axis=1).but(not_smooth="not finite"),
    op("cross_entropy", LOGITS, LABELS),
    op("cross_entropy", (3, 1031), integers(3, high=1031, dtype=np.int32), reduction="sum"),
    op("cross_entropy", LOGITS, SOME_IGNORED, reduction="none"),
    op("cross_entropy", LOGITS, np.array([3, 0, 3, 1, 2]), ignore_index=3),
    op("cross_entropy", (2, 5, 3, 4), integers(2, 3, 4, high=5, dtype=np.int64)),
    op("cross_entropy", HUGE_LOGITS, np.array([2, 2, 0])).named("uncapped"),
    op("cross_entropy", MASKED, np.array([0, 2])).but(not_smooth="not finite"),
    op("cross_entropy", LOGITS, uniform(5, 43, low=0, high=0.05), label_smoothing=0.1),
    Case(
        "cross_entropy-weighted",
        weighted_cross_entropy,
        [LOGITS, SOME_IGNORED, constant(uniform(43))],
    ),
]

REFUSALS = [
    Refusal(op("cross_entropy", (), ()), "no axis of classes"),
    Refusal(op("cross_entropy", (3, 4), np.array([0, 4, 1])), "label 4 in row 1 .* from 0 to 3"),
    Refusal(op("cross_entropy", (3, 4), np.array([0, 1, -1])), "label -1 in row 2"),
    Refusal(op("cross_entropy", (3, 4), np.array([0, 1])), r"need labels \(3,\), not \(2,\)"),
    Refusal(op("cross_entropy", (3, 4), (3,)), "class indices must be integers"),
    Refusal(op("cross_entropy", (3, 4), (3, 4), reduction="max"), "reduction is"),
    Refusal(op("softmax", (3, 4), axis=2), "no axis 2"),
    Refusal(op("gelu", (3,), approximate="fast"), "'none' or 'tanh'"),
]

DRAWN = {
    "cross_entropy": st.builds(
        lambda rows, classes: op("cross_entropy", (rows, classes), integers(rows, high=classes)),
        st.integers(1, 33),
        st.integers(1, 70),
    )
}

"""Max and average pooling."""

import numpy as np
from hypothesis import strategies as st

from tests.ops.case import Refusal, normal, op

X = (2, 19, 7, 9)
TIES = np.random.default_rng(0).integers(2, size=X).astype(float)
WITH_NAN = np.where(np.arange(2 * 19 * 7 * 9).reshape(X) % 31 == 0, np.nan, TIES)

CASES = [
    op("max_pool2d", (2, 32, 8, 8), kernel_size=2),
    op("max_pool2d", X, kernel_size=2),
    op("max_pool2d", normal(*X, mean=-9), kernel_size=3, stride=2, padding=1),
    op("max_pool2d", X, kernel_size=(3, 2), stride=(1, 2), ceil_mode=True),
    op("max_pool2d", X, kernel_size=2, stride=3, dilation=2),
    op("max_pool2d", (1, 2, 17, 17), kernel_size=17),
    op("max_pool2d", (3, 4, 4), kernel_size=2),
    op("max_pool2d", TIES, kernel_size=2).named("ties").but(not_smooth="ties"),
    op("max_pool2d", TIES, kernel_size=3, stride=2, padding=1).named("ties").but(not_smooth="ties"),
    op("max_pool2d", WITH_NAN, kernel_size=2).named("nan").but(not_smooth="not finite"),
    op("max_pool2d", np.full(X, -np.inf), kernel_size=3, stride=2, padding=1)
    .named("minus-infinity")
    .but(not_smooth="not finite"),
    op("max_pool3d", (2, 3, 4, 5, 6), kernel_size=(2, 3, 2), stride=2, padding=1),
    op("avg_pool2d", X, kernel_size=2),
    op("avg_pool2d", X, kernel_size=(7, 9)),
    op("avg_pool2d", X, kernel_size=3, stride=2, padding=1),
    op("avg_pool2d", X, kernel_size=3, stride=2, padding=1, count_include_pad=False),
    op("avg_pool2d", X, kernel_size=3, stride=(3, 5), padding=1, ceil_mode=True),
    op("avg_pool2d", X, kernel_size=2, ceil_mode=True, divisor_override=3),
    op("avg_pool3d", (2, 3, 4, 5, 6), kernel_size=2, stride=(1, 2, 2), padding=1),
]

REFUSALS = [
    Refusal(op("max_pool2d", (1, 1, 3, 3), kernel_size=4), "does not fit"),
    Refusal(op("max_pool2d", (1, 1, 4, 4), kernel_size=2, padding=2), "all padding"),
    Refusal(op("avg_pool2d", (1, 1, 4, 4), kernel_size=2, padding=2), "all padding"),
    Refusal(op("max_pool2d", (4, 4), kernel_size=2), "needs 4 axes"),
    Refusal(op("avg_pool2d", (1, 1, 4, 4), kernel_size=0), "kernel_size takes"),
    Refusal(op("avg_pool2d", (1, 1, 4, 4), kernel_size=2, divisor_override=0), "cannot be 0"),
]


@st.composite
def poolings(draw):
    taps = draw(st.tuples(st.integers(1, 4), st.integers(1, 4)))
    sizes = [draw(st.integers(cells, 11)) for cells in taps]
    options = {
        "kernel_size": taps,
        "stride": draw(st.integers(1, 3)),
        "padding": tuple(draw(st.integers(0, cells // 2)) for cells in taps),
        "ceil_mode": draw(st.booleans()),
    }
    x = (draw(st.integers(1, 3)), draw(st.integers(1, 33)), *sizes)
    if draw(st.booleans()):
        return op("max_pool2d", x, **options)
    return op("avg_pool2d", x, **options, count_include_pad=draw(st.booleans()))


DRAWN = {"pooling": poolings()}

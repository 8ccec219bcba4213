"""Matrix products."""

from hypothesis import strategies as st

from tests.ops.case import Case, Refusal, integers, op, weights


def linear(rows, inputs, outputs):
    return op("linear", (rows, inputs), weights(outputs, inputs), (outputs,))


CASES = [
    linear(1, 1, 1),
    linear(5, 33, 17),
    linear(1, 1031, 10),
    linear(67, 130, 101),
    op("linear", (2, 3, 7), (5, 7)),
    op("linear", (7,), (5, 7), (5,)),
    op("linear", (0, 7), (5, 7), (5,)),
    op("matmul", (5, 33), (33, 17)),
    op("matmul", (3, 4099), (4099, 2)),
    op("matmul", (3, 0), (0, 2)),
    op("matmul", (2, 3, 5, 7), (2, 3, 7, 4)),
    op("matmul", (2, 1, 5, 7), (3, 7, 4)),
    op("matmul", (2, 5, 7), (7, 4)),
    op("matmul", (7,), (2, 7, 4)),
    op("matmul", (7,), (7,)),
    op("matmul", integers(3, 4, high=2**20), integers(4, 2, high=2**20)).named("integers"),
    Case("matmul-transposed", lambda F, a, b: F.transpose(a) @ F.transpose(b), [(7, 5), (4, 7)]),
]

REFUSALS = [
    Refusal(op("linear", (2, 3), (5, 4)), r"\(5, 4\) .* do not take the input \(2, 3\)"),
    Refusal(op("linear", (2, 3), (5, 3), (4,)), "5 outputs need as many biases"),
    Refusal(op("matmul", (2, 3), (4, 5)), "3 columns.* 4 rows"),
    Refusal(op("matmul", (2, 2, 3), (3, 3, 5)), "do not broadcast"),
    Refusal(op("matmul", (), (3,)), "need an axis each"),
]

DRAWN = {"linear": st.builds(linear, *[st.integers(1, 70)] * 3)}

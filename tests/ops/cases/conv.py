"""Convolutions. Channel counts lie just off the vector widths, and images off the tile sizes."""

from hypothesis import strategies as st

from tests.ops.case import Refusal, op, weights


def conv(x, w, bias=True, **geometry):
    return op(f"conv{len(x) - 2}d", x, weights(*w), *([w[:1]] if bias else []), **geometry)


def transposed(x, w, **geometry):
    channels = w[1] * geometry.get("groups", 1)
    return op(f"conv_transpose{len(x) - 2}d", x, weights(*w), (channels,), **geometry)


CASES = [
    conv((1, 1, 1, 1), (1, 1, 1, 1)),
    conv((0, 3, 5, 5), (4, 3, 3, 3)),
    conv((2, 1, 12, 12), (20, 1, 5, 5)),
    conv((3, 3, 9, 11), (17, 3, 3, 3), padding=1),
    conv((2, 3, 15, 15), (24, 3, 7, 7), bias=False, stride=2, padding=3),
    conv((2, 16, 8, 8), (32, 16, 3, 3), bias=False, padding=1),
    conv((3, 33, 13, 10), (23, 33, 3, 3), padding=1),
    conv((2, 24, 11, 11), (25, 24, 4, 4)),
    conv((5, 20, 12, 12), (50, 20, 5, 5)),
    conv((2, 17, 9, 9), (15, 17, 3, 3), stride=2, padding=1),
    conv((2, 31, 5, 5), (9, 31, 1, 1)),
    conv((2, 16, 7, 7), (32, 16, 1, 1), bias=False, stride=2),
    conv((2, 5, 10, 9), (7, 5, 3, 2), stride=(2, 1), padding=(0, 2), dilation=(2, 3)),
    conv((2, 6, 7, 7), (9, 2, 3, 3), padding=1, groups=3),
    conv((2, 19, 7, 7), (19, 1, 3, 3), padding=1, groups=19),
    conv((1, 18, 9, 12), (18, 1, 7, 7), bias=False, stride=2, padding=3, groups=18),
    conv((2, 20, 8, 11), (20, 4, 3, 2), dilation=(2, 1), padding=(1, 0), groups=5),
    conv((2, 24, 6, 7), (24, 8, 3, 3), stride=(1, 3), padding=2, groups=3),
    conv((2, 5, 6, 7), (10, 1, 3, 3), groups=5),
    conv((2, 3, 2, 2), (4, 3, 3, 3), padding=3),
    conv((2, 3, 6, 7), (4, 3, 3, 5), padding="same"),
    op("conv2d", (3, 6, 6), weights(4, 3, 3, 3), padding="valid"),
    conv((2, 48, 9, 17), (40, 48, 1, 7), padding=(0, 3)),
    conv((2, 48, 15, 9), (40, 48, 3, 1), padding=(1, 0)),
    conv((3, 40, 16, 16), (48, 40, 3, 3), padding=2, dilation=2),
    conv((2, 3, 19, 83), (5, 3, 11, 11), stride=4),
    conv((2, 21, 40), (21, 1, 15), padding=7, groups=21),
    conv((3, 18, 23), (18, 2, 4), stride=3, dilation=2, groups=9),
    conv((2, 5, 17), (7, 5, 4), stride=2, padding=2, dilation=2),
    conv((2, 3, 5, 6, 4), (4, 3, 2, 3, 3), stride=(1, 2, 1), padding=1),
    transposed((2, 17, 4, 5), (17, 9, 3, 3), stride=2, padding=1, output_padding=1),
    transposed((2, 40, 9, 9), (40, 33, 3, 3), padding=1),
    transposed((2, 18, 4, 5), (18, 1, 4, 4), stride=2, padding=1, groups=18),
    transposed((2, 4, 3, 3), (4, 3, 2, 3), groups=2, dilation=2),
    transposed((2, 4, 3, 3), (4, 3, 2, 3), stride=(1, 2), dilation=(3, 4), output_padding=(2, 3)),
    transposed((1, 3, 2, 3, 2), (3, 2, 2, 2, 3), stride=2),
]

REFUSALS = [
    Refusal(conv((2, 1, 8, 8), (4, 3, 3, 3)), r"takes 3 channels .*\(2, 1, 8, 8\) has 1"),
    Refusal(conv((2, 3, 2, 8), (4, 3, 3, 3)), "does not fit"),
    Refusal(conv((2, 4, 8, 8), (5, 2, 3, 3), groups=2), "cannot be split into 2 groups"),
    Refusal(conv((2, 3, 8, 8), (4, 3, 3, 3), stride=0), "stride takes .* at least 1"),
    Refusal(conv((2, 3, 8, 8), (4, 3, 3, 3), padding=-1), "padding takes .* at least 0"),
    Refusal(conv((2, 3, 8, 8), (4, 3, 3, 3), padding="same", stride=2), "with stride 1 'same'"),
    Refusal(op("conv2d", (2, 3, 8, 8), (4, 3, 3, 3), (5,)), "4 output channels need as many"),
    Refusal(op("conv2d", (8, 8), (4, 3, 3, 3)), "need 4 axes"),
    Refusal(transposed((2, 3, 4, 4), (3, 2, 3, 3), output_padding=1), "less than the stride"),
    Refusal(transposed((2, 3, 4, 4), (3, 2, 3, 3), dilation=2, output_padding=2), "the dilation"),
    Refusal(op("conv2d", (2, 3, 8, 8), (0, 3, 3, 3)), r"filter \(0, 3, 3, 3\) is empty"),
]


@st.composite
def convolutions(draw, small_groups=False):
    def pair(low, high):
        return draw(st.tuples(st.integers(low, high), st.integers(low, high)))

    groups = draw(st.sampled_from([1, 1, 2, 3]))
    (inputs, outputs), taps, dilation = pair(1, 33 // groups), pair(1, 5), pair(1, 2)
    if small_groups:
        groups, inputs = draw(st.integers(2, 19)), draw(st.sampled_from([1, 2]))
        outputs = inputs
    sizes = [d * (r - 1) + spare for r, d, spare in zip(taps, dilation, pair(1, 9), strict=True)]
    x = (draw(st.integers(1, 3)), inputs * groups, *sizes)
    geometry = {"stride": pair(1, 3), "padding": pair(0, 2), "dilation": dilation, "groups": groups}
    return conv(x, (outputs * groups, inputs, *taps), draw(st.booleans()), **geometry)


@st.composite
def square_convolutions(draw):
    """Those for which there are fast algorithms."""
    taps = draw(st.integers(3, 5))
    x = draw(st.tuples(st.integers(1, 5), st.integers(1, 70), *[st.integers(taps, 19)] * 2))
    w = (draw(st.integers(1, 70)), x[1], taps, taps)
    return conv(x, w, padding=draw(st.integers(0, taps // 2)))


DRAWN = {
    "conv2d": convolutions(),
    "conv2d-square": square_convolutions(),
    "conv2d-small-groups": convolutions(small_groups=True),
}

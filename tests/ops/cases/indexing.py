"""Picking by position. `tests/core/test_indexing.py` holds `x[...]` to NumPy's rules."""

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices

from tests.ops.case import Case, Refusal, integers, op

X = (2, 19, 3, 5)
REPEATED = np.array([[3, 0, 3], [3, 6, 1]])


def sliced(label, shape, key):
    """PyTorch has no negative steps, so it takes the positions that NumPy picks."""
    positions = np.arange(int(np.prod(shape))).reshape(shape)[key]
    return Case(
        f"index-{label}",
        lambda F, x: F.index(x, key),
        [shape],
        torch=lambda x: x.reshape(-1)[np.array(positions).ravel()].reshape(np.shape(positions)),
    )


CASES = [
    sliced("row", X, 1),
    sliced("channels", X, np.s_[:, 2:18]),
    sliced("steps", X, np.s_[::-1, 1::3, None, -1, 4:0:-2]),
    sliced("nothing", (3, 4), np.s_[2:1]),
    sliced("arrays", X, np.s_[[1, 1, 0], :, [0, 0, -1]]),
    sliced("mask", (3, 4), np.eye(3, 4, dtype=bool)),
    op("take", (4, 7, 3), REPEATED - 2, axis=1).but(torch=lambda x, i: x[:, i]),
    op("take", (4, 7), REPEATED),
    op("embedding", REPEATED, (7, 19)),
    op("embedding", REPEATED, (7, 19), padding_idx=3).but(not_smooth="a row gets no gradient"),
    op("embedding", integers(3, 343, high=50, dtype=np.int32), (50, 17)),
    op("one_hot", REPEATED, num_classes=7).but(
        torch=lambda i: (i[..., None] == _range(i)).double()
    ),
]


def _range(like):
    return like.new_tensor(range(7))


REFUSALS = [
    Refusal(op("embedding", REPEATED, (6, 2)), "id 6 in row 1 .* from 0 to 5"),
    Refusal(op("embedding", REPEATED - 1, (7, 2)), "id -1 in row 0"),
    Refusal(op("embedding", np.array([2**32]), (7, 2)), "id 4294967296 in row 0"),
    Refusal(op("embedding", (2,), (7, 2)), "indices are integers", TypeError),
    Refusal(op("embedding", REPEATED, (7, 2), padding_idx=7), "no padding row 7"),
    Refusal(op("take", (3,), np.array([-4])), "index -4"),
    Refusal(op("one_hot", REPEATED, num_classes=4), "label 6 in row 1"),
    Refusal(op("index", (2, 3), key=(0, 3)), "index 3 is outside axis 1", IndexError),
    Refusal(op("index", (2, 3), key=(0, 0, 0)), "too many indices", IndexError),
]


@st.composite
def slices(draw):
    shape = draw(array_shapes(max_dims=4, max_side=6))
    key = draw(basic_indices(shape, allow_newaxis=True))
    return sliced(key, shape, key)


DRAWN = {"slices": slices()}

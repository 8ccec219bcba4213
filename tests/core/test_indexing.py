"""`x[key]` and `x[key] = values` follow NumPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import basic_indices, integer_array_indices

from neonish.backends import create_backend

X = np.arange(120.0).reshape(2, 3, 4, 5)


def assert_like_numpy(key):
    tensor, expected = create_backend("cpu").array(X), X.copy()
    np.testing.assert_array_equal(tensor[key].get(), np.float32(X[key]), strict=True)
    values = -np.arange(X[key].size).reshape(X[key].shape)
    tensor[key] = expected[key] = values
    np.testing.assert_array_equal(tensor.get(), expected)


@given(basic_indices(X.shape, allow_newaxis=True) | integer_array_indices(X.shape))
def test_drawn_keys(key):
    assert_like_numpy(key)


@pytest.mark.parametrize(
    "key",
    [
        np.s_[[1, 0]],
        np.s_[[]],
        np.s_[:, [2, 0], [1, -1]],
        np.s_[[1, 0], :, [1, -1]],
        np.s_[0, :, [1, 3]],
        np.s_[:, [0, 1], None, [1, 2]],
        np.s_[:, :, [0, 1], ..., [1, 2]],
        np.s_[..., [[0], [4]]],
        np.s_[::-1, np.array([True, False, True])],
        np.s_[np.array(1), np.int64(-1)],
        np.s_[-9:9, 5:],
        X > 50,
        X[..., 0] < 0,
    ],
    ids=lambda key: repr(key)[:50],
)
def test_awkward_keys(key):
    assert_like_numpy(key)


@pytest.mark.parametrize("key", [True, np.False_, (0, np.array(True))])
def test_a_single_boolean_is_not_taken_for_a_position(cpu, key):
    with pytest.raises(IndexError, match="boolean"):
        cpu.array(X)[key]

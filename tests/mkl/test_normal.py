"""A seed gives the same weights on `mkl`, which draws large ones natively, as on the others."""

import copy

import numpy as np
import pytest

from neonish.backends.mkl.normal import LEAST_NATIVE_VALUES as LARGE
from neonish.layers.initial_values import transposed
from tests.mkl.support import start


@pytest.mark.parametrize("threads", [1, 3])
def test_large_normal_draws_have_numpys_bits_and_leave_its_state(threads):
    ours, numpys = start(threads=threads, rng_seed=5).rng, np.random.RandomState(5)
    # Odd sizes leave half a pair behind, and `randint` shifts the generator by a single word.
    for size in (LARGE, LARGE + 1, (LARGE // 2 + 1, 3), LARGE + 1, LARGE + 2, 3, LARGE):
        got, expected = (rng.normal(0.3, 1.7, size) for rng in (ours, numpys))
        assert got.shape == expected.shape and got.tobytes() == expected.tobytes()
        np.testing.assert_equal(ours.get_state(), numpys.get_state())
        assert ours.randint(2**31) == numpys.randint(2**31)
    assert copy.deepcopy(ours).normal() == numpys.normal()


def test_other_arguments_mean_what_they_do_in_numpy():
    ours, means = start(rng_seed=5).rng, np.arange(LARGE)
    expected = np.random.RandomState(5).normal(means, 1, LARGE)
    np.testing.assert_array_equal(ours.normal(means, 1, LARGE), expected)
    with pytest.raises(ValueError, match="scale < 0"):
        ours.normal(0, -1, LARGE)


def test_a_transpose_in_strips_has_the_last_rows_too():
    matrix = np.arange(37 * 5).reshape(37, 5)
    np.testing.assert_array_equal(transposed(matrix), matrix.T)

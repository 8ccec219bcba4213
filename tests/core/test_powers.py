import numpy as np
import pytest


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 21])
def test_whole_powers_of_integers_are_exact_integers(backend, exponent):
    x = np.array([-3, 0, 1, 7])
    got = (backend.array(x) ** exponent).get()
    assert got.dtype == x.dtype
    np.testing.assert_array_equal(got, x**exponent)

"""In batch norm's running statistics, samples weigh equally."""

import numpy as np
import pytest

from neonish import autograd
from neonish.data import ArrayIterator, Sequences
from neonish.layers import Affine, BatchNorm, GeneralizedCost
from neonish.models import Model
from neonish.optimizers import Adam
from neonish.transforms import SumSquared
from tests.neon.helpers import assert_close, normal

ROWS = np.array([0.0] * 8 + [100.0], np.float32)[:, None]
SHARE_OF_THE_LAST = 0.1 * 1 / (0.9 * 8 + 0.1 * 1)


def test_a_last_batch_of_one_counts_as_one_row(backend):
    model = Model([norm := BatchNorm(), Affine(1)])
    data = ArrayIterator(ROWS, ROWS, make_onehot=False, batch_size=8)
    model.fit(data, GeneralizedCost(SumSquared()), Adam(), 1)
    assert_close(norm.gmean, [100 * SHARE_OF_THE_LAST])
    assert_close(norm.gvar, [0.9 * (1 - SHARE_OF_THE_LAST)])
    assert sorted(model.state_dict())[:4] == [
        f"BatchNorm_0.{n}" for n in ("beta", "gamma", "gmean", "gvar")
    ]
    assert len(model.state_dict()) == 5


@pytest.mark.parametrize("hybridized", [False, True])
def test_a_padded_batch_counts_by_its_real_steps(cpu, hybridized):
    norm = BatchNorm().hybridize(hybridized)
    with autograd.train_mode():
        for value, lengths in ((0, [4, 4]), (5, [0, 0]), (100, [1, 0])):
            norm(Sequences(np.full((2, 4, 1), float(value)), np.array(lengths)))
    assert_close(norm.gmean, [100 * 0.1 / (0.9**2 * 8 + 0.1)])


def test_an_eager_batch_with_a_nan_leaves_the_statistics_alone(cpu):
    norm, x = BatchNorm(), normal(4, 2)
    with autograd.train_mode():
        norm(x)
        norm(x * [1, np.nan])
    assert_close(norm.gmean, 0.1 * x.mean(0))

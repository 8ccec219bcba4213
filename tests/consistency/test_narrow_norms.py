"""A layer norm over two features has a gradient that cancels almost wholly, and is no fault."""

import numpy as np
import pytest

from neonish.layers import Affine, Bias, GeneralizedCost, LayerNorm
from neonish.models import Model
from neonish.optimizers import Adam
from neonish.transforms import CrossEntropyMulti, Softmax


@pytest.mark.parametrize("seed", range(4))
def test_it_raises_no_alarm(mkl, seed):
    rng = np.random.default_rng(seed)
    batch = rng.normal(size=(4, 3, 2)).astype(np.float32), rng.integers(2, size=(4, 3))
    model = Model([Bias(0), LayerNorm(), Affine(2, activation=Softmax())])
    history = model.fit([batch], GeneralizedCost(CrossEntropyMulti()), Adam(), 2)
    assert history.costs[1] < history.costs[0]

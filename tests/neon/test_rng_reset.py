"""`be.rng_reset` repeats every draw."""

import numpy as np

from neonish import ops
from neonish.layers import Dropout, Linear
from neonish.models import Model


def test_weights_masks_and_noise_come_again(backend):
    def draws(model=None):
        model = model or Model([Linear(16), Dropout()])
        return model, np.append(model.fprop(np.ones((4, 2))).get(), ops.randn(3).get())

    model, first = draws()
    assert not np.array_equal(draws(model)[1], first)
    for used in (model, None):
        backend.rng_reset()
        assert np.array_equal(draws(used)[1], first)

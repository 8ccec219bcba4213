"""The norms that take their statistics from one sample."""

import numpy as np
import pytest

from neonish.layers.sample_norm import GroupNorm, InstanceNorm, RMSNorm
from neonish.models import Model

X = np.random.default_rng(0).normal(2, 3, (2, 4, 3, 4))
GAMMA = np.arange(1.0, 5)


def standardised(groups):
    rows = X.reshape(2, groups, -1)
    z = (rows - rows.mean(-1, keepdims=True)) / np.sqrt(rows.var(-1, keepdims=True) + 0.5)
    return z.reshape(X.shape) * GAMMA[:, None, None]


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: GroupNorm(2, eps=0.5), standardised(2)),
        (lambda: InstanceNorm(eps=0.5), standardised(4)),
        (lambda: RMSNorm(eps=0.5), GAMMA * X / np.sqrt((X * X).mean(-1, keepdims=True) + 0.5)),
    ],
)
def test_the_formula_also_after_reloading(backend, tmp_path, make, expected):
    norm = make()
    model = Model([norm], X.shape[1:])
    norm.gamma.set(GAMMA)
    model.save_params(tmp_path / "model.h5")
    for one in (model, Model(tmp_path / "model.h5")):
        np.testing.assert_allclose(one.get_outputs(X).reshape(X.shape), expected, atol=1e-5)


def test_steps_are_not_taken_for_channels(cpu):
    with pytest.raises(ValueError, match="are sequences"):
        Model([GroupNorm(2)], (4, 6))

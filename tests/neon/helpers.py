import numpy as np

from neonish import autograd


def normal(*shape, seed=0):
    return np.random.RandomState(seed).standard_normal(shape).astype(np.float32)


def assert_close(got, wanted, tolerance=2e-5):
    np.testing.assert_allclose(np.asarray(got), np.asarray(wanted), rtol=tolerance, atol=tolerance)


def gradients(layer, loss):
    """The gradient of `loss()` for each of the layer's parameters, as arrays."""
    with autograd.record():
        value = loss()
    params = list(layer.parameters())
    found = autograd.gradients(value, params)
    return [np.zeros(p.shape) if g is None else g.get() for p, g in zip(params, found, strict=True)]

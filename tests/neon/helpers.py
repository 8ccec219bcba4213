import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from neonish import autograd
from neonish.data import ArrayIterator

GOLDEN = Path(__file__).parent / "golden"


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


def read_case(name):
    """The settings of a recorded case, with its `arrays` and an iterator over its `data`."""
    case = SimpleNamespace(**json.loads((GOLDEN / f"{name}.json").read_text()))
    with np.load(GOLDEN / f"{name}.npz") as arrays:
        case.arrays = dict(arrays)
    case.data = ArrayIterator(
        case.arrays["X"],
        case.arrays.get("y"),
        nclass=case.nclass,
        lshape=case.lshape and tuple(case.lshape),
        make_onehot=case.make_onehot,
        batch_size=case.batch_size,
    )
    return case

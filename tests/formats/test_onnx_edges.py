"""An export gives the model's values at the edges too, and fails where the model would."""

import json

import numpy as np
import pytest

from neonish import ops
from neonish.layers import Layer, LookupTable
from neonish.models import Model
from tests.formats.test_onnx import exported, onnx

NANS = np.array([[1, np.nan, 2, np.nan], [np.inf, 3, np.nan, -1], [0, 5, 5, 1]], np.float32)
ROWS = np.arange(28, dtype=np.float32).reshape(7, 4)


class Applying(Layer):
    def __init__(self, function):
        super().__init__("function")
        self._function = function

    def forward(self, x):
        return self._function(x)


def both(function, path):
    model = Model([Applying(function)], (4,))
    return model, exported(model, path)


def assigned(x):
    y = x.copy()
    y[:, ::2] = x[:, 1:2] * 2
    y[:, [3, 3]] = x[:, :2]
    return y


@pytest.mark.parametrize(
    "function",
    [lambda x: x.max(1), lambda x: x.min(0), lambda x: x.argmax(1), lambda x: x.argsort()],
)
def test_nan(cpu, tmp_path, function):
    model, run = both(function, tmp_path)
    np.testing.assert_array_equal(run(NANS)[0], model(NANS).get())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[-5:],
        lambda x: x[:-5],
        lambda x: x[4::-1],
        assigned,
        lambda x: ops.sort(-x) + ops.cumsum(x, 1) + x.topk(1)[0],
        lambda x: ops.scatter_add(x, 1, x.argsort(), x),
        lambda x: ops.einsum("ni,nj->nij", x, ops.rms_norm(x, 4)),
        lambda x: ops.interpolate(x.reshape(-1, 1, 2, 2), 3, mode="bicubic"),
        lambda x: ops.pixel_shuffle(ops.group_norm(x[..., None, None], 2), 2),
    ],
)
def test_every_batch_size(cpu, tmp_path, function):
    model, run = both(function, tmp_path)
    for rows in (1, 3, 7):
        np.testing.assert_allclose(run(ROWS[:rows])[0], model(ROWS[:rows]).get(), 1e-5, 1e-5)


@pytest.mark.parametrize(
    "function", [lambda x: x * (2 if len(x) == 1 else 3), lambda x: x if len(x) > 2 else -x]
)
def test_a_model_that_treats_small_batches_apart_is_refused(cpu, tmp_path, function):
    with pytest.raises(ValueError, match="for a batch of 1 it computes something else"):
        both(function, tmp_path)


def test_a_batch_that_is_too_small_for_the_graph_fails(cpu, tmp_path):
    _, run = both(lambda x: x[-5:].mean(0), tmp_path)
    np.testing.assert_allclose(run(ROWS)[0], ROWS[-5:].mean(0))
    with pytest.raises(Exception, match="needs_a_batch_of_at_least_5"):
        run(ROWS[:3])


@pytest.mark.parametrize(
    "layer", [lambda: LookupTable(5, 3), lambda: Applying(lambda x: ops.one_hot(x, 5))]
)
def test_an_id_out_of_range_fails(cpu, tmp_path, layer):
    model = Model([layer()])
    ids = np.array([[0, 4]])
    expected, run = model(ids).get(), exported(model, tmp_path)
    np.testing.assert_array_equal(run(ids)[0], expected)
    with pytest.raises(Exception, match="value_out_of_range"):
        run(ids - 1)


def test_noise_has_its_distribution_and_is_new_at_each_run(cpu, tmp_path):
    _, run = both(lambda x: x + ops.randn(x.shape), tmp_path)
    first, second = (run(np.zeros((5000, 4)))[0] for _ in range(2))
    assert abs(first.mean()) < 0.05 and abs(first.std() - 1) < 0.05 and (first != second).any()


def test_the_training_command_stays_at_home(cpu, tmp_path):
    model = Model([Applying(abs)], (4,))
    model.metadata.update(run={"data": "/home/somebody/table.csv"}, classes=["a", "b"])
    exported(model, tmp_path)
    stored = onnx.load(tmp_path / "model.onnx").metadata_props
    assert {entry.key: json.loads(entry.value) for entry in stored} == {"classes": ["a", "b"]}

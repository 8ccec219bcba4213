import errno
import hashlib
import io
import json
import os
import random
from pathlib import Path

import h5py
import numpy as np
import pytest

from neonish import ops
from neonish.backends import create_backend, gen_backend
from neonish.core.optimizer_state import state_of
from neonish.formats import checksummed
from neonish.formats.checkpoint import Checkpoint
from neonish.initializers import Constant, Initializer
from neonish.layers import (
    LSTM,
    Activation,
    Affine,
    Conv,
    Dropout,
    GeneralizedCost,
    Layer,
    Linear,
    Pooling,
    RecurrentLast,
)
from neonish.models import Model, freeze
from neonish.optimizers import Adam
from neonish.transforms import CrossEntropyMulti, Softmax
from tests.runs import small

X, Y = small.arrays()
#: Written two steps into epoch 1, with what the run then did as metadata. It must stay readable.
VERSION_1 = Path(__file__).parent / "files" / "version1.h5"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.h5"


@pytest.fixture(scope="module")
def original():
    with create_backend("cpu", rng_seed=3):
        model = small.model()
        model.metadata["classes"] = ["a", "bé", "c"]
        small.fit(model, 2)
    return model


@pytest.fixture
def trained(cpu, original, path):
    """A model that is saved in `path`. Tests leave it as it is."""
    original.save_params(path)
    return original


def test_a_checkpoint_loads_on_any_backend_with_all_its_state(backend, original, path):
    original.save_params(path)
    loaded = Model(path)
    assert loaded.be is backend
    assert small.everything(loaded) == small.everything(original)
    assert (loaded.epoch_index, loaded.step_index) == (2, 2 * small.STEPS)
    assert loaded.journal.epochs == original.journal.epochs
    assert repr(loaded.optimizer) == repr(original.optimizer)
    np.testing.assert_allclose(loaded.get_outputs(X), original.get_outputs(X), atol=1e-6)


def test_a_loaded_model_trains_on_with_its_own_cost_and_optimizer(trained, path):
    loaded = Model(path)
    assert loaded.metadata == {"classes": ["a", "bé", "c"]}
    assert len(loaded.fit(small.data(), num_epochs=3, audit=False).costs) == small.STEPS


@pytest.mark.parametrize("is_built", [False, True])
def test_load_params_works_before_and_after_initialisation(trained, path, is_built):
    other = small.model()
    if is_built:
        other.initialize(6)
    other.load_params(path)
    assert small.everything(other) == small.everything(trained)


def test_states_can_be_left_out_at_either_end(trained, path, tmp_path):
    trained.save_params(tmp_path / "light.h5", keep_states=False)
    for loaded in (Model(path, weights_only=True), Model(tmp_path / "light.h5")):
        assert not any(state_of(param) for param in loaded.parameters())
        np.testing.assert_array_equal(loaded.get_outputs(X), trained.get_outputs(X))


def test_a_file_that_does_not_fit_changes_nothing(trained, path):
    other = Model([Affine(5, batch_norm=True), Affine(4, bias=Constant(0), name="head")], 6)
    before = small.everything(other)
    with pytest.raises(ValueError, match=r"layer 'head', which has W \(4, 5\).*W \(3, 5\)"):
        other.load_params(path)
    assert (small.everything(other), other.epoch_index) == (before, 0)
    with pytest.raises(ValueError, match=r"has 4 layers with weights .* this model has 1"):
        Model([Linear(3)]).load_params(path)


def test_frozen_parameters_stay_frozen(trained, path):
    freeze(model := Model(path))
    model.save_params(path)
    assert [param.frozen for param in Model(path).parameters()] == [True] * 3 + [False] * 2


def test_caffe_conventions_go_with_the_model_and_not_the_backend(path):
    images = np.random.RandomState(0).rand(2, 1, 7, 7)
    gen_backend("cpu", compat_mode="caffe")
    model = Model([Conv((1, 1, 2)), Pooling(2), Dropout(0.5), Linear(2)], (1, 7, 7))
    expected = model.get_outputs(images)
    model.save_params(path)
    backend = gen_backend("cpu")
    np.testing.assert_array_equal(Model(path).get_outputs(images), expected)
    assert backend.compat_mode is None


def test_carried_recurrent_state_survives(cpu, path):
    batches = [(X[i : i + 4].reshape(4, 3, 2), Y[i : i + 4]) for i in (0, 4)]
    model = Model([LSTM(4, reset_cells=False), RecurrentLast(), Affine(3, activation=Softmax())])
    model.fit(batches, GeneralizedCost(CrossEntropyMulti()), Adam(), 1)
    model.save_params(path)
    assert Model(path).fit(batches, num_epochs=2).costs == model.fit(batches, num_epochs=2).costs


class Gate(Layer):
    def __init__(self, start=1.0, name=None):
        super().__init__(name)
        self.start = start

    def build(self, in_shape):
        self.gain = self.parameter(in_shape, self.start)

    def forward(self, x):
        return x * ops.sigmoid(x.reshape(len(x), -1) * self.gain)


def squash(x):
    return x / (1 + abs(x))


class Ones(Initializer):
    def draw(self, shape, rng):
        return np.ones(shape)


def test_custom_layers_predict_without_their_code_and_train_with_it(cpu, path):
    layers = [Linear(4, Ones()), Gate(2.0), Activation(squash), Affine(3, activation=Softmax())]
    model = Model(layers)
    small.fit(model, 1)
    model.save_params(path)

    from_graph = Model(path)
    for rows in (X[:1], X):
        np.testing.assert_allclose(from_graph.get_outputs(rows), model.get_outputs(rows), atol=1e-7)
    with pytest.raises(ValueError, match=r"classes=\[Gate\]"):
        small.fit(from_graph, 2)
    from_graph.save_params(path)  # which must lose nothing
    assert small.fit(Model(path, classes=[Gate, squash]), 2).costs == small.fit(model, 2).costs


def test_a_subclass_with_its_own_forward_is_not_taken_for_its_layers(cpu, path):
    class Doubled(Model):
        def forward(self, x):
            return 2 * self.layers(x)

    model = Doubled([Linear(3)], 6)
    model.save_params(path)
    for loaded in (Model(path), Doubled(path)):
        np.testing.assert_array_equal(loaded.get_outputs(X), model.get_outputs(X))


def test_a_model_that_no_graph_can_hold_says_so_and_loads_with_its_class(cpu, path):
    class RowByRow(Layer):
        def forward(self, x):
            return ops.stack(list(x))

    with pytest.warns(UserWarning, match="only with its classes"):
        Model([Linear(2), RowByRow()], 6).save_params(path)
    with pytest.raises(ValueError, match="needs the code of RowByRow"):
        Model(path)
    assert Model(path, classes=[RowByRow]).get_outputs(X[:2]).shape == (2, 2)


def test_a_full_disk_leaves_the_previous_file_whole(trained, path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left.*model\.h5"):
        trained.save_params(path, keep_states=False)
    assert path.read_bytes() == before
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[:7], "is truncated"),
        (lambda data: data[:-1], r"is truncated: it has \d+ of its \d+ bytes"),
        (lambda data: data + b"\0", "checksum does not match"),
        (lambda data: data[:-9] + b"!" + data[-8:], "checksum does not match"),
        (lambda data: b"c" + data[1:], "header is damaged"),
        (lambda data: data.replace(b"version 3", b"version 4", 1), "version 4, which is newer"),
        (lambda data: data.replace(b"version 3", b"version 2", 1), "header has been altered"),
        (lambda data: data[512:], "another kind of HDF5"),
        (lambda data: b"label,x\n1,2\n", "is not a neonish checkpoint"),
    ],
)
def test_a_damaged_file_is_refused_with_the_reason(trained, path, damage, reason):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=rf"model\.h5 .*{reason}"):
        Model(path)


def test_no_flipped_bit_or_cut_goes_unnoticed(trained, path):
    whole, rng = path.read_bytes(), random.Random(0)
    for position in [*range(0, 512, 7), *rng.sample(range(len(whole)), 80)]:
        flipped = bytearray(whole)
        flipped[position] ^= 1 << rng.randrange(8)
        for damaged in (flipped, whole[:position]):
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match=r"model\.h5"):
                Model(path)


def test_no_weights_are_made_that_the_file_could_not_fill(trained, path):
    manifest, arrays = checksummed.read(path)
    checksummed.write(path, manifest | {"in_shape": {"tuple": [10**6]}}, arrays)
    with pytest.raises(ValueError, match=r"model\.h5 .*more than the file holds"):
        Model(path)


@pytest.mark.parametrize("kind", ["link", "external", "compressed", "huge", "text"])
def test_only_plain_arrays_inside_the_file_are_read(path, tmp_path, kind):
    (tmp_path / "private").write_bytes(bytes(64))
    image = io.BytesIO()
    with h5py.File(image, "w", userblock_size=checksummed.HEADER_BYTES) as file:
        file["manifest"] = np.frombuffer(json.dumps({"arrays": ["a"]}).encode(), np.uint8)
        if kind == "link":
            file["a"] = h5py.ExternalLink(str(tmp_path / "private"), "/")
        else:
            options = {
                "external": {"external": [(str(tmp_path / "private"), 0, 64)]},
                "compressed": {"compression": "gzip"},
                "huge": {"shape": (2**40,)},
                "text": {"dtype": "S8"},
            }
            file.create_dataset("a", **{"shape": (8,), "dtype": "u1"} | options[kind])
    body = image.getvalue()[checksummed.HEADER_BYTES :]
    header = checksummed._header(hashlib.sha256(body).hexdigest(), len(image.getvalue()))
    path.write_bytes(header + body)
    with pytest.raises(ValueError, match=r"lacks the array a|a is not a plain array|not followed"):
        checksummed.read(path)


def test_the_weights_can_be_read_with_h5py_alone(trained, path):
    with h5py.File(path) as file:
        assert file.attrs["format_version"] == 3
        np.testing.assert_array_equal(file["weights/fc/W"], trained.state_dict()["fc.W"])


def test_a_description_is_a_model_too(trained):
    twin = Model(trained.serialize())
    np.testing.assert_array_equal(twin.get_outputs(X), trained.get_outputs(X))
    assert str(twin) == str(trained)


def test_a_file_of_format_version_1_still_predicts_and_resumes(cpu):
    for model in (Model(VERSION_1), Model(VERSION_1, classes=[Gate])):
        np.testing.assert_allclose(model.get_outputs(X), model.metadata["outputs"], atol=1e-6)
    assert (model.epoch_index, model.step_index) == (1, small.STEPS + 2)
    kept, (_, stored) = Checkpoint.of(model).arrays, checksummed.read(VERSION_1)
    assert {name.partition("/")[0] for name in stored} >= {"weights", "optimizer", "random"}
    for name, array in stored.items():
        np.testing.assert_array_equal(kept[name], array, name)
    costs = model.fit(small.data(), num_epochs=3).costs
    np.testing.assert_allclose(costs, model.metadata["later_costs"], rtol=1e-5)

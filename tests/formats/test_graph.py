import json

import numpy as np
import pytest

from neonish import ops
from neonish.backends import gen_backend
from neonish.core.sequences import Sequences
from neonish.formats.graph import GraphLayer, PortableGraph
from neonish.formats.graph_capture import BatchDependence, capture
from neonish.layers import GRU, Activation, Affine, Layer, RecurrentLast
from neonish.models import Model
from neonish.models.workloads import WORKLOADS
from neonish.transforms import Softmax


@pytest.fixture(autouse=True)
def be():
    return gen_backend("cpu", batch_size=8, rng_seed=0)


def stored(model):
    graph = capture(model)
    text = json.dumps(graph.to_data(), allow_nan=False)
    return json.loads(text), {name: np.asarray(array) for name, array in graph.arrays.items()}


def reloaded(model):
    return Model([GraphLayer(PortableGraph.from_data(*stored(model)))])


def model_of(function, shape):
    return Model([Activation(function, name="custom")], shape)


FUNCTIONS = {
    "merged axes": lambda x: ops.softmax(x.reshape(-1, 3)).reshape(x.shape),
    "batch mean": lambda x: x - x.mean(0),
    "reversed rows": lambda x: x[::-1],
    "zeros for the batch": lambda x: ops.concatenate([x, np.ones((len(x), 2))], 1),
    "row numbers": lambda x: x[np.arange(len(x)), x.argmax(1)].reshape(-1, 1),
    "infinity": lambda x: ops.exp(ops.where(x > 0, x, -np.inf)),
    "fixed array": lambda x: x * np.arange(6.0),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("batch", [1, 6, 7])
def test_a_stored_graph_replays_at_any_batch_size(name, batch):
    model = model_of(FUNCTIONS[name], (6,))
    x = np.random.RandomState(0).randn(batch, 6)
    np.testing.assert_allclose(reloaded(model)(x).get(), model(x).get(), rtol=1e-6)


def test_weights_keep_their_names_and_softmax_its_logits():
    model = WORKLOADS["digits-cnn"].model()
    model.initialize((1, 8, 8))
    assert set(capture(model).arrays) == set(model.named_tensors())
    x = np.random.RandomState(0).randn(3, 1, 8, 8)
    y = reloaded(model)(x)
    np.testing.assert_array_equal(y.get(), model(x).get())
    assert y.logits[0] == "softmax"


def test_a_batch_size_that_equals_a_width_does_no_harm():
    model = model_of(lambda x: x.reshape(19, -1).reshape(x.shape) + 1, (19,))
    np.testing.assert_array_equal(reloaded(model)(np.zeros((2, 19))).get(), np.ones((2, 19)))


def test_ids_stay_integers_and_are_checked():
    class Table(Layer):
        def build(self, in_shape):
            self.W = self.parameter((5, 2), np.arange(10).reshape(5, 2))

        def forward(self, x):
            return ops.embedding(x, self.W)

    model = Model([Table(name="table")])
    model(np.zeros((1, 3), np.int32))
    twin = reloaded(model)
    assert twin(np.array([[0, 4, 1]])).get()[0, 1].tolist() == [8, 9]
    with pytest.raises(ValueError, match=r"layer 'table'.*id 5"):
        twin(np.array([[0, 5, 1]]))


def test_lengths_are_optional_and_carried_state_is_left_out(be):
    model, x = Model([GRU(3), RecurrentLast()], (4, 2)), be.rng.randn(2, 4, 2)
    for batch in (x, Sequences(x, np.array([4, 2]))):
        model.reset_state()
        wanted = model(batch).get()
        np.testing.assert_allclose(reloaded(model)(batch).get(), wanted, rtol=1e-6)


def test_a_loop_over_the_batch_is_named():
    model = model_of(lambda x: ops.stack([row * 2 for row in x]), (4,))
    with pytest.raises(BatchDependence, match="layer 'custom'"):
        capture(model)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data.update(version=99), "version is 99"),
        (lambda data: data.pop("steps"), "lacks the entry 'steps'"),
        (lambda data: data["arrays"].append("other"), "lacks the arrays other"),
        (lambda data: data["steps"][0].update(op="system"), "'system' is not an op"),
        (lambda data: data["steps"][0].update(inputs=[50]), "reshape in layer 'fc'"),
        (lambda data: data["steps"][0]["attrs"].update(shape=[9, 9]), "does not fit"),
        (lambda data: data["steps"][0]["attrs"].update(shape="f();"), "not a plain word"),
        (lambda data: data.update(outputs=50), "outputs are missing"),
    ],
)
def test_a_damaged_graph_is_refused(damage, message):
    data, arrays = stored(Model([Affine(3, activation=Softmax(), name="fc")], (1, 2, 2)))
    damage(data)
    with pytest.raises(ValueError, match=message):
        PortableGraph.from_data(data, arrays)

import gzip
import io
import os
import pickle

import numpy as np
import pytest

from neonish import layers
from neonish.core.optimizer_state import state_of
from neonish.files import pickles
from neonish.formats import neon_pickle
from neonish.initializers import Constant, Orthonormal
from neonish.layers import Affine, Conv, GeneralizedCost, Layer, Pooling
from neonish.models import Model
from neonish.optimizers import Adam, MultiOptimizer, RMSProp
from neonish.transforms import Rectlin, Softmax, SumSquared, Tanh
from neonish.util.modeldesc import ModelDescription
from neonish.util.persist import load_obj, save_obj
from tests.data.samples import allocating_under
from tests.neon.helpers import GOLDEN, assert_close, normal, read_case

# {"W": np.array([[1.5, -2]], "f4")} in protocol 2, with bytes as Python 2's strings.
FROM_PYTHON_2 = (
    b"\x80\x02}U\x01Wcnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
    b"(K\x01K\x01K\x02\x86cnumpy\ndtype\nU\x02f4K\x00K\x01\x87R(K\x03U\x01<NNNJ\xff\xff\xff\xff"
    b"J\xff\xff\xff\xffK\x00tb\x89U\x08\x00\x00\xc0?\x00\x00\x00\xc0tbs."
)


def entries(description):
    return description["model"]["config"]["layers"]


def test_a_pickle_from_python_2():
    assert pickles.load(io.BytesIO(FROM_PYTHON_2))["W"].tolist() == [[1.5, -2]]


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_arrays_survive_every_protocol(protocol):
    arrays = [
        normal(2, 3),
        np.asfortranarray(normal(2, 3)),
        np.arange(3, dtype=">i4"),
        np.zeros((0, 2)),
        np.array(["ab", "c"]),
        np.array([[1], [2, 3]], object),
        np.float32(2),
        np.array(True),
    ]
    loaded = pickles.load(io.BytesIO(pickle.dumps({"all": (arrays, {1})}, protocol)))
    assert loaded["all"][1] == {1}
    for got, wanted in zip(loaded["all"][0], arrays, strict=True):
        assert (got.dtype, got.shape, got.tolist()) == (wanted.dtype, wanted.shape, wanted.tolist())


@pytest.mark.parametrize("wrap", [lambda x: {"model": x}, lambda x: np.array([x], object)])
def test_code_in_a_file_is_refused_by_name_and_not_run(cpu, tmp_path, wrap):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "model.prm").write_bytes(pickle.dumps(wrap(MakesFolder()), 2))
    for read in (Model, load_obj):
        with pytest.raises(ValueError, match=r"\.mkdir, which is refused"):
            read(tmp_path / "model.prm")
    assert not (tmp_path / "ran").exists()


def test_a_structured_type_is_refused():
    with pytest.raises(ValueError, match="the NumPy type 'V8'"):
        pickles.load(io.BytesIO(pickle.dumps(np.zeros(1, [("a", object)]))))


def test_a_damaged_file_is_a_value_error():
    data = (GOLDEN / "gru.end.prm").read_bytes()
    for end in range(0, len(data), 97):
        with pytest.raises(ValueError, match="damaged"):
            pickles.load(io.BytesIO(data[:end]))


@pytest.mark.parametrize(
    "start",
    [b"Nr\0\0\0\x01", b"Np16777216\n", b"B\0\0\0\x10", b"\x96\0\0\0\x10\0\0\0\0"],
    ids=["binary index", "index", "bytes", "bytearray"],
)
def test_no_memory_is_taken_for_a_size_that_a_pickle_only_declares(start):
    with allocating_under(1 << 20), pytest.raises(ValueError, match="damaged"):
        pickles.load(io.BytesIO(b"\x80\x05" + start + b"."))


def test_pickles_are_read_one_after_another():
    stream = io.BytesIO(b"(lp0\nS'\\xff'\np1\naI7\na." + pickle.dumps([1, 300, 70_000], 2))
    assert [pickles.load(stream), pickles.load(stream)] == [["\xff", 7], [1, 300, 70_000]]


def test_a_damaged_gzip_file_is_noticed_by_its_checksum(tmp_path):
    packed = gzip.compress(pickle.dumps(b"weights"), compresslevel=0)
    (tmp_path / "a.pkl.gz").write_bytes(packed.replace(b"weights", b"heights"))
    with pytest.raises(ValueError, match="CRC check failed"):
        pickles.load(tmp_path / "a.pkl.gz")


@pytest.mark.parametrize(
    "change, message",
    [
        ({"type": True}, "stands where a class and its config belong"),
        ({"params": 0.5}, "the params of a Linear are damaged"),
        ({"states": 0.5}, "the states of a Linear are damaged"),
        ({"config": {"nout": 9, "name": []}}, "the name of a Linear is not text"),
        ({"config": {"nout": 10**6}}, r"\(1000000, 12\) are more than the file holds"),
    ],
)
def test_an_entry_that_makes_no_sense_is_blamed_on_the_file(cpu, tmp_path, change, message):
    description = neon_pickle.read(GOLDEN / "mlp_adam.end.prm")
    entries(description)[0] |= change
    save_obj(description, tmp_path / "model.prm")
    with pytest.raises(ValueError, match=rf"model\.prm cannot be loaded: .*{message}"):
        Model(tmp_path / "model.prm")


@pytest.mark.parametrize(
    "kind, message",
    [
        ("neon.layers.layer.BinaryLinear", "not supported in neonish; use Affine"),
        ("os.system", "os.system, which is not a stock class"),
    ],
)
def test_a_class_that_is_not_stock_is_named(cpu, kind, message):
    description = neon_pickle.read(GOLDEN / "mlp_adam.end.prm")
    entries(description)[0]["type"] = kind
    with pytest.raises(ValueError, match=message):
        Model(description)


def test_a_ported_layer_takes_its_weights_from_neons_file(cpu):
    class Shift(Layer):
        def __init__(self, init, name=None):
            super().__init__(name)

        def build(self, in_shape):
            self.W = self.parameter(in_shape, 0)

        def forward(self, x):
            return x + self.W

    case, description = read_case("mlp_adam"), neon_pickle.read(GOLDEN / "mlp_adam.end.prm")
    entries(description)[1]["type"] = "__main__.Shift"
    assert_close(
        Model(description, classes=[Shift]).get_outputs(case.data), case.arrays["out_after"]
    )


def mlp(classes=3):
    sizes = (9, Rectlin()), (7, Tanh()), (classes, Softmax())
    return Model([Affine(n, bias=Constant(0), activation=f) for n, f in sizes])


@pytest.mark.parametrize("knows_its_input", [True, False])
def test_weights_load_by_position_before_a_model_is_built(cpu, tmp_path, knows_its_input):
    case, description = read_case("mlp_adam"), load_obj(GOLDEN / "mlp_adam.end.prm")
    if not knows_its_input:
        del description["train_input_shape"]
    save_obj(description, tmp_path / "new" / "model.pkl.gz")
    assert gzip.decompress((tmp_path / "new" / "model.pkl.gz").read_bytes())
    model = mlp()
    model.load_params(tmp_path / "new" / "model.pkl.gz")
    assert_close(model.get_outputs(case.data), case.arrays["out_after"])
    assert_close(state_of(model.layers.layers[0].W)["v"], entries(description)[0]["states"][1])


def test_a_file_that_does_not_fit_changes_nothing(cpu):
    model = mlp(classes=4)
    model.initialize(12)
    before = model.state_dict()
    with pytest.raises(ValueError, match=r"'Linear_2': its W is \(4, 7\).*\(3, 7\)"):
        model.load_params(GOLDEN / "mlp_adam.end.prm")
    assert all((array == before[key]).all() for key, array in model.state_dict().items())


def test_epochs_are_restored_only_with_the_states_of_a_trained_model(cpu):
    assert Model(GOLDEN / "conv_pool_odd.start.prm").epoch_index == 0
    assert Model(GOLDEN / "gru.end.prm", weights_only=True).epoch_index == 0
    assert Model(GOLDEN / "gru.end.prm").epoch_index == 3


def test_an_older_files_separate_bias_fills_a_biased_convolution(cpu):
    old = Model([layers.Convolution((2, 2, 3)), layers.Bias(Constant([1, 2, 3]))], (1, 3, 3))
    new, x = Model([Conv((2, 2, 3), bias=Constant(0))]), normal(2, 1, 3, 3)
    neon_pickle.load_weights(new, neon_pickle.description_of(old, get_weights=True))
    assert_close(new(x), old(x))


def test_a_caffe_model_keeps_its_conventions_without_changing_the_backend(cpu):
    description = neon_pickle.description_of(Model([Pooling(2), layers.Dropout(0.5)]))
    description["backend"]["compat_mode"] = "caffe"
    assert Model(description).get_outputs(np.ones((1, 1, 3, 3))).tolist() == [[1, 1, 1, 1]]
    assert cpu.compat_mode is None


def test_one_layer_can_be_taken_from_a_file(cpu):
    description = ModelDescription(load_obj(GOLDEN / "mlp_adam.end.prm"))
    assert description.layers()[:2] == ["fc1", "fc1_bias"]
    layer = layers.Linear(9)
    layer.load_weights(description.getlayer("fc1"), load_states=False)
    layer(normal(1, 12))
    assert_close(layer.get_params()[0][0], description.getlayer("fc1")["params"]["W"])


def everything():
    node = layers.BranchNode()
    image = [layers.Reshape((1, 4, 4)), Conv((2, 2, 3), batch_norm=True), layers.LRN(3)]
    image += [layers.Deconv((2, 2, 2), bias=Constant(1)), Affine(4, Orthonormal())]
    text = [
        layers.LookupTable(5, 3),
        layers.DeepBiLSTM(2, depth=2),
        layers.GRU(3, reset_after=True),
    ]
    merged = layers.MergeMultistream([image, [text, layers.RecurrentMean()]], "stack")
    return layers.Tree([[merged, node, Affine(2)], [node, Affine(2)]], alphas=[1, 0.5])


@pytest.mark.parametrize("through", ["checkpoint", "description"])
def test_every_kind_of_layer_is_rebuilt_and_trains_on_as_before(cpu, tmp_path, through):
    data = [([normal(3, 16), np.array([[0, 1], [2, 3], [4, 0]])], normal(3, 2))]
    cost = layers.Multicost([GeneralizedCost(SumSquared()) for _ in range(2)], [1, 2])
    optimizer = MultiOptimizer({"default": Adam(), "BiLSTM": RMSProp()})
    model = Model(everything())
    model.fit(data, cost, optimizer, 1)
    if through == "checkpoint":
        model.save_params(tmp_path / "model.h5")
        twin = Model(tmp_path / "model.h5")
    else:
        twin = Model(neon_pickle.description_of(model, get_weights=True, keep_states=True))
        model.reset_state()
    assert twin.fit(data, cost, optimizer, 3).costs == model.fit(data, cost, optimizer, 3).costs

import json
import sys

import numpy as np
import pytest

from neonish import ops
from neonish.cli import main
from neonish.core.sequences import Sequences
from neonish.formats.onnx import export_onnx
from neonish.initializers import Gaussian
from neonish.layers import Activation, BiLSTM, Layer, LookupTable, RecurrentLast, TransformerBlock
from neonish.models import Model
from neonish.models.workloads import WORKLOADS
from tests.neon.helpers import GOLDEN
from tests.ops.cases import CASES
from tests.ops.harness import draw_inputs, forward, is_float

onnx = pytest.importorskip("onnx", reason='pip install ".[onnx]"')
onnxruntime = pytest.importorskip("onnxruntime", reason="ONNX Runtime is the oracle")


def exported(model, path, **options):
    """The exported model, as a function of arrays."""
    export_onnx(model, path / "model.onnx", **options)
    return runnable(path / "model.onnx")


def runnable(file):
    onnx.checker.check_model(file, full_check=True)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(file, settings)
    types = {"tensor(float)": np.float32, "tensor(int64)": np.int64, "tensor(int32)": np.int32}

    def run(*arrays):
        pairs = zip(session.get_inputs(), arrays, strict=True)
        return session.run(None, {wire.name: x.astype(types[wire.type]) for wire, x in pairs})

    return run


def assert_matches(got, wanted, tolerance=1e-4):
    assert got.shape == wanted.shape
    largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    np.testing.assert_allclose(got, wanted, tolerance, tolerance * largest)


class Constants(Layer):
    """Runs an op's case on fixed inputs, whatever the batch."""

    def __init__(self, case, inputs):
        super().__init__("case")
        self._case, self._inputs = case, inputs

    def forward(self, x):
        return forward(self._case, [self.be.array(array) for array in self._inputs])


def is_ordinary(case):
    """What a runtime makes of NaN, of empty tensors and of a mean of 1e4 is its own affair."""
    inputs = draw_inputs(case, np.random.default_rng(0))
    plain = all(np.isfinite(x).all() and x.size for x in inputs if is_float(x))
    is_random = "dropout" in case.name or "noise" in case.name
    return (
        plain
        and not case.name.startswith("twice")
        and not is_random
        and case.name != "layer_norm-large-mean"
    )


#: An op of the sparse update, which no inference graph has, and a cell that ONNX's GRU lacks.
WITHOUT_A_FORM = ("unique_ids", "recurrent-gru-identity")
ORDINARY = list(filter(is_ordinary, CASES))


@pytest.mark.parametrize(
    "case", [c for c in ORDINARY if c.name.startswith(WITHOUT_A_FORM)], ids=repr
)
def test_a_case_without_a_form_is_refused_by_name(cpu, tmp_path, case):
    model = Model([Constants(case, draw_inputs(case, np.random.default_rng(0)))], (1,))
    with pytest.raises(ValueError, match=f"{case.name.split('-')[0]} in layer 'case' has no ONNX"):
        export_onnx(model, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "case", [c for c in ORDINARY if not c.name.startswith(WITHOUT_A_FORM)], ids=repr
)
def test_the_cases_of_every_op(cpu, tmp_path, case):
    inputs = draw_inputs(case, np.random.default_rng(0))
    model, x = Model([Constants(case, inputs)]), np.zeros((1, 1))
    wanted = [y.get() for y in model(x)]
    for got, one in zip(exported(model, tmp_path)(x), wanted, strict=True):
        assert got.dtype == one.dtype
        assert_matches(got * 1, one * 1)


@pytest.mark.parametrize("name", WORKLOADS)
def test_every_workload(mkl, tmp_path, name):
    workload = WORKLOADS[name]
    model = workload.model()
    model.initialize(workload.in_shape)
    for key, tensor in model.named_tensors().items():
        if key.endswith(("gamma", "gvar")):  # so that deep residual sums leave softmax unsaturated
            tensor.set(mkl.rng.uniform(0.5, 1, tensor.shape) * (2 if "gvar" in key else 1))
    x, _ = workload.random_data(2)
    wanted = model.get_outputs(x)
    assert np.median(wanted.max(-1)) < 0.999
    assert_matches(exported(model, tmp_path)(x)[0].reshape(wanted.shape), wanted)


@pytest.mark.parametrize("case", sorted(file.stem for file in GOLDEN.glob("*.npz")))
def test_the_command_takes_every_model_of_neon(tmp_path, case):
    recorded = np.load(GOLDEN / f"{case}.npz")
    assert main(["export", str(GOLDEN / f"{case}.end.prm"), str(tmp_path / "model.onnx")]) == 0
    (declared,) = onnx.load(tmp_path / "model.onnx").graph.input
    shape = [dim.dim_value for dim in declared.type.tensor_type.shape.dim[1:]]
    rows = 5 if "stateful" in case else None  # an export starts every batch from zeros
    x, wanted = recorded["X"][:rows], recorded["out_after"][:rows]
    x = x.reshape(-1, *shape[::-1]).swapaxes(1, 2) if len(shape) == 2 else x.reshape(-1, *shape)
    (got,) = runnable(tmp_path / "model.onnx")(x)
    assert_matches(got.reshape(wanted.shape), wanted)


CUSTOM = {
    "merged axes": lambda x: ops.softmax(x.reshape(-1, 3)).reshape(x.shape),
    "batch mean": lambda x: x - x.mean(0),
    "reversed": lambda x: x[::-1, 4::-2],
    "padded rows": lambda x: ops.pad(x, [(1, 2), (0, 1)]),
    "ones": lambda x: ops.concatenate([x, np.ones((len(x), 2)), ops.full((len(x), 1), 3)], 1),
    "row numbers": lambda x: x[np.arange(len(x)), x.argmax(1)].reshape(-1, 1),
    "pairs": lambda x: (x @ x.T).reshape(len(x), 1, len(x)).max(2),
}


@pytest.mark.parametrize("name", CUSTOM)
def test_custom_layers_take_any_batch_size(cpu, tmp_path, name):
    model = Model([Activation(CUSTOM[name])], (6,))
    run = exported(model, tmp_path)
    for batch in (1, 6, 7):
        x = cpu.rng.randn(batch, 6)
        assert_matches(run(x)[0], model(x).get())


def test_a_text_model_takes_lengths_and_keeps_its_metadata(cpu, tmp_path):
    layers = [LookupTable(9, 4), TransformerBlock(2, init=Gaussian()), BiLSTM(3), RecurrentLast()]
    model = Model(layers, (5,))
    model.metadata = {"preprocessing": {"kind": "text"}, "classes": ["no", "yes"]}
    ids, lengths = cpu.rng.randint(9, size=(3, 5)), np.array([5, 2, 1])
    assert_matches(exported(model, tmp_path)(ids, lengths)[0], model(Sequences(ids, lengths)).get())
    stored = {entry.key: entry.value for entry in onnx.load(tmp_path / "model.onnx").metadata_props}
    assert json.loads(stored["classes"]) == ["no", "yes"]


def test_the_command_exports_custom_layers_without_their_code(cpu, tmp_path, capsys):
    class Gate(Layer):
        def build(self, in_shape):
            self.gain = self.parameter(in_shape, Gaussian())

        def forward(self, x):
            return x * ops.sigmoid(x * self.gain)

    model, x, saved = Model([Gate()], (4,)), cpu.rng.randn(3, 4), str(tmp_path / "run.h5")
    model.save_params(saved)
    assert main(["export", saved, saved]) == 1
    assert main(["export", saved, str(tmp_path / "model.onnx"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["inputs"] == {"input": ["batch", 4]}
    assert_matches(runnable(tmp_path / "model.onnx")(x)[0], model(x).get())


def test_an_op_without_a_form_is_named_and_nothing_is_written(cpu, tmp_path):
    model = Model([Activation(lambda x: ops.dropout(x, 0.5), name="noise")], (4,))
    with pytest.raises(ValueError, match="random_mask in layer 'noise' has no ONNX form"):
        export_onnx(model, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_a_missing_library_gives_the_install_command(cpu, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[onnx\]"'):
        export_onnx(Model([Activation(ops.relu)], (4,)), tmp_path / "model.onnx")

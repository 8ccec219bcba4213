"""Recurrent state as inputs and outputs of an export."""

from pathlib import Path

import numpy as np
import pytest

from neonish.formats.onnx import export_onnx
from neonish.layers import GRU, LSTM, Affine, Layer, LookupTable
from neonish.models import Model

onnxruntime = pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.usefixtures("cpu")
IDS = np.random.default_rng(0).integers(10, size=(3, 8))


def reader(reset_cells):
    recurrent = [LSTM(5, reset_cells=reset_cells), GRU(4, reset_cells=reset_cells)]
    model = Model([LookupTable(10, 6), *recurrent, Affine(2)])
    model.initialize((4,))
    return model


def exported(model, folder, **options):
    export_onnx(model, folder / "model.onnx", **options)
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    return session, [given.name for given in session.get_inputs()]


@pytest.mark.parametrize(("reset_cells", "state"), [(False, None), (None, True)])
def test_two_calls_give_what_one_long_sequence_gives(tmp_path, reset_cells, state):
    model = reader(reset_cells)
    session, names = exported(model, tmp_path, state=state)
    assert names == ["input", "state_0", "state_1"]
    states, outputs = [np.zeros((3, 10), np.float32), np.zeros((3, 4), np.float32)], []
    for half in np.split(IDS, 2, axis=1):
        feed = dict(zip(names, [half, *states], strict=True))
        output, *states = session.run(["output", "next_state_0", "next_state_1"], feed)
        outputs.append(output)
    np.testing.assert_allclose(np.concatenate(outputs, axis=1), model(IDS).get(), atol=1e-6)


@pytest.mark.parametrize(("reset_cells", "state"), [(None, None), (True, None), (False, False)])
def test_otherwise_there_is_one_input(tmp_path, reset_cells, state):
    assert exported(reader(reset_cells), tmp_path, state=state)[1] == ["input"]


def test_a_checkpoint_of_version_1_exports_its_state_when_asked(tmp_path):
    model = Model(Path(__file__).parents[1] / "runs/files/version1-recurrent.h5")
    with pytest.warns(UserWarning, match="give --state"):
        assert exported(model, tmp_path)[1] == ["input"]
    assert exported(model, tmp_path, state=True)[1] == ["input", "state"]


def test_padding_leaves_the_state_alone(tmp_path):
    session, names = exported(reader(False), tmp_path, lengths=True)
    start = [np.ones((3, 10), np.float32), np.ones((3, 4), np.float32)]
    feed = dict(zip(names, [IDS[:, :4], *start, np.int32([4, 0, 2])], strict=True))
    (state,) = session.run(["next_state_0"], feed)
    assert (state == 1).all(axis=1).tolist() == [False, True, False]


def test_the_stored_graph_does_not_stand_in_for_a_model_with_state(tmp_path):
    class Twice(Layer):
        def forward(self, x):
            return 2 * x

    with pytest.warns(UserWarning, match="only with its classes.*carries state"):
        Model([GRU(4, reset_cells=False), Twice()], (3, 2)).save_params(tmp_path / "run.h5")
    with pytest.raises(ValueError, match=r"classes=\[Twice\]"):
        Model(tmp_path / "run.h5")

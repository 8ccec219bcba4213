import numpy as np
import pytest

from neonish.initializers import Constant
from neonish.layers import Affine, Dropout
from neonish.models import Model

X = np.random.RandomState(0).randn(3, 4)


def small(outputs=2):
    hidden = Affine(5, batch_norm=True, name="fc")
    return Model([hidden, Dropout(), Affine(outputs, bias=Constant(1), name="out")], (4,))


def test_a_state_dict_holds_copies_of_weights_and_statistics(backend):
    model, other = small(), small()
    state = model.state_dict()
    norm = [f"fc_bnorm.{name}" for name in ("beta", "gamma", "gmean", "gvar")]
    assert list(state) == ["fc.W", *norm, "out.W", "out_bias.W"]
    assert not np.allclose(other.get_outputs(X), model.get_outputs(X))
    assert other.load_state_dict(state) == ([], [])
    state["fc.W"][...] = 0
    np.testing.assert_array_equal(other.get_outputs(X), model.get_outputs(X))


def test_safetensors_goes_both_ways(cpu, tmp_path):
    library = pytest.importorskip("safetensors.numpy", reason='pip install ".[pretrained]"')
    model = small()
    model.save_safetensors(tmp_path / "ours.safetensors")
    theirs = library.load_file(tmp_path / "ours.safetensors")
    np.testing.assert_equal(theirs, model.state_dict())
    halves = {name: (array / 2).astype(np.float16) for name, array in theirs.items()}
    library.save_file(halves, tmp_path / "theirs.safetensors")
    model.load_state_dict(tmp_path / "theirs.safetensors")
    np.testing.assert_equal(model.state_dict(), halves)


def test_a_mismatch_lists_names_and_shapes_and_changes_nothing(cpu):
    model, state = small(), small(outputs=3).state_dict()
    before = model.state_dict()
    state["extra"] = state.pop("fc_bnorm.gvar")
    state["fc_bnorm.gmean"] = np.array([0, 0, np.inf, -1e39, 0])
    with pytest.raises(ValueError) as caught:
        model.load_state_dict(state)
    for line in (
        "out.W: the model has (2, 5), the state (3, 5)",
        "missing:\n  fc_bnorm.gvar (5,)",
        "unexpected:\n  extra (5,)",
        "too large:\n  fc_bnorm.gmean: float32 cannot hold -1e+39",
    ):
        assert line in str(caught.value)
    np.testing.assert_equal(model.state_dict(), before)


def test_without_strict_the_strangers_are_returned(cpu):
    model = small()
    missing, unexpected = model.load_state_dict({"fc.W": np.ones((5, 4)), "x": 1}, strict=False)
    assert ("out.W" in missing, unexpected) == (True, ["x"])
    assert model.state_dict()["fc.W"].min() == 1


def test_a_model_without_weights_says_so(cpu):
    with pytest.raises(ValueError, match="initialize"):
        Model([Affine(2)]).state_dict()

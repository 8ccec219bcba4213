"""Writing safetensors holds no second copy of the weights."""

import tracemalloc

import numpy as np
import pytest

from neonish.files.safetensors import read_safetensors
from neonish.layers import Linear
from neonish.models import Model


def test_save_safetensors_copies_no_weights(cpu, tmp_path):
    pytest.importorskip("safetensors.numpy")
    model, path = Model([Linear(1024, name="fc")], (1024,)), tmp_path / "w.safetensors"
    tracemalloc.start()
    try:
        model.save_safetensors(path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1024 * 1024
    assert np.array_equal(read_safetensors(path)["fc.W"], model.state_dict()["fc.W"])
    (tmp_path / "usual").touch()
    assert path.stat().st_mode == (tmp_path / "usual").stat().st_mode

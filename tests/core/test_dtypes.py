"""bfloat16 is a type like any other: of tensors, of casts and in checkpoints."""

import numpy as np

from neonish import ops
from neonish.core.dtypes import bfloat16
from neonish.layers import Layer
from neonish.models import Model

EXACT = [1.5, -(2.0**100), 2.0**-100]


class Table(Layer):
    def build(self, in_shape):
        self.values = self.be.zeros(3, "bfloat16")

    def forward(self, x):
        return x * self.values


def test_an_array_of_it_is_widened_like_any_float_unless_it_is_asked_for(backend):
    given = np.array(EXACT, bfloat16())
    wide, kept = backend.array(given), backend.array(EXACT, "bfloat16")
    assert (wide.dtype, kept.dtype) == (np.float32, bfloat16())
    assert wide.get().tolist() == kept.get().astype(float).tolist() == EXACT


def test_a_cast_rounds_to_the_nearest_even(cpu):
    x = cpu.array([1 + 2.0**-8, 1 + 3 * 2.0**-8])
    assert ops.cast(x, "bfloat16").astype("float32").get().tolist() == [1, 1 + 2.0**-6]


def test_a_checkpoint_keeps_it_exactly(cpu, tmp_path):
    saved, loaded = Table(), Table()
    model = Model([saved], (3,))
    saved.values.set(EXACT)
    model.save_params(tmp_path / "model.h5")
    Model([loaded], (3,)).load_params(tmp_path / "model.h5")
    assert loaded.values.dtype == bfloat16() and loaded.values.get().astype(float).tolist() == EXACT
    assert Model(tmp_path / "model.h5").get_outputs(np.ones((1, 3)))[0].tolist() == EXACT

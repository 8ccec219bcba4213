"""`lengths` go with every op that keeps the batch and time axes, and with no other."""

import numpy as np
import pytest

from neonish import ops
from neonish.core.sequences import Sequences
from neonish.layers import BiLSTM, Layer, RecurrentMean
from neonish.models import Model

EYE = np.eye(3)


@pytest.fixture
def x(cpu):
    """All sizes are equal, so that a shape says nothing."""
    x = cpu.ones((3, 3, 3))
    x.lengths = cpu.array([3, 1, 2], np.int32)
    return x


@pytest.mark.parametrize(
    "function",
    [
        lambda x: 1 - x * 2,
        lambda x: ops.where(x > 0, ops.gelu(x), EYE).detach(),
        lambda x: ops.dropout(x).astype(np.int32),
        lambda x: x @ EYE,
        lambda x: ops.linear(x, EYE),
        lambda x: ops.einsum("ntf,fg->ntg", x, EYE),
        lambda x: ops.rms_norm(ops.layer_norm(x, 3), 3),
        lambda x: ops.softmax(x).sum(-1),
        lambda x: ops.embedding(x.argmax(-1), EYE),
        lambda x: ops.concatenate([x[..., 1:], x[:, :, [0]]], -1),
        lambda x: x[..., None].transpose(0, 1, 3, 2),
        lambda x: ops.cumsum(ops.sort(x), 1),
        lambda x: ops.rotary(x[..., :2]),
        lambda x: ops.scaled_dot_product_attention(x, x, x),
    ],
)
def test_kept(x, function):
    assert function(x).lengths is x.lengths


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.transpose(0, 2, 1),
        lambda x: x.sum(1),
        lambda x: x[:, 0],
        lambda x: x[0],
        lambda x: x[:, ::-1],
        lambda x: x[[2, 1, 0]],
        lambda x: EYE @ x,
        lambda x: ops.linear(x.sum(-1), EYE),
        lambda x: ops.einsum("ntf->nft", x),
    ],
)
def test_not_kept(x, function):
    assert function(x).lengths is None


@pytest.mark.parametrize(
    ("key", "expected"),
    [(np.s_[:, 1:], [2, 0, 1]), (np.s_[:, :-1], [2, 1, 2]), (np.s_[::-2, ::2], [1, 2])],
)
def test_a_slice_has_the_real_steps_that_it_covers(x, key, expected):
    assert x[key].lengths.tolist() == expected


def test_a_step_is_real_where_it_is_in_all_operands(cpu, x):
    other = cpu.ones((3, 3, 1))
    other.lengths = cpu.array([2, 2, 2], np.int32)
    assert (x * other).lengths.tolist() == [2, 1, 2]


@pytest.mark.parametrize("inner", [RecurrentMean, lambda: BiLSTM(2, reset_cells=True)])
def test_a_padded_row_gives_what_it_gives_alone(backend, inner):
    class Block(Layer):
        def __init__(self):
            super().__init__()
            self.inner = inner()

        def forward(self, x):
            return self.inner(x * 2 + 1)

    model, x = Model([Block()]), np.random.default_rng(0).normal(size=(2, 4, 2))
    padded = model.get_outputs(Sequences(x, np.array([4, 2])))
    np.testing.assert_allclose(padded[1, :2], model.get_outputs(x[1:, :2])[0], atol=1e-6)

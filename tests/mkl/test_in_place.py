"""`fit` reads a large batch where it is, if that is safe, and with the bits that a copy gives."""

import mmap
from unittest import mock

import numpy as np
import pytest

from neonish import ops
from neonish.compiler.function import CompiledFunction
from neonish.data import ArrayIterator
from neonish.layers import Affine, Conv, GeneralizedCost
from neonish.models import Model
from neonish.optimizers import GradientDescentMomentum
from neonish.transforms import CrossEntropyMulti, Softmax
from tests.mkl.support import start

SHAPE = 64, 3, 15, 15


def placed(values, gap_bytes):
    """A copy of `values` that ends `gap_bytes` before a page does, with NaNs all around it."""
    memory = mmap.mmap(-1, (values.nbytes // mmap.PAGESIZE + 2) * mmap.PAGESIZE)
    np.frombuffer(memory, np.float32)[:] = np.nan
    start = len(memory) - gap_bytes - values.nbytes
    array = np.frombuffer(memory, values.dtype, values.size, start).reshape(values.shape)
    array[...] = values
    return array


@pytest.mark.parametrize("first", [lambda: Affine(20), lambda: Conv((3, 3, 8))])
def test_training_gives_the_bits_that_copied_batches_give(first):
    rng = np.random.default_rng(0)
    x = placed(rng.standard_normal((3 * SHAPE[0], *SHAPE[1:]), np.float32), gap_bytes=68)
    labels = rng.integers(4, size=len(x))

    def costs(inputs):
        with start(rng_seed=0, batch_size=SHAPE[0]):
            model, data = Model([first(), Affine(4, activation=Softmax())]), (inputs, labels)
            cost, optimizer = GeneralizedCost(CrossEntropyMulti()), GradientDescentMomentum(0.01, 0)
            return model.fit(ArrayIterator(*data, nclass=4), cost, optimizer, 4, audit=False).costs

    assert costs(x) == costs(x.astype(np.float64))


@pytest.mark.parametrize(
    ("arrange", "is_copied"),
    [
        (lambda x: placed(x, gap_bytes=64), False),
        (lambda x: placed(x, gap_bytes=60), True),  # a kernel could read the next page
        (lambda x: placed(x, gap_bytes=70), True),
        (np.asfortranarray, True),
        (lambda x: placed(x.astype(">f4"), gap_bytes=64), True),
    ],
)
def test_a_batch_is_copied_only_if_it_has_to_be(arrange, is_copied):
    x = np.random.default_rng(0).standard_normal((64, 700), np.float32)
    with start(rng_seed=0) as backend:
        layer = Affine(20, bias=0.5)
        program = CompiledFunction(layer, backend).run(x)
        expected = program.results[0].get()
        program.run([0 * x])
        with mock.patch.object(backend, "feed", wraps=backend.feed) as feed:
            np.testing.assert_array_equal(program.run_once([arrange(x)]).get(), expected)
        assert feed.called == is_copied


def test_a_further_argument_may_be_an_array_or_a_tensor():
    x = placed(np.ones((64, 700), np.float32), gap_bytes=64)
    with start() as backend:
        program = CompiledFunction(ops.matmul, backend).run(0 * x, np.zeros((700, 9), np.float32))
        for value, kind in ((1, np.asarray), (2, backend.array)):
            w = kind(np.full((700, 9), value, np.float32))
            assert (program.run_once([x, w]).get() == 700 * value).all()


def test_a_kernel_that_reads_from_python_gets_a_copy():
    x = placed(np.ones((64, 700), np.float32), gap_bytes=64)
    with start() as backend:
        backend.override("relu", lambda x: x + 1)
        program = CompiledFunction(ops.relu, backend).run(0 * x)
        assert (program.run_once([x]).get() == 2).all()

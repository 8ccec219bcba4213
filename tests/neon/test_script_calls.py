"""Calls that neon's examples and tests make beside the layers and `fit`."""

from types import SimpleNamespace

import h5py
import numpy as np
import pytest

from neonish.benchmark import Benchmark
from neonish.data import ArrayIterator, HDF5Iterator, Text
from neonish.data.text_preprocessing import get_google_word2vec_W
from neonish.layers import Linear
from neonish.models import Model
from neonish.optimizers import Adam, GradientDescentMomentum, MultiOptimizer
from neonish.util.argparser import NeonArgparser
from tests.neon.helpers import assert_close, normal


@pytest.mark.parametrize("end", [b"", b"\n"])
def test_word2vec(cpu, tmp_path, end):
    vectors, path = normal(4, 5).astype("<f4"), tmp_path / "vectors.bin"
    words = zip(["the", "café", "unused", "late"], vectors, strict=True)
    path.write_bytes(b"4 5\n" + b"".join(f"{w} ".encode() + v.tobytes() + end for w, v in words))
    vocab = {"café": 0, "absent": 1, b"the": 2, "late": 3}
    table, width, rows = get_google_word2vec_W(path, vocab, vocab_size=6)
    assert table.shape == (rows, width) == (6, 5)
    assert np.array_equal(table[[5, 3]], vectors[:2])
    assert abs(table[[0, 1, 2, 4]]).min() > 0 and abs(table[[0, 1, 2, 4]]).max() <= 0.25
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"vectors\.bin.*after 3 of 4 words"):
        get_google_word2vec_W(path, vocab)


def test_a_layer_takes_the_serialized_parameters_of_another(cpu):
    one, other = Linear(2), Linear(2)
    Model([one], (3,)), Model([other], (3,))
    entry = one.get_params_serialize(keep_states=False)
    assert entry["config"]["nout"] == 2 and "states" not in entry
    other.load_weights(entry)
    assert np.array_equal(other.W.get(), one.W.get())


class Holder:
    def __init__(self, param, gradient, states):
        self.get_params = lambda: ((param, gradient), states)


@pytest.mark.parametrize("wrap", [lambda one: one, lambda one: MultiOptimizer({"default": one})])
def test_optimize_goes_on_from_the_states_of_get_params(cpu, wrap):
    cpu.bsz, (w, g, v) = 4, normal(3, 2, 3)
    param, states = cpu.array(w), [cpu.array(v)]
    wrap(GradientDescentMomentum(0.1, 0.9)).optimize([Holder(param, cpu.array(g), states)], 0)
    assert_close(states[0], 0.9 * v - 0.1 * g / 4)
    assert_close(param, w + 0.9 * v - 0.1 * g / 4)


def test_optimize_fills_an_empty_list_of_states(cpu):
    cpu.bsz, (w, g), states = 4, normal(2, 2, 3), []
    Adam().optimize([Holder(cpu.array(w), cpu.array(g), states)], 0)
    assert_close(states[0], 0.1 * g / 4)
    assert_close(states[1], 0.001 * (g / 4) ** 2)


def test_print_stats_takes_an_object_that_displays():
    lines = []
    Benchmark.print_stats({"fprop": [1.0, 4.0]}, output=SimpleNamespace(display=lines.append))
    assert any("fprop" in line and "2.5" in line for line in lines)


def test_what_scripts_touch_on_iterators_and_the_parser(cpu, tmp_path):
    with h5py.File(tmp_path / "set.h5", "w") as file:
        file["input"] = normal(4, 3)
    rows = HDF5Iterator(tmp_path / "set.h5")
    rows.allocate()
    assert_close(next(rows.batches())[0], normal(4, 3))
    arrays = ArrayIterator(normal(4, 3))
    arrays.be = cpu
    assert arrays.be is cpu
    (tmp_path / "text.txt").write_text("abc" * 20)
    assert Text(2, tmp_path / "text.txt").nout == 3
    assert NeonArgparser("").work_dir.endswith("nervana")

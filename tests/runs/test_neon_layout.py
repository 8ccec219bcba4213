"""The callback file and the progress lines, against those that neon 2.6 wrote for one run."""

import re
from pathlib import Path

import h5py
import numpy as np

from neonish.callbacks import Callbacks
from neonish.data import ArrayIterator, DataIterator
from neonish.layers import GeneralizedCost
from neonish.models import Model
from neonish.optimizers import GradientDescentMomentum
from neonish.transforms import CrossEntropyMulti, TopKMisclassification
from neonish.visualizations.data import h5_cost_data, h5_hist_data
from tests.neon.helpers import GOLDEN

FILES = Path(__file__).parent / "files"
CASE = GOLDEN / "mlp_wraparound"


class Wrapping(DataIterator):
    """neon's batches: a short last one is filled from the start, and the next epoch follows on."""

    def __init__(self, X, y):
        super().__init__(batch_size=8)
        self.X, self.y, self.ndata, self.shape, self.row = X, y, len(X), X.shape[1:], 0

    def batches(self, epoch=None, start=0):
        self.nbatches = len(firsts := range(self.row, self.ndata, 8))
        for first in firsts:
            rows, self.row = np.arange(first, first + 8) % self.ndata, (first + 8) % self.ndata
            yield self.X[rows], self.y[rows]


def contents(path):
    """The attributes and the values of each item in an HDF5 file, by name."""
    found = {}

    def note(name, item):
        values = item[()] if isinstance(item, h5py.Dataset) else np.empty(0)
        found[name] = dict(item.attrs), values

    with h5py.File(path) as file:
        file.visititems(note)
    return found


def test_the_same_run_leaves_the_same_file_and_lines(cpu, tmp_path, capsys):
    with np.load(CASE.with_suffix(".npz")) as arrays:
        X, y = arrays["X"], arrays["y"].ravel().astype(int)
    model = Model(CASE.with_suffix(".start.prm"), weights_only=True)
    callbacks = Callbacks(
        model,
        output_file=tmp_path / "data.h5",
        eval_freq=2,
        eval_set=ArrayIterator(X, y, nclass=3),
        metric=TopKMisclassification(2),
    )
    callbacks.add_hist_callback()
    cost = GeneralizedCost(CrossEntropyMulti())
    model.fit(Wrapping(X, y), cost, GradientDescentMomentum(0.1, 0.9), 4, callbacks)

    ours, theirs = contents(tmp_path / "data.h5"), contents(FILES / "data.h5")
    assert list(ours) == list(theirs)
    for name, (attrs, values) in theirs.items():
        assert ours[name][0] == attrs, name
        assert (ours[name][1].shape, ours[name][1].dtype) == (values.shape, values.dtype), name
        if not name.startswith("time/"):
            np.testing.assert_allclose(ours[name][1], values, atol=1e-5, err_msg=name)

    def lines(text):
        return re.findall(r"Epoch[^\r\n]*", re.sub(r"\d+\.\d\ds\]", "]", text))

    expected = lines((FILES / "data.stdout.txt").read_text(encoding="utf-8"))
    printed = lines(capsys.readouterr().out)
    assert [line[: len(start)] for line, start in zip(printed, expected, strict=True)] == expected


def test_neons_own_file_can_be_plotted():
    (_, epochs, losses), (_, x, costs) = h5_cost_data(FILES / "data.h5")
    assert (epochs.tolist(), losses.round(2).tolist()) == (
        [2, 4],
        np.float32([0.92, 0.57]).tolist(),
    )
    assert len(costs) == 14 and x[[3, 6, 13]].tolist() == [1, 2, 4]
    name, counts, *sizes = h5_hist_data(FILES / "data.h5")[0]
    assert (name, counts.shape, sizes) == ("fc1_0_W", (64, 4), [4, 64, 64, -48])

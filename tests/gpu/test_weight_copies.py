"""The update writes the 16-bit weights. After any other write they are made again."""

import numpy as np
import pytest

from neonish import ops
from neonish.callbacks import Callback
from neonish.compiler.function import CompiledFunction
from neonish.core.context import attributed_to
from neonish.optimizers import GradientDescentMomentum
from tests.gpu import models


class Meddler(Callback):
    """Between the steps of one `fit`, it uses and writes the weights in every other way."""

    def __init__(self, model, data, path):
        super().__init__()
        weights = [w for w in model.parameters() if w.ndim > 1]
        self.events = [
            lambda: model.save_params(path),
            lambda: model.get_outputs(data),
            lambda: [w.set(w.get() * 0.5) for w in weights],
            lambda: model.load_params(path, load_states=False),
            lambda: GradientDescentMomentum(0.1, 0.0).update(weights, [w * 1 for w in weights]),
        ]

    def on_minibatch_end(self, *arguments):
        if self.events:
            self.events.pop(0)()


def eventful_training(folder):
    model, data = models.convnet(), models.images(samples=26, batch_size=4)
    model.initialize(data)
    meddler = Meddler(model, models.images(samples=4, batch_size=4), folder / "early.h5")
    options = {"num_epochs": 2, "audit": False, "callbacks": [meddler], **models.training()}
    costs = model.fit(data, **options).costs
    assert not meddler.events
    return list(costs)


def test_the_costs_are_those_of_casting_at_every_step(make_gpu, tmp_path):
    runs = []
    for disabled in (), ("carry_copies",):
        backend = make_gpu(precision="bf16", rng_seed=0)
        backend.disabled_passes = set(disabled)
        runs.append(eventful_training(tmp_path))
    assert runs[0] == runs[1]


@pytest.mark.parametrize(("precision", "reads_late"), [("fp16", False), ("bf16", True)])
def test_a_copy_follows_its_weight(make_gpu, precision, reads_late):
    backend, x = make_gpu(precision=precision), np.eye(5, dtype=np.float32)
    values = np.arange(15, dtype=np.float32).reshape(5, 3)
    w = backend.array(values)

    def step(x, goes_ahead):
        old, first = w + 0, x @ w
        with attributed_to(None, "update"):
            new = ops.where(goes_ahead, w + 2, w)
        late = (x + 0 * ops.cumsum(new, 0)[:, :1]) @ w if reads_late else first
        w.set(new)
        return first, late, old

    function = CompiledFunction(step, backend)
    for event in "step", "step", "cancel", "step", "assign", "step":
        if event == "assign":
            w.set(values := -values)
        for found in function(x, np.array(event != "cancel")):
            np.testing.assert_array_equal(found.get(), values)
        values = values + 2 * (event != "cancel")
    plan = function.prepare(x, np.array(True))[0].plan
    assert plan.graph.carried
    assert any(one.preparation for one in plan.launchers) != reads_late

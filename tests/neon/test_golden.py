"""Replay what neon 2.6 computed, from its own files, on every backend."""

import numpy as np
import pytest

from neonish import optimizers, transforms
from neonish.core.optimizer_state import state_of
from neonish.layers import BatchNorm, GeneralizedCost
from neonish.models import Model
from tests.neon.helpers import GOLDEN, read_case

NAMES = sorted(path.stem for path in GOLDEN.glob("*.json"))
#: Their training depends on a quirk of neon's that is corrected here; see docs/from-neon.md.
OUTPUTS_ONLY = {"lookup_lstm_stateful", "mlp_logistic_plain", "mlp_wraparound"}


def make(item):
    if not isinstance(item, dict):
        return item
    if "type" not in item:
        return {key: make(value) for key, value in item.items()}
    package = optimizers if item["type"] in optimizers.__all__ else transforms
    return getattr(package, item["type"])(**make(item["config"]))


def assert_close(got, wanted, what):
    np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5, err_msg=what)


def test_all_cases_are_here():
    assert len(NAMES) == 25


@pytest.mark.parametrize("name", NAMES)
def test_matches_neon(backend, name):
    case = read_case(name)
    recorded = case.arrays
    model = Model(GOLDEN / f"{name}.start.prm", weights_only=True)
    end = Model(GOLDEN / f"{name}.end.prm")
    assert_close(model.get_outputs(case.data), recorded["out_before"], "outputs before")
    if name in OUTPUTS_ONLY:
        assert_close(end.get_outputs(case.data), recorded["out_after"], "outputs after")
        return

    cost = GeneralizedCost(make(case.cost))
    history = model.fit(case.data, cost, make(case.optimizer), case.epochs)
    assert_close(history.costs, recorded["costs"], "costs")
    assert_close(history.epoch_costs, recorded["epoch_costs"], "epoch costs")
    assert_close(model.get_outputs(case.data), recorded["out_after"], "outputs after")
    if "misclass_after" in recorded:
        top1, top2 = transforms.Misclassification(), transforms.TopKMisclassification(2)
        assert_close(model.eval(case.data, top1), recorded["misclass_after"], "top 1")
        assert_close(model.eval(case.data, top2), recorded["top2_after"], "top 2")

    pairs = zip(model.named_tensors().values(), end.named_tensors().items(), strict=True)
    for got, (key, wanted) in pairs:
        if wanted.name in BatchNorm.run_state:  # which neon did not have
            continue
        assert_close(got.get(), wanted.get(), key)
        assert set(state_of(got)) - {"t"} == set(state_of(wanted))
        for state, values in state_of(wanted).items():
            assert_close(state_of(got)[state].get(), values.get(), f"{key}: {state}")

import numpy as np
import pytest

from neonish import Trainer, autograd
from neonish.core.optimizer_state import state_of
from neonish.initializers import Constant
from neonish.layers import Affine, GeneralizedCost
from neonish.models import Model
from neonish.optimizers import (
    Adadelta,
    Adagrad,
    Adam,
    ExpSchedule,
    GradientDescentMomentum,
    MultiOptimizer,
    PolySchedule,
    PowerSchedule,
    RMSProp,
    Schedule,
    StepSchedule,
)
from neonish.transforms import SumSquared
from tests.neon.helpers import assert_close


@pytest.mark.parametrize(
    "schedule, rates",
    [
        (Schedule([1, 3], 0.5), [8, 4, 4, 2, 2]),
        (StepSchedule([3, 1], [0.3, 0.1]), [8, 0.1, 0.1, 0.3, 0.3]),
        (Schedule(np.array([1, 3]), np.array([2, 1])), [8, 2, 2, 1, 1]),
        (PowerSchedule(2, 0.5), [8, 8, 4, 4, 2]),
        (ExpSchedule(1), [8, 4, 8 / 3, 2, 1.6]),
        (PolySchedule(2, 2), [8, 2, 0, 0, 0]),
    ],
    ids=repr,
)
def test_a_schedule_depends_on_the_epoch_alone(schedule, rates):
    assert [schedule.get_learning_rate(8, e) for e in range(4, -1, -1)] == pytest.approx(
        rates[::-1]
    )


@pytest.mark.parametrize("rule", [RMSProp, Adagrad, Adam])
def test_clipping_by_norm_shrinks_the_step_and_not_the_statistics(cpu, rule):
    params = cpu.zeros(2), cpu.zeros(2)
    for param, norm in zip(params, (None, 1), strict=True):
        rule(gradient_clip_norm=norm).update([param], [cpu.array([3.0, 4.0])])
    np.testing.assert_allclose(params[1].get() * 5, params[0].get(), rtol=1e-6)
    for key, state in state_of(params[0]).items():
        assert_close(state_of(params[1])[key], state)


@pytest.mark.parametrize(
    "rule", [RMSProp, Adagrad, Adam, Adadelta, lambda **k: GradientDescentMomentum(1, 0, **k)]
)
def test_every_rule_clamps_the_weights(cpu, rule):
    param = cpu.array([-3.0, 3.0])
    rule(param_clip_value=1).update([param], [cpu.array([0.1, 0.1])])
    assert param.get().tolist() == [-1, 1]


def test_a_rate_in_first_place_is_not_taken_for_rounding():
    with pytest.raises(ValueError, match="learning_rate="):
        Adam(0.01)


@pytest.mark.parametrize(
    "settings, message",
    [({"gradient_clip_norm": -1}, "gradient_clip_norm cannot be -1"), ({"beta_2": 1}, "the betas")],
)
def test_settings_that_cannot_train_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        Adam(**settings)


class Logged(Adam):
    def optimize(self, layer_list, epoch):
        self.last_epoch = epoch
        super().optimize(layer_list, epoch)


def fit(model, optimizer):
    model.fit([(np.ones((1, 1)), np.ones((1, 1)))], GeneralizedCost(SumSquared()), optimizer, 1)


def fit_with_a_mapping(model, optimizer):
    fit(model, MultiOptimizer({"default": optimizer}))


def step_with_a_trainer(model, optimizer):
    with autograd.record():
        y = model(np.ones((1, 1)))
    y.backward()
    Trainer(model, optimizer).step()


@pytest.mark.parametrize("train", [fit, fit_with_a_mapping, step_with_a_trainer])
def test_an_optimize_that_would_be_skipped_is_refused(cpu, train):
    model, optimizer = Model([Affine(1, Constant(0))]), Logged()
    with pytest.raises(NotImplementedError, match=r"never calls Logged\.optimize"):
        train(model, optimizer)
    cpu.bsz = 1
    optimizer.optimize(model.layers_to_optimize, epoch=3)
    assert optimizer.last_epoch == 3


def test_each_optimizer_of_a_mapping_follows_its_own_schedule(cpu):
    model = Model([Affine(1, Constant(0), bias=Constant(0))])
    stopping = GradientDescentMomentum(0.25, 0, schedule=StepSchedule([1], [0]))
    optimizer = MultiOptimizer({"default": GradientDescentMomentum(0.25, 0), "Bias": stopping})
    model.fit([(np.ones((1, 1)), np.ones((1, 1)))], GeneralizedCost(SumSquared()), optimizer, 2)
    assert [float(param) for param in model.parameters()] == [0.375, 0.25]
    with pytest.raises(AttributeError, match="optimizer_mapping"):
        optimizer.learning_rate = 1
    with pytest.raises(ValueError, match="'default'"):
        MultiOptimizer({"Bias": stopping})

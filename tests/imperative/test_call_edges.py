"""What a hybridized call does with unusual arguments, and with a result that is NaN."""

import gc
import weakref

import numpy as np
import pytest

from neonish import NumericalError, Trainer, autograd, hybridize
from neonish.optimizers import GradientDescentMomentum


def test_a_function_may_attach_a_gradient_to_its_argument(backend):
    """The loss is (d(w x^2)/dx)^2 = 4 w^2 x^2, as in a physics-informed network."""
    w = backend.ones(1)
    w.attach_grad()

    @hybridize
    def step(x):
        x.attach_grad()
        with autograd.record():
            (slope,) = autograd.gradients((w * x * x).sum(), [x], create_graph=True)
            loss = (slope**2).sum()
        loss.backward()
        return x.grad

    for x in (1.0, 2.0):
        assert (step(backend.array([x])).item(), w.grad.item()) == (8 * x, 8 * x * x)
    assert step.trace_count == 1


def test_a_step_counts_although_a_metric_beside_it_is_nan(backend):
    w = backend.zeros(1)
    w.attach_grad()
    trainer = Trainer([w], GradientDescentMomentum(1.0, 0))

    @hybridize
    def step(hits):
        with autograd.record():
            loss = w.sum()
        loss.backward()
        trainer.step()
        return hits / hits

    with pytest.raises(NumericalError, match="have taken effect"):
        step(np.zeros(1))
    assert (w.item(), trainer.step_count) == (-1, 1)
    with pytest.raises(RuntimeError, match="no parameter has a new gradient"):
        trainer.step()


@pytest.mark.filterwarnings("ignore:a function is compiled again")  # if an id is used again
def test_arguments_that_plans_keep_alive_count_against_the_cache(cpu, monkeypatch):
    monkeypatch.setattr("neonish.compiler.function.CACHE_BYTES", 1 << 20)
    total, passed = hybridize(lambda x: x.sum()), []
    for _ in range(8):
        x = cpu.zeros(1 << 18)
        x.attach_grad()
        total(x)
        passed.append(weakref.ref(x))
    gc.collect()
    assert sum(x() is not None for x in passed) == 1

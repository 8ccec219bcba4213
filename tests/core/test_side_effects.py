"""What a replay cannot repeat is an error that names the line. One-off work is fine."""

import functools
import itertools
import logging
import os
import random
import sys
import time
from datetime import datetime

import numpy as np
import pytest

from neonish import hybridize, ops
from neonish.consistency import check
from neonish.data import ArrayIterator
from neonish.initializers import Constant, Gaussian
from neonish.layers import Activation, Bias, GeneralizedCost, Layer, Linear
from neonish.models import Model
from neonish.optimizers import GradientDescentMomentum
from neonish.transforms import SumSquared

X = np.ones((4, 8), np.float32)
GENERATOR, OWN_RANDOM, TICKS = np.random.default_rng(0), random.Random(0), itertools.count()
CYCLE = itertools.cycle([1])
LAZY = (GENERATOR.random() for _ in itertools.count())


def layer_of(forward, **attributes):
    return type("Custom", (Layer,), {"forward": forward, **attributes})()


def fit(layer, epochs=1):
    model, still = Model([Bias(), layer]), GradientDescentMomentum(0.0, 0)
    return model.fit((X, 0 * X), GeneralizedCost(SumSquared()), still, epochs)


FLOAT32_INTEGERS = 2**24
NOISE = {
    "self.be.rng": lambda self, x: x + self.be.rng.normal(size=x.shape),
    "x.backend.rng": lambda self, x: x + x.backend.rng.normal(),
    "np.random.randn": lambda self, x: x + np.random.randn(*x.shape),
    "np.random.default_rng": lambda self, x: x + np.random.default_rng().normal(size=x.shape),
    "GENERATOR.normal": lambda self, x: x + GENERATOR.normal(),
    "random.random": lambda self, x: x if random.random() < 0.999 else -x,
    "OWN_RANDOM.choice": lambda self, x: x * OWN_RANDOM.choice([1]),
    "TICKS": lambda self, x: x * (next(TICKS) >= 0),
    "CYCLE": lambda self, x: x * next(CYCLE),
    "LAZY": lambda self, x: x * next(LAZY),
    "time.perf_counter_ns": lambda self, x: x * (time.perf_counter_ns() % FLOAT32_INTEGERS),
    "os.urandom": lambda self, x: x + np.frombuffer(os.urandom(8), np.uint8),
}


@pytest.mark.parametrize("name", NOISE)
def test_host_noise_names_its_line_and_the_remedy(cpu, name):
    line = NOISE[name].__code__.co_firstlineno
    with pytest.raises(RuntimeError, match=rf"`{name}.*side_effects\.py:{line}: .*ops\.randn"):
        fit(layer_of(NOISE[name]))


DEADLINE = time.time() + 1e6


def past_the_deadline(self, x):
    if time.time() > DEADLINE:
        return -x
    return x


def logged_and_then_compared(self, x):
    print(time.monotonic())
    now = time.monotonic()
    hours = now // 3600
    return x * (hours >= 0)


def by_the_calendar(self, x):
    return x * datetime.now().year


@pytest.mark.parametrize("forward", [past_the_deadline, logged_and_then_compared, by_the_calendar])
def test_a_clock_is_refused_although_two_traces_agree(cpu, forward):
    with pytest.raises(RuntimeError, match=r"depends on the clock .*side_effects\.py:\d+"):
        fit(layer_of(forward))


def test_every_path_refuses_it(cpu):
    model = Model([Bias(), layer_of(NOISE["self.be.rng"])])
    cost, data = GeneralizedCost(SumSquared()), ArrayIterator(X, X, make_onehot=False, batch_size=4)
    assert model(X).get().std() > 0
    for path in (
        lambda: model.get_outputs(X),
        lambda: model.eval(data, cost),
        lambda: hybridize(model)(X),
        lambda: check(model, data, cost, GradientDescentMomentum(0.1, 0), [cpu], progress=False),
    ):
        with pytest.raises(RuntimeError, match=r"ops\.randn"):
            path()


def test_a_counter_that_is_used_is_refused_before_it_matters(cpu):
    def forward(self, x):
        self.calls += 1
        return x if self.calls < 1000 else 2 * x

    with pytest.raises(RuntimeError, match=r"`self\.calls \+= 1`.*tensor\.set"):
        fit(layer_of(forward, calls=0))


def test_a_counter_that_another_function_uses(cpu):
    state = {"step": 0}

    def count(x):
        state["step"] += 1
        return x

    cost = GeneralizedCost(lambda y, t: y.sum(-1) * (state["step"] > 1000))
    with pytest.raises(RuntimeError, match=r"state\['step'\]"):
        Model([Activation(count)]).eval((X, X), cost)


def test_a_list_that_grows_and_is_used(cpu):
    seen = []

    def function(x):
        seen.append(1)
        return x * min(len(seen), 1)

    with pytest.raises(RuntimeError, match=r"`seen`.* changed at every call"):
        hybridize(function)(X)


def test_state_that_is_rebound_and_not_set(cpu):
    def forward(self, x):
        self.total = self.total + x
        return self.total

    with pytest.raises(RuntimeError, match=r"self\.total = self.*Write self\.total\.set"):
        hybridize(layer_of(forward, total=cpu.zeros(X.shape)))(X)


def initialised_from_data(self, x):
    if not self.ready:
        self.mean.set(x.mean())
        self.ready = True
    return x - self.mean


def doubled_once(self, x):
    y, self.ready = x if self.ready else 2 * x, True
    return y


@pytest.mark.parametrize("forward", [initialised_from_data, doubled_once])
def test_a_first_call_that_cannot_be_left_out(cpu, forward):
    layer = layer_of(forward, ready=False, mean=cpu.array(0.0))
    with pytest.raises(RuntimeError, match=r"`self\.ready`.*once uncompiled"):
        hybridize(layer)(X)


def built_lazily(self, x):
    if not hasattr(self, "head"):
        self.head = Linear(x.sum(0).shape[0], Gaussian())
    return self.head(x)


def memoised_noise(self, x):
    if self.kept is None:
        self.kept = self.be.rng.normal(size=x.shape[1])
    return x * self.kept


def memoised_by_shape(self, x):
    cache = vars(self).setdefault("cache", {})
    if x.shape not in cache:
        cache[x.shape] = self.be.array(np.arange(len(x))[:, None] + 0.5)
    return x * cache[x.shape]


def memoised_ops(self, x):
    if self.kept is None:
        self.kept = ops.exp(ops.randn(x.shape[1]))
    return x * self.kept + ops.rand(x.shape)


def memoised_and_filled(self, x):
    if self.kept is None:
        self.kept = self.be.zeros(x.shape[1])
        self.kept[:2] = 5
    self.kept.set(self.kept + 1)
    return x * self.kept


@functools.cache
def ramp(size):
    return np.arange(size)


def memoised_by_functools(self, x):
    return x * ramp(x.shape[1])


def stored_for_a_helper(self, x):
    self.square, self.rows, self.ramp = x * x, len(x), np.arange(len(x))[:, None]
    return helper(self)


def helper(layer):
    return layer.square * layer.rows + layer.ramp


def with_a_temporary(self, x):
    total = self.be.zeros(x.shape)
    total.set(total + x)
    return total


def with_a_mask(self, x):
    return x * self.be.make_binary_mask(self.be.empty(x.shape), 0.5)


def timed_and_logged(self, x):
    start = time.perf_counter()
    print(start, file=sys.stderr)
    logging.getLogger(__name__).warning("%s", time.perf_counter() - start)
    return x + np.random.RandomState(0).normal(size=x.shape)


@pytest.mark.parametrize(
    "forward",
    [
        built_lazily,
        memoised_noise,
        memoised_by_shape,
        memoised_ops,
        memoised_and_filled,
        memoised_by_functools,
        stored_for_a_helper,
        with_a_temporary,
        with_a_mask,
        timed_and_logged,
    ],
)
def test_one_off_work_gives_what_eager_code_gives(make_backend, forward):
    def outputs(wrap):
        make_backend()
        layer = wrap(layer_of(forward, kept=None))
        return np.concatenate([layer(n * X[:rows]).get() for n, rows in enumerate([4, 4, 3, 4], 1)])

    np.testing.assert_allclose(outputs(hybridize), outputs(lambda layer: layer), rtol=1e-5)


def test_a_binary_mask_is_new_at_each_step(backend):
    assert len(set(fit(layer_of(with_a_mask), epochs=8).costs)) > 3


def test_a_cost_can_use_what_a_layer_has_stored(cpu):
    class Penalised(Layer):
        def build(self, in_shape):
            self.gain = self.parameter(1, Constant(1))

        def forward(self, x):
            self.penalty = (self.gain**2).sum()
            return x * self.gain

    layer = Penalised()
    model, cost = Model([layer]), GeneralizedCost(lambda y, t: 0 * y.sum(-1) + layer.penalty)
    for epoch in 1, 2, 3:
        model.fit((X, X), cost, GradientDescentMomentum(0.25, 0), epoch)
        assert float(model.eval((X, X), cost)) == 0.25**epoch

"""A compiled function sees every change of the Python state that it reads, and of no other."""

import collections
import contextvars
import cProfile
import dataclasses
import functools
import importlib
import operator
import os
import sys
import threading
import types
import warnings

import numpy as np
import pytest

from neonish import SlowPathWarning, Trainer, autograd, hybridize
from neonish.callbacks import Callback
from neonish.compiler.function import CompiledFunction
from neonish.core.trace import trace
from neonish.initializers import Constant
from neonish.layers import (
    Activation,
    Dropout,
    GeneralizedCost,
    Layer,
    Linear,
    Multicost,
    Sequential,
)
from neonish.models import Model
from neonish.optimizers import GradientDescentMomentum
from neonish.transforms import Rectlin, SumSquared

ONE = np.ones((1, 1), np.float32)
GAIN = 2.0
STEP = 0
READERS = []


def reader(make):
    """`make(backend)` gives a function that doubles, and one after which it triples."""
    READERS.append(pytest.param(make, id=make.__name__))


def setter(owner, name):
    return lambda: setattr(owner, name, 3)


@dataclasses.dataclass
class Config:
    gain: float = 2
    step: int = 0
    history: list = dataclasses.field(default_factory=list)

    @property
    def twice(self):
        return 2 * self.gain

    def apply(self, x):
        return x * self.gain


def scaled(x, config):
    return x * config.gain


@reader
def list_item(backend):
    gains = [0, 2]
    return lambda x: x * gains[-1], lambda: gains.append(3)


@reader
def list_in_a_loop(backend):
    parts = [[1], [1]]
    return lambda x: sum(x * n for part in parts for n in part), lambda: parts[1].append(1)


@reader
def length(backend):
    items = collections.deque("ab")
    return lambda x: x * len(items), lambda: items.append("c")


@reader
def dict_default(backend):
    options = {}
    return lambda x: x * options.get("gain", 2), lambda: options.update(gain=3)


@reader
def dict_by_variable(backend):
    options, key = collections.defaultdict(int, gain=2), "gain"
    return lambda x: x * options[key], lambda: options.update(gain=3)


@reader
def set_member(backend):
    flags = {"a"}
    return lambda x: x * (3 if "b" in flags else 2), lambda: flags.add("b")


@reader
def array_through_a_view(backend):
    whole = np.full((2, 2), 2.0)
    corner = whole[1:, ::2]
    corner.setflags(write=False)
    return lambda x: x * corner, lambda: whole.fill(3)


@reader
def large_array(backend):
    table = np.full((600, 500), 2.0).T
    return lambda x: x * table[321, 123], lambda: table.__setitem__((321, 123), 3)


@reader
def nested_objects(backend):
    outer = types.SimpleNamespace(inner={"all": [Config()]})
    return lambda x: x * outer.inner["all"][0].gain, setter(outer.inner["all"][0], "gain")


@reader
def object_in_a_local(backend):
    configs = [Config()]

    def function(x):
        for config in configs:
            x = x * config.gain
        return x

    return function, setter(configs[0], "gain")


@reader
def object_passed_on(backend):
    config = Config()
    return lambda x: scaled(x, config), setter(config, "gain")


@reader
def one_of_two_objects(backend):
    first, second = Config(), Config()
    return lambda x: x * (first if len(x) else second).gain, setter(first, "gain")


@reader
def property_and_method(backend):
    config = Config()
    return lambda x: (config.apply(x) + x * config.twice) / 3, setter(config, "gain")


@reader
def attribute_by_name(backend):
    config, name = Config(), "gain"
    return lambda x: x * getattr(config, name), setter(config, "gain")


@reader
def attribute_getter(backend):
    config, gain_of = Config(), operator.attrgetter("gain")
    return lambda x: x * gain_of(config), setter(config, "gain")


@reader
def class_pattern(backend):
    config = Config()

    def function(x):
        match config:
            case Config(gain):
                return x * gain

    return function, setter(config, "gain")


@reader
def dataclass_as_dict(backend):
    config = Config()
    return lambda x: x * dataclasses.asdict(config)["gain"], setter(config, "gain")


@reader
def attribute_that_appears(backend):
    config = Config()
    return lambda x: x * getattr(config, "extra", 2), setter(config, "extra")


@reader
def slots(backend):
    class Slotted:
        __slots__ = ("gain",)

        def __call__(self, x):
            return x * self.gain

    function = Slotted()
    function.gain = 2
    return function, setter(function, "gain")


@reader
def dict_with_attributes(backend):
    class Options(dict):
        def __getattr__(self, name):
            return self.get(name)

    options = Options(gain=2)
    return lambda x: x * options.gain, lambda: options.update(gain=3)


@reader
def class_attribute(backend):
    class Gain(Layer):
        gain = 2

        def forward(self, x):
            return x * self.gain

    return Model([Gain()]), setter(Gain, "gain")


@reader
def private_attribute_through_super(backend):
    class Gain(Layer):
        def forward(self, x):
            return x * self._gain

    class Same(Gain):
        def forward(self, x):
            return super().forward(x)

    layer = Same()
    layer._gain = 2
    return layer, setter(layer, "_gain")


@reader
def decorated_method(backend):
    def logged(method):
        @functools.wraps(method)
        def wrapper(*args):
            return method(*args)

        return wrapper

    class Gain(Layer):
        @logged
        def forward(self, x):
            return self.times(x)

        def times(self, x):
            return x * self.gain

    layer = Gain()
    layer.gain = 2
    return layer, setter(layer, "gain")


@reader
def replaced_method(backend):
    class Gain(Layer):
        def forward(self, x):
            return x * 2

    return Gain(), lambda: setattr(Gain, "forward", lambda self, x: x * 3)


@reader
def closure(backend):
    gain = 2

    def change():
        nonlocal gain
        gain = 3

    return Model([Activation(lambda x: x * gain)]), change


@reader
def module_global(backend):
    namespace = {"gain": 2}
    exec("def inner(x): return x * gain\ndef outer(x): return inner(x)", namespace)
    return namespace["outer"], lambda: namespace.update(gain=3)


@reader
def attribute_of_a_module(backend):
    settings = types.ModuleType("settings")
    settings.gain = 2
    return lambda x: x * settings.gain, setter(settings, "gain")


@reader
def default_argument(backend):
    gains = [2]
    return lambda x, given=gains: x * given[0], lambda: gains.insert(0, 3)


@reader
def partial(backend):
    config = Config()
    return Activation(functools.partial(scaled, config=config)), setter(config, "gain")


@reader
def cached_singleton(backend):
    settings = functools.cache(lambda: Config())
    return lambda x: x * settings().gain, lambda: setattr(settings(), "gain", 3)


@reader
def rebound_tensor(backend):
    state = {"gain": backend.array(2.0)}
    return lambda x: x * state["gain"], lambda: state.update(gain=backend.array(3.0))


@reader
def transform_that_a_layer_calls_itself(backend):
    leaky = Rectlin(2)
    return lambda x: -leaky(-x), setter(leaky, "slope")


@reader
def sorted_layers(backend):
    chain = Sequential([Activation(lambda x: x + 1, "b"), Activation(lambda x: 0 * x + 2, "a")])
    return chain, lambda: chain.layers.sort(key=lambda layer: layer.name)


@reader
def thread_local(backend):
    local = threading.local()
    local.gain = 2
    return lambda x: scaled(x, local), setter(local, "gain")


@reader
def context_variable(backend):
    gain = contextvars.ContextVar("gain", default=2)
    return lambda x: x * gain.get(), lambda: gain.set(3)


@reader
def counter_of_a_trainer(backend):
    trainer = Trainer(Linear(1), GradientDescentMomentum(0.1, 0))
    trainer.epoch = 2
    return lambda x: x * trainer.epoch, setter(trainer, "epoch")


@pytest.mark.parametrize("make", READERS)
def test_a_change_takes_effect_and_costs_one_trace(cpu, make):
    function, change = make(cpu)
    fast = hybridize(function)
    assert [fast(ONE).item(), fast(ONE).item(), fast.trace_count] == [2, 2, 1]
    change()
    assert [fast(ONE).item(), fast(ONE).item(), fast.trace_count] == [3, 3, 2]


def test_the_environment_is_state_too(cpu, monkeypatch):
    fast = hybridize(lambda x: x * int(os.environ.get("GAIN_FOR_TEST", "2")))
    assert fast(ONE).item() == 2
    monkeypatch.setenv("GAIN_FOR_TEST", "3")
    assert fast(ONE).item() == 3


def test_a_layer_from_an_installed_package(cpu, tmp_path, monkeypatch):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    (folder / "installed_gain.py").write_text(
        "from neonish.layers import Layer\n"
        "GAIN = 2\n"
        "def times(x): return x * GAIN\n"
        "class Gain(Layer):\n"
        "    def forward(self, x): return times(x)\n"
    )
    monkeypatch.syspath_prepend(folder)
    package = importlib.import_module("installed_gain")
    model = Model([package.Gain()])
    for package.GAIN in (2, 3):
        assert model.get_outputs(ONE).item() == package.GAIN


def test_an_object_among_the_arguments(cpu):
    class Settings:
        gain = 2

    settings = Settings()
    for fast in hybridize(scaled), CompiledFunction(scaled, cpu):
        for settings.gain in (2, 3):
            assert fast(ONE, settings).item() == settings.gain


def test_the_type_of_a_number_matters_but_not_its_identity(cpu):
    config, ids = Config(1000), np.ones(1, np.int64)
    fast = hybridize(config.apply)
    assert fast(ids).dtype.kind == "i"
    config.gain = int("1000")
    assert (fast(ids).dtype.kind, fast.trace_count) == ("i", 1)
    config.gain = 1000.0
    assert fast(ids).dtype.kind == "f"


def test_state_that_is_never_read_costs_no_trace(cpu, monkeypatch):
    config, log = Config(), {"gain": 1, "losses": [], "calls": 0}
    data = np.ones((1, 1))

    class Gain(Layer):
        def __init__(self):
            super().__init__()
            self.history, self.step, self.calls, self.linear = [], 0, 0, Linear(1, Constant(1))

        def forward(self, x):
            self.calls += 1
            log["calls"] += 1
            config.history.append("traced")
            return scaled(self.linear(x), config) * log["gain"] * GAIN * data.shape[0]

        def update(self):
            self.step = self.step + STEP

    layer = Gain()
    trainer = Trainer(layer, GradientDescentMomentum(0.0, 0))

    @hybridize
    def step(x):
        with autograd.record():
            loss = layer(x).sum()
        loss.backward()
        trainer.step()
        return loss

    layer(ONE)
    step(ONE), step(ONE)
    traces = step.trace_count
    for count in range(8):
        for history in layer.history, config.history, log["losses"]:
            history.append(step(ONE).item())
        layer.step = config.step = data[0, 0] = count
        monkeypatch.setitem(globals(), "STEP", count)
    assert layer.history == [4] * 8 and step.trace_count == traces


class EachStep(Callback):
    def __init__(self, action):
        super().__init__()
        self.action = action

    def on_minibatch_end(self, callback_data, model, epoch, minibatch):
        self.action()


def test_fit_sees_a_change_between_steps_and_warns_once(backend):
    backend.bsz, config, layer = 1, Config(0.0), Linear(1, Constant(1))
    cost = GeneralizedCost(lambda y, t: config.gain * y.sum(-1))
    anneal = EachStep(lambda: setattr(config, "gain", config.gain + 1))
    data = np.ones((8, 1), np.float32), np.zeros((8, 1), np.float32)
    with pytest.warns(SlowPathWarning, match=r"`config\.gain` \(at .*tensor\.set") as caught:
        Model([layer]).fit(data, cost, GradientDescentMomentum(0.01, 0), 1, [anneal])
    assert len(caught) == 1
    assert layer.W.item() == pytest.approx(1 - 0.01 * sum(range(8)))


def test_what_a_callback_keeps_on_the_model_costs_no_trace(cpu):
    model = Model([Linear(1)])
    model.losses, model.count = [], 0
    fast = hybridize(model)
    for model.count in range(3):
        model.losses.append(fast(ONE).item())
    assert fast.trace_count == 1


def test_a_setting_of_ours_that_keeps_changing_is_named_too(cpu):
    layer = Dropout(name="thinning")
    fast = hybridize(layer)
    with pytest.warns(SlowPathWarning, match=r"`thinning\.keep` changes at every step"):
        for layer.keep in np.linspace(0.1, 0.9, 8).tolist():
            assert fast(ONE).item() == pytest.approx(layer.keep)


def test_eval_sees_a_list_of_ours_and_a_metric_change(cpu):
    model, data, gains = Model([Activation(lambda x: [x, 2 * x])]), (ONE, 0 * ONE), [1]
    cost = Multicost([GeneralizedCost(SumSquared())] * 2, [1, 1])

    def metric(y, t):
        return y.sum(-1) * gains[0]

    assert [float(model.eval(data, measure)) for measure in (cost, metric)] == [2.5, 1]
    cost.weights[1] = gains[0] = 3
    assert [float(model.eval(data, measure)) for measure in (cost, metric)] == [6.5, 3]


class Stack(Layer):
    def __init__(self):
        super().__init__()
        self.blocks = [Linear(1, Constant(2))]

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def test_get_outputs_and_a_trainer_see_a_new_sublayer(cpu):
    stack = Stack()
    model, trainer = Model([stack]), Trainer(stack, GradientDescentMomentum(1.0, 0))

    def step():
        with autograd.record():
            y = stack(ONE).sum()
        y.backward()
        trainer.step()

    step(), step()
    assert model.get_outputs(ONE).item() == 0
    stack.blocks[0] = Linear(1, Constant(7))
    assert model.get_outputs(ONE).item() == 7
    step()
    assert model.get_outputs(ONE).item() == 6


def test_a_large_array_is_named_unless_it_is_read_only(cpu):
    table = np.ones(1 << 20)
    with pytest.warns(SlowPathWarning, match=r"`table` .* is large.* read-only"):
        hybridize(lambda x: x * table[5])(ONE)
    table.setflags(write=False)
    fast = hybridize(lambda x: x * table[6])
    assert fast(ONE).item() == 1
    table.setflags(write=True)
    table[6] = 2
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SlowPathWarning)
        assert fast(ONE).item() == 2


def test_a_model_of_our_own_layers_needs_no_guard(cpu):
    model = Model([Linear(2), Activation(Rectlin()), Dropout(), Linear(1)])
    assert not trace(cpu, model, ONE).validity.guards


def test_a_profiler_is_left_alone(cpu):
    config, hook = Config(), sys.gettrace()
    fast = hybridize(config.apply)
    with cProfile.Profile() as profile:
        fast(ONE)
    config.gain = 3
    assert fast(ONE).item() == 3 and sys.gettrace() is hook
    assert Config.apply.__code__ in [entry.code for entry in profile.getstats()]

"""Whatever a model uses is made cheaply, trained and saved."""

import copy
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

from neonish import autograd, initializers
from neonish.backends import gen_backend
from neonish.initializers import Constant, Gaussian, IdentityInit
from neonish.layers import (
    LRN,
    LSTM,
    Affine,
    Bias,
    Convolution,
    Dropout,
    GeneralizedCost,
    Layer,
    Linear,
    LookupTable,
    MergeBroadcast,
    RecurrentMean,
)
from neonish.layers.initial_values import without_initial_values
from neonish.models import Model
from neonish.optimizers import Adam
from neonish.transforms import SumSquared
from tests.neon.helpers import assert_close, normal

X = normal(4, 3)


def changed_by_an_epoch(model, x=X):
    model.initialize(x)
    before = model.state_dict()
    data = x, np.ones_like(model.get_outputs(x)) * 7
    model.fit(data, GeneralizedCost(SumSquared()), Adam(), model.epoch_index + 1)
    return [name for name, array in model.state_dict().items() if (array != before[name]).any()]


PLACES = {
    "attribute": ("kept", lambda kept: kept),
    "list": ("kept", lambda kept: [None, kept]),
    "dict": ("kept", lambda kept: {"a": ({3: kept},)}),
    "private": ("_kept", lambda kept: kept),
    "object": ("kept", lambda kept: SimpleNamespace(it=kept)),
}


class Keeper(Layer):
    def __init__(self, is_layer, place):
        super().__init__()
        self.is_layer, self.place = is_layer, place

    def build(self, in_shape):
        kept = Linear(3) if self.is_layer else self.parameter(in_shape, Gaussian())
        self.use = (lambda x: kept(x)) if self.is_layer else lambda x: x * kept
        attribute, wrap = PLACES[self.place]
        setattr(self, attribute, wrap(kept))

    def forward(self, x):
        return self.use(x)


@pytest.mark.parametrize("is_layer", [False, True])
@pytest.mark.parametrize("place", ["attribute", "list", "dict", "private"])
def test_a_parameter_is_trained_and_saved_wherever_it_is_kept(cpu, tmp_path, is_layer, place):
    model, twin = (Model([Keeper(is_layer, place)]) for _ in range(2))
    assert len(changed_by_an_epoch(model)) == 1
    model.save_params(tmp_path / "m.h5")
    twin.load_params(tmp_path / "m.h5")
    assert_close(twin.get_outputs(X), model.get_outputs(X))


@pytest.mark.parametrize("is_layer", [False, True])
def test_a_parameter_that_cannot_be_found_is_an_error(cpu, is_layer):
    model = Model([Keeper(is_layer, "object")])
    for _ in range(2):
        with pytest.raises(ValueError, match="neither trained nor saved"):
            changed_by_an_epoch(model)


def test_a_layer_in_a_closure_must_be_frozen(cpu):
    outside = Linear(3)
    outside(X)

    class Borrower(Layer):
        def forward(self, x):
            return outside(x)

    with pytest.raises(ValueError, match="layer 'Linear' that it does not hold"):
        Model([Borrower(), Bias()], (3,))
    outside.frozen = True
    assert changed_by_an_epoch(Model([Borrower(), Bias()])) == ["Bias_0.W"]


def test_private_state_is_saved_and_a_cache_or_a_parent_is_not(cpu):
    class Counter(Layer):
        def build(self, in_shape):
            self._total = self.be.zeros(1)

        def forward(self, x):
            self._last = x
            return x + self._total

    counter = Counter()
    counter._parent = model = Model([counter, Linear(2)])
    model(X)
    assert list(model.state_dict()) == ["Counter_0._total", "Linear_0.W"]
    assert counter.walk() == [counter] and "Counter_0" in str(model)


def test_a_layer_that_starts_as_the_identity_trains(cpu):
    assert changed_by_an_epoch(Model([Linear(3, IdentityInit())])) == ["Linear_0.W"]


@pytest.mark.parametrize("built", [False, True])
def test_update_and_frozen_act_whenever_they_are_set(cpu, built):
    ids = np.array([[0, 1], [1, 1]])
    table, head = LookupTable(2, 3, update=False, name="table"), Affine(2, bias=True, name="head")
    model = Model([table, RecurrentMean(), head], (2,) if built else None)
    table.update, head.frozen = True, True
    assert changed_by_an_epoch(model, ids) == ["table.W"]
    model.frozen, head[1].frozen = True, False
    assert changed_by_an_epoch(model, ids) == ["head_bias.W"]
    assert (table.update, table.config()["update"], head.frozen) == (False, False, False)


def test_freezing_reaches_sublayers_that_are_yet_to_be_made(cpu):
    model = Model([Keeper(True, "dict"), head := Bias()])
    model.frozen, head.frozen = True, False
    assert changed_by_an_epoch(model) == ["Bias_0.W"]


def test_the_constants_that_lrn_ignores_are_refused_in_training(cpu):
    model = Model([Bias(), LRN(3, alpha=1e-4, beta=0.75)])
    with pytest.raises(ValueError, match="ascale and bpower"):
        changed_by_an_epoch(model, normal(2, 3, 2, 2))


def masks(layer):
    with autograd.train_mode():
        return layer(np.ones((8, 64), np.float32)).get()


def test_twins_and_towers_draw_their_own_masks_and_a_seed_repeats_them():
    def drawn():
        gen_backend("cpu", rng_seed=0)
        first, second = (Model([Dropout()], (64,)) for _ in range(2))
        tower = Model([Dropout()], (64,))
        towers = MergeBroadcast([tower, copy.deepcopy(tower), copy.deepcopy(tower)], "stack")
        return np.stack([masks(first), masks(second), *np.split(masks(Model(towers)), 3, axis=1)])

    each = drawn()
    agreement = (each[:, None] == each).mean((2, 3))
    assert (abs(agreement[np.triu_indices(5, 1)] - 0.5) < 0.1).all()
    assert np.array_equal(drawn(), each)


@pytest.mark.parametrize("name", ["Uniform", "Gaussian", "GlorotUniform", "Xavier", "Kaiming"])
def test_blocks_give_the_values_of_one_draw(backend, name):
    init, shape = getattr(initializers, name)(), (1001, 333)
    wanted = init.draw(shape, np.random.RandomState(backend.rng_seed)).astype(np.float32)
    assert np.array_equal(Layer().parameter(shape, init).get(), wanted)


@pytest.mark.parametrize(
    "make, in_shape, copies",
    [
        (lambda: LookupTable(40_000, 100, pad_idx=0), (2,), 1.4),
        (lambda: Linear(2000), (2000,), 1.4),
        (lambda: Linear(2000, Constant(1)), (2000,), 1.4),
        (lambda: LSTM(700), (1, 700), 1.4),
        (lambda: Convolution((3, 3, 660)), (660, 3, 3), 2.2),  # drawn as its transpose
    ],
)
def test_building_holds_no_needless_copy(cpu, make, in_shape, copies):
    layer = make()
    tracemalloc.start()
    try:
        layer.build_for(in_shape)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < copies * 4 * sum(param.size for param in layer.parameters())


def test_building_without_initial_values_draws_nothing(cpu):
    with without_initial_values():
        model = Model([LSTM(2), Dropout(), Linear(2)], (3, 3))
    assert not any(array.any() for array in model.state_dict().values())
    assert cpu.rng.rand() == np.random.RandomState(cpu.rng_seed).rand()

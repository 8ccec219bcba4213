"""A checkpoint reloads as the model that was saved, and files of version 1 as they did."""

import resource
import signal
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from neonish.backends import gen_backend
from neonish.data import ArrayIterator
from neonish.initializers import Constant
from neonish.layers import (
    GPT,
    Activation,
    Dropout,
    GeneralizedCost,
    Layer,
    LayerNorm,
    Linear,
    LookupTable,
    MergeBroadcast,
    MultiHeadAttention,
    TransformerBlock,
)
from neonish.models import Model
from neonish.optimizers import Adam
from neonish.transforms import SumSquared, Tanh
from tests.runs import small

pytestmark = pytest.mark.usefixtures("cpu")
#: Written by format version 1, with the outputs and later costs of that time as metadata.
FILES = Path(__file__).parent / "files"
ROWS = np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3)
STEPS = np.random.RandomState(0).randn(2, 3, 8).astype(np.float32)
IDS = np.arange(24).reshape(8, 3) * 5 % 7


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.h5"


def reloaded(model, path, x, **options):
    expected = model.get_outputs(x)
    model.save_params(path)
    loaded = Model(path, **options)
    np.testing.assert_allclose(loaded.get_outputs(x), expected, atol=1e-6)
    return loaded


class Scaled(Layer):
    def __init__(self, base, name=None):
        super().__init__(name)
        self.base = base

    def build(self, in_shape):
        self.gains = [self.parameter(in_shape[-1], 3.0)]

    def forward(self, x, **masks):
        return self.base(x, **masks) * self.gains[0]


class Heads(Layer):
    def __init__(self, name=None):
        super().__init__(name)
        self.heads = {"left": Linear(2, Constant(0.5))}
        self.trunk = Linear(3)

    def forward(self, x):
        return self.heads["left"](self.trunk(x))


def unchanged(x):
    return x


def test_tied_weights_stay_tied(path):
    model = Model(
        [first := Linear(3), second := Linear(3), Scaled(Linear(3)), last := Scaled(first)], (3,)
    )
    second.W, last.gains[0] = first.W, model.layers.layers[2].gains[0]
    model.fit((ROWS, ROWS), GeneralizedCost(SumSquared()), Adam(learning_rate=0.1), 2)
    loaded = reloaded(model, path, ROWS, classes=[Scaled])
    assert len(loaded.parameters()) == len(model.parameters()) == 3
    assert (
        loaded.fit((ROWS, ROWS), num_epochs=4).costs == model.fit((ROWS, ROWS), num_epochs=4).costs
    )


def test_a_tied_model_refuses_a_file_with_two_weights_for_its_one(path):
    Model([Linear(3), Linear(3)], (3,)).save_params(path)
    tied = Model([first := Linear(3), second := Linear(3)], (3,))
    second.W = first.W
    with pytest.raises(ValueError, match=r"different weights for Linear_0\.W and Linear_1\.W"):
        tied.load_params(path)


CHANGES = {
    "wrapped": lambda block: setattr(block, "attention", Scaled(block.attention)),
    "another of its class": lambda block: setattr(block, "attention", MultiHeadAttention(4)),
    "a changed setting": lambda block: setattr(block.attention, "causal", True),
    "shared": lambda block: setattr(block, "norm2", block.norm1),
    "a function": lambda block: setattr(block, "norm1", unchanged),
    "a transform": lambda block: setattr(block, "norm1", Tanh()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_replaced_sublayer_reloads_with_its_code_and_without(path, change):
    model = Model([block := TransformerBlock(2)], (3, 8))
    CHANGES[change](block)
    model.get_outputs(STEPS)  # which builds what is new
    for seed, param in enumerate(model.parameters()):
        param.set(np.random.RandomState(seed).randn(*param.shape) / 3)
    reloaded(model, path, STEPS)
    loaded = reloaded(model, path, STEPS, classes=[Scaled, unchanged])
    assert list(map(type, loaded.walk())) == list(map(type, model.walk()))


def test_a_shortened_list_of_sublayers_stays_short(path):
    model = Model([gpt := GPT(7, 8, 2, depth=3, max_length=3)], (3,))
    del gpt.blocks[1]
    assert len(reloaded(model, path, IDS).layers.layers[0].blocks) == 2


def test_only_the_outermost_custom_class_is_needed_wherever_it_makes_its_parts(path):
    class Outer(Layer):
        def __init__(self, name=None):
            super().__init__(name)
            self._early = {"part": Scaled(Linear(3))}

        def build(self, in_shape):
            self.late, self.swapped = Scaled(Linear(3)), Linear(3)

        def forward(self, x):
            return self.swapped(self.late(self._early["part"](x)))

    model = Model([outer := Outer()], (3,))
    outer.swapped = LayerNorm()
    loaded = reloaded(model, path, ROWS, classes=[Outer])
    assert list(map(type, loaded.walk())) == list(map(type, model.walk()))


def test_a_lambda_is_not_taken_for_the_one_that_it_replaced(path):
    class Outer(Layer):
        def __init__(self, name=None):
            super().__init__(name)
            self.inner = Activation(lambda x: x + 1)
            self.inner._parent = self

        def forward(self, x):
            return self.inner(x)

    model = Model([outer := Outer()], (3,))
    assert isinstance(reloaded(model, path, ROWS, classes=[Outer]).layers.layers[0], Outer)
    outer.inner.transform = lambda x: x + 2
    reloaded(model, path, ROWS, classes=[Outer])


def test_named_layers_get_their_own_weights_and_the_others_go_by_place(path):
    def towers(*names):
        return Model([MergeBroadcast([[Linear(3, name=name)] for name in names], "stack")], (3,))

    (saved := towers("price", None, "risk", "old")).save_params(path)
    (other := towers("risk", "price", None, "renamed")).load_params(path)
    was = {"renamed.W": "old.W"}
    for key, values in other.state_dict().items():
        np.testing.assert_array_equal(values, saved.state_dict()[was.get(key, key)])


def test_sublayers_in_a_dict_go_by_their_keys_in_any_order(path):
    class Difference(Layer):
        def __init__(self, keys):
            super().__init__()
            self.sides = {key: Linear(2) for key in keys}

        def forward(self, x):
            return self.sides["a"](x) - self.sides["b"](x)

    (saved := Model([Difference("ab")], (3,))).save_params(path)
    (other := Model([Difference("ba")], (3,))).load_params(path)
    np.testing.assert_array_equal(other.get_outputs(ROWS), saved.get_outputs(ROWS))


def test_only_a_resumed_fit_takes_the_random_state(path):
    small.fit(model := small.linear(), 1)
    model.save_params(path)
    saved = model.be.rng.rand()
    backend = gen_backend("cpu", rng_seed=5)
    Model(path).save_params(path)
    assert backend.rng.rand() == np.random.RandomState(5).rand()
    small.fit(Model(path), 2)
    assert backend.rng.rand() == saved


def test_without_the_states_a_model_draws_its_own_masks(path):
    Model([Linear(3), Dropout(0.5)], (3,)).save_params(path)
    gen_backend("cpu", rng_seed=77)
    seeds = [Model(path, weights_only=only).walk()[-1].random_state.get()[0] for only in (1, 0)]
    assert seeds[0] == 77 != seeds[1]


def test_saving_and_loading_hold_no_second_copy_of_the_weights(path):
    model = Model([LookupTable(40_000, 128)], (1,))
    nbytes = 40_000 * 128 * 4

    def traced(call):
        tracemalloc.start()
        try:
            result = call(path)
            kept, peak = tracemalloc.get_traced_memory()
            return result, peak - kept
        finally:
            tracemalloc.stop()

    (_, saving), (loaded, loading) = traced(model.save_params), traced(Model)
    assert max(saving, loading) < nbytes / 4
    np.testing.assert_array_equal(*(m.parameters()[0].get() for m in (loaded, model)))


@pytest.mark.parametrize("limit", [600, 5_000, 300_000])
def test_a_write_that_fails_midway_is_an_oserror_and_keeps_the_old_file(path, limit):
    (model := Model([Linear(400)], (400,))).save_params(path)
    before, usual = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, usual[1]))
    try:
        with pytest.raises(OSError, match=r"too large.*model\.h5"):
            model.save_params(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_a_float64_that_float32_cannot_hold_is_refused():
    model = Model([Linear(1, Constant(1))], (1,))
    with pytest.raises(ValueError, match=r"float32 cannot hold 1e\+39"):
        model.load_state_dict({"Linear_0.W": np.array([[1e39]])})
    assert float(model.parameters()[0]) == 1


@pytest.mark.parametrize("is_saved_again", [False, True])
def test_version_1_keeps_its_carried_state_ties_frozen_layers_and_schedules(path, is_saved_again):
    gen_backend("cpu", batch_size=4)
    Model(FILES / "version1-recurrent.h5").save_params(path)
    source = path if is_saved_again else FILES / "version1-recurrent.h5"
    model = Model(source)
    outputs = [model.get_outputs(IDS[:4]) for _ in range(2)]
    np.testing.assert_allclose(outputs, model.metadata["outputs"], atol=1e-6)
    costs = Model(source).fit(ArrayIterator(IDS, IDS[:, 0], nclass=7), num_epochs=4).costs
    np.testing.assert_allclose(costs, model.metadata["later_costs"], rtol=1e-6)


@pytest.mark.filterwarnings("error")
def test_version_1_has_what_was_in_a_dict_in_its_graph():
    from_graph = Model(FILES / "version1-dict.h5")
    gen_backend("cpu", rng_seed=99)
    whole = Model(FILES / "version1-dict.h5", classes=[Heads])
    for model in (from_graph, whole):
        np.testing.assert_allclose(model.get_outputs(ROWS), model.metadata["outputs"], atol=1e-6)


def test_version_1_left_plain_arrays_in_their_order_so_its_last_epoch_starts_again():
    gen_backend("cpu", batch_size=4)
    data = IDS.astype(np.float32), np.ones((8, 1), np.float32)
    with pytest.warns(UserWarning, match="epoch 1 starts again"):
        assert len(Model(FILES / "version1-arrays.h5").fit(data, num_epochs=2).costs) == 2

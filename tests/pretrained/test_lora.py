"""Adapters on any matrix: how they train, merge and travel in checkpoints."""

import copy

import numpy as np
import pytest

from neonish import Trainer, autograd, ops
from neonish.core.optimizer_state import state_of
from neonish.initializers import Gaussian
from neonish.layers import (
    GPT,
    LSTM,
    Affine,
    Conv,
    GeneralizedCost,
    Layer,
    Linear,
    LookupTable,
    RecurrentLast,
)
from neonish.models import Model, add_lora, merge_lora
from neonish.optimizers import Adam
from neonish.transforms import MeanSquared, Rectlin

RNG = np.random.RandomState(0)
IDS, IMAGES = RNG.randint(0, 9, (4, 5)), RNG.randn(4, 2, 5, 5).astype(np.float32)


class Bilinear(Layer):
    def build(self, in_shape):
        self.M = self.parameter((in_shape[0], in_shape[0]), Gaussian())

    def forward(self, x):
        return x * ops.tanh(x @ self.M)


class Doubled(Linear):
    def forward(self, x):
        return super().forward(x) + ops.linear(x, self.W)


def recurrent():
    lstm = LSTM(4, Gaussian(), reset_cells=True)
    return [LookupTable(9, 3, Gaussian(), pad_idx=0), lstm, RecurrentLast(), Linear(2)], IDS


NETWORKS = {
    "conv": lambda: ([Conv((3, 3, 4), activation=Rectlin()), Affine(3, bias=True)], IMAGES),
    "recurrent": recurrent,
    "custom": lambda: ([Linear(3), Bilinear(), Doubled(2)], IMAGES),
    "gpt": lambda: ([GPT(9, 8, 2, 1, 5, init=Gaussian(0, 0.5))], IDS),
}


def adapted(network, **options):
    layers, x = NETWORKS[network]()
    model = Model(layers, x.shape[1:])
    before = model.get_outputs(x)
    add_lora(model, 2, **{"targets": "*"} | options)
    np.testing.assert_allclose(model.get_outputs(x), before, 1e-5, 1e-6)
    return model, x, before


def train(model, x, epochs=3):
    targets = np.ones_like(model.get_outputs(x))
    model.fit((x, targets), GeneralizedCost(MeanSquared()), Adam(learning_rate=0.02), epochs)


@pytest.mark.parametrize("network", NETWORKS)
def test_only_adapters_train_and_merging_changes_nothing(backend, network):
    model, x, before = adapted(network)
    start = model.state_dict()
    train(model, x)
    for key, values in model.state_dict().items():
        tensor, is_adapter = model.named_tensors()[key], "_lora." in key
        assert np.array_equal(values, start[key]) != is_adapter, key
        assert bool(state_of(tensor)) == is_adapter
        assert is_adapter or tensor._grad is None
    trained = model.get_outputs(x)
    assert np.abs(trained - before).max() > 0.01
    merge_lora(model)
    assert not any("lora" in key for key in model.state_dict())
    np.testing.assert_allclose(model.get_outputs(x), trained, 1e-4, 1e-5)


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("keep_states", [True, False])
def test_a_checkpoint_keeps_the_adapters_and_what_is_frozen(cpu, tmp_path, network, keep_states):
    model, x, _ = adapted(network, alpha=3, rslora=True)
    train(model, x)
    model.save_params(tmp_path / "run.h5", keep_states)
    for twin in (Model(tmp_path / "run.h5", classes=[Bilinear, Doubled]), copy.deepcopy(model)):
        np.testing.assert_array_equal(twin.get_outputs(x), model.get_outputs(x))
        frozen = [{k: t.frozen for k, t in one.named_tensors().items()} for one in (model, twin)]
        assert frozen[0] == frozen[1]


def test_a_checkpoint_predicts_with_adapters_of_layers_whose_code_is_missing(cpu, tmp_path):
    model, x, _ = adapted("custom")
    train(model, x)
    model.save_params(tmp_path / "run.h5")
    np.testing.assert_allclose(
        Model(tmp_path / "run.h5").get_outputs(x), model.get_outputs(x), 1e-5
    )


@pytest.mark.parametrize("rslora, scale", [(False, 6 / 4), (True, 6 / 2)])
def test_the_scale_is_alpha_over_the_rank_or_its_root(cpu, rslora, scale):
    model = add_lora(Model([Linear(1, 0, name="fc")], (1,)), rank=4, alpha=6, rslora=rslora)
    ones = {"fc_W_lora.A": np.ones((4, 1)), "fc_W_lora.B": np.ones((1, 4))}
    model.load_state_dict(ones, strict=False)
    assert model.get_outputs(np.ones((1, 1))).item() == 4 * scale
    assert merge_lora(model).state_dict()["fc.W"].item() == 4 * scale


@pytest.mark.parametrize("target, other", [("W_head", "GPT_0.W"), ("GPT_0.W", "GPT_0.W_head")])
def test_merging_one_use_of_a_tied_embedding_leaves_the_other(cpu, target, other):
    model, x, _ = adapted("gpt", targets=target)
    embedding = model.state_dict()["GPT_0.W"]
    train(model, x)
    trained = model.get_outputs(x)
    np.testing.assert_array_equal(merge_lora(model).state_dict()[other], embedding)
    np.testing.assert_allclose(model.get_outputs(x), trained, 1e-4, 1e-5)


def test_merging_into_a_shared_weight_leaves_its_other_layer(cpu):
    model = Model([first := Linear(3, name="first"), second := Linear(3)], (3,))
    second.W, x = first.W, IMAGES[:, 0, 0, :3]
    train(add_lora(model, 1, targets="first"), x)
    trained = model.get_outputs(x)
    np.testing.assert_allclose(merge_lora(model).get_outputs(x), trained, 1e-4, 1e-5)


@pytest.mark.parametrize("hybrid", [False, True])
def test_a_trainer_takes_the_same_steps_as_fit(cpu, hybrid):
    model, x, _ = adapted("custom")
    twin = copy.deepcopy(model).hybridize(hybrid)
    train(model, x)
    trainer, cost = Trainer(twin.parameters(), Adam(learning_rate=0.02)), MeanSquared()
    for _ in range(3):
        with autograd.record():
            y = twin(x)
            loss = GeneralizedCost(cost)(y, np.ones(y.shape))
        loss.backward()
        trainer.step(1)
    np.testing.assert_allclose(twin.get_outputs(x), model.get_outputs(x), 1e-3, 1e-4)


def test_the_default_targets(cpu):
    def targets(network):
        keys = adapted(network, targets=None)[0].state_dict()
        return {key.split("_0_")[1].removesuffix("_lora.A") for key in keys if key.endswith(".A")}

    assert targets("gpt") == {"W_query", "W_key", "W_value", "W_out", "W_up", "W_down"}
    assert targets("recurrent") == {"W_input", "W_recur", "W"}


def test_dropout_acts_on_an_adapter_in_training_alone(cpu):
    model = add_lora(Model([Linear(1, 1, name="fc")], (64,)), rank=1, alpha=1, dropout=0.5)
    x = np.ones((8, 64))
    assert (model.fprop(x).get() == 64).all()
    model.load_state_dict({"fc_W_lora.A": x[:1], "fc_W_lora.B": x[:1, :1]}, strict=False)
    assert (model.get_outputs(x) == 128).all()
    assert model.fprop(x).get().std() > 1


@pytest.mark.parametrize(
    "options, message",
    [
        ({"rank": 0}, "rank must be a positive whole number, not 0"),
        ({"alpha": float("nan")}, "alpha must be a number"),
        ({"targets": ["Linear_0", "q_proj"]}, "no matrix matches 'q_proj'; the model has Conv"),
        ({"targets": []}, "no matrix to adapt"),
        ({"dropout": 0.1}, "Convolution_0.W is added to the weight itself, so it can have no drop"),
    ],
)
def test_a_refusal_leaves_the_model_as_it_was(cpu, options, message):
    model = Model(NETWORKS["conv"]()[0], IMAGES.shape[1:])
    with pytest.raises(ValueError, match=message):
        add_lora(model, **options)
    assert not any(tensor.frozen or "lora" in key for key, tensor in model.named_tensors().items())


def test_adapters_are_added_once_and_merged_once(cpu):
    model = adapted("conv")[0]
    with pytest.raises(ValueError, match="has an adapter already"):
        add_lora(model)
    with pytest.raises(ValueError, match="has no adapters"):
        merge_lora(merge_lora(model))

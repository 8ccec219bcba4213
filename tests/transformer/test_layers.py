from pathlib import Path

import numpy as np
import pytest

from neonish import autograd, ops
from neonish.compiler.function import CompiledFunction
from neonish.core.sequences import Sequences
from neonish.initializers import Gaussian
from neonish.layers import GPT, LayerNorm, MultiHeadAttention, TransformerBlock
from neonish.models import Model, generate

X = np.random.RandomState(0).randn(2, 5, 8).astype(np.float32)
PADDING = np.arange(5) >= np.array([[5], [3]])


def twin_of(block, torch):
    twin = torch.nn.TransformerEncoderLayer(
        8, 2, 32, 0.0, "gelu", batch_first=True, norm_first=block.norm_first
    )
    own = block.attention
    arrays = {
        "self_attn.in_proj_weight": np.concatenate([own.W_query, own.W_key, own.W_value]),
        "self_attn.in_proj_bias": np.concatenate([own.b_query, own.b_key, own.b_value]),
    }
    pairs = {
        "self_attn.out_proj": (own.W_out, own.b_out),
        "linear1": (block.W_up, block.b_up),
        "linear2": (block.W_down, block.b_down),
        "norm1": (block.norm1.gamma, block.norm1.beta),
        "norm2": (block.norm2.gamma, block.norm2.beta),
    }
    for name, (weight, bias) in pairs.items():
        arrays |= {f"{name}.weight": weight.get(), f"{name}.bias": bias.get()}
    twin.load_state_dict({name: torch.tensor(array) for name, array in arrays.items()})
    return twin


@pytest.mark.parametrize("norm_first", [True, False])
def test_a_block_with_both_masks_matches_pytorch(backend, norm_first):
    torch = pytest.importorskip("torch")
    block = TransformerBlock(2, causal=True, norm_first=norm_first)
    block(X)
    for param in block.parameters():
        param.set(backend.rng.normal(0, 0.4, param.shape))
    twin, head = twin_of(block, torch), X[::-1].copy()

    with autograd.record():
        y = block(X, padding_mask=PADDING)
    y.backward(head)
    future = torch.ones(5, 5).triu(1).bool()
    wanted = twin(torch.tensor(X), future, src_key_padding_mask=torch.tensor(PADDING))
    wanted.backward(torch.tensor(head))

    np.testing.assert_allclose(y.get(), wanted.detach(), atol=2e-5)
    gradient = twin.self_attn.in_proj_weight.grad[8:16]
    np.testing.assert_allclose(block.attention.W_key.grad.get(), gradient, atol=2e-5)


def test_padding_and_memory_are_the_same_as_fewer_keys(cpu):
    attention = MultiHeadAttention(2, init=Gaussian(0, 0.5))
    padded = attention(X, padding_mask=PADDING).get()[1]
    np.testing.assert_allclose(padded, attention(X[1:], memory=X[1:, :3]).get()[0], atol=1e-5)
    np.testing.assert_array_equal(padded, attention(X, mask=~PADDING[:, None]).get()[1])


@pytest.mark.parametrize("norm_first", [True, False])
def test_stacked_blocks_ignore_the_padding_of_sequences(cpu, norm_first):
    model = Model([TransformerBlock(2, norm_first=norm_first, init=Gaussian()) for _ in range(2)])
    padded = model(Sequences(X, np.array([5, 3]))).get()
    np.testing.assert_allclose(padded[1, :3], model(X[1:, :3]).get()[0], rtol=1e-4, atol=1e-3)


def test_attention_dropout_draws_what_dropout_draws(cpu):
    q, identity = X[:, None], np.eye(5, dtype=np.float32)
    start = cpu.random_state.get()
    dropped = ops.scaled_dot_product_attention(q, q, identity, dropout_p=0.4).get()
    cpu.random_state.set(start)
    wanted = ops.dropout(ops.scaled_dot_product_attention(q, q, identity), 0.4).get()
    np.testing.assert_allclose(dropped, wanted, rtol=1e-6)
    assert (dropped == 0).any()


def test_dropout_acts_only_in_training_and_anew_each_time(cpu):
    block = TransformerBlock(2, dropout=0.5)
    np.testing.assert_array_equal(block(X).get(), block(X).get())
    with autograd.train_mode():
        assert not np.array_equal(block(X).get(), block(X).get())


def test_layer_norm_by_hand(cpu):
    np.testing.assert_allclose(LayerNorm(eps=0)(np.array([[1.0, 3.0]])).get(), [[-1, 1]])


def test_generation_follows_the_logits_beyond_the_last_position(cpu):
    model = Model([GPT(11, 8, 2, 1, max_length=20, init=Gaussian(0, 1))], (20,))
    ids = [3, 1]
    for _ in range(24):
        ids.append(int(model(np.array([ids[-20:]])).get()[0, -1].argmax()))
    assert list(generate(model, [3, 1], 24, temperature=0)) == ids[2:]
    assert list(generate(model, [3, 1], 24, top_k=1)) == ids[2:]
    drawn = [list(generate(model, [3], 9, temperature=5, seed=seed)) for seed in (0, 0, 1)]
    assert drawn[0] == drawn[1] != drawn[2]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: MultiHeadAttention(3, name="a")(X),
            "layer 'a': 3 heads do not divide the width 8",
        ),
        (lambda: MultiHeadAttention(0), "heads must be a positive"),
        (lambda: MultiHeadAttention(2)(X, padding_mask=PADDING * 1), "booleans, true at padding"),
        (lambda: TransformerBlock(2)(X[0]), r"sequences of \(steps, features\)"),
        (lambda: TransformerBlock(2, dropout=1), "a probability below 1"),
        (lambda: GPT(5, 8, 2, 1, 4)(np.zeros((1, 6), int)), "knows 4 positions"),
        (lambda: GPT(5, 8, 2, 1, 4)(np.array([[1, 5]])), "id 5"),
    ],
)
def test_bad_input_is_named(cpu, call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.emulated
@pytest.mark.backends("mkl", "gpu", "gpu-emulated")  # the reference writes out the scores
def test_native_attention_needs_memory_in_proportion_to_the_length(backend):
    def gradients(x):
        x.attach_grad()
        with autograd.record():
            y = ops.scaled_dot_product_attention(x, x, x, x[..., None, :, 0] > 0, 0.1, True)
        return autograd.gradients(y, [x])

    def arena_bytes(length):
        program, _ = CompiledFunction(gradients, backend).prepare(np.zeros((1, 2, length, 16)))
        return program.plan.arena_bytes

    assert arena_bytes(16384) < 8.1 * arena_bytes(2048)  # the scores would take 64 times as much


@pytest.mark.parametrize("prompt", ["ab", [[[1, 2]]], [[1], []], [1.5], [], 3])
def test_a_prompt_is_a_row_of_ids(cpu, prompt):
    with pytest.raises(ValueError, match="the prompt"):
        generate(Model([GPT(5, 4, 1, 1, 4)], (4,)), prompt, 1)


def test_a_gpt_of_the_first_release_loads_and_is_initialised_alike(cpu):
    """That release wrote the file, with its keys and its outputs in the metadata."""
    model = Model([GPT(5, 4, 2, 1, 3, 4, 0.25, init=Gaussian(0, 0.5), name="gpt")], (3,))
    old = Model(Path(__file__).parents[1] / "runs/files/version1-gpt.h5")
    for one in (old, model):
        assert list(one.state_dict()) == old.metadata["keys"]
        got = one.get_outputs(np.array([[1, 4, 2]]))
        np.testing.assert_allclose(got, old.metadata["outputs"], 1e-5)
    assert old.layers.layers[0].blocks[0].attention.dropout == 0.25

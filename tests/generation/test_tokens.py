"""`generate` against transformers, and what its KV cache promises."""

import numpy as np
import pytest

from neonish import NumericalError, SlowPathWarning, unchecked
from neonish.initializers import Gaussian
from neonish.layers import GPT, GRU, Activation, Affine
from neonish.models import Model, generate, pretrained
from neonish.transforms import Logistic, Softmax, Tanh
from tests.consistency import planting
from tests.pretrained import tiny
from tests.pretrained.tiny import torch

PROMPTS = [[5, 9, 3, 11, 7], [4], [8, 8, 21]]


def greedy(reference, prompt, count, **options):
    ids = torch.tensor([prompt])
    found = reference.generate(
        ids, attention_mask=ids * 0 + 1, max_new_tokens=count, do_sample=False, **options
    )
    return found[0, len(prompt) :].tolist()


def rows_of(steps):
    return [[token for token in row if token is not None] for row in zip(*steps, strict=True)]


def latest_steps(model):
    return model.inference().decoding._idle[-1]


def small_gpt(*more, max_length=20):
    gpt = GPT(11, 8, 2, 2, max_length, init=Gaussian(0, 1), name="gpt")
    return Model([gpt, *more], (max_length,))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """In bfloat16, with two heads of keys for four of queries."""
    folder = tmp_path_factory.mktemp("llama")
    settings = {"max_position_embeddings": 600, "eos_token_id": None}
    return folder, tiny.write(folder, "LlamaForCausalLM", torch.bfloat16, **settings)


@pytest.mark.parametrize("kind", ["GPT2LMHeadModel", "Qwen2ForCausalLM"])
def test_greedy_tokens_equal_those_of_transformers(backend, tmp_path, kind):
    reference, model = tiny.write(tmp_path, kind), pretrained(tmp_path, softmax=True)
    for options in ({}, {"repetition_penalty": 1.7}):
        wanted = [greedy(reference, prompt, 14, **options) for prompt in PROMPTS]
        assert list(generate(model, PROMPTS[0], 14, 0, **options)) == wanted[0]
        assert rows_of(generate(model, PROMPTS, 14, top_k=1, **options)) == wanted


@pytest.mark.emulated
def test_rows_of_a_batch_stop_one_by_one(backend, llama):
    folder, reference = llama
    stop = [greedy(reference, PROMPTS[1], 3)[-1]]
    wanted = [greedy(reference, prompt, 12, eos_token_id=stop) for prompt in PROMPTS]
    assert len(set(map(len, wanted))) > 1
    assert rows_of(generate(pretrained(folder), PROMPTS, 12, 0, stop=stop)) == wanted


def test_it_stops_at_the_models_end_tokens_unless_told_not_to(cpu, llama, tmp_path):
    tokens = greedy(llama[1], PROMPTS[0], 8)
    tiny.write(tmp_path, "LlamaForCausalLM", torch.bfloat16, eos_token_id=[22, tokens[2]])
    model, end = pretrained(tmp_path), tokens.index(tokens[2]) + 1
    assert list(generate(model, PROMPTS[0], 8, 0)) == tokens[:end]
    assert list(generate(model, PROMPTS[0], 8, 0, stop=())) == tokens
    assert list(generate(model, PROMPTS[0], 0)) == []


def test_a_later_chunk_sees_the_cache_and_keeps_its_exact_positions(backend, llama):
    """Beyond 256, bfloat16 could not tell the positions apart."""
    folder, reference = llama
    model, text = pretrained(folder), np.random.default_rng(0).integers(3, 23, 540).tolist()
    wanted = reference(torch.tensor([text])).logits[0]
    with model.inference().decoding.steps(model.layers.layers[0], 1, 540) as next_logits:
        for length in range(535, 541):
            tiny.assert_close(next_logits([text[:length]])[0], wanted[length - 1])


def test_one_plan_serves_all_steps_and_updates_the_cache_in_place(backend, llama):
    model = pretrained(llama[0])
    for prompt, count in ((PROMPTS[0], 40), (PROMPTS[2], 7)):
        assert len(list(generate(model, prompt, count))) == count
    steps = latest_steps(model)
    assert steps.function.trace_count == 2  # and the other is the prompts'
    if backend.kernels:
        ids = np.zeros((1, 1), np.int64)
        launchers = steps.function.prepare(ids, ids, None)[0].plan.launchers
        writes = [one.operands for one in launchers if one.node.op == "put_rows"]
        assert [o.inputs[0].address == o.outputs[0].address for o in writes] == [True] * 4


def test_mkl_reads_only_the_filled_part_of_the_cache(mkl, llama):
    model = pretrained(llama[0])
    wanted = list(generate(model, PROMPTS[0], 9, 0))
    for pair in latest_steps(model).memory.tensors.values():
        for tensor in pair:
            tensor.set(np.nan)
    with unchecked():  # the reference reads it all
        assert list(generate(model, PROMPTS[0], 9, 0)) == wanted


def test_generations_that_overlap_have_caches_of_their_own(cpu):
    model = small_gpt()
    wanted = [list(generate(model, prompt, 9, 0)) for prompt in ([1, 2, 3], [9, 4])]
    together = zip(*(generate(model, prompt, 9, 0) for prompt in ([1, 2, 3], [9, 4])), strict=True)
    assert rows_of(together) == wanted


def test_generation_follows_changed_weights_and_recovers_from_a_nan(backend):
    model = small_gpt()
    bias = model.named_tensors()["gpt_block0.b_down"]
    before = list(generate(model, [1, 2, 3], 6, 0))
    bias.set(np.nan)
    with pytest.raises(NumericalError, match="'b_down' of layer 'gpt_block0'"):
        list(generate(model, list(range(11)), 6, 0))
    bias.set(0)
    assert list(generate(model, [1, 2, 3], 6, 0)) == before
    bias.set(np.arange(8) * 99)
    assert list(generate(model, [1, 2, 3], 6, 0)) != before


@pytest.mark.parametrize(
    ("op", "layer"),
    [
        ("cached_attention", "decoder_block0_attention"),
        ("rotate_halves", "decoder_block1_attention"),
        ("put_rows", "decoder_block0_attention"),
        ("linear", "decoder_block1"),
    ],
)
@pytest.mark.parametrize(("prompt", "weights"), [([4], "int8"), (PROMPTS[0], None)])
def test_a_wrong_kernel_is_named(mkl, llama, op, layer, prompt, weights):
    model = pretrained(llama[0], weights=weights)
    planting.plant(mkl, op, layer, "fprop", lambda y: y + 0.002)
    with pytest.raises(NumericalError) as caught:
        list(generate(model, prompt, 3))
    assert (caught.value.step, caught.value.layer, caught.value.blame) == (
        "generate",
        layer,
        "backend",
    )


def test_a_model_that_a_cache_does_not_suit_runs_whole_and_says_so(cpu):
    mixing = GRU(6, Gaussian(0, 1), activation=Tanh(), gate_activation=Logistic(), name="gru")
    model = small_gpt(mixing, Affine(11, Gaussian(0, 1)), Activation(Softmax()))
    texts = [[3, 1], [7]]
    for text in texts * 6:
        text.append(int(model(np.array([text])).get()[0, -1].argmax()))
    with pytest.warns(SlowPathWarning, match="no KV cache, since layer 'gru'"):
        assert rows_of(generate(model, [[3, 1], [7]], 6, 0)) == [texts[0][2:], texts[1][1:]]


def test_a_large_window_says_once_that_it_moves(cpu):
    model = small_gpt(max_length=512)
    with pytest.warns(SlowPathWarning, match="outgrown the model's 512 positions") as said:
        assert len(list(generate(model, [1] * 511, 4))) == 4
    assert len(said) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": [[1], [3, 11]]}, "row 1 of the prompt has the id 11; the model's are 0 to 10"),
        ({"prompt": [-1]}, "has the id -1"),
        ({"count": 2.5}, "count is a whole number"),
        ({"top_p": 0}, "top_p must be above 0"),
        ({"top_k": 0}, "top_k must be at least 1"),
        ({"temperature": np.nan}, "temperature must be"),
        ({"repetition_penalty": 0}, "repetition_penalty must be"),
        ({"temperature": None}, "temperature must be at least 0, not None"),
        ({"repetition_penalty": None}, "repetition_penalty must be"),
        ({"top_p": "0.9"}, "top_p must be .* not '0.9'"),
        ({"seed": "a"}, "seed must be"),
        ({"seed": -1}, "seed must be"),
        ({"stop": b"."}, "stop takes token ids"),
        ({"stop": "."}, "stop takes token ids"),
    ],
)
def test_a_bad_argument_is_refused_at_the_call(cpu, options, message):
    with pytest.raises(ValueError, match=message):
        generate(small_gpt(), **{"prompt": [1], "count": 3} | options)


def test_a_classifier_does_not_generate(cpu, llama):
    with pytest.raises(ValueError, match="no head that predicts tokens"):
        generate(pretrained(llama[0], classes=2), [1], 3)

"""Weights in int8 and bfloat16: their arithmetic, their memory, and their way through files."""

import copy

import numpy as np
import pytest

from neonish import hybridize, ops
from neonish.backends import create_backend
from neonish.data import ArrayIterator
from neonish.layers import GeneralizedCost
from neonish.models import Model, add_lora, generate, merge_lora, pretrained
from neonish.ops.quantized import dequantize, dequantized, quantized
from neonish.optimizers import Adam
from neonish.transforms import CrossEntropyMulti
from tests.pretrained import tiny

IDS = np.random.default_rng(0).integers(3, 23, (2, 9))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("qwen")
    tiny.write(made, "Qwen2ForCausalLM", tiny.torch.bfloat16, intermediate_size=150)
    return made


def types_of(model):
    return {t.dtype.name for t in model.named_tensors().values() if t.ndim == 2}


def test_each_weight_is_rounded_within_half_a_step_of_its_own_group():
    matrix = np.random.default_rng(0).normal(size=(700, 150)).astype(np.float32)
    matrix[:, 3], matrix[5] = 1000, 0  # an outlier spoils only its group
    codes, scales = quantized(matrix)
    values = dequantized(codes, scales)
    for group in (np.s_[:, :64], np.s_[:, 64:128], np.s_[:, 128:]):
        step = np.abs(matrix[group]).max(1, keepdims=True) / 127
        assert (np.abs(values - matrix)[group] <= 0.503 * step).all()
    np.testing.assert_array_equal(dequantized(*quantized(values)), values)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_rounding_hides_no_nan(bad):
    assert not np.isfinite(quantized(np.array([[1, bad]], np.float32))[1].astype(float)).any()


@pytest.mark.emulated
@pytest.mark.parametrize("rows", [1, 2, 20])
def test_products_do_not_saturate_at_int16(backend, rows):
    codes, scales = backend.array([[127] * 64], np.int8), backend.ones((1, 1), "bfloat16")
    product = hybridize(lambda x: ops.linear(x, dequantize(codes, scales)))
    assert product(backend.array(np.full((rows, 64), 255.0))).tolist() == [[64 * 255 * 127]] * rows


def test_an_int8_model_computes_with_its_rounded_weights(backend, folder):
    model, exact = pretrained(folder, weights="int8"), pretrained(folder, weights="float32")
    assert types_of(model) == {"int8"}
    logits, unrounded = model.get_outputs(IDS), exact.get_outputs(IDS)
    assert 1e-4 < np.abs(logits - unrounded).max() / np.abs(unrounded).max() < 0.1
    exact.load_state_dict(model.state_dict())
    tiny.assert_close(logits, exact.get_outputs(IDS))
    assert list(generate(model, IDS, 9, 0)) == list(generate(exact, IDS, 9, 0))


@pytest.mark.parametrize("weights", [None, "int8"])
def test_mkl_keeps_no_float32_copy_of_the_weights(mkl, folder, weights):
    model = pretrained(folder, weights=weights)
    list(generate(model, IDS[0], 2))
    workspace = model.inference().decoding._idle[0].function._workspace
    assert workspace.constant_bytes < 4 * 16 * 8  # the smallest matrix


@pytest.mark.parametrize(("weights", "kind"), [(None, "bfloat16"), ("int8", "int8")])
def test_checkpoints_and_copies_keep_the_type(cpu, folder, tmp_path, weights, kind):
    model, other = (pretrained(folder, weights=weights) for _ in range(2))
    model.save_params(tmp_path / "run.h5")
    other.load_params(tmp_path / "run.h5")
    for twin in (Model(tmp_path / "run.h5"), other, copy.deepcopy(model)):
        assert types_of(twin) == {kind}
        np.testing.assert_array_equal(twin.get_outputs(IDS), model.get_outputs(IDS))
    wanted = model.get_outputs(IDS)
    np.testing.assert_array_equal(model.to(create_backend("cpu")).get_outputs(IDS), wanted)


def test_adapters_apply_beside_int8_weights(backend, folder):
    model = pretrained(folder, weights="int8")
    exact, plain = pretrained(folder), list(generate(model, IDS, 9, 0))
    exact.load_state_dict(model.state_dict())
    for one in (model, exact):
        add_lora(one, rank=2)
        for name, tensor in one.named_tensors().items():
            if name.endswith((".A", ".B")):
                tensor.set(np.random.default_rng(0).normal(0, 0.3, tensor.shape))
    assert plain != list(generate(model, IDS, 9, 0)) == list(generate(merge_lora(exact), IDS, 9, 0))


def test_float_weights_are_not_rounded_on_their_way_in(cpu, folder, tmp_path):
    source = pretrained(folder, weights="float32")
    source.load_state_dict({key: array * 1.001 for key, array in source.state_dict().items()})
    source.save_params(tmp_path / "run.h5")
    first, second = (pretrained(folder, weights="int8") for _ in range(2))
    first.load_params(tmp_path / "run.h5")
    second.load_state_dict(source.state_dict())
    for model in (first, second):
        np.testing.assert_array_equal(model.get_outputs(IDS), source.get_outputs(IDS))


def test_training_widens_what_it_updates_and_passes_through_the_rest(backend, folder):
    models = [pretrained(folder, softmax=True, weights=kind) for kind in ("int8", "float32")]
    models[1].load_state_dict(models[0].state_dict())
    for model in models:
        model.frozen = True
        model.named_tensors()["decoder_block0.W_up"].frozen = False
        data = ArrayIterator(IDS[:, :-1], IDS[:, 1:], nclass=23, batch_size=2)
        model.fit(data, GeneralizedCost(CrossEntropyMulti()), Adam(), num_epochs=2)
    assert types_of(models[0]) == {"int8", "float32"}
    tiny.assert_close(*(model.get_outputs(IDS) for model in models))

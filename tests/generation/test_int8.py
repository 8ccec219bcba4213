"""Weights in int8 and bfloat16: their arithmetic, their memory, and their way through files."""

import copy
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from neonish import hybridize, ops
from neonish.backends import create_backend
from neonish.data import ArrayIterator
from neonish.layers import GPT, GeneralizedCost, Layer
from neonish.layers.transformer_stacks import quantize
from neonish.models import Model, add_lora, generate, merge_lora, pretrained
from neonish.ops.quantized import dequantize, dequantized, quantized
from neonish.optimizers import Adam
from neonish.transforms import CrossEntropyMulti
from tests.pretrained import tiny

IDS = np.random.default_rng(0).integers(3, 23, (2, 9))
FILES = Path(__file__).parents[1] / "runs" / "files"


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


@pytest.mark.parametrize(("weights", "bytes_each"), [(None, 2), ("int8", 1.04)])
def test_a_checkpoint_is_no_larger_than_the_weights(cpu, tmp_path, weights, bytes_each):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 1000}
    tiny.write(tmp_path, "LlamaForCausalLM", tiny.torch.bfloat16, **sizes)
    model, path = pretrained(tmp_path, weights=weights), tmp_path / "run.h5"
    model.save_params(path)
    count = sum(param.size for param in model.parameters())
    assert path.stat().st_size < 1.1 * bytes_each * count
    tracemalloc.start()
    try:
        Model(path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < (bytes_each + 3) * count  # the file's small arrays are read at once


class Doubled(Layer):
    def forward(self, x):
        return 2 * x


@pytest.mark.parametrize("weights", [None, "int8"])
def test_a_stored_graph_predicts_as_its_model(backend, folder, tmp_path, weights):
    model = Model([pretrained(folder, weights=weights).layers, Doubled()], (9,))
    model.save_params(path := tmp_path / "run.h5")
    Model(path).save_params(path)
    tiny.assert_close(Model(path).get_outputs(IDS), model.get_outputs(IDS))


def test_int8_weights_load_into_a_layer_that_reads_them_as_floats(cpu, tmp_path):
    class Own(GPT):
        def forward(self, x):
            return self.features(x) @ self.W.T

    model, other = (Model([kind(23, 8, 1, 1, 9)], (9,)) for kind in (GPT, Own))
    quantize(model)
    model.save_params(tmp_path / "run.h5")
    other.load_params(tmp_path / "run.h5")
    tiny.assert_close(other.get_outputs(IDS), model.get_outputs(IDS))


@pytest.mark.parametrize("is_saved_again", [False, True])
@pytest.mark.parametrize("classes", [[], [Doubled]])
def test_int8_files_of_version_2_predict(cpu, tmp_path, classes, is_saved_again):
    model = Model(FILES / "version2-int8.h5", classes=classes)
    if is_saved_again:
        model.save_params(tmp_path / "run.h5")
        model = Model(tmp_path / "run.h5", classes=classes)
    tiny.assert_close(model.get_outputs(IDS)[:, -1], np.array(model.metadata["outputs"]))
    assert "int8" in types_of(model)


def test_a_bfloat16_file_of_version_2_predicts_and_resumes(cpu):
    model = Model(FILES / "version2-bfloat16.h5")
    tiny.assert_close(model.get_outputs(IDS)[:, -1], np.array(model.metadata["outputs"]))
    costs = model.fit(ArrayIterator(IDS, IDS, 23), num_epochs=4).costs
    np.testing.assert_allclose(costs, model.metadata["later_costs"], 1e-5)
    assert model.named_tensors()["decoder.W"].dtype.name == "bfloat16"


@pytest.mark.parametrize(("weights", "kind"), [(None, "bfloat16"), ("int8", "int8")])
def test_a_state_dict_widens_only_what_it_changes(cpu, folder, weights, kind):
    model = pretrained(folder, weights=weights)
    state = model.state_dict()
    state["decoder.W"] += 1e-4
    model.load_state_dict(state)
    assert types_of(model) == {kind, "float32"}
    np.testing.assert_array_equal(model.state_dict()["decoder.W"], state["decoder.W"])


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

import importlib

import numpy as np
import pytest

from neonish import aliases
from tests.neon.helpers import assert_close, normal

#: What neon's scripts import, from where.
IMPORTS = {
    "backends": "gen_backend cleanup_backend",
    "backends.backend": "Block Tensor",
    "benchmark": "Benchmark",
    "callbacks.callbacks": "Callbacks Callback LossCallback MetricCallback",
    "data": "ArrayIterator HDF5Iterator MNIST CIFAR10 PTB Shakespeare IMDB Text Dataset",
    "data.dataiterator": "ArrayIterator NervanaDataIterator",
    "data.datasets": "Dataset",
    "data.hdf5iterator": "HDF5Iterator HDF5IteratorOneHot HDF5IteratorAutoencoder",
    "data.image": "MNIST CIFAR10",
    "data.text": "Text PTB Shakespeare IMDB",
    "data.text_preprocessing": "pad_data pad_sentences get_paddedXY clean_string",
    "initializers.initializer": "Initializer Array Orthonormal IdentityInit",
    "layers.container": "Sequential Tree SingleOutputTree Multicost Seq2Seq MergeBroadcast",
    "layers.layer": "Layer Linear Convolution_bias GeneralizedCost BranchNode LookupTable",
    "layers.recurrent": "LSTM DeepBiRNN RecurrentSum RecurrentLast",
    "models.model": "Model",
    "optimizers.optimizer": "Optimizer MultiOptimizer ExpSchedule Adadelta",
    "transforms.activation": "Rectlin Explin",
    "transforms.cost": "Cost CrossEntropyMulti Metric Misclassification",
    "transforms.transform": "Transform",
    "util.argparser": "NeonArgparser extract_valid_args",
    "util.compat": "PY3 pickle xrange",
    "util.modeldesc": "ModelDescription",
    "util.persist": "load_obj save_obj ensure_dirs_exist get_data_cache_dir",
    "visualizations.data": "h5_cost_data",
}


@pytest.mark.parametrize("path", IMPORTS)
def test_neons_imports_work(path):
    module = importlib.import_module(f"neonish.{path}")
    assert [name for name in IMPORTS[path].split() if not hasattr(module, name)] == []
    assert not hasattr(module, "Nothing")


def test_an_alias_gives_the_same_objects():
    from neonish.layers.layer import Linear

    from neonish import layers

    assert Linear is layers.Linear


@pytest.mark.parametrize("package", aliases._UNSUPPORTED)
def test_every_unsupported_name_says_so(package):
    for name in " ".join(aliases._UNSUPPORTED[package]).split():
        with pytest.raises(ImportError, match=f"{name} is not supported in neonish; use "):
            exec(f"from neonish.{package} import {name}")


def test_an_unsupported_name_says_so_under_neons_path_too():
    with pytest.raises(ImportError, match="AeonDataLoader is not supported"):
        from neonish.data.aeon_shim import AeonDataLoader  # noqa: F401


def test_backend_functions(cpu):
    a, b = np.abs(normal(2, 3)), normal(2, 3, seed=1)
    x, y, out = cpu.array(a), cpu.array(b), cpu.empty((2, 3))
    assert cpu.maximum(x, y, out=out) is out
    assert_close(out, np.maximum(a, b))
    assert_close(cpu.exp2(cpu.log2(cpu.reciprocal(x))), 1 / a)
    assert_close(cpu.safelog(x * 0), np.full(a.shape, -50))
    assert_close(cpu.clip(y, -0.5, 0.5, out), b.clip(-0.5, 0.5))
    assert cpu.greater(x, y).dtype == np.float32
    assert cpu.sum(x).shape == (1, 1)
    assert_close(cpu.var(y, axis=0), b.var(0, keepdims=True))
    assert_close(cpu.argmax(y), b.argmax(1, keepdims=True))
    assert_close(cpu.compound_dot(x, y.T, cpu.ones((2, 2)), 2, 3), 2 * a @ b.T + 3)
    assert_close(cpu.onehot(cpu.array([[1, 0, 1]]), 0, out), [[0, 1, 0], [1, 0, 1]])
    assert 0.15 < cpu.make_binary_mask(cpu.empty(1000), 0.2).get().mean() < 0.25
    with pytest.raises(AttributeError, match=r"use be\.zeros"):
        cpu.iobuf(3)

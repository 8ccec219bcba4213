"""What each page's Python takes for granted: names, files, and substitutes for what is missing.

A scene runs in an empty folder, with `cpu` as the default backend, and returns the page's globals.
A page without a scene gets none, and must import all that it uses.
"""

import inspect
import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import neonish
from neonish.backends import current_backend, gen_backend
from neonish.data import ArrayIterator, pack
from neonish.files.safetensors import write_safetensors
from neonish.layers import (
    Affine,
    Convolution,
    GeneralizedCost,
    Layer,
    LookupTable,
    Pooling,
    RecurrentMean,
)
from neonish.models import Model, hub
from neonish.optimizers import Adam
from neonish.transforms import CrossEntropyMulti, Rectlin, Softmax
from tests.data.samples import photos
from tests.data.test_masks import write as write_masked
from tests.docs import public
from tests.neon.helpers import GOLDEN

CLASSES = 10
SCENES = {}
#: For the pages that cannot run as they are: what replaces the real thing. It is in the test's id.
SUBSTITUTES = {}


def scene(*pages, substitute=None):
    def register(function):
        for page in pages:
            SCENES[f"docs/{page}.md"] = function
            SUBSTITUTES[f"docs/{page}.md"] = substitute
        return function

    return register


def _imports():
    """The public names of the packages, as if they had been imported."""
    packages = "backends models layers transforms initializers optimizers callbacks data"
    wanted = ["neonish", *(f"neonish.{name}" for name in packages.split())]
    names = {entry.name: entry.item for entry in public.entries() if entry.module in wanted}
    return names | {"neonish": neonish, "np": np}


def _training(*first_layers):
    """A classifier, with its cost and its optimizer under both usual names."""
    head, optimizer = Affine(CLASSES, activation=Softmax(), name="out"), Adam()
    return _imports() | {
        "be": current_backend(),
        "model": Model([*first_layers, Affine(4, activation=Rectlin()), head]),
        "head": head,
        "cost": GeneralizedCost(CrossEntropyMulti()),
        "optimizer": optimizer,
        "opt": optimizer,
    }


def _vectors():
    x, t = np.random.RandomState(0).randn(8, 3).astype(np.float32), np.arange(8) % 2
    names = _training() | {"x": x, "train": ArrayIterator(x, t, nclass=CLASSES, batch_size=4)}
    names["model"].initialize(names["train"])
    return names


@scene("checking")
def checking(monkeypatch):
    return _vectors()


@scene("export")
def export(monkeypatch):
    pytest.importorskip("onnxruntime", reason='pip install ".[test]"')
    return _vectors()


@scene("imperative")
def imperative(monkeypatch):
    table, ids = LookupTable(5, 4), np.arange(24).reshape(8, 3) % 5
    train = ArrayIterator(ids, np.arange(8) % 2, nclass=CLASSES, batch_size=4)
    return _training(table, RecurrentMean()) | {"table": table, "train": train}


@scene("pytorch")
def pytorch(monkeypatch):
    pytest.importorskip("torch", reason='pip install ".[torch]"')
    return {}


@scene("data")
def data(monkeypatch):
    torch = pytest.importorskip("torch", reason="the page feeds a model from PyTorch's DataLoader")
    pack(photos(Path("my_photos")), "photos.h5", workers=0)
    shutil.copytree("my_photos/cat", "new")
    dataset = [(torch.zeros(3, 64, 64), label) for label in (0, 1)]
    model = Model([Pooling(16), Affine(2, activation=Softmax())])
    return _training() | {"torch": torch, "dataset": dataset, "model": model}


@scene("segmentation")
def segmentation(monkeypatch):
    shutil.copytree(write_masked(Path("streets")) / "images", "new")
    return _imports()


@scene("from-neon", substitute="Layer for neon's ParameterLayer")
def from_neon(monkeypatch):
    shutil.copy(GOLDEN / "mlp_momentum.end.prm", "trained.prm")
    return _imports() | {"ParameterLayer": Layer}


@scene("distributed", substitute="one worker for several")
def distributed(monkeypatch):
    be = current_backend()
    tensors = {name: be.ones((1000, 8)) for name in ("gradient", "total", "rows")}
    return _vectors() | tensors


@scene("gpu", substitute="cpu for the card, and NumPy for CuPy")
def gpu(monkeypatch):
    from neonish.backends.gpu.backend import GpuBackend

    torch = pytest.importorskip("torch", reason="the page shares memory with PyTorch")

    def start(*args, **options):
        given = inspect.signature(gen_backend).bind(*args, **options).arguments
        assert given["backend"] == GpuBackend.name
        assert given.get("precision", "fp32") in GpuBackend.precisions
        return current_backend()

    return _imports() | {
        "gen_backend": start,
        "torch": torch,
        "cupy": SimpleNamespace(asarray=np.asarray),
        "tensor": current_backend().ones(3),
        "other": torch.ones(3),
    }


def small_resnet(monkeypatch):
    """A local network of three small layers, for the hub's ResNets."""
    pytest.importorskip("safetensors", reason='pip install ".[pretrained]"')

    def trunk(architecture, init, *settings):
        first = Convolution((4, 4, 3), strides=4, init=init, name="layer3")
        return [first, Convolution((1, 1, 3), init=init, name="layer4"), Pooling("all", op="avg")]

    def fetch(repository, file, local=hub.Repository.file):
        if repository.folder:
            return local(repository, file)
        assert repository.name in hub.SHORT_NAMES.values()
        return Path(file)

    shapes = {"layer3.weight": (3, 3, 4, 4), "layer4.weight": (3, 3, 1, 1)}
    shapes |= {"fc.weight": (5, 3), "fc.bias": (5,)}
    write_safetensors("model.safetensors", {k: np.ones(s, np.float32) for k, s in shapes.items()})
    images = {"input_size": [3, 8, 8], "mean": [0.5] * 3, "std": [0.25] * 3}
    config = {"architecture": "resnet18", "num_classes": 5, "pretrained_cfg": images}
    Path("config.json").write_text(json.dumps(config), encoding="utf-8")
    monkeypatch.setattr(hub.Repository, "file", fetch)
    monkeypatch.setattr(hub.resnet, "resnet_trunk", trunk)
    photos(Path("my_photos"))
    return _imports() | {"images": np.zeros((2, 3, 8, 8), np.float32)}


@scene("pretrained", substitute="tiny local models for the hub's")
def pretrained(monkeypatch):
    from tests.finetuning.test_fine_tuning import published

    for kind, name in [
        ("BertModel", "sentence-transformers/all-MiniLM-L6-v2"),
        ("LlamaForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    ]:
        published(kind)
        shutil.move("base", name)
    return small_resnet(monkeypatch)


@scene("finetuning", substitute="a tiny local BERT for the hub's")
def finetuning(monkeypatch):
    from tests.finetuning.test_fine_tuning import published, reviews, table

    published("BertModel")
    shutil.move("base", "sentence-transformers/all-MiniLM-L6-v2")
    table(reviews(20), "reviews.csv")
    return {}


@scene("generation", substitute="a tiny local Llama for the hub's")
def generation(monkeypatch):
    from tests.generation import chatting

    chatting.write(Path("HuggingFaceTB/SmolLM2-135M-Instruct"))
    return {}


def reference(monkeypatch):
    """For the examples in the docstrings."""
    monkeypatch.setattr(sys, "argv", ["script.py", "-b", "cpu"])
    names = {entry.name: entry.item for entry in public.entries()} | small_resnet(monkeypatch)
    names |= _vectors()
    names["model"].cost, names["model"].optimizer = names["cost"], names["optimizer"]
    train, ids = names["train"], np.array([[1, 2, 0]])
    rows = (f"{i % 7},{i * i % 11},{'yes' if i % 7 > 3 else 'no'}\n" for i in range(40))
    Path("customers.csv").write_text("visits,spent,churned\n" + "".join(rows), encoding="utf-8")
    sequences = {"x": np.ones((1, 3, 8), np.float32), "ids": ids}
    return names | sequences | {"data": train, "test": train, "epochs": 100, "__doc__": "A script."}

"""The networks that `neonish train --model` and the benchmarks know by name."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from neonish.core.layout import Shape
from neonish.initializers import Constant
from neonish.layers import (
    GPT,
    GRU,
    Activation,
    Affine,
    Conv,
    Dropout,
    LookupTable,
    MergeSum,
    Pooling,
    RecurrentLast,
    SkipNode,
)
from neonish.layers.unet import UNet
from neonish.models.model import Model
from neonish.models.resnet import resnet_trunk
from neonish.optimizers import Adam, AdamW, GradientDescentMomentum, Optimizer
from neonish.transforms import PixelwiseSoftmax, Rectlin, Softmax

Layers = list[Any]


def _conv(name: str, size: int, filters: int, relu: bool = True, **geometry: Any) -> Conv:
    activation = Rectlin() if relu else None
    return Conv(
        (size, size, filters), bias=Constant(0), activation=activation, name=name, **geometry
    )


def _normed(name: str, size: int, filters: int, stride: int = 1, relu: bool = True) -> Conv:
    return Conv(
        (size, size, filters),
        strides=stride,
        padding=size // 2,
        batch_norm=True,
        activation=Rectlin() if relu else None,
        name=name,
    )


def _hidden(name: str, units: int) -> Affine:
    return Affine(units, bias=Constant(0), activation=Rectlin(), name=name)


def _classifier(classes: int) -> Affine:
    return Affine(classes, bias=Constant(0), activation=Softmax(), name="out")


def _residual(name: str, body: Layers, projection: tuple[int, int] | None) -> Layers:
    """relu(body(x) + x), with x projected to (filters, stride) if the body changes its shape."""
    short = _normed(f"{name}_short", 1, *projection, relu=False) if projection else SkipNode()
    return [MergeSum([body, short], name=name), Activation(Rectlin(), name=f"{name}_Rectlin")]


def mlp(classes: int) -> Layers:
    return [_hidden("fc1", 100), _classifier(classes)]


def digits_cnn(classes: int) -> Layers:
    features = [_conv("c1", 3, 32, padding=1), _conv("c2", 3, 64, padding=1), Pooling(2, name="p2")]
    return [features, _hidden("fc1", 128), _classifier(classes)]


def mnist_cnn(classes: int) -> Layers:
    stages = [[_conv(f"c{i}", 5, n), Pooling(2, name=f"p{i}")] for i, n in ((1, 20), (2, 50))]
    return [stages, _hidden("fc1", 500), _classifier(classes)]


def cifar_cnn(classes: int) -> Layers:
    stages = [
        [
            _conv(f"c{i - 1}", 3, filters, padding=1),
            _conv(f"c{i}", 3, filters, relu=False, padding=1),
            Pooling(2, name=f"p{i}"),
            Activation(Rectlin(), name=f"p{i}_Rectlin"),
            Dropout(0.75, name=f"drop{i}"),
        ]
        for i, filters in ((2, 50), (4, 100))
    ]
    return [stages, _hidden("fc1", 512), Dropout(0.5, name="drop5"), _classifier(classes)]


def gtsrb(classes: int) -> Layers:
    return [
        [_conv("c1", 5, 64, strides=2), Pooling(2, name="p1")],
        [_conv("c2", 3, 512, padding=1), Pooling(2, name="p2")],
        [Pooling("all", op="avg", name="mean"), Dropout(0.5, name="drop"), _classifier(classes)],
    ]


def idsia(classes: int) -> Layers:
    stages = [
        [_conv(f"c{i}", size, filters), Pooling(2, name=f"p{i}")]
        for i, size, filters in ((1, 3, 100), (2, 4, 150), (3, 3, 250))
    ]
    return [stages, _hidden("fc1", 200), _classifier(classes)]


def resnet20(classes: int) -> Layers:
    layers: Layers = [_normed("stem", 3, 16)]
    for stage, filters in enumerate((16, 32, 64), start=1):
        for block in range(3):
            name, stride = f"s{stage}b{block}", 2 if stage > 1 and block == 0 else 1
            body = [
                _normed(f"{name}_c1", 3, filters, stride),
                _normed(f"{name}_c2", 3, filters, relu=False),
            ]
            layers += _residual(name, body, (filters, stride) if stride > 1 else None)
    return [layers, Pooling("all", op="avg", name="mean"), _classifier(classes)]


def resnet18(classes: int) -> Layers:
    return [resnet_trunk("resnet18"), _classifier(classes)]


def resnet50(classes: int) -> Layers:
    return [resnet_trunk("resnet50"), _classifier(classes)]


def unet(classes: int) -> Layers:
    return [UNet(classes, name="unet"), Activation(PixelwiseSoftmax(), name="out")]


def gru(classes: int, vocabulary: int = 30000) -> Layers:
    return [
        LookupTable(vocabulary, 125, name="embed"),
        GRU(100, reset_cells=True, reset_after=True, name="gru"),
        RecurrentLast(name="last"),
        _classifier(classes),
    ]


def gpt_mini(classes: int) -> Layers:
    transformer = GPT(classes, width=256, heads=4, depth=4, max_length=128, name="gpt")
    return [transformer, Activation(Softmax(), name="out")]


@dataclass(frozen=True)
class Workload:
    """A network, with the input, batch size and optimizer that it is measured with."""

    layers: Callable[[int], Layers]  # for a number of classes
    in_shape: Shape
    classes: int
    batch_size: int
    optimizer: Callable[[], Optimizer] = lambda: GradientDescentMomentum(0.01, 0.9)
    vocabulary: int | None = None  # set if the inputs are token ids
    label_per_step: bool = False
    label_per_pixel: bool = False

    def model(self, classes: int | None = None) -> Model:
        return Model(self.layers(classes or self.classes))

    def random_data(self, samples: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Inputs and labels of the right shapes and types."""
        rng = np.random.RandomState(seed)
        shape = (samples, *self.in_shape)
        places = self.in_shape[1:] if self.label_per_pixel else ()
        labels = rng.randint(
            self.classes, size=shape if self.label_per_step else (samples, *places)
        )
        if self.vocabulary:
            return rng.randint(self.vocabulary, size=shape).astype(np.int32), labels
        return rng.standard_normal(shape).astype(np.float32), labels


WORKLOADS = {
    "digits-cnn": Workload(digits_cnn, (1, 8, 8), 10, 32),
    "mlp": Workload(mlp, (784,), 10, 128),
    "mnist-cnn": Workload(mnist_cnn, (1, 28, 28), 10, 64),
    "cifar-cnn": Workload(cifar_cnn, (3, 32, 32), 10, 64),
    "gtsrb": Workload(gtsrb, (3, 49, 49), 43, 128),
    "idsia": Workload(idsia, (3, 48, 48), 43, 64),
    "resnet20": Workload(resnet20, (3, 32, 32), 10, 128),
    "resnet50": Workload(resnet50, (3, 224, 224), 1000, 8),
    "resnet18": Workload(resnet18, (3, 224, 224), 1000, 32),
    "unet": Workload(unet, (3, 128, 128), 2, 8, Adam, label_per_pixel=True),
    "gru": Workload(gru, (150,), 2, 64, Adam, vocabulary=30000),
    "gpt-mini": Workload(
        gpt_mini, (128,), 65, 16, lambda: AdamW(0.001), vocabulary=65, label_per_step=True
    ),
}


def find_workload(name: str) -> Workload:
    if name not in WORKLOADS:
        hint = "; a model from the hub is named with --pretrained" * ("/" in name)
        raise ValueError(f"there is no model {name!r}; choose one of {', '.join(WORKLOADS)}{hint}")
    return WORKLOADS[name]

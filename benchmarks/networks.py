"""The networks as plain data, from which each library builds its own.

A layer is (kind, *arguments). For the workloads neonish runs its own `WORKLOADS`, and a test holds
the two descriptions to the same parameters and shapes.
"""

from typing import NamedTuple

import numpy as np

BATCHES = 4  # distinct batches, which a contender cycles through


class Network(NamedTuple):
    layers: list
    in_shape: tuple[int, ...]
    classes: int
    batch_size: int
    optimizer: str = "sgd"  # with rate 0.01 and momentum 0.9; "adam" and "adamw" have rate 0.001
    vocabulary: int | None = None
    label_per_step: bool = False

    @property
    def takes_images(self) -> bool:
        return len(self.in_shape) == 3

    def random_batches(self) -> tuple[np.ndarray, np.ndarray]:
        """Inputs and labels, each with the axes (BATCHES, batch_size, ...)."""
        rng, shape = np.random.default_rng(0), (BATCHES, self.batch_size, *self.in_shape)
        labels = rng.integers(self.classes, size=shape if self.label_per_step else shape[:2])
        if self.vocabulary:
            return rng.integers(self.vocabulary, size=shape, dtype=np.int32), labels
        # The spread of pixels in [0, 1]. With a spread of 1, some networks diverge at this rate.
        return 0.25 * rng.standard_normal(shape, np.float32), labels


RELU, NORM, MEAN, POOL = ("relu",), ("batch_norm",), ("mean",), ("max_pool", 2, 2, 0)


def conv(size, filters, stride=1, padding=0, groups=1, bias=True):
    return "conv", size, filters, stride, padding, groups, bias


def normed(size, filters, stride=1, groups=1):
    return [conv(size, filters, stride, size // 2, groups, bias=False), NORM]


def hidden(units):
    return [("dense", units), RELU]


def pooled(*stages):
    return [layer for stage in stages for layer in (conv(*stage), RELU, POOL)]


def _cifar_stage(filters):
    same = conv(3, filters, padding=1)
    return [same, RELU, same, POOL, RELU, ("dropout", 0.25)]


def _resnet20():
    layers = [*normed(3, 16), RELU]
    for filters in (16, 32, 64):
        for stride in (1 if filters == 16 else 2, 1, 1):
            body = [*normed(3, filters, stride), RELU, *normed(3, filters)]
            layers += [("residual", body, normed(1, filters, 2) if stride > 1 else []), RELU]
    return [*layers, MEAN]


def _resnet50():
    layers = [*normed(7, 64, 2), RELU, ("max_pool", 3, 2, 1)]
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 1 if block or width == 64 else 2
            body = [*normed(1, width), RELU, *normed(3, width, stride), RELU, *normed(1, 4 * width)]
            layers += [("residual", body, [] if block else normed(1, 4 * width, stride)), RELU]
    return [*layers, MEAN]


def classifier(features, in_shape, classes, batch_size, **traits):
    return Network([*features, ("dense", classes)], in_shape, classes, batch_size, **traits)


WORKLOADS = {
    "mlp": classifier(hidden(100), (784,), 10, 128),
    "mnist-cnn": classifier([*pooled((5, 20), (5, 50)), *hidden(500)], (1, 28, 28), 10, 64),
    "cifar-cnn": classifier(
        [*_cifar_stage(50), *_cifar_stage(100), *hidden(512), ("dropout", 0.5)], (3, 32, 32), 10, 64
    ),
    "gtsrb": classifier(
        [*pooled((5, 64, 2), (3, 512, 1, 1)), MEAN, ("dropout", 0.5)], (3, 49, 49), 43, 128
    ),
    "idsia": classifier([*pooled((3, 100), (4, 150), (3, 250)), *hidden(200)], (3, 48, 48), 43, 64),
    "resnet20": classifier(_resnet20(), (3, 32, 32), 10, 128),
    "resnet50": classifier(_resnet50(), (3, 224, 224), 1000, 8),
    "gru": classifier(
        [("embedding", 30000, 125), ("gru", 100)], (150,), 2, 64, optimizer="adam", vocabulary=30000
    ),
    # (vocabulary, length, width, heads, blocks)
    "gpt-mini": Network([("gpt", 65, 128, 256, 4, 4)], (128,), 65, 16, "adamw", 65, True),
}
CONVNETS = [name for name, network in WORKLOADS.items() if network.takes_images]


def _trunk(in_shape, batch_size, *layers):
    """The layers with ReLUs and a classifier. Those after the first need input gradients too."""
    activated = [part for layer in layers for part in (layer, RELU)]
    return classifier([*activated, MEAN], in_shape, 10, batch_size)


def _separable(filters, stride=1):
    return [*normed(3, filters, stride, filters), RELU, *normed(1, 2 * filters), RELU]


#: Shapes that none of the workloads has.
OFF_LIST = {
    "narrow-3x3": _trunk((3, 40, 40), 24, *[conv(3, n, padding=1) for n in (7, 9, 12)]),
    "odd-3x3": _trunk((5, 27, 31), 13, *[conv(3, n, padding=1) for n in (23, 41, 67)]),
    "wide-3x3": _trunk((32, 7, 7), 6, *[conv(3, n, padding=1) for n in (384, 640)]),
    "batch-1": _trunk((3, 96, 96), 1, *[conv(3, n, padding=1) for n in (32, 48, 48)]),
    "strided": _trunk((3, 65, 65), 20, *[conv(3, n, 2, 1) for n in (24, 72, 144)]),
    "7x7": _trunk((4, 36, 36), 10, conv(7, 30, padding=3), conv(7, 30)),
    "1x1": _trunk((24, 28, 28), 20, *[conv(1, n) for n in (144, 40, 240)]),
    "grouped": _trunk((8, 20, 20), 24, conv(1, 96), *[conv(3, 96, 1, 1, n) for n in (4, 24)]),
    "depthwise": classifier(
        [*normed(3, 36, 2), RELU, *_separable(36), *_separable(72, 2), MEAN], (3, 64, 64), 10, 16
    ),
    "depthwise-7x7": _trunk((3, 28, 28), 16, conv(1, 80), conv(7, 80, 1, 3, 80), conv(1, 80)),
    "wide-mlp": classifier([*hidden(1500), *hidden(700)], (1000,), 100, 200),
    "mlp-batch-3": classifier([*hidden(333), *hidden(333)], (77,), 7, 3),
}


SILU, HARDSWISH, GELU, CHANNEL_NORM = ("silu",), ("hardswish",), ("gelu",), ("channel_norm",)


def _inverted_residual(channels, size, wide, filters, stride, activation, excitation):
    body = [*normed(1, wide), activation] if wide != channels else []
    body += [*normed(size, wide, stride, wide), activation, *excitation, *normed(1, filters)]
    return [("residual", body, [])] if (channels, stride) == (filters, 1) else body


def _mobilenetv3_small():
    layers, channels = [*normed(3, 16, 2), HARDSWISH], 16
    for i, (size, wide, squeezed, filters, stride) in enumerate(
        [
            *[(3, 16, 8, 16, 2), (3, 72, 0, 24, 2), (3, 88, 0, 24, 1), (5, 96, 24, 40, 2)],
            *[(5, 240, 64, 40, 1), (5, 240, 64, 40, 1), (5, 120, 32, 48, 1), (5, 144, 40, 48, 1)],
            *[(5, 288, 72, 96, 2), (5, 576, 144, 96, 1), (5, 576, 144, 96, 1)],
        ]
    ):
        gate = [conv(1, squeezed), RELU, conv(1, wide), ("hardsigmoid",)]
        kinds = RELU if i < 3 else HARDSWISH, [("excite", gate)] if squeezed else []
        layers += _inverted_residual(channels, size, wide, filters, stride, *kinds)
        channels = filters
    return [*layers, *normed(1, 576), HARDSWISH, MEAN, conv(1, 1024), HARDSWISH]


def _efficientnet_b0():
    layers, channels = [*normed(3, 32, 2), SILU], 32
    for size, expansion, filters, first_stride, blocks in [
        *[(3, 1, 16, 1, 1), (3, 6, 24, 2, 2), (5, 6, 40, 2, 2), (3, 6, 80, 2, 3)],
        *[(5, 6, 112, 1, 3), (5, 6, 192, 2, 4), (3, 6, 320, 1, 1)],
    ]:
        for stride in (first_stride, *[1] * (blocks - 1)):
            wide = expansion * channels
            excite = ("excite", [conv(1, channels // 4), SILU, conv(1, wide), ("sigmoid",)])
            layers += _inverted_residual(channels, size, wide, filters, stride, SILU, [excite])
            channels = filters
    return [*layers, *normed(1, 1280), SILU, MEAN]


def _convnext_atto():
    layers = [conv(4, 40, 4), CHANNEL_NORM]
    for width, blocks in ((40, 2), (80, 2), (160, 6), (320, 2)):
        layers += [CHANNEL_NORM, conv(2, width, 2)] if width > 40 else []
        mixed = [conv(7, width, 1, 3, width), CHANNEL_NORM]
        body = [*mixed, conv(1, 4 * width), GELU, conv(1, width), ("layer_scale", width)]
        layers += [("residual", body, [])] * blocks
    return [*layers, MEAN, CHANNEL_NORM]


#: timm's `mobilenetv3_small_100`, `efficientnet_b0`, `convnext_atto` and `vit_tiny_patch16_224`.
MODERN = {
    "mobilenetv3": classifier(_mobilenetv3_small(), (3, 160, 160), 10, 16),
    "efficientnet-b0": classifier(_efficientnet_b0(), (3, 128, 128), 10, 8),
    "convnext-atto": classifier(_convnext_atto(), (3, 128, 128), 10, 16),
    # (patches, width, heads, blocks)
    "vit-tiny": classifier([conv(16, 192, 16), ("vit", 196, 192, 3, 12)], (3, 224, 224), 10, 4),
}
NETWORKS = WORKLOADS | OFF_LIST | MODERN


def find(name: str, batch_size: int | None = None, pixels: int | None = None) -> Network:
    network = NETWORKS[name]
    in_shape = (network.in_shape[0], pixels, pixels) if pixels else network.in_shape
    return network._replace(in_shape=in_shape, batch_size=batch_size or network.batch_size)

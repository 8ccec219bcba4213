"""The ImageNet ResNets (v1.5), with the layer names that timm and torchvision use."""

from __future__ import annotations

from typing import Any

from neonish.layers import (
    Activation,
    BatchNorm,
    Convolution,
    Layer,
    MergeSum,
    Pooling,
    Sequential,
    SkipNode,
)
from neonish.transforms import Rectlin

#: Are the blocks bottlenecks, and how many has each stage?
RESNETS = {
    "resnet18": (False, (2, 2, 2, 2)),
    "resnet34": (False, (3, 4, 6, 3)),
    "resnet50": (True, (3, 4, 6, 3)),
    "resnet101": (True, (3, 4, 23, 3)),
    "resnet152": (True, (3, 8, 36, 3)),
}


def resnet_trunk(architecture: str, init: Any = None) -> list[Layer]:
    """Everything before the classifier: from images to one mean for each channel."""

    def normed(conv: str, norm: str, size: int, filters: int, stride: int = 1) -> list[Layer]:
        return [
            Convolution((size, size, filters), stride, size // 2, init=init, name=conv),
            BatchNorm(eps=1e-5, name=norm),
        ]

    def relu(name: str) -> Layer:
        return Activation(Rectlin(), name=name)

    def block(name: str, convolutions: list[tuple[int, int, int]], short: Any) -> list[Layer]:
        body: list[Layer] = []
        for i, geometry in enumerate(convolutions, start=1):
            body += normed(f"{name}.conv{i}", f"{name}.bn{i}", *geometry)
            body.append(relu(f"{name}.act{i}"))
        last = body.pop()
        return [MergeSum([body, short], name=name), last]

    bottlenecks, counts = RESNETS[architecture]
    layers = [*normed("conv1", "bn1", 7, 64, 2), relu("act1")]
    layers.append(Pooling(3, strides=2, padding=1, name="maxpool"))
    channels = 64
    for stage, count in enumerate(counts):
        width, blocks = 64 << stage, []
        for i in range(count):
            name, stride = f"layer{stage + 1}.{i}", 2 if stage and not i else 1
            if bottlenecks:
                convolutions = [(1, width, 1), (3, width, stride), (1, 4 * width, 1)]
            else:
                convolutions = [(3, width, stride), (3, width, 1)]
            filters = convolutions[-1][1]
            short: Any = SkipNode()
            if filters != channels:
                short = normed(f"{name}.downsample.0", f"{name}.downsample.1", 1, filters, stride)
            blocks += block(name, convolutions, short)
            channels = filters
        layers.append(Sequential(blocks, name=f"layer{stage + 1}"))
    return [*layers, Pooling("all", op="avg", name="global_pool")]
